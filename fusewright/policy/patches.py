"""Whether a patch embedding is faster as a matmul."""

from __future__ import annotations

import functools

import torch
from torch.fx import Node

from fusewright.passes.graph.values import aten, call, dtype, example, permute, shape
from fusewright.passes.matmul.patches import Embedding
from fusewright.policy import measured
from fusewright.policy.costs import VECTOR_BYTES, has_rival_timings
from fusewright.policy.measuring.trials import Copy, Trial, described

_WIDENING = 4  # so that gathering the patches moves little beside the result


def objection(site: Embedding) -> str | None:
    size = dtype(site.root).itemsize
    if not has_rival_timings(example(site.root).device):
        return "a patch embedding has not been timed as a matmul on this device"
    if size != 2:
        return "a float32 convolution may run in TF32, and a matmul by default may not"
    if site.depth == shape(site.weight)[1]:
        return "with patches of one pixel, the convolution is a matmul already"
    if site.depth * size % VECTOR_BYTES or site.width * size % VECTOR_BYTES:
        return "as a matmul, its rows would be unaligned"
    return None if site.depth * _WIDENING <= site.width else "its patches are too large to gather first"


def measured_objection(site: Embedding, codegen: str) -> str | None:
    times = measured.times_of(functools.partial(_trial, site), "a patch embedding", example(site.root).device, codegen)
    if times is None:
        return (reason := objection(site)) and measured.ESTIMATED + reason
    if measured.saved_by(times) > 0:
        return None
    return f"measured as a matmul: {times.ours:.1f} µs, against {times.stock:.1f} as a convolution"


def _trial(site: Embedding) -> Trial:
    turned = permute(site.root, [0, *range(2, len(shape(site.root))), 1])
    results = call(aten.clone.default, turned, memory_format=torch.contiguous_format), site.tokens()
    inputs: dict[Node, int] = {}
    sides = [Copy([site.root], inputs, {}) for _ in results]
    stock, ours = (side.finished([side.of(result)]) for side, result in zip(sides, results, strict=True))
    return Trial(stock, ours, [described(example(node)) for node in inputs])
