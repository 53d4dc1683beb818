"""A linear layer with a bias, and the tanh GELU that is its only use."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from torch.fx import Node

from fusewright.common.sizes import count, hint
from fusewright.ops.stages import linear as stages
from fusewright.ops.stages.pointwise import Pointwise
from fusewright.passes.algebra.activations import Activation, FunctionsOf, identify
from fusewright.passes.graph import kinds
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import dtype, shape
from fusewright.passes.matmul.linear_layers import MOST_ROWS, Linear, linears
from fusewright.passes.rewriting.fusion import planned
from fusewright.passes.rewriting.region import DeclinedError, between
from fusewright.passes.sites.family import Family, Precedence
from fusewright.passes.sites.match import Draft, Match, NearMiss, Output, guarded


@dataclasses.dataclass(eq=False)
class LinearGelu(Match):
    family = "linear_gelu"
    grows = False

    linear: Linear

    def claims(self, facts: GraphFacts) -> Collection[Node]:
        return {self.linear.matmul, *between([self.linear.matmul], [], [self.root], facts)}

    def draft(self, facts: GraphFacts) -> Draft:
        linear = self.linear
        output = Output(stages.LinearGelu(linear.x, linear.weight, linear.bias), [self.root], takes_dtype=False)
        draft = Draft([output], shape(linear.matmul), [self], starts=[linear.matmul])
        if planned(draft, facts).region.dtypes != [dtype(linear.x)]:
            raise DeclinedError("the GELU's result is kept in another dtype than the matmul's")
        return draft

    def layers(self, alone: Draft) -> Draft | None:
        linear = self.linear
        if not 0 < hint(shape(linear.x)[0]) <= MOST_ROWS or not linear.has_fixed_sizes:
            return None
        activated = Pointwise("gelu_tanh", (linear.stage(linear.x, linear.weight, linear.bias),))
        return dataclasses.replace(alone, outputs=[Output(activated, [self.root])])


def recognise(facts: GraphFacts) -> list[Match | NearMiss]:
    layers = (layer for layer in linears(facts) if layer.bias and layer.stage is stages.Linear)
    return list(filter(None, (guarded(LinearGelu.family, own.matmul, _after, own, facts) for own in layers)))


FAMILY = Family(LinearGelu.family, recognise, Precedence.MATMUL_EPILOGUE)


def _after(linear: Linear, facts: GraphFacts) -> LinearGelu | NearMiss | None:
    if (found := _gelu_of(linear.result, facts)) is None:
        return None
    (root, name), matmul = found, linear.matmul
    if name == "gelu":
        return NearMiss(LinearGelu.family, root, "its GELU is the exact one, and the op has only the tanh form")
    inside = between([matmul], [], [root], facts)
    if not all(user in inside for node in (inside | {matmul}) - {root} for user in kinds.readers(node)):
        # In training, the backward pass is such a user.
        return NearMiss(LinearGelu.family, root, "the matmul has another use, so it would run twice")
    return LinearGelu(root, linear)


def _gelu_of(variable: Node, facts: GraphFacts) -> tuple[Node, str] | None:
    """The first node that is a GELU of the variable, and which of the two."""
    form_of, reached, seen = FunctionsOf(variable, facts), [variable], {variable}
    for node in reached:
        for user in node.users:
            if user in seen or not (form := form_of(user)):
                continue
            if count(shape(user)) == count(shape(variable)):  # and not broadcast
                match identify(form, dtype(user)):
                    case Activation("gelu" | "gelu_tanh" as name, _, 1.0):
                        return user, name
                reached.append(user)
                seen.add(user)
    return None
