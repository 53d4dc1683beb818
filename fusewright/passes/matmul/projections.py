"""Linear layers of one input with few rows: siblings such as Q, K and V, the gate and up of a GLU, or one alone."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Mapping, Sequence

from torch.fx import Node

from fusewright.common.sizes import hint
from fusewright.ops.stages import linear as stages
from fusewright.passes.glu.gated_products import Glu
from fusewright.passes.graph import kinds
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import Value, permute, shape, take
from fusewright.passes.matmul import adapters
from fusewright.passes.matmul.linear_gelu import LinearGelu
from fusewright.passes.matmul.linear_layers import (
    MOST_ROWS,
    Columns,
    Linear,
    available_at,
    check_has_no_length,
    columns_of,
    is_parameter,
    linears,
)
from fusewright.passes.rewriting.region import DeclinedError, between
from fusewright.passes.sites.family import Family, Precedence
from fusewright.passes.sites.match import Draft, Match, NearMiss, Output, guarded

_MOST_SIBLINGS = 4


@dataclasses.dataclass(eq=False)
class Projections(Match):
    """The root is the first matmul, where the op stands."""

    family = "projections"
    grows = False

    linears: Sequence[Linear]
    gated: tuple[Glu, Columns, Columns] | None = None

    def claims(self, facts: GraphFacts) -> Collection[Node]:
        return [layer.matmul for layer in self.linears]

    def draft(self, facts: GraphFacts) -> Draft:
        if facts.writes.any_between(self.root, max(layer.result for layer in self.linears)):
            raise DeclinedError("a tensor is written in place between the matmuls")
        x, outputs = self.linears[0].x, []
        for layer in self.linears:
            check_has_no_length(layer.weight, layer.x)
            weight, bias = available_at(self.root, [layer.weight, layer.bias], facts)
            outputs.append(
                Output(stage := layer.stage(x, weight, bias), [layer.result], type(stage) is stages.WideLinear)
            )
        return Draft(outputs, shape(self.root), [self], starts=[*self.claims(facts)], early=self.root)

    def layers(self, alone: Draft) -> Draft | None:
        return None if self.gated else alone

    def offers(self, alone: Draft) -> Mapping[Value, Draft]:
        """The two operands of the GLU that is their only use."""
        if self.gated is None:
            return {}
        (glu, gate, up), x = self.gated, self.linears[0].x
        return {glu.stage.gate: self._only(x, gate), glu.stage.up: self._only(x, up)}

    def _only(self, x: Node, part: Columns) -> Draft:
        weight, bias = permute(part.linear.weight, [1, 0]), part.linear.bias
        stage = part.linear.stage(x, permute(take(weight, part.span), [1, 0]), bias and take(bias, part.span))
        sizes = shape(x)[0], len(part.span)
        return Draft([Output(stage, [])], sizes, [self], part.pinned, starts=[part.linear.matmul])


def recognise(facts: GraphFacts, glus: Sequence[Glu], gelus: Sequence[LinearGelu]) -> list[Match | NearMiss]:
    with_a_gelu = {gelu.linear.matmul for gelu in gelus}
    layers = [own for own in linears(facts) if own.matmul not in with_a_gelu and 0 < hint(shape(own.x)[0]) <= MOST_ROWS]
    by_result = {layer.result: layer for layer in layers}
    attempts = (guarded(Projections.family, glu.root, _gated, glu, by_result, facts) for glu in glus)
    found = list(filter(None, attempts)) if by_result else []
    taken = {layer for gated in found if isinstance(gated, Projections) for layer in gated.linears}
    siblings = collections.defaultdict(list)
    for layer in layers:
        if layer not in taken and is_parameter(layer.weight) and is_parameter(layer.bias):
            siblings[facts.canonical(layer.x), facts.writes.count_before(layer.matmul)].append(layer)
    for group in siblings.values():
        launches = (group[start : start + _MOST_SIBLINGS] for start in range(0, len(group), _MOST_SIBLINGS))
        found += [Projections(own[0].matmul, own) for own in launches if len(own) > 1 or _is_a_layer(own[0])]
    return [*found, *adapters.recognise(facts)]


FAMILY = Family(Projections.family, recognise, Precedence.MATMUL_SIBLINGS, builds_on=(Glu.family, LinearGelu.family))


def _is_a_layer(lone: Linear) -> bool:
    """And not an outer product, or a product with keys or with another activation."""
    return hint(shape(lone.x)[-1]) > 1 and lone.has_fixed_sizes


def _gated(glu: Glu, by_result: dict[Node, Linear], facts: GraphFacts) -> Projections | None:
    gate, up = (columns_of(operand, by_result) for operand in (glu.stage.gate, glu.stage.up))
    if not gate or not up or facts.canonical(gate.linear.x) is not facts.canonical(up.linear.x):
        return None
    layers = sorted({gate.linear, up.linear}, key=lambda layer: facts.position[layer.matmul])
    matmuls = [layer.matmul for layer in layers]
    chain = between(matmuls, [], [glu.root], facts) | set(matmuls)
    if not all(reader in chain for node in chain - {glu.root} for reader in kinds.readers(node)):
        return None  # in training, the backward pass reads them too
    fits = len(gate.span) == len(up.span) and all(is_parameter(p) for own in layers for p in (own.weight, own.bias))
    return Projections(matmuls[0], layers, (glu, gate, up)) if fits else None
