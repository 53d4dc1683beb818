"""Whether a graph gets faster with a fused op in it than with Inductor's own kernels.

The chains are bound by memory, so each side is estimated as bytes over bandwidth plus a cost for each launch. The
constants are measured by `python -m benchmarks`; docs/performance.md has the figures.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from fusewright._sizes import count, hint
from fusewright.kernels.targets import target_of
from fusewright.lowerings.registry import Provider, device_of
from fusewright.ops._define import FusedOp

_BYTES_PER_LAUNCH = 4.5e6  # what the memory moves in the time that one more launch takes
_MEASURED = ("sm_90",)
_MARGIN, _UNMEASURED_MARGIN = 1.03, 1.3


@dataclasses.dataclass(frozen=True)
class Surroundings:
    extra_bytes: float  # to write and read back what Inductor would have kept in registers
    extra_launches: float
    shares_work: bool  # part of the chain has another user, so it would be computed twice
    is_complex: bool
    scatters: bool


def objection(op: FusedOp, call: Any, provider: Provider, around: Surroundings) -> str | None:
    """Why the op should not be used here, or None if it pays."""
    if provider.name == "reference":
        return "the reference is slower than Inductor's code"
    if around.shares_work:
        return "an intermediate result is used elsewhere, so it would be computed twice"
    target = target_of(device_of(call))
    if target.device_type == "cpu":
        return None if provider.name == "inductor" and around.is_complex else "on the CPU, only complex RoPE gains"
    if provider.name == "cublas":
        return None
    if provider.name != "triton":
        return "Inductor would generate much the same code"

    inputs = _activations(call)
    if any(hint(x.stride(-1)) != 1 or hint(x.shape[-1]) % 8 for x in inputs):
        return "its rows are strided or unaligned, and the kernel is fast only with whole vector loads"
    slowdown, stock_launches = _stock(op.name, call, around)
    launches = len(call.cos) if op.name == "qk_rope" else 1
    floor = 2 * sum(count(x.shape) * x.element_size() for x in inputs)
    stock = floor * slowdown + stock_launches * _BYTES_PER_LAUNCH
    alone = floor + launches * _BYTES_PER_LAUNCH
    margin = _MARGIN if target.architecture in _MEASURED else _UNMEASURED_MARGIN
    if stock < alone * margin:
        return "Inductor's own kernel is already about as fast as a copy"
    if stock < (alone + around.extra_bytes + around.extra_launches * _BYTES_PER_LAUNCH) * margin:
        return "Inductor fuses it with its neighbours, which saves more"
    return None


def _activations(call: Any) -> list[torch.Tensor]:
    """The full-size inputs. Each is matched by an output."""
    named = vars(call)
    if "inputs" in named:
        return list(call.inputs)
    return [named[name] for name in ("x", "residual", "branch", "up") if name in named]


def _stock(name: str, call: Any, around: Surroundings) -> tuple[float, int]:
    """How many times slower than our kernel Inductor's code moves the bytes, and in how many launches."""
    if name in ("adaln", "residual_adaln"):
        return 1.3, 1
    if name not in ("rope", "qk_rope"):
        return 1.0, 1
    inputs = _activations(call)
    normed = getattr(call, "norm", None) is not None
    if around.is_complex:
        return 4.0, 3 * len(inputs)
    if normed:
        return 1.3, 2 * len(inputs)
    if around.scatters or call.rotary_dim < hint(inputs[0].shape[-1]):
        return 1.2, len(inputs)
    return 1.0, len(inputs)
