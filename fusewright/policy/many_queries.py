"""What becomes of the mask and the repeat of attention on many query tokens."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusewright.common import private_torch
from fusewright.common.sizes import Size, can_guard_on, count, hint, same
from fusewright.kernels.targets import target_of
from fusewright.passes.attention import copies
from fusewright.passes.attention.copies import Copies
from fusewright.passes.attention.flex import BLOCK
from fusewright.passes.attention.many_queries import CPU, UNCHOSEN, BlindRow, Form, Grouping, LongAttention, Plan
from fusewright.passes.attention.masks import Mask
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import example, shape, source
from fusewright.policy.costs import has_rival_timings

_SHORTEST, _FEWEST_SCORES = 1024, 1 << 26
# Of the blocks. At lengths that may not be whole blocks, flex attention takes up to four times as long for each.
_MOST_VISITED, _MOST_VISITED_IF_RAGGED = 0.65, 1 / 12
_FAST_WIDTHS = (64, 128)
_FEWEST_PROGRAMS = 128

Guards = tuple[Any, ...]


def back_ends_are_chosen() -> bool:
    """Whether `sdpa_kernel` is in force around the compilation, or anywhere in the compiled code."""
    cuda = torch.backends.cuda
    flags = cuda.cudnn_sdp_enabled, cuda.flash_sdp_enabled, cuda.mem_efficient_sdp_enabled, cuda.math_sdp_enabled
    return not all(is_on() for is_on in flags) or private_torch.enters_sdpa_kernel()


class Planner:
    def __init__(self, is_forced: bool, codegen: str, trusted: Collection[Form] | None = None) -> None:
        """`trusted` stands in for what has been timed on the site's GPU."""
        self._is_forced, self._codegen, self._keeps_back_ends = is_forced, codegen, back_ends_are_chosen()
        self._trusted = trusted

    def copies_to_spare(self, calls: Iterable[Node], facts: GraphFacts) -> list[Copies]:
        return copies.around_each(filter(self._takes_any_layout, calls), facts)

    def plan(self, site: LongAttention) -> Plan:
        plan = self._for_the_mask(site, site.mask) if site.mask else Plan()
        against_groups = self._against_groups(site, plan.form)
        groups_heads = site.grouping is not None and not against_groups
        if groups_heads or plan.form is not Form.AS_IT_IS:
            return Plan(plan.form, groups_heads, plan.provided)
        return Plan(objection="; ".join(filter(None, [plan.objection, against_groups])))

    def _for_the_mask(self, site: LongAttention, mask: Mask) -> Plan:
        queries = site.scores[-2]
        if site.trains_bias:
            return Plan(objection="its mask needs a gradient")
        if (guards := _held(queries, high=mask.open_up_to)) is not None:
            return Plan(Form.UNMASKED, provided=guards)
        if (guards := _held(queries, high=mask.causal_up_to)) is not None:
            return Plan(Form.CAUSAL, provided=guards)
        flex = self._flex(site, mask)
        is_nvidias = site.back_end is not UNCHOSEN and target_of(site.device).vendor == "nvidia"
        takes_both = site.back_end is CPU or (is_nvidias and self._trusts(Form.CAUSAL_AND_MASKED, site))
        is_causal_too = mask.ahead <= 0 and site.blind_row is BlindRow.ZEROS and not site.given["is_causal"]
        if flex.objection and takes_both and is_causal_too:
            return Plan(Form.CAUSAL_AND_MASKED)
        return flex

    def _flex(self, site: LongAttention, mask: Mask) -> Plan:
        objection = _against_flex(site, mask) or self._against_running_flex(site)
        if objection := objection or (None if self._is_forced else self._against_the_speed_of_flex(site, mask)):
            return Plan(objection=objection)
        *_, queries, keys = site.scores
        if (fits := _held(math.prod(shape(site.stored_bias)[:2]) * queries * keys, high=2**31 - 1)) is None:
            return Plan(objection="its mask may have 2**31 elements, and flex attention indexes it in 32 bits")
        if self._is_forced:  # Inductor itself guards on whether there is a whole block
            lengths = _held(queries, low=BLOCK) if hint(queries) >= BLOCK else _held(queries, high=BLOCK - 1)
        else:
            lengths = _held_long_enough(mask, queries, keys)
        if lengths is None:
            return Plan(objection="its lengths are dynamic, and cannot be held to those that suit flex attention")
        return Plan(Form.FLEX, provided=(*fits, *lengths))

    def _against_running_flex(self, site: LongAttention) -> str | None:
        if self._keeps_back_ends:
            return "sdpa_kernel has chosen its back end, so flex attention does not skip its hidden blocks"
        if self._codegen == "none":
            return None if self._is_forced else "flex attention skips hidden blocks only when Inductor compiles it"
        if target_of(site.device).vendor not in ("nvidia", "amd"):
            return "flex attention, which would skip its hidden blocks, is used only on NVIDIA's and AMD's GPUs"
        if not all(16 <= width <= 256 for width in _widths(site)):
            return "flex attention has no kernel for its head size"
        return None

    def _against_the_speed_of_flex(self, site: LongAttention, mask: Mask) -> str | None:
        *_, queries, keys = map(hint, site.scores)
        if not self._trusts(Form.FLEX, site):
            return "flex attention has not been timed against the vendor's attention on this GPU"
        if example(site.given["query"]).element_size() != 2 or not set(_widths(site)) <= set(_FAST_WIDTHS):
            return "flex attention is known to be faster only in 16 bits, with heads of 64 or 128"
        if queries < _SHORTEST or count(site.scores) < _FEWEST_SCORES:
            return "it is too small for skipping blocks to pay"
        if _visited(mask, queries, keys) > _MOST_VISITED:
            return "its mask may hide too little for skipping blocks to pay"
        is_ragged = not _are_constant(*site.scores[-2:]) or queries % BLOCK or keys % BLOCK
        if is_ragged and _visited(mask, queries, keys) > _MOST_VISITED_IF_RAGGED:
            return f"flex attention is slow unless its lengths are constant multiples of {BLOCK}"
        return None

    def _takes_any_layout(self, call: Node) -> bool:
        """At no loss of speed, as far as is known without a trial."""
        return self._is_forced or has_rival_timings(example(source(call)).device)

    def _trusts(self, form: Form, site: LongAttention) -> bool:
        return has_rival_timings(site.device) if self._trusted is None else form in self._trusted

    def _against_groups(self, site: LongAttention, form: Form) -> str | None:
        if not isinstance(site.grouping, Grouping):
            return site.grouping
        is_known = site.back_end is CPU or target_of(site.device).vendor == "nvidia"
        if form is not Form.FLEX and not (site.back_end.takes_groups and is_known):
            return "its back end is not known to take grouped heads"
        # In these two backward kernels, one program works through all the heads of a group.
        groups = count(site.scores[:2]) // hint(site.grouping.key.group)
        if form is Form.FLEX:
            is_enough = groups * hint(site.scores[-1]) // BLOCK >= _FEWEST_PROGRAMS
        else:
            is_enough = site.back_end is not CPU or groups >= torch.get_num_threads()
        if site.backwards and not is_enough and not self._is_forced:
            return "with so few key heads, a grouped backward would leave the device idle"
        return None


