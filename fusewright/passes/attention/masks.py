"""What can be proved of a mask from the nodes that make it, for every input and every size."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch.fx import Node

from fusewright.common.sizes import Size
from fusewright.passes.attention.elements import Element, Elements
from fusewright.passes.attention.inequalities import ZERO, Linear, Region, within
from fusewright.passes.attention.unknowns import TooHardError
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import dtype

HIDES = -65504.0  # a bias of at most this; torch turns False into it for cuDNN


@dataclasses.dataclass(frozen=True)
class Mask:
    """Query `i` and key `j` both count from 0. The defaults claim nothing."""

    is_plain: bool = False  # each element is 0, or hides its key
    fills: frozenset[float] = frozenset()  # those that hide
    ahead: float = math.inf  # a visible key has `j - i` at most this
    behind: float = math.inf  # and `i - j` at most this
    open_up_to: float = 0  # with at most so many queries, every element is 0
    causal_up_to: float = 0  # or is 0 where `j <= i`, and hides its key elsewhere
    rows_see: bool = False  # each query has an element that is 0


def proved(mask: Node, scores: Sequence[Size], facts: GraphFacts) -> Mask:
    try:
        return _proved(mask, scores, Elements(facts))
    except (TooHardError, RecursionError):
        return Mask()


def _proved(mask: Node, scores: Sequence[Size], elements: Elements) -> Mask:
    unknowns = elements.unknowns
    sizes, index = list(map(unknowns.size, scores)), [unknowns.fresh() for _ in scores]
    (*outer, i, j), (*_, queries, keys) = index, sizes
    rows = tuple(side for pair in zip(index[:-1], sizes[:-1], strict=True) for side in within(*pair))

    def biases(key: Linear, region: Region) -> list[tuple[Region, Element]]:
        cases = elements.at(mask, [*outer, i, key], region)
        return [(part, (0 if own else -math.inf) if dtype(mask) == torch.bool else own) for part, own in cases]

    def least(form: Linear, regions: Sequence[Region]) -> float:
        return min((unknowns.least(form, region) for region in regions), default=math.inf)

    def always_sees(key: Linear) -> bool:
        exists = not unknowns.is_possible((*rows, keys - 1), key - keys)
        return exists and all(bias == 0 for _, bias in biases(key, (*rows, *within(key, keys))))

    cases = biases(j, (*rows, *within(j, keys)))
    fills = frozenset(bias for _, bias in cases if isinstance(bias, int | float) and bias <= HIDES)
    visible = [region for region, bias in cases if bias not in fills]
    biased = [region for region, bias in cases if bias != 0]
    not_causal = [(*region, j - i - 1) for region in visible] + [(*region, i - j) for region in biased]
    return Mask(
        is_plain=all(bias == 0 or bias in fills for _, bias in cases),
        fills=fills,
        ahead=-least(i - j, visible),
        behind=-least(j - i, visible),
        open_up_to=least(queries, biased) - 1,
        causal_up_to=least(queries, not_causal) - 1,
        rows_see=always_sees(i) or always_sees(ZERO),
    )
