"""A linear layer with a bias, and the tanh GELU that is its only use."""

from __future__ import annotations

import dataclasses

from torch.fx import Node

from fusewright._sizes import count
from fusewright.passes.activations import Activation, FunctionsOf, identify
from fusewright.passes.facts import GraphFacts
from fusewright.passes.linear_layers import Linear, linear_at
from fusewright.passes.region import DeclinedError, between, check_no_write_between
from fusewright.passes.site import Fusion, Match, NearMiss, fuse
from fusewright.passes.values import dtype, reshape, shape

_GELU = Activation("gelu_tanh", 1.0, 1.0)


@dataclasses.dataclass(eq=False)
class LinearGelu(Match):
    family = "linear_gelu"

    linear: Linear

    def fusion(self, facts: GraphFacts) -> Fusion:
        linear = self.linear
        check_no_write_between(linear.matmul, self.root, facts)
        fusion = fuse(
            facts,
            "linear_gelu",
            {"x": linear.x, "weight": linear.weight, "bias": linear.bias},
            matches=[self],
            activations=[linear.matmul],
            results=lambda out: [reshape(out, shape(self.root))],
            dtype_names=(),
        )
        if fusion.region.dtypes != [dtype(linear.x)]:
            raise DeclinedError("the GELU's result is kept in another dtype than the matmul's")
        return fusion


def recognise(facts: GraphFacts) -> list[Match | NearMiss]:
    found: list[Match | NearMiss] = []
    for matmul in facts.nodes:
        if (linear := linear_at(matmul)) and linear.bias and (root := _gelu_of(linear.result, facts)):
            inside = between([matmul], [], [root], facts)
            if all(inside.issuperset(node.users) for node in (inside | {matmul}) - {root}):
                found.append(LinearGelu(root, linear))
                facts.claimed.add(matmul)
            else:  # in training, the backward pass is such a user
                found.append(NearMiss(LinearGelu.family, root, "the matmul has another use, so it would run twice"))
    return found


def _gelu_of(variable: Node, facts: GraphFacts) -> Node | None:
    at_probes, reached = FunctionsOf(variable, facts), [variable]
    for node in reached:
        for user in node.users:
            if user in reached or user in facts.claimed or not (values := at_probes(user)):
                continue
            if count(shape(user)) == count(shape(variable)):  # and not broadcast
                if identify(values, dtype(user)) == _GELU:
                    return user
                reached.append(user)
    return None
