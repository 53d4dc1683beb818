"""A linear layer with a bias, and the tanh GELU that is its only use."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch.fx import Node

from fusewright._sizes import same_shape
from fusewright.passes import kinds
from fusewright.passes.activations import Activation, FunctionsOf, identify
from fusewright.passes.arithmetic import Term, is_float, terms
from fusewright.passes.facts import GraphFacts
from fusewright.passes.region import DeclinedError, between
from fusewright.passes.site import Fusion, Match, NearMiss, fuse
from fusewright.passes.values import aten, dtype, op_of, permute, reshape, shape

_GELU = Activation("gelu_tanh", 1.0, 1.0)


@dataclasses.dataclass(eq=False)
class LinearGelu(Match):
    family = "linear_gelu"

    matmul: Node
    bias: Node

    def fusion(self, facts: GraphFacts) -> Fusion:
        x: Any = self.matmul.args[-2]
        weight: Any = self.matmul.args[-1]
        if facts.has_write_between(self.matmul, self.root):
            raise DeclinedError("a tensor is written in place in the middle of the chain")
        fusion = fuse(
            facts,
            "linear_gelu",
            {"x": x, "weight": permute(weight, [1, 0]), "bias": self.bias},
            matches=[self],
            activations=[self.matmul],
            results=lambda out: [reshape(out, shape(self.root))],
            dtype_names=(),
        )
        if fusion.region.dtypes != [dtype(x)]:
            raise DeclinedError("the GELU's result is kept in another dtype than the matmul's")
        return fusion


def recognise(facts: GraphFacts) -> list[Match | NearMiss]:
    found: list[Match | NearMiss] = []
    for matmul in facts.nodes:
        if (linear := _with_bias(matmul)) and (root := _gelu_of(linear[0], facts)):
            inside = between([matmul], [], [root], facts)
            if all(inside.issuperset(node.users) for node in (inside | {matmul}) - {root}):
                found.append(LinearGelu(root, matmul, linear[1]))
            else:  # in training, the backward pass is such a user
                found.append(NearMiss(LinearGelu.family, root, "the matmul has another use, so it would run twice"))
    return found


def _with_bias(matmul: Node) -> tuple[Node, Any] | None:
    """The node that holds a matmul's result with a bias added, and that bias."""
    if matmul.target not in (aten.addmm.default, aten.mm.default):
        return None
    total, bias = matmul, None
    if op_of(matmul) is aten.addmm and all(factor == 1 for factor in matmul.kwargs.values()):
        bias = matmul.args[0]
    elif op_of(matmul) is aten.mm:
        product = matmul
        while len(product.users) == 1 and op_of(total := next(iter(product.users))) in kinds.RESHAPES:
            product = total
        match terms(total):
            case [Term(1.0, ((left, 1.0),)), Term(1.0, ((right, 1.0),))] if same_shape(shape(product), shape(total)):
                bias = right if left is product else left
    if not is_float(bias):
        return None
    columns = shape(matmul)[1:]
    fits = same_shape(shape(bias), columns) and dtype(bias) == dtype(matmul)  # type: ignore[arg-type]
    return (total, bias) if fits and shape(total) and same_shape(shape(total)[-1:], columns) else None


def _gelu_of(variable: Node, facts: GraphFacts) -> Node | None:
    at_probes, reached = FunctionsOf(variable, facts), [variable]
    for node in reached:
        for user in node.users:
            if user not in reached and user not in facts.claimed and (values := at_probes(user)):
                if identify(values, dtype(user)) == _GELU:
                    return user
                reached.append(user)
    return None
