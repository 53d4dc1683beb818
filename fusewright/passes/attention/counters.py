"""A static cache counts its tokens in each layer. Inductor would give each count a launch, and this makes them one."""

from __future__ import annotations

import collections
import operator
from typing import Any

from torch.fx import Graph, Node

from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import aten, dtype, evaluate, example, shape, source


def advance_together(graph: Graph, facts: GraphFacts) -> None:
    groups = collections.defaultdict[Any, list[Node]](list)
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        if _only_advances(write):
            groups[example(write).device, dtype(write), write.args[1].args[1]].append(write)
    with facts.examples.tracing():
        for (*_, step), writes in groups.items():
            if len(writes) > 1:
                _replace(graph, writes, step)


def _only_advances(write: Node) -> bool:
    """`counter.copy_(counter + n)`, where nothing else reads the sum or writes to the counter."""
    counter, total = source(write), write.args[1]
    if not isinstance(total, Node) or total.target is not aten.add.Tensor or total.kwargs or len(total.users) > 1:
        return False
    is_a_count = counter.op == "placeholder" and not shape(counter) and not dtype(counter).is_floating_point
    return is_a_count and source(total) is counter and type(total.args[1]) is int and dtype(total) == dtype(counter)


def _replace(graph: Graph, writes: list[Node], step: int) -> None:
    def added(target: Any, *args: Any) -> Node:
        node = graph.call_function(target, args)
        node.meta["val"] = evaluate(node)
        return node

    with graph.inserting_before(min(writes)):
        totals = added(aten._foreach_add.Scalar, list(map(source, writes)), step)
        for place, write in enumerate(writes):
            old: Any = write.args[1]
            write.update_arg(1, added(operator.getitem, totals, place))
            graph.erase_node(old)
