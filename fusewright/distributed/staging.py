"""The peer-visible memory that the all-reduce kernels work in, and which calls they can take."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.common.errors import UnsupportedError
from fusewright.distributed import peers
from fusewright.distributed.groups import group_named, group_or_world
from fusewright.kernels.hip.communicator import BYTE_LIMITS, FORMATS, PACK_BYTES, Communicator
from fusewright.kernels.hip.epilogue import LINE_BYTES

_MAX_TIMEOUT = 1e9  # the kernel counts nanoseconds in 64 bits

# Graphs refer to a staging by name, and captured ones by address, so none is ever freed.
_BY_NAME: dict[str, Staging] = {}


class Staging:
    """Peer-visible memory for small all-reduces on one process group.

    Making one is a collective call: do it on every rank, before compiling or capturing. `capacity` is the most bytes
    that a call's inputs may have together, and `timeout` the seconds that the kernel waits for a peer. The device is
    the current GPU. Where the kernel cannot run, the object is still made, and `why_not` has the reason.
    """

    def __init__(self, group: Any = None, capacity: int = 160 * 1024, timeout: float = 600.0) -> None:
        if not isinstance(capacity, int) or capacity < 2 * PACK_BYTES:
            raise ValueError(f"capacity must be a whole number of bytes, at least {2 * PACK_BYTES}, not {capacity!r}")
        if not isinstance(timeout, int | float) or not 0 < timeout <= _MAX_TIMEOUT:
            raise ValueError(f"timeout must be a positive, finite number of seconds, not {timeout!r}")
        self.group = group_or_world(group)
        self.capacity = capacity
        device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a Staging cannot be made while a graph is being captured; make it beforehand")
        if len(set(capacities := peers.gathered(capacity, self.group))) > 1:
            raise ValueError(f"every rank must pass the same capacity, not {capacities}")

        self._ranks: int = self.group.size()
        self._communicator: Communicator | None = None
        self._obstacle = f"the kernel takes 2, 4, 6 or 8 ranks, not {self._ranks}"
        if self._ranks in BYTE_LIMITS:
            try:
                self._communicator = peers.connect(self.group, device, min(capacity, BYTE_LIMITS[self._ranks]), timeout)
            except UnsupportedError as error:
                self._obstacle = str(error)
        self._group_name: str = self.group.group_name
        self._name = f"{self._group_name}/{sum(other._group_name == self._group_name for other in _BY_NAME.values())}"
        _BY_NAME[self._name] = self

    def kernel_for(self, first: Tensor, second: Tensor, op: str = "sum") -> Callable[[], list[Tensor]] | None:
        """A function that reduces these inputs with the kernel, outside autograd; or None if it does not apply."""
        if self._communicator is None or self.why_not(first, second, op):
            return None
        return functools.partial(self._communicator.reduce, first, second)

    def why_not(self, first: Tensor, second: Tensor, op: str = "sum") -> str | None:
        """Why the kernel does not apply to these inputs, or None if it does. Every rank gets the same answer."""
        return self._why_never((first, second), op) or self._why_not_at_this_size((first, second))

    def _communicator_for(self, inputs: Sequence[Tensor], op: str) -> Communicator | None:
        return None if self._why_never(inputs, op) or self._why_not_at_this_size(inputs) else self._communicator

    def _why_never(self, inputs: Sequence[Tensor], op: str) -> str | None:
        first, second = inputs[0], inputs[-1]
        if self._communicator is None:
            return self._obstacle
        if op != "sum":
            return f"the kernel only sums, and this is {op!r}"
        if first.dtype != second.dtype:
            return f"the inputs are {first.dtype} and {second.dtype}, and the kernel takes one dtype"
        if first.dtype not in FORMATS:
            return f"the kernel takes float32, float16 and bfloat16, not {first.dtype}"
        if first.device.type != self._communicator.device.type:
            return f"the inputs are on {first.device.type}, and the staging on {self._communicator.device.type}"
        return None

    def _why_not_at_this_size(self, inputs: Sequence[Tensor]) -> str | None:
        sizes = [x.numel() * x.element_size() for x in inputs]
        total, limit = sum(sizes), BYTE_LIMITS[self._ranks]
        if total > min(self.capacity, limit - 1):
            if self.capacity < limit:
                return f"the inputs exceed the staging capacity of {self.capacity} bytes"
            return f"the inputs are not under {limit // 1024} KiB, the kernel's limit at {self._ranks} ranks"
        if any(size == 0 for size in sizes):
            return "an input is empty"
        unit = PACK_BYTES if len(inputs) > 1 else LINE_BYTES  # one input is taken only if a norm could follow it
        if any(size % unit != 0 for size in sizes):
            return f"an input's size is not a multiple of {unit} bytes"
        return None

    def __repr__(self) -> str:
        state = "ready" if self._communicator else self._obstacle
        return f"<Staging {self._name} of {self.capacity} bytes on {self._ranks} ranks: {state}>"


def staging_named(name: str) -> Staging:
    if name not in _BY_NAME:
        raise ValueError(f"there is no Staging named {name!r} in this process; make it before running this graph")
    return _BY_NAME[name]


def staging_for(group_name: str) -> Staging | None:
    """The one that the pass uses for a group: the largest, and of those the first."""
    with contextlib.suppress(ValueError):  # a graph may be rewritten where its group does not exist
        group = group_named(group_name)
        return max((s for s in _BY_NAME.values() if s.group is group), key=lambda s: s.capacity, default=None)
    return None


def fingerprint() -> list[str]:
    """Whatever about the stagings changes what the pass does."""
    return [repr(staging) for staging in _BY_NAME.values() if staging_for(staging._group_name) is staging]
