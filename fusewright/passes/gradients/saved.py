"""Which tensors of the forward pass a gradient's chain reads. It computes all that lies between them again."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from torch.fx import Node

from fusewright.common.sizes import count
from fusewright.passes.gradients.steps import has_one_lane, operands_of, share_rows, step_at
from fusewright.passes.graph import kinds
from fusewright.passes.graph.values import aten, dtype, op_of, shape, source


class Origins:
    """A value's origin is the one tensor over the same rows that it is a function of, or else the value itself."""

    def __init__(self, forward: Iterable[Node]) -> None:
        self._origins: dict[Node, Node] = {}
        for node in (node for node in forward if step_at(node) is not None):
            found = self._behind(node)
            if len(found) == 1 and (has_one_lane(node) or _bytes(found) <= _bytes([node])):
                self._origins[node] = found.pop()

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
            if behind & saved and _bytes(behind - saved) <= _bytes([node]):
                saved, opened = saved - {node} | behind, opened | {node, inner}
        return saved, opened

    def _behind(self, node: Node) -> set[Node]:
        origins = (self[own] for own in operands_of(node) if share_rows(own, node))
        return {own for own in origins if not has_one_lane(own)}


def is_too_dear(node: Node) -> bool:
    """To save: for a dropout's mask or a gathered table, stock saves a fraction of its bytes."""
    whole = node
    while kinds.is_view(whole):
        whole = source(whole)
    if whole.op != "call_function" or step_at(whole) is not None or op_of(whole) is aten.cat:
        return False
    is_cheap = kinds.is_fusible(whole) or getattr(whole.target, "namespace", None) == "prims"
    return is_cheap and count(shape(whole)) >= count(shape(node))


def _bytes(nodes: Iterable[Node]) -> int:
    return sum(count(shape(node)) * dtype(node).itemsize for node in nodes)
