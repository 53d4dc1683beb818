"""Liger's kernels for the workloads it has an op for, called directly and without autograd, and its patched models."""

import copy
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any
from unittest import mock

from torch import Tensor, nn

from benchmarks.options import Options
from benchmarks.workloads import Contender


def can_run(device: str) -> bool:
    return device == "cuda" and find_spec("liger_kernel") is not None


def rival(options: Options, function: Callable[..., Any], **fields: Any) -> dict[str, Contender]:
    """Empty where Liger cannot run."""
    return {"liger": Contender(function, **fields)} if can_run(options.device) else {}


def patched(model: nn.Module) -> Callable[..., Any]:
    """The model as `Trainer(use_liger_kernel=True)` runs it. In training it returns no logits.

    Liger patches both the model and its source module. Here it gets a twin with the same weights, and the module is
    patched only during a call, so that neither the float32 reference nor a later case runs Liger's kernels.
    """
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    source = sys.modules[type(model).__module__]
    originals = dict(vars(source))
    try:
        _apply_liger_kernel_to_instance(model=twin)
        patches = {name: vars(source)[name] for name, value in originals.items() if vars(source)[name] is not value}
    finally:
        vars(source).update(originals)

    def forward(*arguments: Any, **keywords: Any) -> Any:
        with mock.patch.multiple(source, **patches):
            return twin(*arguments, **keywords)

    return forward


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
