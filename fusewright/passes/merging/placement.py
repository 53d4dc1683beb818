"""Finds where a chain's result goes next: through pointwise ops, and into a cat or a slice."""

from __future__ import annotations

import heapq
from collections.abc import Collection
from typing import Any

from torch.fx import Node

from fusewright.common.sizes import count, same_shape
from fusewright.ops.stages.cat import Cat
from fusewright.ops.stages.pointwise import ROUNDINGS
from fusewright.ops.stages.store import Cut
from fusewright.passes.algebra.arithmetic import holds, is_float
from fusewright.passes.graph import kinds
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import argument, aten, dtype, example, is_tensor, op_of, shape, source
from fusewright.passes.merging import pointwise
from fusewright.passes.merging.joins import earlier, final_readers, is_an_idle_copy
from fusewright.passes.sites.match import Draft, Output

_REACH = 48  # nodes after a site


def end_of_pointwise(root: Node, owned: Collection[Node], facts: GraphFacts, is_free: bool = False) -> Node | None:
    """The last node that all uses of the root lead to, if Inductor would then have written it to memory.

    After a matmul the work `is_free`, since its result is written either way.
    """
    pending, seen, end = [(facts.position[root], root)], {root}, None
    while pending and len(seen) < _REACH:
        _, node = heapq.heappop(pending)
        is_mask = is_tensor(node) and not is_float(node) and kinds.is_pointwise(node)
        if node is not root and earlier(node) is None:
            if node in owned or not (is_mask or pointwise.is_readable(node)):
                break
            if count(shape(node)) != count(shape(root)):
                break
            end = end if pending or is_mask else node
        elif not pending and end is None and node is not root:
            end = node if _widens(node) or (_reorders(node) and node not in owned) else None
        for reader in kinds.readers(node):
            if reader not in seen:
                seen.add(reader)
                heapq.heappush(pending, (facts.position[reader], reader))
    if end is None or (is_free and earlier(end) is None):
        return end
    readers = list(final_readers(end))
    return end if not any(map(kinds.is_fusible, readers)) or destination_of(end) else None


def _widens(node: Node) -> bool:
    return op_of(node) in kinds.CASTS and dtype(node) in ROUNDINGS and not holds(dtype(source(node)), dtype(node))


def _reorders(node: Node) -> bool:
    """As when a rotated gradient's heads are put back beside each other."""
    return op_of(node) is aten.clone and not is_an_idle_copy(node)


def destination_of(root: Node) -> Node | None:
    """The cat, scatter or write in place that is its only use."""
    readers = list(final_readers(root))
    is_copied = len(readers) == 1 and op_of(readers[0]) in (aten.cat, aten.copy_, *kinds.SCATTERS)
    return readers[0] if is_copied and is_float(readers[0]) else None


def cat_at(node: Any) -> Draft | None:
    """The cat as a chain, which copies each part until that part's producer joins it."""
    if not isinstance(node, Node) or node.target is not aten.cat.default or not is_float(node):
        return None
    parts, rank = tuple(source(node)), len(shape(node))
    if len(parts) < 2 or not all(
        is_float(part) and count(shape(part)) and holds(dtype(node), dtype(part)) for part in parts
    ):
        return None
    cat = Cat(parts, argument(node, 1, "dim", 0) % rank - rank)
    return Draft([Output(cat, [node])], shape(node), inside=frozenset({node}))


def write_at(node: Node) -> Draft | None:
    """A scatter, or the copy that ends a graph which writes to its input, as a chain that only stores."""
    into: Any = node.args[0]
    value: Any = node.args[1]
    root, inside, cuts = node, {node}, []
    if op_of(node) is aten.copy_:
        if into.op != "placeholder" or dtype(into) != dtype(value) or not same_shape(shape(into), shape(value)):
            return None
        root = value
    else:
        cuts = [cut_of(node, 2)]
        while len(readers := kinds.readers(root)) == 1 and _puts_back(outer := readers[0], root):
            root, into = outer, source(outer)
            inside.add(outer)
            cuts.insert(0, cut_of(outer, 2))
    if not is_float(value) or example(value).device != example(into).device:
        return None
    if not example(into).is_contiguous() or not example(root).is_contiguous():
        return None
    output = Output(value, [root], takes_dtype=False, into=into, cuts=tuple(cuts))
    return Draft([output], shape(value), inside=frozenset(inside))


def _puts_back(outer: Node, inner: Node) -> bool:
    """Whether one scatter returns a slice that another has changed to where it was taken from."""
    taken = source(inner)
    if op_of(outer) not in kinds.SCATTERS or outer.args[1] is not inner:
        return False
    cuts_alike = op_of(taken) is (aten.slice if op_of(outer) is aten.slice_scatter else aten.select)
    return cuts_alike and source(taken) is source(outer) and cut_of(taken, 1) == cut_of(outer, 2)


def cut_of(node: Node, first: int) -> Cut:
    if op_of(node) in (aten.select, aten.select_scatter):
        return argument(node, first, "dim"), argument(node, first + 1, "index")
    defaults = {"dim": 0, "start": None, "end": None, "step": 1}
    return tuple(argument(node, first + place, name, usual) for place, (name, usual) in enumerate(defaults.items()))
