"""Adds nodes to a graph, each with its example and with the origin of a node that it stands for."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx

from fusewright.common import private_torch
from fusewright.common.sizes import hint, same
from fusewright.passes.graph import kinds
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import Expr, Value, aten, evaluate, example, shape
from fusewright.passes.rewriting.region import same_layout
from fusewright.passes.rewriting.rewrite import PROVENANCE


class Builder:
    def __init__(self, graph: Graph, facts: GraphFacts) -> None:
        self.graph, self.facts = graph, facts
        self._successors: dict[Node, Node] = {}
        self._place = facts.nodes[-1]
        self._origin: dict[str, Any] = {}
        self._sizes: dict[Any, Node] = {}
        for node in facts.nodes:
            if isinstance(size := example(node), torch.SymInt):
                self._sizes.setdefault(size.node.expr, node)

    @contextlib.contextmanager
    def before(self, place: Node, like: Node | None = None) -> Iterator[None]:
        outer, meta = (self._origin, self._place), (like or place).meta
        self._origin, self._place = {name: meta[name] for name in (*PROVENANCE, "seq_nr") if name in meta}, place
        with self.graph.inserting_before(place):
            yield
        self._origin, self._place = outer

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        node = self.call_giving(None, target, *args, **kwargs)
        node.meta["val"] = evaluate(node)
        return node

    def call_giving(self, value: Any, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        node = self.graph.call_function(target, args, kwargs)
        node.meta = self._origin | {"val": value}
        return node

    def planned(self, value: Value) -> Node:
        """Adds the nodes of a planned call, and of those that it reads."""
        if not isinstance(value, Expr):
            return self._successors.get(value, value)  # it may be an earlier site's result
        inner = self.planned(value.args[0])
        return self.call(value.target, inner, *(self._argument(own, inner) for own in value.args[1:]), **value.kwargs)

    def _argument(self, given: Any, first: Node) -> Any:
        if isinstance(given, list):
            return [self.planned(n) if isinstance(n, Expr) else self.size(n, first) for n in given]
        return self.planned(given) if isinstance(given, Expr) else given

    def size(self, size: Any, of: Node) -> Node | int:
        """A size that the graph computes already, or that a tensor has. Any other is left to a reshape to infer."""
        if same(size, hint(size)):
            return hint(size)
        if (known := self._sizes.get(size.node.expr)) and known < self._place:
            return known
        axes = [axis for axis, own in enumerate(shape(of)) if same(own, size)]
        return self.call(aten.sym_size.int, of, axes[0]) if axes else -1

    def _dense(self, node: Node, like: torch.Tensor) -> Node:
        """A copy whose axes lie in memory as another tensor's do."""
        order = sorted(range(like.ndim), key=lambda axis: -hint(like.stride(axis)))
        if order == sorted(order):
            return self.call(aten.clone.default, node, memory_format=torch.contiguous_format)
        permuted = self.call(aten.permute.default, node, order)
        copy = self.call(aten.clone.default, permuted, memory_format=torch.contiguous_format)
        return self.call(aten.permute.default, copy, [order.index(axis) for axis in range(like.ndim)])

    def replace(self, old: Node, new: Node) -> None:
        """Later views and the caller may rely on the old strides."""
        self._successors[old] = new if same_layout(example(new), example(old)) else self._dense(new, example(old))
        old.replace_all_uses_with(self._successors[old])

    def erase_if_dead(self, nodes: Iterable[Node], taken_as_pure: Collection[Node] = ()) -> None:
        """And so whatever only they needed."""
        pending = list(nodes)
        while pending:
            node = pending.pop()
            is_pure = node in taken_as_pure or (node.op == "call_function" and not kinds.has_effect(node))
            if is_pure and not node.users and not node._erased:
                pending += node.all_input_nodes
                self.graph.erase_node(node)

    def traced(self, function: Callable[..., Any], *operands: Node) -> Any:
        """The nodes of a function's results, as Inductor would have traced them."""
        decompositions = private_torch.inductor_decompositions()
        traced = make_fx(function, decompositions)(*example(operands)).graph
        traced.eliminate_dead_code()
        copies = dict(zip(traced.find_nodes(op="placeholder"), operands, strict=True))
        for node in traced.nodes:
            if node.op == "call_function":
                args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
                copies[node] = self.call_giving(example(node), node.target, *args, **kwargs)
        return torch.fx.map_arg(traced.output_node().args[0], copies.__getitem__)
