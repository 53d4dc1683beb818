"""Finds the casts that end a quantisation, and makes one site of those that repeat each other."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import torch
from torch.fx import Node

from fusewright.ops.stages.float8 import Float8
from fusewright.passes.graph import kinds
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import dtype, example, is_tensor, source
from fusewright.passes.quantize import float8, int8
from fusewright.passes.quantize.quantizers import Quantized
from fusewright.passes.rewriting.region import DeclinedError
from fusewright.passes.sites.family import Family, Precedence
from fusewright.passes.sites.match import Match, NearMiss, guarded

# Each raises `DeclinedError` for a quantisation of another kind.
_READERS: dict[torch.dtype, Callable[[Node, GraphFacts], Quantized | None]] = {
    torch.int8: int8.read,
    **dict.fromkeys(Float8.dtypes, float8.read),
}


def recognise(facts: GraphFacts) -> list[Match | NearMiss]:
    found: list[Match | NearMiss] = []
    firsts: dict[Hashable, Quantized] = {}
    replaced: set[Node] = set()  # of the quantisers that share a statistic, the first supplies it
    for node in filter(_is_cast_to_a_format, facts.calls(kinds.CASTS)):
        match = guarded(Quantized.family, node, _reading, node, facts)
        if not isinstance(match, Quantized):
            found += [match] if match and facts.canonical(node) is node else []
            continue
        match.scales = {scale: how for scale, how in match.scales.items() if scale not in replaced}
        replaced.update(match.scales)
        first = firsts.setdefault((facts.canonical(node), match.kind), match)
        if first is match:
            found.append(match)
        else:
            first.repeats.append(node)
            first.scales |= match.scales
            first.inside |= match.inside
    return found


FAMILY = Family(Quantized.family, recognise, Precedence.QUANTISATION)


def _is_cast_to_a_format(node: Node) -> bool:
    is_cast = is_tensor(node) and dtype(node) in _READERS
    return is_cast and example(node).device == example(source(node)).device


def _reading(root: Node, facts: GraphFacts) -> Quantized | NearMiss | None:
    try:
        return _READERS[dtype(root)](root, facts)
    except DeclinedError as error:
        return NearMiss(Quantized.family, root, str(error))
