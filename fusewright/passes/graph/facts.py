"""What is known of a graph as a whole: the order of its nodes, and which of them are equal. No pass changes it."""

from __future__ import annotations

import collections
import functools
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch.fx import Graph, Node

from fusewright.passes.graph import kinds, memo
from fusewright.passes.graph.examples import Examples
from fusewright.passes.graph.values import Expr, aten, op_of, prims
from fusewright.passes.graph.weights import weights_among
from fusewright.passes.graph.writes import Writes

_OTHER_PURE_OPS = {prims.iota, aten.arange, aten.sym_size}


class GraphFacts:
    def __init__(self, graph: Graph) -> None:
        self.nodes: list[Node] = list(graph.nodes)
        self.position = {node: position for position, node in enumerate(self.nodes)}
        self.examples = Examples(self.nodes)
        self._sizes = {node: size for node in self.nodes if type(size := node.meta.get("val")) is torch.SymInt}
        self._by_op = collections.defaultdict[Any, list[Node]](list)
        for node in self.nodes:
            self._by_op[op_of(node)].append(node)
        self._canonical: dict[Node, Node] = {}
        with memo.remembering():
            self.writes = Writes(self.position)
            self._find_repeats()

    @functools.cached_property
    def weights(self) -> set[Node]:
        return weights_among(self.nodes)

    @property
    def ops(self) -> Iterable[Any]:
        return self._by_op.keys()

    def calls(self, ops: Iterable[Any]) -> list[Node]:
        """The nodes of these ops, in the graph's order."""
        return sorted([node for op in ops for node in self._by_op.get(op, ())], key=self.position.__getitem__)

    def canonical(self, node: Node) -> Node:
        """The first node that computes the same value. Inference graphs repeat their views and casts."""
        return self._canonical.get(node, node)

    def key(self, value: Any) -> Hashable:
        """Equal for values that are computed alike, planned or not."""
        if type(value) is int:
            return value
        if isinstance(value, Node):
            return self._sizes[value].node.expr if value in self._sizes else self._canonical.get(value, value)
        if isinstance(value, Expr):
            return self._call_key(value)
        if isinstance(value, (list, tuple)):
            return tuple([self.key(item) for item in value])
        return value.node.expr if isinstance(value, torch.SymInt) else repr(value)

    def _find_repeats(self) -> None:
        """Most nodes are the only one of their op on their first argument, and need no closer look."""
        firsts: dict[Hashable, Node] = {}
        seen: dict[Hashable, Node] = {}
        for node in (node for node in self.nodes if node.op == "call_function"):
            if self.writes.is_one(node):
                firsts, seen = {}, {}
            elif (first := firsts.setdefault((id(node.target), self.key(node.args[:1])), node)) is not node:
                for own in filter(self._equals_its_repeats, (first, node)):
                    self._canonical[own] = self._canonical.get(own) or seen.setdefault(self._call_key(own), own)

    def _equals_its_repeats(self, node: Node) -> bool:
        is_pure = kinds.is_fusible(node) or op_of(node) in _OTHER_PURE_OPS
        return is_pure and (kinds.is_view(node) or not self.writes.touch(node))

    def _call_key(self, value: Node | Expr) -> Hashable:
        return value.target, *value.kwargs, *[self.key(item) for item in (*value.args, *value.kwargs.values())]
