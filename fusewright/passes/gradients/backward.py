"""Finds the backward chains. Each reads the inputs of its forward chain, and nothing from within it.

The forward chain then has no result that must be saved, and is fused as it is for inference.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from torch.fx import Node

from fusewright.ops.chains.chain import in_order, leaves_of
from fusewright.ops.stages.pointwise import Pointwise
from fusewright.ops.stages.rotate_runs import RotateRuns
from fusewright.ops.stages.stage import Stage
from fusewright.ops.stages.sums import ColumnSum, RowSum
from fusewright.passes.gradients.clusters import Clusters
from fusewright.passes.gradients.drafting import Backward, Drafter
from fusewright.passes.gradients.saved import Origins, stale
from fusewright.passes.gradients.steps import step_at
from fusewright.passes.graph import kinds, lifetimes
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import aten, nodes_in, op_of
from fusewright.passes.rewriting.region import DeclinedError
from fusewright.passes.rope import rotations
from fusewright.passes.rope.rotations import Rotation
from fusewright.passes.sites.family import Family, Phase, Precedence
from fusewright.passes.sites.match import Draft, Match, NearMiss, guarded

_ACTIVATIONS = {"sigmoid", "tanh", "erf", "exp", "relu", "silu", "gelu", "gelu_tanh"}
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}


@dataclasses.dataclass(eq=False, kw_only=True)
class Gradient(Match):
    grows = False

    family: str  # type: ignore[misc]
    chain: Draft
    objection: str | None

    def draft(self, facts: GraphFacts) -> Draft:
        if self.objection:
            raise DeclinedError(self.objection)
        return dataclasses.replace(self.chain, matches=[self])


def recognise(facts: GraphFacts) -> Iterator[Match | NearMiss]:
    turns = {own.root: own for own in rotations.recognise(facts) if isinstance(own, Rotation)}
    clusters = Clusters(facts, {node for own in turns.values() for node in own.claims(facts)})
    forward = [node for node in facts.nodes if node not in clusters.depths]
    backward = Backward(clusters.depths, Origins(forward, clusters.depths), stale(forward), turns)
    for cluster in sorted(clusters.each(), key=lambda nodes: clusters.depths[nodes[0]]):
        if found := guarded("adaln", cluster[-1], _site, cluster, backward, facts):
            backward.in_sites.update(cluster)
            yield found


FAMILY = Family("gradients", recognise, Precedence.GRADIENT, phase=Phase.JOINT)


def _site(cluster: Sequence[Node], backward: Backward, facts: GraphFacts) -> Gradient | None:
    if (draft := Drafter(cluster, backward, facts).draft()) is None or (family := _family_of(draft)) is None:
        return None
    # The report gives this node's line of the source.
    root = next((node for node in cluster if isinstance(step_at(node), RowSum)), cluster[0])
    return Gradient(root=root, family=family, chain=draft, objection=_objection_to(draft, backward))


def _objection_to(draft: Draft, backward: Backward) -> str | None:
    stages, saved = in_order(output.value for output in draft.outputs), draft.saved or frozenset()
    read = set(nodes_in(leaves_of(stages)))
    if not backward.stale.isdisjoint(read):
        return "its backward pass would read a tensor that the forward pass overwrites"
    if any(map(backward.origins.is_too_dear, saved)):
        return "its backward pass would have to save a tensor that Inductor computes again"
    for node in (saved & read).difference(leaves_of(own for own in stages if not _is_a_comparison(own))):
        if not any(user in backward.nodes and not kinds.is_fusible(user) for user in lifetimes.readers(node)):
            return "its backward pass would have to save a tensor of which Inductor saves a mask"
    return None


def _is_a_comparison(stage: Stage) -> bool:
    return isinstance(stage, Pointwise) and stage.operation in _COMPARISONS


def _family_of(draft: Draft) -> str | None:
    """That of the forward chain, as far as its gradient tells. A softmax or a plain product has none."""
    stages = in_order(output.value for output in draft.outputs)
    kinds = set(map(type, stages))
    operations = {stage.operation for stage in stages if isinstance(stage, Pointwise)}
    if RowSum in kinds:
        reads_a_root = any(op_of(leaf) in (aten.rsqrt, aten.sqrt) for leaf in leaves_of(stages))
        if reads_a_root or operations & {"rsqrt", "sqrt"}:
            return "rope" if RotateRuns in kinds else "adaln"
    elif draft.saved and RotateRuns not in kinds:
        if operations & _ACTIVATIONS and len(draft.saved) > 1:
            return "glu"
        if ColumnSum in kinds:
            written = {output.value for output in draft.outputs}
            has_no_gate = all(stage.x in written for stage in stages if isinstance(stage, ColumnSum))
            return "linear_gelu" if operations & _ACTIVATIONS or has_no_gate else "residual_gate"
    return None
