"""Copies of the memory that a call writes. Weights that it only reads are never copied."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from fusewright.common import private_torch
from fusewright.comparing.state.places import is_plain

# Batch norm and hand-written kernels write without saying so. This much is therefore copied beforehand.
PRECAUTION_BYTES = 2**28
BLOCK_BYTES = 256


class Memory:
    """It is restored byte for byte and in place, so addresses and aliases hold."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._written: dict[UntypedStorage, tuple[Tensor, Tensor]] = {}  # to its bytes, and their copy
        self._precautions: dict[UntypedStorage, tuple[Tensor, Tensor]] = {}
        self._checksums: dict[UntypedStorage, tuple[Tensor, int]] = {}
        weights = {storage for x in tensors if isinstance(x, nn.Parameter) for storage in storages_of(x)}
        others = {storage: x for x in tensors for storage in storages_of(x) if storage not in weights}
        room = PRECAUTION_BYTES
        for storage in sorted(others, key=lambda each: each.nbytes()):
            if (room := room - storage.nbytes()) >= 0:
                self._precautions[storage] = _with_copy(storage)
            else:
                self._checksums[storage] = others[storage], _checksum(storage)

    def save(self, storage: UntypedStorage) -> None:
        """Call it before a write."""
        if storage not in self._written:
            self._checksums.pop(storage, None)
            copied = self._precautions.pop(storage, None)
            self._written[storage] = copied or _with_copy(storage)

    def notice_writes(self) -> None:
        """Finds those that no op declared."""
        for storage, (now, copy) in list(self._precautions.items()):
            if storage.nbytes() >= copy.numel() and not torch.equal(now, copy):
                self.save(storage)

    def lost(self) -> list[Tensor]:
        """The tensors that have changed, and of which there is no copy."""
        return [tensor for storage, (tensor, checksum) in self._checksums.items() if _checksum(storage) != checksum]

    def is_written(self, tensor: Tensor) -> bool:
        return any(storage in self._written for storage in storages_of(tensor))

    def restore(self) -> None:
        if pairs := self._restorable():
            private_torch.copy_each(*map(list, zip(*pairs, strict=True)))

    def repairs(self) -> list[Callable[[], Tensor]]:
        """What restores just the blocks that differ now, such as one slot of a cache."""
        return [_repair(*pair) for pair in self._restorable()]

    def _restorable(self) -> list[tuple[Tensor, Tensor]]:
        """A storage can have been freed since, as FSDP does with gathered weights."""
        return [pair for storage, pair in self._written.items() if storage.nbytes() >= pair[1].numel()]


class Watch(private_torch.DispatchMode):  # type: ignore[name-defined]
    """Sees each op of an eager call, and saves older memory just before it is written."""

    supports_higher_order_operators = True

    def __init__(self, memory: Memory) -> None:
        super().__init__()
        self._memory = memory
        self._made_here: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self.devices: set[torch.device] = set()
        self.ran_backward = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.ran_backward |= private_torch.current_backward_pass() != -1
        for storage in storages_of(private_torch.written_arguments(op, args, kwargs)):
            if storage not in self._made_here:
                self._memory.save(storage)
        given = set(storages_of((args, kwargs)))
        result = op(*args, **kwargs)
        for storage in storages_of(result):
            self.devices.add(storage.device)
            if storage not in given or op is torch.ops.aten.lift_fresh.default:
                self._made_here.add(storage)
        return result


def storages_of(values: Any) -> Iterator[UntypedStorage]:
    for x in private_torch.pytree.tree_leaves(values):
        if isinstance(x, Tensor) and is_plain(x):
            if not x.is_meta:
                yield x.untyped_storage()
        elif isinstance(x, Tensor) and hasattr(x, "__tensor_flatten__"):
            yield from storages_of([getattr(x, name) for name in x.__tensor_flatten__()[0]])


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _with_copy(storage: UntypedStorage) -> tuple[Tensor, Tensor]:
    return (everything := _bytes_of(storage)), everything.clone()


def _repair(now: Tensor, copy: Tensor) -> Callable[[], Tensor]:
    blocks, saved = (x.view(-1, math.gcd(copy.numel(), BLOCK_BYTES)) for x in (now, copy))
    changed = (blocks != saved).any(1).nonzero()[:, 0]
    if 2 * len(changed) >= len(blocks):  # which a third copy would not be worth
        return functools.partial(now.copy_, copy)
    return functools.partial(blocks.index_copy_, 0, changed, saved[changed])


def _checksum(storage: UntypedStorage) -> int:
    return int(_bytes_of(storage)[: storage.nbytes() // 8 * 8].view(torch.int64).sum())
