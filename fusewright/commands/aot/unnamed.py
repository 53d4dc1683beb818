"""Typical chains of the kinds that no named op has, and so no sample either."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from fusewright.kernels import float8, targets
from fusewright.ops.chains.chain import Chain
from fusewright.ops.stages.experts.routed import Combined, ExpertVector, Routed, Shared
from fusewright.ops.stages.experts.routing import InBestGroups, Taken, TopK
from fusewright.ops.stages.float8 import Float8, Recipe, RowLargest
from fusewright.ops.stages.pointwise import Pointwise
from fusewright.ops.stages.rotate_runs import RotateRuns
from fusewright.ops.stages.softmax import Softmax
from fusewright.ops.stages.stage import Operand
from fusewright.ops.stages.store import Store
from fusewright.ops.stages.sums import ColumnSum, RowSum

_META = torch.device("meta")


def for_table(table: str) -> list[Chain]:
    return [chain for chain in (*_backward(), *_in_float8()) if chain.tuning_table == table]


def of_a_mixture() -> list[Chain]:
    """These have no table."""
    return [_router(), _experts(1, is_interleaved=False), _experts(16, is_interleaved=True)]


def _empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=_META)


def _in_float8() -> Iterator[Chain]:
    """torchao's recipe in each of the target's formats: alone, and after a GELU."""
    x = _empty(8192, 12288)
    for dtype in (own for own in float8.FORMATS if float8.has_format(targets.target_of(_META), own)):
        for rows in (x[:, :3072], Pointwise("gelu_tanh", (x,))):
            largest = torch.finfo(dtype).max
            steps = ("cast", None, x.dtype), ("mul", 1 / largest, x.dtype), ("cast", None, torch.float32)
            scale = Recipe(RowLargest(rows), steps)
            yield Chain(Store(Float8(rows, scale, dtype, low=-largest, high=largest)), Store(scale))


def _backward() -> Iterator[Chain]:
    """No named op is a backward chain. These two are like those of a rotated head's norm, and of a wide row's."""
    for shape, interleaved in (((4, 2048, 16, 128), False), ((4, 2048, 3072), True)):
        shapes = *[shape] * 2, *[(2048, *[1] * (len(shape) - 3), 128)] * 2
        x, gradient, cos, sin = (_empty(*own) for own in shapes)
        product = Pointwise("mul", (RotateRuns(gradient, cos, sin, interleaved), x))
        sums = ColumnSum(product, tuple(range(len(shape) - 1)))
        yield Chain(Store(Pointwise("mul", (x, RowSum(product)))), Store(sums))


def _router() -> Chain:
    """As DeepSeek's, with a bias for the choice alone, and groups."""
    scores = Softmax(_empty(16, 160))
    chosen = TopK(InBestGroups(Pointwise("add", (scores, _empty(160))), 8, 20, 2, 3, -torch.inf), 160, 6)
    return Chain(Store(chosen), Store(Softmax(Taken(scores, chosen))))


def _experts(tokens: int, is_interleaved: bool) -> Chain:
    """One token has a shared expert. Interleaved weights are transposed too, as gpt-oss's, and some are absent."""
    x, chosen = _empty(tokens, 1, 2048), _empty(tokens, 6, dtype=torch.int64)
    up, down = _empty(64, 1536, 2048), _empty(64, 2048, 768)
    up, down = (own.mT.contiguous().mT if is_interleaved else own for own in (up, down))
    halves = ((0, 1535, 2), (1, 1536, 2)) if is_interleaved else ((0, 768, 1), (768, 1536, 1))
    inner = Pointwise("mul", tuple(Routed(x, up, chosen, half, is_interleaved) for half in halves))
    bias = ExpertVector(_empty(64, 2048), chosen, (0, 2048, 1))
    each = Pointwise("add", (Routed(inner, down, chosen, bias.columns, is_interleaved), bias))
    total = Combined(Pointwise("mul", (each, _empty(tokens, 6, 1))))
    beside: Operand = x[:, 0]
    if tokens == 1:
        beside = Pointwise("mul", tuple(Shared(beside, _empty(1024, 2048)) for _ in halves))
        beside = Shared(beside, _empty(2048, 1024))
    return Chain(Store(Pointwise("add", (total, beside))))
