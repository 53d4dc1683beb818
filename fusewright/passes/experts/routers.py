"""Reads a router op for op: the work on its logits, the top k, and the weights that are made of the chosen scores."""

from __future__ import annotations

import dataclasses
import functools
import heapq
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from fusewright.common.sizes import hint, same_shape
from fusewright.ops.chains.chain import in_order, leaves_of
from fusewright.ops.stages.experts.routing import RowMax, Taken, TopK
from fusewright.ops.stages.pointwise import ROUNDINGS, Pointwise
from fusewright.ops.stages.softmax import Softmax
from fusewright.ops.stages.stage import Operand, Stage
from fusewright.ops.stages.sums import RowSum
from fusewright.passes.algebra.arithmetic import holds, is_float
from fusewright.passes.algebra.lanes import symbols
from fusewright.passes.attention.readings import is_cast
from fusewright.passes.experts import groups
from fusewright.passes.experts.groups import is_along_lanes
from fusewright.passes.experts.indices import INDICES, flattened, result_of
from fusewright.passes.graph import kinds, memo
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import argument, aten, dtype, example, is_tensor, op_of, shape, source
from fusewright.passes.merging import pointwise
from fusewright.passes.sites.match import Draft, Match, Output

_REACH = 48  # nodes on either side of the choice


class _Step(NamedTuple):
    stage: Operand  # its operands are nodes
    helpers: Collection[Node] = ()  # other nodes that it computes


@dataclasses.dataclass(eq=False)
class Router(Match):
    """The root is the `topk`, where the op stands."""

    family = "experts"
    grows = False

    steps: dict[Node, _Step]
    results: Sequence[Node]

    def claims(self, facts: GraphFacts) -> Collection[Node]:
        return [self.root, *self.steps, *(node for step in self.steps.values() for node in step.helpers)]

    def draft(self, facts: GraphFacts) -> Draft:
        @functools.cache
        def computed(x: Any) -> Operand:
            if isinstance(x, Stage):
                return x.with_operands(computed)
            return computed(self.steps[x].stage) if x in self.steps else x

        inside = frozenset(self.claims(facts))
        return Draft(
            [Output(computed(node), [node], takes_dtype=is_float(node)) for node in self.results],
            shape(self.results[0]),
            [self],
            symbols([shape(source(self.root))[-1], example(self.root.args[1])]),
            starts=sorted(inside),
            early=self.root,
            checked=inside.__contains__,
        )


def behind_the_choices(chosen: Node, facts: GraphFacts) -> Router | None:
    while (top := result_of(chosen, aten.topk, 1)) is None:  # another rank's experts may have been masked since
        earlier = [own for own in chosen.all_input_nodes if is_tensor(own) and shape(own) and dtype(own) in INDICES]
        if not earlier or not kinds.is_fusible(chosen):
            return None
        chosen = flattened(earlier[0])
    if not groups.takes_the_largest(top) or dtype(source(top)) not in ROUNDINGS:
        return None
    after = _after(top, chosen, facts)
    scores = [source(top), *(source(node) for node in after if op_of(node) is aten.gather)]
    steps = _before(scores, {top, *after}) | after
    inside = {*steps, *(node for step in steps.values() for node in step.helpers)}
    results = [node for node in after if not inside.issuperset(kinds.readers(node))]
    return Router(top, steps, sorted(results, key=is_float))


def _after(top: Node, chosen: Node, facts: GraphFacts) -> dict[Node, _Step]:
    """The choices, the scores that they pick, and what is computed from those alone."""
    scores, count = source(top), hint(example(top.args[1]))
    found = {chosen: _Step(TopK(scores, hint(shape(scores)[-1]), count, argument(top, 4, "sorted", True)))}
    for node in top.users:
        found |= {node: _Step(Taken(scores, chosen))} if result_of(node, aten.topk, 0) else {}
    for node in chosen.users:
        is_picked = (
            op_of(node) is aten.gather and is_along_lanes(node, [argument(node, 1, "dim")]) and source(node) < top
        )
        if is_picked and dtype(node) in ROUNDINGS and same_shape(shape(source(node)), shape(scores)):
            found[node] = _Step(Taken(source(node), chosen))
    pending = sorted((facts.position[user], user) for node in found if is_float(node) for user in node.users)
    while pending and len(found) < _REACH:
        _, node = heapq.heappop(pending)
        if node not in found and (step := _step_at(node)) and all(x in found for x in _inputs(step)):
            found[node] = step
            for user in node.users:
                heapq.heappush(pending, (facts.position[user], user))
    return found


def _before(scores: Sequence[Node], later: set[Node]) -> dict[Node, _Step]:
    """What the scores are computed from, back to a matmul or to a value that others need too."""
    found: dict[Node, _Step] = {}
    pending, inside = set(scores), set(later)
    while pending and len(found) < _REACH:
        pending.remove(node := max(pending))
        is_like_the_scores = any(same_shape(shape(node)[:-1], shape(own)[:-1]) for own in scores)
        step = _step_at(node) if inside.issuperset(kinds.readers(node)) else None
        if step and (is_like_the_scores or is_cast(node)):
            found[node] = step
            inside |= {node, *step.helpers}
            pending.update(_inputs(step))
    return found


def _inputs(step: _Step) -> list[Node]:
    return leaves_of(in_order([step.stage])) or [step.stage]


@memo.per_node
def _step_at(node: Node) -> _Step | None:
    """Each rounds as eager does, since a rounding can make two scores equal."""
    if not is_tensor(node) or dtype(node) not in ROUNDINGS or not shape(node):
        return None
    if is_cast(node) and holds(dtype(node), dtype(source(node))):
        return _Step(source(node))
    if pointwise.is_readable(node):
        return _Step(pointwise.stage_at(node, ()), pointwise.masks_of(node))
    if found := groups.masking_at(node):
        return _Step(*found)
    op = op_of(node)
    if op in (aten.sum, aten.amax) and argument(node, 2, "keepdim") and is_along_lanes(node, argument(node, 1, "dim")):
        stage: Stage = (RowSum if op is aten.sum else RowMax)(source(node))
    elif op in (aten.softmax, aten._softmax) and is_along_lanes(node, [argument(node, 1, "dim")]):
        stage = Softmax(source(node))
    else:
        return None
    is_exact = is_float(source(node)) and holds(dtype(node), dtype(source(node)))
    return _Step(Pointwise(ROUNDINGS[dtype(node)], (stage,))) if is_exact else None
