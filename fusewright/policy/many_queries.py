"""What becomes of the mask and the repeat of attention on many query tokens."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusewright.common import private_torch
from fusewright.common.sizes import Size, can_guard_on, count, hint, same
from fusewright.kernels.targets import target_of
from fusewright.passes.attention.flex import BLOCK
from fusewright.passes.attention.many_queries import CPU, CUDNN, UNCHOSEN, BlindRow, Form, Grouping, LongAttention, Plan
from fusewright.passes.attention.masks import Mask
from fusewright.passes.graph.values import example, shape
from fusewright.policy.costs import has_rival_timings

_SHORTEST, _FEWEST_SCORES, _MOST_VISITED = 1024, 1 << 25, 0.65
_FAST_WIDTHS = (64, 128)

Conditions = tuple[Any, ...]


class Planner:
    def __init__(self, is_forced: bool, codegen: str) -> None:
        self._is_forced, self._codegen = is_forced, codegen

    def plan(self, site: LongAttention) -> Plan:
        plan = self._for_the_mask(site, site.mask) if site.mask else Plan()
        against_groups = _against_groups(site, plan.form) if site.grouping else None
        plan = plan._replace(groups_heads=bool(site.grouping) and not against_groups)
        if plan.form is not Form.AS_IT_IS or plan.groups_heads:
            return plan
        return Plan(objection="; ".join(filter(None, [self._about(site), against_groups])))

    def _about(self, site: LongAttention) -> str | None:
        return str(self._flex(site, site.mask)) if site.mask else None

    def _for_the_mask(self, site: LongAttention, mask: Mask) -> Plan:
        *_, queries, keys = site.scores
        # cuDNN has no causal kernel for more queries than keys.
        is_aligned = site.back_end is not CUDNN or statically_known_true(queries <= keys)
        if not site.trains_bias:
            if (provided := _provided(queries, high=mask.open_up_to)) is not None:
                return Plan(Form.UNMASKED, provided=provided)
            if is_aligned and (provided := _provided(queries, high=mask.causal_up_to)) is not None:
                return Plan(Form.CAUSAL, provided=provided)
        if not isinstance(flex := self._flex(site, mask), str):
            return Plan(Form.FLEX, provided=flex)
        takes_both = site.back_end is CPU or (site.back_end is not UNCHOSEN and self._is_timed(site))
        is_causal_too = mask.ahead <= 0 and site.blind_row is BlindRow.ZEROS and not site.given["is_causal"]
        return (
            Plan(Form.CAUSAL_AND_MASKED)
            if is_aligned and takes_both and is_causal_too and not site.trains_bias
            else Plan()
        )

    def _flex(self, site: LongAttention, mask: Mask) -> Conditions | str:
        """The guards under which flex attention is taken, or why it is not."""
        if objection := _against_flex(site, mask) or self._cannot_run(site):
            return objection
        *_, queries, keys = site.scores
        assert site.bias is not None
        # The kernel indexes the mask in 32 bits.
        elements = (
            math.prod(
                size
                for size, step in zip(shape(site.bias)[:-2], example(site.bias).stride(), strict=False)
                if not same(step, 0)
            )
            * queries
            * keys
        )
        if (fits := _provided(elements, high=2**31 - 1)) is None:
            return "its mask may have over 2**31 elements"
        if self._is_forced:
            lengths = () if isinstance(queries, int) or hint(queries) < BLOCK else _provided(queries, low=BLOCK)
        elif objection := self._against_flex_speed(site, mask):
            return objection
        else:
            enough = (own for own in (_SHORTEST << shift for shift in range(20)) if own < hint(queries))
            shortest = next((own for own in enough if _visited(mask, own, own) <= _MOST_VISITED), hint(queries))
            lengths = _provided(queries, low=shortest) if same(queries, keys) or _are_constant(queries, keys) else None
        return "its lengths are dynamic, and flex attention is slower at some" if lengths is None else (*fits, *lengths)

    def _cannot_run(self, site: LongAttention) -> str | None:
        query = example(site.given["query"])
        if (self._is_restricted and query.device.type != "cpu") or self._chooses_inside:
            return "sdpa_kernel has chosen its back end"
        if self._codegen == "none":
            return None if self._is_forced else "flex attention is fast only when Inductor compiles it"
        if target_of(query.device).vendor not in ("nvidia", "amd"):
            return "Inductor has no flex attention with a backward for this device"
        widths = (hint(shape(site.given[name])[-1]) for name in ("query", "value"))
        if query.dtype == torch.float64 or not all(16 <= width <= 256 for width in widths):
            return "flex attention has no kernel for its dtype or its head size"
        return None

    def _against_flex_speed(self, site: LongAttention, mask: Mask) -> str | None:
        query, (*_, queries, keys) = example(site.given["query"]), map(hint, site.scores)
        if not self._is_timed(site):
            return "flex attention has not been timed against the vendor's on this GPU"
        if query.element_size() != 2 or any(
            hint(shape(site.given[own])[-1]) not in _FAST_WIDTHS for own in ("query", "value")
        ):
            return "flex attention is known to be faster only in 16 bits, with heads of 64 or 128"
        if queries < _SHORTEST or count(site.scores) < _FEWEST_SCORES:
            return "it is too small for skipping blocks to pay"
        if _visited(mask, queries, keys) > _MOST_VISITED:
            return "its mask may hide too little for skipping blocks to pay"
        return None

    def _is_timed(self, site: LongAttention) -> bool:
        return has_rival_timings(example(site.given["query"]).device)

    @functools.cached_property
    def _is_restricted(self) -> bool:
        flags = torch.backends.cuda
        return not all(
            is_on()
            for is_on in (
                flags.cudnn_sdp_enabled,
                flags.flash_sdp_enabled,
                flags.mem_efficient_sdp_enabled,
                flags.math_sdp_enabled,
            )
        )

    @functools.cached_property
    def _chooses_inside(self) -> bool:
        return private_torch.chooses_attention_back_ends()


def _against_flex(site: LongAttention, mask: Mask) -> str | None:
    operands = [site.given[name] for name in ("query", "key", "value")]
    if not mask.is_plain or site.trains_bias:
        return "its mask may be a bias, which does more than hide keys"
    if site.back_end is UNCHOSEN or site.call.graph.owning_module is None:
        return "its back end is not chosen yet"
    if site.given["dropout_p"] or site.given["is_causal"] or isinstance(site.given["scale"], Node):
        return "flex attention does not take its dropout, its is_causal or its scale"
    if site.blind_row is BlindRow.OTHER:
        return "a query may see nothing, and would then get what its finite mask leaves"
    if not _are_constant(*(shape(own)[axis] for own in operands for axis in (1, 3))):
        return "the number or the size of its heads is dynamic"
    return None


def _against_groups(site: LongAttention, form: Form) -> str | None:
    if not isinstance(site.grouping, Grouping):
        return site.grouping
    device = example(site.given["query"]).device
    is_known = site.back_end is CPU or target_of(device).vendor == "nvidia"
    if form is Form.FLEX or (site.back_end.takes_groups and is_known):
        return None
    return "its back end does not take grouped heads"


def _provided(size: Size, low: float = -math.inf, high: float = math.inf) -> Conditions | None:
    """The guards that hold a size between two bounds. None if it is outside them, or cannot be guarded."""
    if not low <= hint(size) <= high:
        return None
    bounds = [size >= int(low)] if low > -math.inf else []
    bounds += [size <= int(high)] if high < math.inf else []
    unproved = tuple(bound for bound in bounds if not statically_known_true(bound))
    return unproved if not unproved or can_guard_on(size) else None


def _are_constant(*sizes: Size) -> bool:
    return all(same(size, hint(size)) for size in sizes)


def _visited(mask: Mask, queries: int, keys: int) -> float:
    """The largest share of the blocks that can hold a visible key."""
    rows, columns = math.ceil(queries / BLOCK), math.ceil(keys / BLOCK)
    behind, ahead = (
        math.ceil(min(max(reach, -queries - keys), queries + keys) / BLOCK) for reach in (mask.behind, mask.ahead)
    )
    return sum(max(min(row + ahead + 1, columns) - max(row - behind, 0), 0) for row in range(rows)) / (rows * columns)
