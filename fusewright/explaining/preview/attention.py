"""`scaled_dot_product_attention` as torch would run it on a target.

Torch picks a back end in C++, by asking the card. These are the conditions that it checks for dense tensors.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from fusewright.common import private_torch
from fusewright.kernels.targets import Target
from fusewright.passes.attention.masks import HIDES

aten = torch.ops.aten
_SDPA = aten.scaled_dot_product_attention.default
_HALVES = (torch.float16, torch.bfloat16)
_ALIGNMENT = 8  # of a head for flash attention, and of a mask's rows for the efficient kernel
_USUAL_ORDER = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH, SDPBackend.CUDNN_ATTENTION]


@dataclasses.dataclass(frozen=True, eq=False)
class _Call:
    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    @property
    def operands(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.query, self.key, self.value

    @property
    def trains(self) -> bool:
        return torch.is_grad_enabled() and any(own.requires_grad for own in self.operands)

    def is_regular(self, takes_groups: bool) -> bool:
        """What every fused back end needs."""
        if any(own.ndim != 4 or own.stride(-1) != 1 or 0 in own.shape for own in self.operands):
            return False
        (batch, heads), *others = (own.shape[:2] for own in self.operands)
        is_grouped = takes_groups and self.enable_gqa
        return all(size == batch and (heads % own == 0 if is_grouped else own == heads) for size, own in others)

    def bias(self, hidden: float = -math.inf) -> Tensor | None:
        if self.attn_mask is None or self.attn_mask.dtype != torch.bool:
            return self.attn_mask
        fill = torch.scalar_tensor(hidden, dtype=self.query.dtype, device=self.attn_mask.device)
        return torch.where(self.attn_mask, 0.0, fill)


@contextlib.contextmanager
def chosen_as_on(target: Target) -> Iterator[None]:
    """Autograd reaches the op through the dispatcher. Without autograd, tracing looks for a decomposition in Python."""
    attend = functools.partial(torch.compiler.disable(_attend), target)
    composite = private_torch.DispatchKey.CompositeImplicitAutograd
    with contextlib.ExitStack() as scope:
        scope.callback(private_torch.forget_dispatch, _SDPA)
        if composite not in _SDPA.py_kernels:  # or an outer scope has done this
            scope.enter_context(mock.patch.dict(_SDPA.py_kernels, {composite: attend}))
            scope.enter_context(private_torch.scoped_library("aten", "IMPL")).impl(_SDPA, attend, "AutogradCUDA")
        private_torch.forget_dispatch(_SDPA)
        yield


def _attend(target: Target, *args: Any, **kwargs: Any) -> Tensor:
    call = _Call(*args, **kwargs)
    if not call.query.is_cuda or not private_torch.is_fake(call.query):
        return private_torch.run_composite(_SDPA, *args, **kwargs)
    if len({own.dtype for own in call.operands}) > 1:
        raise RuntimeError(f"attention's query, key and value differ in dtype: {[x.dtype for x in call.operands]}")
    flags = torch.backends.cuda
    back_ends = {
        SDPBackend.CUDNN_ATTENTION: (flags.cudnn_sdp_enabled, _cudnn_takes, _cudnn),
        SDPBackend.FLASH_ATTENTION: (flags.flash_sdp_enabled, _flash_takes, _flash),
        SDPBackend.EFFICIENT_ATTENTION: (flags.mem_efficient_sdp_enabled, _efficient_takes, _efficient),
        SDPBackend.MATH: (flags.math_sdp_enabled, lambda call, target: True, _math),
    }
    for is_enabled, takes, run in map(back_ends.__getitem__, _order(target)):
        if is_enabled() and takes(call, target):
            return run(call)
    raise RuntimeError(f"none of the attention back ends that are enabled takes this call on {target.architecture}")


def _order(target: Target) -> list[SDPBackend]:
    order = [own for own in map(SDPBackend, private_torch.sdpa_priorities()) if own in _USUAL_ORDER]
    if order not in (_USUAL_ORDER, cudnn_first := [_USUAL_ORDER[-1], *_USUAL_ORDER[:-1]]):
        return order  # from sdpa_kernel(..., set_priority=True)
    prefers_cudnn = target.architecture in ("sm_90", "sm_100", "sm_103")
    return cudnn_first if prefers_cudnn and os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") != "1" else _USUAL_ORDER


def _cudnn_takes(call: _Call, target: Target) -> bool:
    if target.vendor != "nvidia" or call.query.dtype not in _HALVES or not call.is_regular(takes_groups=True):
        return False
    if torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled():
        return False
    if (mask := call.attn_mask) is not None and (mask.requires_grad or mask.ndim not in (2, 4)):
        return False
    widths = call.query.shape[-1], call.value.shape[-1]
    is_latent = target.family.name == "sm_100" and widths == (192, 128)
    widest = 256 if target.architecture == "sm_90" or is_latent else 128
    is_too_short = call.key.shape[-2] == 1 or (call.dropout_p and call.query.shape[-2] == 1)
    return all(width <= widest and width % 8 == 0 for width in widths) and not is_too_short


def _flash_takes(call: _Call, target: Target) -> bool:
    if call.attn_mask is not None or call.query.dtype not in _HALVES or not call.is_regular(takes_groups=True):
        return False
    width = call.query.shape[-1]
    if call.trains and target.family.name == "sm_89" and (192 < width <= 224 or (width > 224 and call.dropout_p)):
        return False
    is_aligned = not call.is_causal or call.query.shape[-2] == call.key.shape[-2]
    return bool(is_aligned and width == call.value.shape[-1] and width <= 256)


def _efficient_takes(call: _Call, target: Target) -> bool:
    takes_groups = target.vendor == "nvidia" and torch.__version__ >= "2.14"
    if call.query.dtype not in (*_HALVES, torch.float32) or not call.is_regular(takes_groups):
        return False
    if call.attn_mask is not None and call.attn_mask.stride(-1) != 1:
        return False
    widths = call.query.shape[-1], call.value.shape[-1]
    if target.vendor == "amd" and widths[0] != widths[1]:
        return False
    return all(width * call.query.element_size() % 16 == 0 for width in widths)


def _cudnn(call: _Call) -> Tensor:
    bias = call.bias(HIDES if torch.__version__ < "2.12" else -math.inf)
    options = call.trains, call.dropout_p, call.is_causal
    return aten._scaled_dot_product_cudnn_attention(*call.operands, bias, *options, scale=call.scale)[0]


def _flash(call: _Call) -> Tensor:
    width = call.query.shape[-1]
    spare, scale = -width % _ALIGNMENT, 1 / math.sqrt(int(width)) if call.scale is None else call.scale
    operands = [F.pad(own, (0, spare)) if spare else own for own in call.operands]
    result = aten._scaled_dot_product_flash_attention(*operands, call.dropout_p, call.is_causal, scale=scale)[0]
    return result[..., :width] if spare else result


def _efficient(call: _Call) -> Tensor:
    if (bias := call.bias()) is not None:
        if not all(isinstance(stride, int) and stride % _ALIGNMENT == 0 for stride in bias.stride()[:-1]):
            keys = bias.shape[-1]
            bias = F.pad(bias, (0, _ALIGNMENT - keys % _ALIGNMENT))[..., :keys]
        bias = bias.expand(*call.query.shape[:-1], call.key.shape[-2])
    options = call.trains, call.dropout_p, call.is_causal
    return aten._scaled_dot_product_efficient_attention(*call.operands, bias, *options, scale=call.scale)[0]


def _math(call: _Call) -> Tensor:
    options = {"scale": call.scale, "enable_gqa": call.enable_gqa}
    operands = *call.operands, call.bias(), call.dropout_p, call.is_causal
    return aten._scaled_dot_product_attention_math(*operands, **options)[0]
