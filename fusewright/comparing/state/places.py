"""Places whose contents a call can replace. Each remembers what it held when it was made, and copies nothing."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

_NOTHING = object()


class Place:
    def held(self) -> Iterable[Any]:
        return ()

    def has_changed(self) -> bool:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError

    def substitute(self, replacement: Callable[[Any], Any]) -> None:
        """Holds `replacement(value)` instead of each value, until it is restored."""


class Entries(Place):
    """All of a dict, such as an object's attributes."""

    def __init__(self, entries: dict[Any, Any]) -> None:
        self._entries, self._keys, self._values = entries, list(entries), list(entries.values())

    def held(self) -> Iterable[Any]:
        return self._values

    def has_changed(self) -> bool:
        return not (_same(self._keys, list(self._entries)) and _same(self._values, list(self._entries.values())))

    def restore(self) -> None:
        if not _same(self._keys, list(self._entries)):
            self._entries.clear()
        for key, value in zip(self._keys, self._values, strict=True):
            self._entries[key] = value

    def substitute(self, replacement: Callable[[Any], Any]) -> None:
        for key, value in zip(self._keys, self._values, strict=True):
            if (other := replacement(value)) is not value:
                self._entries[key] = other


class Members(Place):
    """A list, a set or a deque."""

    def __init__(self, members: Any) -> None:
        self._members, self._saved = members, list(members)

    def held(self) -> Iterable[Any]:
        return self._saved

    def has_changed(self) -> bool:
        return not _same(self._saved, list(self._members))

    def restore(self) -> None:
        self._members.clear()
        (self._members.update if isinstance(self._members, set) else self._members.extend)(self._saved)


class _Variable(Place):
    _saved: Any

    def _read(self) -> Any:
        raise NotImplementedError

    def _write(self, value: Any) -> None:
        raise NotImplementedError

    def held(self) -> Iterable[Any]:
        return [self._saved]

    def has_changed(self) -> bool:
        return self._read() is not self._saved

    def restore(self) -> None:
        self._write(self._saved)

    def substitute(self, replacement: Callable[[Any], Any]) -> None:
        if (other := replacement(self._saved)) is not self._saved:
            self._write(other)


class Entry(_Variable):
    """One global. The others of its module are left alone, since Dynamo keeps its compiled code among them."""

    def __init__(self, entries: dict[str, Any], name: str) -> None:
        self._entries, self._name, self._saved = entries, name, entries[name]

    def _read(self) -> Any:
        return self._entries.get(self._name, _NOTHING)

    def _write(self, value: Any) -> None:
        self._entries[self._name] = value


class Attribute(_Variable):
    """A slot, or the contents of a closure's cell. Either may be empty."""

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name = owner, name
        self._saved = self._read()

    def _read(self) -> Any:
        try:
            return getattr(self._owner, self._name)
        except (AttributeError, ValueError):
            return _NOTHING

    def _write(self, value: Any) -> None:
        if value is _NOTHING:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, value)


class TensorHeader(Place):
    """Which memory a tensor views, and its `.grad`."""

    def __init__(self, tensor: Tensor) -> None:
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError("the model has a lazy module that is not initialised; call it once before you compare")
        self._tensor, self._view, self._requires_grad = tensor, _view_of(tensor), tensor.requires_grad
        self._alias = tensor.detach() if self._view else None
        self._grad = gradient_of(tensor)

    def held(self) -> Iterable[Any]:
        return [self._grad]

    def has_changed(self) -> bool:
        tensor = self._tensor
        is_same = gradient_of(tensor) is self._grad and tensor.requires_grad == self._requires_grad
        return not is_same or _view_of(tensor) != self._view

    def restore(self) -> None:
        tensor = self._tensor
        if self._alias is not None and _view_of(tensor) != self._view:
            tensor.data = self._alias
        if tensor.requires_grad and not self._requires_grad and not tensor.is_leaf and tensor._base is None:
            tensor.detach_()  # it was written with a value that needs a gradient
        if tensor.is_leaf:
            tensor.requires_grad, tensor.grad = self._requires_grad, self._grad


class Draws(Place):
    """A generator of random numbers."""

    def __init__(self, get_state: Callable[[], Any], set_state: Callable[[Any], Any]) -> None:
        self._get_state, self._set_state, self._saved = get_state, set_state, get_state()

    def has_changed(self) -> bool:
        now = self._get_state()
        if isinstance(now, Tensor):
            return not torch.equal(now, self._saved)
        return pickle.dumps(now) != pickle.dumps(self._saved)  # NumPy's holds an array

    def restore(self) -> None:
        self._set_state(self._saved)


def gradient_of(tensor: Tensor) -> Tensor | None:
    return tensor.grad if tensor.is_leaf else None


def is_plain(tensor: Tensor) -> bool:
    """Whether its elements are in a storage of its own, and not in other tensors."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor.layout is torch.strided and not (is_wrapper or tensor.is_nested)


def _view_of(tensor: Tensor) -> tuple[Any, ...] | None:
    return (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()) if is_plain(tensor) else None


def _same(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return len(these) == len(those) and all(this is that for this, that in zip(these, those, strict=True))
