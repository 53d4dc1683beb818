"""Carries out the plans for attention of many query tokens."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, Node

from fusewright.common import private_torch
from fusewright.common.sizes import hint, same
from fusewright.passes.attention.flex import Flex
from fusewright.passes.attention.many_queries import Form, Grouping, LongAttention, Plan, output
from fusewright.passes.attention.repeats import Repeat
from fusewright.passes.graph import kinds
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import aten, evaluate, example, op_of, with_arguments
from fusewright.passes.rewriting.building import Builder

_MASKS = dict.fromkeys(["attn_mask", "attn_bias"])
_CHANGES: dict[Form, dict[str, Any]] = {
    Form.AS_IT_IS: {},
    Form.UNMASKED: _MASKS,
    Form.CAUSAL: _MASKS | {"is_causal": True},
    Form.CAUSAL_AND_MASKED: {"is_causal": True},
}


class Rewirer:
    def __init__(self, graph: Graph, facts: GraphFacts) -> None:
        self._builder = Builder(graph, facts)
        self._flex = Flex(self._builder)
        self._perhaps_dead: list[Node] = []
        self._replaced: set[Node] = set()  # a backward is tagged as random even with no dropout

    def apply(self, site: LongAttention, plan: Plan) -> tuple[list[Node], list[Node]]:
        """Returns the main nodes of what was there, and of what is there now."""
        old = [site.call, *site.backwards]
        key, value = (self._builder.planned(site.given[name]) for name in ("key", "value"))
        self._perhaps_dead += [node for call in old for node in (*call.all_input_nodes, *call.users, call)]
        grouping = site.grouping if plan.groups_heads and isinstance(site.grouping, Grouping) else None
        if grouping:
            key, value = (self._unrepeated(own, site.call) for own in (grouping.key, grouping.value))
        gradients = [[output(call, place) for place in range(3)] for call in site.backwards]
        if plan.form is Form.FLEX:
            new = self._flex.replace(site, key, value)
            self._replaced.update(old)
        else:
            new = [_changed(call, key=key, value=value, **_CHANGES[plan.form]) for call in old]
            _evaluate_again(site.backwards)
        for place, call, own in zip(old[1:], new[1:], gradients, strict=True):
            for gradient in filter(None, own):
                self._take_gradient(gradient, call, place, grouping)
        return [*old, *(grouping.nodes if grouping else ())], new

    def erase_what_died(self) -> None:
        self._builder.erase_if_dead(self._perhaps_dead, self._replaced)

    def _unrepeated(self, repeat: Repeat, call: Node) -> Node:
        with self._builder.before(call, like=repeat.steps[-1]):
            node = self._builder.planned(repeat.unrepeated())
            own = example(node)
            if same(own.stride(-1), 1) and hint(own.untyped_storage().nbytes()) == hint(own.numel()) * own.itemsize:
                return node
            # The repeat made it aligned. And saved for the backward, a slice would keep all of its tensor alive.
            return self._builder.call(aten.clone.default, node, memory_format=torch.contiguous_format)

    def _take_gradient(self, gradient: Node, call: Node, place: Node, grouping: Grouping | None) -> None:
        total = grouping.sums.get(gradient) if grouping else None
        if total is None and call is place:
            return
        old = total.steps[-1] if total else gradient
        with self._builder.before(old):
            new = self._builder.call(operator.getitem, call, gradient.args[1])
            new = self._builder.planned(total.of(new)) if total else new
            if views := _views_before_copies(old):
                old.replace_all_uses_with(new)
                _evaluate_again(views)
            else:
                self._builder.replace(old, new)
        self._perhaps_dead.append(old)


def _changed(call: Node, **changes: Any) -> Node:
    """The same node, so that it keeps its place among the random draws and its tags for the partitioner."""
    changed = with_arguments(call, **changes)
    call.args, call.kwargs = changed.args, changed.kwargs
    return call


def _views_before_copies(node: Node) -> list[Node]:
    """The views of a node, if they all end in contiguous copies. Then nothing depends on its strides."""
    found = [node]
    for view in found:
        for user in view.users:
            if op_of(user) in kinds.PERMUTES | {aten.squeeze}:
                found.append(user)
            elif op_of(user) is not aten.clone or user.kwargs.get("memory_format") != torch.contiguous_format:
                return []
    return found[1:]


def _evaluate_again(nodes: Iterable[Node]) -> None:
    for node in nodes:
        with private_torch.without_autocast():
            node.meta["val"] = evaluate(node)
        node.meta.pop("tensor_meta", None)
