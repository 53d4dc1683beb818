"""Copies of a model and its arguments, with fake tensors of the GPU in place of their own."""

from __future__ import annotations

import copy
import gc
import sys
import types
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fusewright.common import private_torch
from fusewright.explaining.preview.device import DEVICE, STAND_INS

T = TypeVar("T")
_ATOMS = (type, types.ModuleType, types.CodeType, types.BuiltinFunctionType, str, bytes, int, float, type(None))


class Fakes:
    """Makes a fake tensor like a given one. Those that shared memory still do."""

    def __init__(self, mode: Any) -> None:
        self._mode = mode
        self._memory: dict[Any, Tensor] = {}

    def like(self, tensor: Tensor) -> Tensor:
        with self._mode, torch.no_grad():
            fake = self._data(tensor)
            if isinstance(tensor, nn.Parameter):
                fake = nn.Parameter(fake, tensor.requires_grad)
            fake.requires_grad_(tensor.requires_grad)
        # Such as the marks of a static address or a dynamic size.
        vars(fake).update({name: own for name, own in vars(tensor).items() if name not in vars(fake)})
        if tensor.is_leaf:
            return fake
        with self._mode, torch.enable_grad():
            return fake.clone()  # a leaf could not be written in place

    def _data(self, tensor: Any) -> Tensor:
        if hasattr(tensor, "__tensor_flatten__"):  # a wrapper, such as a quantised weight
            names, context = tensor.__tensor_flatten__()
            parts = {name: getattr(tensor, name) for name in names}
            parts = {name: self._data(own) if isinstance(own, Tensor) else own for name, own in parts.items()}
            return type(tensor).__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())
        with private_torch.disable_dispatch_modes():
            if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
                raise ValueError("a preview takes no sparse, nested or torch.ao-quantised tensor")
            storage, dtype = tensor.untyped_storage(), tensor.dtype
        if (storage, dtype) not in self._memory:
            self._memory[storage, dtype] = torch.empty(storage.nbytes() // dtype.itemsize, dtype=dtype, device=DEVICE)
        return self._memory[storage, dtype].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()


def faked(value: T, mode: Any) -> T:
    """A deep copy. Unlike `copy.deepcopy` alone, it also copies a function that refers to a model or a tensor."""
    found, holders = _reachable(value)
    fakes, memo = Fakes(mode), dict[int, Any]()
    for key, own in found.items():
        if isinstance(own, Tensor):
            memo[key] = fakes.like(own)
        elif isinstance(own, torch.device):
            memo[key] = DEVICE if own.type in STAND_INS else own
        elif isinstance(own, types.FunctionType):
            memo[key] = _shell_of(own) if key in holders else own
        elif not _can_be_copied(own):
            memo[key] = own
    for key in holders:
        if isinstance(found[key], types.FunctionType):
            _fill(memo[key], found[key], memo)
    return copy.deepcopy(value, memo)


def _reachable(root: Any) -> tuple[dict[int, Any], set[int]]:
    """All that it refers to, by id, and the ids of what leads to a tensor or a module."""
    found, referrers, pending = {id(root): root}, dict[int, list[int]](), [root]
    for value in pending:
        for part in (own for own in _parts_of(value) if not isinstance(own, _ATOMS)):
            referrers.setdefault(id(part), []).append(id(value))
            if id(part) not in found:
                found[id(part)] = part
                pending.append(part)
    leading = [key for key, value in found.items() if isinstance(value, Tensor | nn.Module)]
    holders = set(leading)
    for key in leading:
        leading += (new := set(referrers.get(key, ())) - holders)
        holders |= new
    return found, holders


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, Tensor) or not _can_be_copied(value):
        return []
    if not isinstance(value, types.FunctionType):
        return gc.get_referents(value)
    package = str(value.__module__).partition(".")[0]
    if package == "torch" or package in sys.stdlib_module_names:  # Dynamo knows these by their identity
        return []
    return [*_closed_over(value).values(), *_globals_used(value).values(), value.__defaults__, value.__kwdefaults__]


def _can_be_copied(value: Any) -> bool:
    """A lock, a file or a process group cannot, and is shared."""
    if isinstance(value, types.FunctionType | types.MethodType | nn.Module | dict | list | tuple):
        return True
    try:
        return hasattr(type(value), "__deepcopy__") or not isinstance(value.__reduce_ex__(4), str)
    except Exception:
        return False


def _closed_over(function: types.FunctionType) -> dict[int, Any]:
    return {place: own for place, cell in enumerate(function.__closure__ or ()) for own in gc.get_referents(cell)}


def _globals_used(function: types.FunctionType) -> dict[str, Any]:
    def names(code: types.CodeType) -> Iterator[str]:
        yield from code.co_names
        for inner in (own for own in code.co_consts if isinstance(own, types.CodeType)):
            yield from names(inner)

    return {name: function.__globals__[name] for name in names(function.__code__) if name in function.__globals__}


def _shell_of(function: types.FunctionType) -> types.FunctionType:
    # Given a module's name, Dynamo would read the globals from that module.
    scope = {name: own for name, own in function.__globals__.items() if name != "__name__"}
    cells = tuple(types.CellType() for _ in function.__closure__ or ())
    shell = types.FunctionType(function.__code__, scope, function.__name__, closure=cells)
    shell.__module__, shell.__qualname__ = function.__module__, function.__qualname__
    vars(shell).update(vars(function))
    return shell


def _fill(shell: types.FunctionType, function: types.FunctionType, memo: dict[int, Any]) -> None:
    def copied(value: Any) -> Any:
        return value if isinstance(value, _ATOMS) else copy.deepcopy(value, memo)

    for place, value in _closed_over(function).items():
        (shell.__closure__ or ())[place].cell_contents = copied(value)
    shell.__globals__.update({name: copied(value) for name, value in _globals_used(function).items()})
    shell.__defaults__, shell.__kwdefaults__ = copied(function.__defaults__), copied(function.__kwdefaults__)
