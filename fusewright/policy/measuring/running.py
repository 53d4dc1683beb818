"""Has Inductor compile both sides of a trial, and times them on inputs of its own."""

from __future__ import annotations

import contextvars
import functools
import math
import statistics
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from fusewright.common import private_torch
from fusewright.policy.measuring.store import Times
from fusewright.policy.measuring.trials import Input, Trial
from fusewright.timing import clocks

IS_A_TRIAL = contextvars.ContextVar("is_a_trial", default=False)  # whose graphs no pass of ours may touch

_INHERITED = ("coordinate_descent_tuning", "max_autotune", "max_autotune_gemm", "max_autotune_pointwise")
_HOOKS = (
    "pre_grad_custom_pass",
    *(f"{at}_custom_{when}_pass" for at in ("joint", "post_grad") for when in ("pre", "post")),
)
_PLAIN = {"triton.cudagraphs": False, "cpp_wrapper": False, "freezing": False, **dict.fromkeys(_HOOKS)}
_ROTATED_BYTES, _MOST_SETS, _FEWEST_CALLS = 160 << 20, 48, 4  # so that weights come from memory, as in a model
_ROUNDS, _CAPTURES = 9, 3


def inherited_options() -> dict[str, Any]:
    return {name: getattr(private_torch.inductor_config, name) for name in _INHERITED}


def timed(trial: Trial, device: torch.device) -> Times:
    """On a thread of its own, which is inside none of the modes and scopes of the compilation that asks."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_timed, trial, device, inherited_options() | _PLAIN).result()


def _timed(trial: Trial, device: torch.device, options: dict[str, Any]) -> Times:
    IS_A_TRIAL.set(True)
    generator = torch.Generator(device).manual_seed(0)
    size = sum(math.prod(own.shape) * own.dtype.itemsize for own in trial.inputs)
    count = min(-(-_ROTATED_BYTES // max(size, 1)), _MOST_SETS)
    with torch.no_grad(), torch.accelerator.device_index(device.index):
        sets = [[_filled(own, generator) for own in trial.inputs] for _ in range(count)]
        sides = {name: compiled(getattr(trial, name), sets[0], options) for name in Times._fields}
        sets *= -(-_FEWEST_CALLS // count)
        batches = {name: [functools.partial(run, *own) for own in sets] for name, run in sides.items()}
        samples = clocks.time_replays(batches, _ROUNDS, _CAPTURES)
    return Times(*(statistics.median(samples[name]) for name in Times._fields))


def compiled(side: GraphModule, inputs: list[Tensor], options: dict[str, Any]) -> Any:
    return private_torch.compile_fx_module.compile_fx(side, inputs, config_patches=options)


def _filled(like: Input, generator: torch.Generator) -> Tensor:
    """An index of 0 is in range, and a mask that hides nothing gives our kernels no head start."""
    extent = sum((size - 1) * stride for size, stride in zip(like.shape, like.strides, strict=True)) + 1
    if (like.dtype.is_floating_point or like.dtype.is_complex) and like.device == generator.device and like.shape:
        drawn = like.dtype if like.dtype.itemsize > 1 else torch.bfloat16
        flat = torch.randn(max(extent, 0), dtype=drawn, device=like.device, generator=generator).to(like.dtype)
    else:
        fill = like.dtype not in (torch.int32, torch.int64)
        flat = torch.full([max(extent, 0)], fill, dtype=like.dtype, device=like.device)
    return flat.as_strided(like.shape, like.strides)
