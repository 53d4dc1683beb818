"""A cluster of the backward pass as one chain, which reads the inputs of the forward chain and nothing within it.

The forward chain then has no result that must be saved, and is fused as it is for inference.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch
from torch.fx import Node

from fusewright.common.sizes import hint, same_shape
from fusewright.ops.chains.chain import in_order, leaves_of
from fusewright.ops.stages.pointwise import Pointwise
from fusewright.ops.stages.stage import Operand, Stage
from fusewright.ops.stages.sums import MOST_SUMS, RowSum
from fusewright.passes.gradients.clusters import Clusters
from fusewright.passes.gradients.saved import Origins, is_too_dear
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
from fusewright.passes.graph import kinds
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import dtype, nodes_in, shape
from fusewright.passes.rewriting.neighbours import is_computed_inline
from fusewright.passes.rewriting.region import DeclinedError
from fusewright.passes.rope import rotations
from fusewright.passes.rope.rotations import Rotation
from fusewright.passes.sites.family import Family, Phase, Precedence
from fusewright.passes.sites.match import Draft, Match, NearMiss, Output, guarded

_MOST_STAGES = 128
_ROOTS = {"rsqrt", "sqrt"}
_ACTIVATIONS = {"sigmoid", "tanh", "erf", "exp", "relu", "silu", "gelu", "gelu_tanh"}


@dataclasses.dataclass(eq=False)
class Gradient(Match):
    """It counts in the family of its forward chain."""

    grows = False

    family: str  # type: ignore[misc]
    chain: Draft

    def draft(self, facts: GraphFacts) -> Draft:
        if any(map(is_too_dear, self.chain.saved or ())):
            raise DeclinedError("its backward pass would have to save a tensor that Inductor computes again")
        return dataclasses.replace(self.chain, matches=[self])


def recognise(facts: GraphFacts) -> Iterator[Match | NearMiss]:
    turns = {own.root: own for own in rotations.recognise(facts) if isinstance(own, Rotation)}
    clusters = Clusters(facts, {node for own in turns.values() for node in own.claims(facts)})
    backward = _Backward(clusters.depths, Origins(node for node in facts.nodes if node not in clusters.depths), turns)
    for cluster in sorted(clusters.each(), key=lambda nodes: clusters.depths[nodes[0]]):
        if found := guarded("adaln", cluster[-1], _Reader(cluster, backward, facts).site):
            backward.in_sites.update(cluster)
            yield found


FAMILY = Family("gradients", recognise, Precedence.GRADIENT, phase=Phase.JOINT)


@dataclasses.dataclass
class _Backward:
    nodes: Collection[Node]
    origins: Origins
    turns: Mapping[Node, Rotation]
    in_sites: set[Node] = dataclasses.field(default_factory=set)


class _Reader:
    """Builds the stages of one cluster."""

    def __init__(self, cluster: Sequence[Node], backward: _Backward, facts: GraphFacts) -> None:
        self._backward, self._facts = backward, facts
        self._sums = [node for node in cluster if column_sum_at(node)]
        self._steps = dict.fromkeys(node for node in cluster if not column_sum_at(node))
        self._turns: list[Rotation] = []
        self._value = functools.cache(self._read)
        self._saved: set[Node] = set()
        self._opened: set[Node] = set()

    def site(self) -> Gradient | None:
        whole = [node for node in self._steps if not has_one_lane(node)]
        if (
            not whole
            or len(self._steps) > _MOST_STAGES
            or not all(same_shape(shape(x), shape(whole[0])) for x in whole)
        ):
            return None
        self._like = whole[0]
        operands = (own for node in self._with_sums_before() for own in operands_of(node))
        wanted = [own for own in operands if own not in self._backward.nodes and share_rows(own, self._like)]
        self._saved, self._opened = self._backward.origins.to_save(wanted)
        outputs = self._outputs()
        stages = in_order(output.value for output in outputs)
        if (family := self._family(stages)) is None or len(stages) > _MOST_STAGES:
            return None
        if not all(_has_lanes(stage.x) for stage in stages if isinstance(stage, RowSum)):
            return None
        roots = [output.roots[0] for output in outputs]
        last_operand = max(nodes_in(leaves_of(stages)))
        draft = Draft(
            outputs,
            shape(self._like),
            pinned=frozenset().union(*(turn.pinned for turn in self._turns)),
            early=max(min(roots), last_operand.next),
            checked=lambda node: dtype(node) == torch.bool,
            has_early_output=min(roots) < last_operand,
            saved=frozenset(self._saved),
        )
        telling = next((node for node in self._steps if isinstance(step_at(node), RowSum)), self._like)  # of its source
        return Gradient(root=telling, family=family, chain=draft)

    def _with_sums_before(self) -> list[Node]:
        """Its steps, and the earlier ones that Inductor would have fused into them, such as a sum of gradients."""
        found = list(self._steps)
        for node in found:
            found += [own for own in operands_of(node) if own not in found and self._is_pulled_in(own)]
        return found

    def _is_pulled_in(self, node: Node) -> bool:
        is_free = (
            node in self._backward.nodes and node not in self._backward.in_sites and node not in self._backward.turns
        )
        is_light = isinstance(step_at(node), Pointwise | Node) and same_shape(shape(node), shape(self._like))
        return is_free and is_light and is_computed_inline(node)

    def _outputs(self) -> list[Output]:
        """If a program cannot hold all the sums, it leaves those of tensors that are written anyway."""
        sums = {node: total for node in self._sums if (total := column_sum_at(node))}
        sums = {node: total for node, total in sums.items() if same_shape(shape(total.x), shape(self._like))}
        needed = [node for node in self._steps if self._is_needed_elsewhere(node, sums)]
        reduces = any(isinstance(step_at(node), RowSum) for node in self._steps)
        for node in [node for node, total in sums.items() if total.x in needed and reduces]:
            if len(sums) * hint(shape(self._like)[-1]) > MOST_SUMS:
                del sums[node]
        written = [Output(value, [node]) for node in needed if isinstance(value := self._value(node), Stage)]
        if not written or not all(self._fills(output.value, output.roots[0]) for output in written):
            return []
        totals = [Output(total.with_operands(self._value), [node]) for node, total in sums.items()]
        return [*written, *(own for own in totals if self._fills(own.value.x, self._like))]

    def _fills(self, value: Operand, node: Node) -> bool:
        """A row's one value may stand for all its lanes in a step, but not in a result."""
        return has_one_lane(node) or _has_lanes(value)

    def _is_needed_elsewhere(self, node: Node, sums: Collection[Node]) -> bool:
        def is_inside(reader: Node) -> bool:
            if reader in self._steps or reader in sums:
                return True
            passes_on = kinds.is_view(reader) or (is_row(reader) and plain(reader) is not reader) or _is_a_test(reader)
            return passes_on and all(map(is_inside, kinds.readers(reader)))

        return not all(map(is_inside, kinds.readers(node)))

    def _read(self, node: Node) -> Operand:
        if is_row(node) and plain(node) is not node:
            return self._value(plain(node))
        if node in self._steps or self._is_computed_again(node) or self._is_pulled_in(node):
            return self._substituted(step_at(node))
        is_whole = node in self._backward.nodes and same_shape(shape(node), shape(self._like))
        if is_whole and (found := turn_before(node, self._backward.turns, self._facts)):
            self._turns.append(found[0])
            return found[1]
        return node

    def _substituted(self, step: Operand) -> Operand:
        if not isinstance(step, Stage):
            return self._value(step)
        new: dict[Stage, Stage] = {}
        for stage in in_order([step]):
            new[stage] = stage.with_operands(lambda x: new[x] if isinstance(x, Stage) else self._value(x))
        return new[step]

    def _is_computed_again(self, node: Node) -> bool:
        origin = self._backward.origins[node]
        return node in self._opened or (origin is not node and (origin in self._saved or origin in self._opened))

    def _family(self, stages: Sequence[Stage]) -> str | None:
        operations = {stage.operation for stage in stages if isinstance(stage, Pointwise)}
        if any(isinstance(stage, RowSum) for stage in stages):
            return None if operations.isdisjoint(_ROOTS) else "rope" if self._turns else "adaln"
        if self._turns or not self._saved:
            return None
        if operations.isdisjoint(_ACTIVATIONS):
            return "residual_gate" if self._sums else None
        return "glu" if len(self._saved) > 1 else "linear_gelu" if self._sums else None


def _has_lanes(value: Operand) -> bool:
    if not isinstance(value, Stage):
        return bool(shape(value)) and not has_one_lane(value)
    return not isinstance(value, RowSum) and any(map(_has_lanes, value.reads))


def _is_a_test(node: Node) -> bool:
    return node.op == "call_function" and kinds.is_pointwise(node) and dtype(node) == torch.bool
