"""Which tensors of the forward pass a gradient's chain reads. It computes all that lies between them again."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from torch.fx import Node

from fusewright.common.sizes import count
from fusewright.passes.gradients.steps import has_one_lane, operands_of, plain, share_rows, step_at
from fusewright.passes.graph import kinds
from fusewright.passes.graph.values import aten, dtype, op_of, shape, source
from fusewright.passes.rewriting.neighbours import is_computed_inline


class Origins:
    """A value's origin is the one tensor over the same rows that it is a function of, or else the value itself."""

    def __init__(self, forward: Collection[Node], backward: Collection[Node]) -> None:
        self._origins: dict[Node, Node] = {}
        for node in (node for node in forward if step_at(node) is not None):
            found = self._behind(node)
            if len(found) == 1 and (has_one_lane(node) or _are_no_dearer(found, node)):
                self._origins[node] = found.pop()
        read = (node for node in forward if any(user in backward for user in kinds.readers(node)))
        self._needed = {_viewed(self[plain(node)]) for node in read}

    def __getitem__(self, node: Node) -> Node:
        return self._origins.get(node, node)

    def to_save(self, wanted: Collection[Node]) -> tuple[set[Node], set[Node]]:
        """The tensors to read, and those to compute again although they have several origins.

        A gated sum is one such, if its branch is read anyway.
        """
        saved, opened = {self[node] for node in wanted if not has_one_lane(node)}, set[Node]()
        for node in sorted(saved, reverse=True):
            inner = source(node) if isinstance(step_at(node), Node) and self[source(node)] is source(node) else node
            behind = self._behind(inner) if step_at(inner) is not None else set()
            if behind & saved and _are_no_dearer(behind - saved, node):
                saved, opened = saved - {node} | behind, opened | {node, inner}
        return saved, opened

    def is_too_dear(self, node: Node) -> bool:
        """To save. Stock saves less for a dropout's mask, a gathered table, a repeat, or a copy of what it needs."""
        whole = _viewed(node)
        if whole.op != "call_function" or op_of(whole) is aten.cat or count(shape(whole)) < count(shape(node)):
            return False
        if step_at(whole) is None:
            return kinds.is_fusible(whole) or getattr(whole.target, "namespace", None) == "prims"
        is_a_repeat = all(count(shape(_viewed(own))) < count(shape(whole)) for own in operands_of(whole))
        is_needless = whole is not node and self._needed.issuperset(map(_viewed, self._behind(whole)))
        return (is_a_repeat or is_needless) and is_computed_inline(whole)

    def _behind(self, node: Node) -> set[Node]:
        origins = (self[own] for own in operands_of(node) if share_rows(own, node))
        return {own for own in origins if not has_one_lane(own)}


def stale(forward: Collection[Node]) -> set[Node]:
    """What the forward pass overwrites, and all that the backward pass might compute again from that."""
    found = {_viewed(source(node)) for node in forward if op_of(node) is aten.copy_}
    for node in forward:
        if not found.isdisjoint(node.all_input_nodes) and kinds.is_fusible(node):
            found.add(node)
    return found


def _are_no_dearer(others: Iterable[Node], node: Node) -> bool:
    """In a tie, stock saves the node if it is in memory anyway. The caller may then overwrite the others."""
    return _bytes(others) < _bytes([node]) + is_computed_inline(node)


def _viewed(node: Node) -> Node:
    while kinds.is_view(node):
        node = source(node)
    return node


def _bytes(nodes: Iterable[Node]) -> int:
    return sum(count(shape(node)) * dtype(node).itemsize for node in nodes)
