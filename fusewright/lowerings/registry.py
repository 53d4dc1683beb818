"""Who can run an op on a device."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from fusewright import _torch
from fusewright.kernels.launch import UnsupportedError
from fusewright.kernels.targets import Target, target_of

if TYPE_CHECKING:
    from fusewright.ops._define import FusedOp


class Provider(abc.ABC):
    """One way to run ops. A `call` holds an op's arguments by name."""

    name: str

    @abc.abstractmethod
    def serves(self, op: FusedOp, call: Any, target: Target) -> bool:
        """Whether this provider is tried, unasked, for such a call on such a device."""

    @abc.abstractmethod
    def prepare(self, op: FusedOp, call: Any) -> Callable[[], Any]:
        """Returns a function that runs the call, or raises `UnsupportedError` with the reason why it cannot.

        The passes ask with fake tensors, and never call the result.
        """

    def lower(self, op: FusedOp, call: Any, outputs: Any) -> Any:
        """Builds the call from Inductor's IR, or returns None to leave it as a call to the op."""
        return None

    def fingerprint(self) -> str:
        """Whatever changes its answers, beyond the package's own files."""
        return self.name


class ReferenceProvider(Provider):
    """The op's own definition, in eager PyTorch."""

    name = "reference"

    def serves(self, op: FusedOp, call: Any, target: Target) -> bool:
        return True

    def prepare(self, op: FusedOp, call: Any) -> Callable[[], Any]:
        op.allocate(call)  # for its checks
        return lambda: _torch.pytree.tree_map_only(torch.Tensor, torch.Tensor.contiguous, op.reference(**vars(call)))


@functools.cache
def providers() -> dict[str, Provider]:
    """Every provider, the preferred first."""
    from fusewright.lowerings.cublas import CublasProvider
    from fusewright.lowerings.inlined import InlinedProvider
    from fusewright.lowerings.triton import TritonProvider

    ranked = TritonProvider(), CublasProvider(), ReferenceProvider(), InlinedProvider()
    return {provider.name: provider for provider in ranked}


def provider_named(name: str) -> Provider:
    if not isinstance(name, str) or name not in providers():
        raise ValueError(f"unknown provider {name!r}; choose from {', '.join(providers())}")
    return providers()[name]


def candidates(op: FusedOp, call: Any, forced: str | None) -> list[Provider]:
    if forced is not None:
        return [provider_named(forced)]
    target = target_of(device_of(call))
    return [provider for provider in providers().values() if provider.serves(op, call, target)]


def dispatch(op: FusedOp, call: Any, forced: str | None) -> Any:
    """Runs a call on the first provider that fits."""
    for provider in candidates(op, call, forced):
        try:
            run = provider.prepare(op, call)
        except UnsupportedError as error:
            refusal = error
        else:
            return run()
    raise ValueError(f"the {forced} provider cannot run this call to {op.name}: {refusal}")


def tensors_of(call: Any) -> list[torch.Tensor]:
    values = (item for value in vars(call).values() for item in (value if isinstance(value, list) else [value]))
    return [value for value in values if isinstance(value, torch.Tensor)]


def device_of(call: Any) -> torch.device:
    return tensors_of(call)[0].device
