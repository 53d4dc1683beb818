from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import torch
from torch import Tensor

from fusewright.common.sizes import broadcasts_to, hint
from fusewright.kernels.terms import Attended, Scores, Term
from fusewright.kernels.tuning import names
from fusewright.ops.stages.operands import FLOATS, Described, check_activation, listed, without_autocast, working_dtype
from fusewright.ops.stages.stage import ATTENTION, Operand, Stage

MOST_TOKENS = 8  # of a query that counts as few; with more, attention is no longer bound by reading its cache


@dataclasses.dataclass(frozen=True, eq=False)
class Attention(Stage):
    """`softmax(query @ key.mT * scale + mask) @ value`. The axes before the tokens broadcast.

    A run of query heads may also share a key head, on the axis just before the tokens.
    """

    activations = ("query", "key", "value")
    raw = (*activations, "mask", "dynamic_scale")
    skeletons = (ATTENTION,)

    query: Operand
    key: Operand
    value: Operand
    mask: Operand | None = None  # added to the scores, or else True where a key is seen
    scale: float | None = None
    soft_cap: float | None = None  # the scaled scores pass through `soft_cap * tanh(score / soft_cap)`
    replacing: float | None = None  # where the mask has this value it replaces the score, as `masked_fill` does
    overflows: bool = False  # whether a mask whose product with log2(e) overflows is minus infinity, as on a GPU
    is_safe: bool = True  # whether a query that sees nothing gives 0, or else NaN
    tokens_axis: int = -2  # counted from the last
    dynamic_scale: Operand | None = None  # a scalar that multiplies the scale, and may be on the host

    def compute(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dynamic_scale: Any) -> Tensor:
        rank, (scale, cap, replacing, overflows, if_blind) = query.ndim, self._scores(query)
        query, key, value, mask = map(self._arrangement(query, key), (query, key, value, mask))
        with without_autocast(query.device.type):
            scores = query.to(wide := working_dtype(query)) @ key.to(wide).mT * scale
            scores = scores if dynamic_scale is None else scores * dynamic_scale
            scores = scores if cap is None else (scores / cap).tanh() * cap
            if mask is not None:
                bias = torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask.to(wide)
                bias = bias.masked_fill(bias * math.log2(math.e) == -math.inf, -math.inf) if overflows else bias
                scores = scores + bias if replacing is None else torch.where(bias == replacing, bias, scores + bias)
            is_blind = (scores == -math.inf).all(-1, keepdim=True)
            result = scores.masked_fill(is_blind, 0).softmax(-1) @ value.to(wide)
        result = result.masked_fill(is_blind, if_blind)
        return (result.flatten(-4, -3) if result.ndim > rank else result).movedim(-2, self.tokens_axis)

    def on_device(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dynamic_scale: Any) -> Term:
        arrange = self._arrangement(query, key)
        tensors = {"query": arrange(query), "key": arrange(key), "value": arrange(value), "mask": arrange(mask)}
        factors = () if dynamic_scale is None else (dynamic_scale,)
        return Attended("", (), True, factors=factors, scores=self._scores(query), arrange=arrange, **tensors)

    def describe(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dynamic_scale: Any) -> Described:
        check_activation("query", query)
        if query.ndim < -self.tokens_axis:
            raise ValueError(f"query must be [..., tokens, channels], not {listed(query.shape)}")
        _check_like_the_query("key", key, query)
        _check_like_the_query("value", value, query)
        asked, keys, values = (self._tokens_last(x.shape) for x in (query, key, value))
        is_grouped = self._groups(query, key) and hint(keys[-3]) > 0 and hint(asked[-3]) % hint(keys[-3]) == 0
        served = [*asked[:-3], keys[-3]] if is_grouped else asked[:-2]
        if not broadcasts_to(keys[:-2], served) or hint(keys[-1]) != hint(asked[-1]):
            raise ValueError(f"key has shape {listed(key.shape)}, which does not fit a query of {listed(query.shape)}")
        if not broadcasts_to(values[:-2], served) or hint(values[-2]) != hint(keys[-2]):
            raise ValueError(f"value has shape {listed(value.shape)}, which does not fit a key of {listed(key.shape)}")
        if mask is not None:
            _check_mask(mask, [*query.shape[:-1], keys[-2]], query.device)
        if self.soft_cap is not None and not 0 < self.soft_cap < math.inf:
            raise ValueError(f"soft_cap must be positive and finite, not {self.soft_cap}")
        return Described([*query.shape[:-1], value.shape[-1]], query.dtype, query.device)

    def axes(self) -> tuple[int, ...]:
        return self.tokens_axis, -1

    def over(self, axes: tuple[int, ...]) -> Stage | None:
        return dataclasses.replace(self, tokens_axis=axes[0]) if axes[0] < 0 and axes[1:] == (-1,) else None

    def tuning_table(self) -> str:
        return names.ATTENTION

    def _scores(self, query: Tensor) -> Scores:
        scale = max(hint(query.shape[-1]), 1) ** -0.5 if self.scale is None else self.scale
        return Scores(scale, self.soft_cap, self.replacing, self.overflows, 0.0 if self.is_safe else math.nan)

    def _tokens_last(self, shape: Any) -> list[Any]:
        sizes = list(shape)
        sizes.insert(len(sizes) - 2, sizes.pop(self.tokens_axis))
        return sizes

    def _groups(self, query: Tensor, key: Tensor) -> bool:
        """Whether the key has fewer heads than the query, and more than one."""
        asked, keys = (self._tokens_last(x.shape)[-3:-2] for x in (query, key))
        return bool(asked) and hint(keys[0]) not in (1, hint(asked[0]))

    def _arrangement(self, query: Tensor, key: Tensor) -> Any:
        key_heads = self._tokens_last(key.shape)[-3] if self._groups(query, key) else None
        return functools.partial(_arranged, rank=query.ndim, tokens_axis=self.tokens_axis, key_heads=key_heads)


def _arranged(x: Tensor | None, rank: int, tokens_axis: int, key_heads: Any) -> Tensor | None:
    """A view with the tokens before the lanes, in which the operands broadcast."""
    if x is None:
        return None
    x = x[(None,) * (rank - x.ndim)] if x.ndim < rank else x
    x = x if tokens_axis == -2 else x.movedim(tokens_axis, -2)
    if key_heads is None:
        return x
    return x.unsqueeze(-3) if hint(x.shape[-3]) == 1 else x.unflatten(-3, (key_heads, x.shape[-3] // key_heads))


def _check_like_the_query(name: str, x: Tensor, query: Tensor) -> None:
    if (x.dtype, x.device, x.ndim) != (query.dtype, query.device, query.ndim):
        expected = f"{query.dtype} on {query.device} with {query.ndim} axes, like query"
        raise ValueError(f"{name} must be {expected}, not {x.dtype} {listed(x.shape)} on {x.device}")


def _check_mask(mask: Tensor, scores: Any, device: torch.device) -> None:
    if mask.dtype not in (torch.bool, *FLOATS) or mask.device != device:
        raise ValueError(f"mask must be boolean or floating-point on {device}, not {mask.dtype} on {mask.device}")
    if not broadcasts_to(mask.shape, scores):
        raise ValueError(f"mask has shape {listed(mask.shape)}, which does not broadcast to {listed(scores)}")
