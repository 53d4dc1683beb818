"""Puts a layer's weight gradient before its input gradient, where a backward chain reads that.

Autograd has them the other way round, so the layer's saved input is still in memory when its gradient is allocated.
Inductor's search for a better order often finds this one for its own kernels, and misses it around ours.
"""

from __future__ import annotations

from collections.abc import Iterator

from torch.fx import Node

from fusewright.passes.graph import kinds, lifetimes
from fusewright.passes.graph.values import aten, op_of, source


def weights_first(chain: Node) -> None:
    """Both products are in memory by the chain either way, so no peak grows."""
    for product in (own for own in map(lifetimes.base_of, chain.all_input_nodes) if op_of(own) is aten.mm):
        for other in sorted(set(lifetimes.readers(lifetimes.base_of(source(product))))):
            if op_of(other) is aten.mm and product < other < chain:
                needed = sorted(set(_later_inputs(other, product)))
                if all(kinds.is_view(node) or kinds.is_size(node) for node in needed):
                    for node in (*needed, other):
                        product.prepend(node)


def _later_inputs(node: Node, place: Node) -> Iterator[Node]:
    for own in node.all_input_nodes:
        if own >= place:
            yield own
            if kinds.is_view(own) or kinds.is_size(own):
                yield from _later_inputs(own, place)
