"""Builds the chain of one cluster."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from fusewright.common.sizes import hint, same_shape
from fusewright.ops.chains.chain import in_order, leaves_of
from fusewright.ops.stages.pointwise import Pointwise
from fusewright.ops.stages.stage import Operand, Stage
from fusewright.ops.stages.sums import MOST_SUMS, RowSum
from fusewright.passes.gradients.saved import Origins
from fusewright.passes.gradients.steps import (
    column_sum_at,
    has_one_lane,
    is_row,
    operands_of,
    plain,
    share_rows,
    step_at,
)
from fusewright.passes.gradients.turns import turn_before
from fusewright.passes.graph import kinds, lifetimes
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import dtype, example, nodes_in, op_of, shape
from fusewright.passes.rewriting.neighbours import is_computed_inline
from fusewright.passes.rope.rotations import Rotation
from fusewright.passes.sites.match import Draft, Output

_MOST_STAGES = 128


@dataclasses.dataclass
class Backward:
    """What the clusters of a graph share."""

    nodes: Collection[Node]  # all that depend on a tangent
    origins: Origins
    stale: set[Node]
    turns: Mapping[Node, Rotation]
    in_sites: set[Node] = dataclasses.field(default_factory=set)


class Drafter:
    def __init__(self, cluster: Sequence[Node], backward: Backward, facts: GraphFacts) -> None:
        self._backward, self._facts = backward, facts
        self._steps = dict.fromkeys(node for node in cluster if not column_sum_at(node))
        self._whole = [node for node in self._steps if not has_one_lane(node)]
        self._sums = {node: own for node in cluster if (own := column_sum_at(node)) and self._is_whole(own.x)}
        self._pinned: frozenset[Any] = frozenset()
        self._value = functools.cache(self._read)

    def draft(self) -> Draft | None:
        if not self._whole or len(self._steps) > _MOST_STAGES or not all(map(self._is_whole, self._whole)):
            return None
        operands = (own for node in self._with_earlier_steps() for own in operands_of(node))
        wanted = [own for own in operands if own not in self._backward.nodes and share_rows(own, self._whole[0])]
        self._saved, self._opened = self._backward.origins.to_save(wanted)
        outputs = self._outputs()
        stages = in_order(output.value for output in outputs)
        if not 0 < len(stages) <= _MOST_STAGES or not all(_has_lanes(own.x) for own in stages if type(own) is RowSum):
            return None
        leaves = leaves_of(stages)
        first_root, last_operand = min(output.roots[0] for output in outputs), max(nodes_in(leaves))
        return Draft(
            [self._over_a_gradient(outputs[0], leaves), *outputs[1:]],
            shape(self._whole[0]),
            pinned=self._pinned,
            early=max(first_root, last_operand.next),
            checked=lambda node: dtype(node) == torch.bool,
            has_early_output=first_root < last_operand,
            saved=frozenset(self._saved),
        )

    def _is_whole(self, node: Node) -> bool:
        return bool(self._whole) and same_shape(shape(node), shape(self._whole[0]))

    def _with_earlier_steps(self) -> list[Node]:
        found = list(self._steps)
        for node in found:
            found += [own for own in operands_of(node) if own not in found and self._is_taken_in(own)]
        return found

    def _is_taken_in(self, node: Node) -> bool:
        """As Inductor would take it in, such as a sum of gradients."""
        backward = self._backward
        is_free = node in backward.nodes and node not in backward.in_sites and node not in backward.turns
        is_pointwise = is_free and isinstance(step_at(node), Pointwise | Node)
        return is_pointwise and self._is_whole(node) and is_computed_inline(node)

    def _outputs(self) -> list[Output]:
        """If a program cannot hold all the sums, it leaves those of tensors that are written anyway."""
        needed, sums = list(filter(self._is_needed_elsewhere, self._steps)), dict(self._sums)
        holds_rows = any(isinstance(step_at(node), RowSum) for node in self._steps)
        for node, total in self._sums.items():
            if holds_rows and total.x in needed and len(sums) * hint(shape(total.x)[-1]) > MOST_SUMS:
                del sums[node]
        written = [Output(value, [node]) for node in needed if isinstance(value := self._value(node), Stage)]
        if not written or not all(has_one_lane(own.roots[0]) or _has_lanes(own.value) for own in written):
            return []
        totals = (Output(total.with_operands(self._value), [node]) for node, total in sums.items())
        return [*written, *(own for own in totals if _has_lanes(own.value))]

    def _over_a_gradient(self, output: Output, leaves: Sequence[Operand]) -> Output:
        """Inductor writes over a gradient that nothing else needs. Without that, the peak of memory would rise."""
        root = output.roots[0]
        may_be_narrowed = dtype(root).itemsize > 2 and any(op_of(user) in kinds.RESHAPES for user in root.users)
        if may_be_narrowed or not self._is_whole(root) or not example(root).is_contiguous():
            return output
        alike = (x for x in leaves if x in self._backward.nodes and self._is_whole(x) and dtype(x) == dtype(root))
        spare = (x for x in alike if example(x).is_contiguous() and not self._is_needed_elsewhere(x))
        return output._replace(into=next((x for x in spare if lifetimes.base_of(x).op == "call_function"), None))

    def _is_needed_elsewhere(self, node: Node) -> bool:
        def is_inside(reader: Node) -> bool:
            if reader in self._steps or reader in self._sums:
                return True
            passes_on = kinds.is_view(reader) or (is_row(reader) and plain(reader) is not reader) or _is_a_test(reader)
            return passes_on and all(map(is_inside, kinds.readers(reader)))

        return not all(map(is_inside, kinds.readers(node)))

    def _read(self, node: Node) -> Operand:
        if is_row(node) and plain(node) is not node:
            return self._value(plain(node))
        if node in self._steps or self._is_computed_again(node) or self._is_taken_in(node):
            return self._with_values(step_at(node))
        is_a_gradient = node in self._backward.nodes and self._is_whole(node)
        if is_a_gradient and (turn := turn_before(node, self._backward.turns, self._facts)):
            self._pinned |= turn[0].pinned
            return turn[1]
        return node

    def _with_values(self, step: Operand) -> Operand:
        if not isinstance(step, Stage):
            return self._value(step)
        new: dict[Stage, Stage] = {}
        for stage in in_order([step]):
            new[stage] = stage.with_operands(lambda x: new[x] if isinstance(x, Stage) else self._value(x))
        return new[step]

    def _is_computed_again(self, node: Node) -> bool:
        if node in self._backward.nodes:
            return False
        if not share_rows(node, self._whole[0]):  # such as `1 + scale`
            step = step_at(node)
            return isinstance(step, Pointwise) and len(in_order([step])) == len(operands_of(node)) == 1
        origin = self._backward.origins[node]
        return node in self._opened or (origin is not node and (origin in self._saved or origin in self._opened))


def _has_lanes(value: Operand) -> bool:
    """A row's one value may stand for all its lanes in a step, but not in a sum or a result."""
    on_the_way, pending = set(), [value]
    for own in pending:
        if isinstance(own, Stage) and not isinstance(own, RowSum) and own not in on_the_way:
            on_the_way.add(own)
            pending += own.reads
    return any(not isinstance(own, Stage) and shape(own) and not has_one_lane(own) for own in pending)


def _is_a_test(node: Node) -> bool:
    return node.op == "call_function" and kinds.is_pointwise(node) and dtype(node) == torch.bool
