"""Liger's kernels for the workloads it has an op for. Its forward functions are called directly, without autograd."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from torch import Tensor

from benchmarks.options import Options
from benchmarks.workloads import Contender


def rival(options: Options, function: Callable[..., Any], **fields: Any) -> dict[str, Contender]:
    """Empty where Liger cannot run."""
    usable = options.device == "cuda" and find_spec("liger_kernel") is not None
    return {"liger": Contender(function, **fields)} if usable else {}


def rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate-half, in place, on BSHD tensors. Narrower tables rotate a part of each head. Returns BHSD views."""
    from liger_kernel.ops.rope import rope_forward

    return rope_forward(query.transpose(1, 2), key.transpose(1, 2), cos, sin)[:2]


def complex_rope(query: Tensor, key: Tensor, turns: Tensor) -> tuple[Tensor, Tensor]:
    from liger_kernel.ops.llama4_rope import llama4_rope_forward

    return llama4_rope_forward(query, key, turns)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    from liger_kernel.ops.rms_norm import rms_norm_forward

    return rms_norm_forward(x, weight, eps, offset=0.0, casting_mode="llama", row_mode=None)[0]


def packed_swiglu(gate_up: Tensor) -> Tensor:
    from liger_kernel.ops.swiglu import swiglu_fused_gate_up_forward

    return swiglu_fused_gate_up_forward(gate_up)[1]