def _against_flex(site: LongAttention, mask: Mask) -> str | None:
    operands = [site.given[name] for name in ("query", "key", "value")]
    if not mask.is_plain:
        return "its mask may be a bias, which does more than hide keys"
    if site.back_end is UNCHOSEN or site.call.graph.owning_module is None:
        return "its back end is not chosen yet, and its mask is not provably causal"
    if site.given["dropout_p"] or site.given["is_causal"] or isinstance(site.given["scale"], Node):
        return "flex attention does not take its dropout, its is_causal or its scale"
    if site.blind_row is BlindRow.OTHER:
        return "a query may see nothing, and would then get what its finite mask leaves"
    if not _are_constant(*(shape(own)[axis] for own in operands for axis in (1, 3))):
        return "the number or the size of its heads is dynamic, and flex attention is compiled for one"
    return None


def _held_long_enough(mask: Mask, queries: Size, keys: Size) -> Guards | None:
    """The longer a sequence that attends to itself, the less of it a band covers."""
    if not same(queries, keys):
        return () if _are_constant(queries, keys) else None
    shortest = _SHORTEST
    while shortest < hint(queries) and _visited(mask, shortest, shortest) > _MOST_VISITED_IF_RAGGED:
        shortest *= 2
    return _held(queries, low=min(shortest, hint(queries)))


def _held(size: Size, low: float = -math.inf, high: float = math.inf) -> Guards | None:
    """What keeps a size between two bounds. None if it is outside them, or cannot be guarded."""
    if not low <= hint(size) <= high:
        return None
    bounds = [size >= int(low)] if low > -math.inf else []
    bounds += [size <= int(high)] if high < math.inf else []
    unproved = tuple(bound for bound in bounds if not statically_known_true(bound))
    return unproved if not unproved or can_guard_on(size) else None


def _visited(mask: Mask, queries: int, keys: int) -> float:
    """The largest share of the blocks that can hold a visible key."""
    rows, columns, far = math.ceil(queries / BLOCK), math.ceil(keys / BLOCK), queries + keys
    behind, ahead = (math.ceil(min(max(reach, -far), far) / BLOCK) for reach in (mask.behind, mask.ahead))
    return sum(max(min(row + ahead + 1, columns) - max(row - behind, 0), 0) for row in range(rows)) / (rows * columns)


def _widths(site: LongAttention) -> list[int]:
    return [hint(shape(site.given[name])[-1]) for name in ("query", "value")]


def _are_constant(*sizes: Size) -> bool:
    return all(same(size, hint(size)) for size in sizes)
