"""A linear layer and the GELU that is its only use: the tanh form in the matmul, and the exact one after it."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from torch.fx import Node

from fusewright.common import private_torch
from fusewright.common.sizes import count, hint
from fusewright.ops.stages import linear as stages
from fusewright.ops.stages.pointwise import Pointwise
from fusewright.passes.algebra.activations import Activation, FunctionsOf, identify
from fusewright.passes.graph import kinds
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import aten, dtype, op_of, shape
from fusewright.passes.matmul.linear_layers import MOST_ROWS, Linear, linears
from fusewright.passes.merging.joins import final_readers
from fusewright.passes.rewriting.fusion import planned
from fusewright.passes.rewriting.region import DeclinedError, between
from fusewright.passes.sites.family import Family, Precedence
from fusewright.passes.sites.match import Draft, Match, NearMiss, Output, guarded

IN_A_TEMPLATE = "with max-autotune, Inductor can fuse the GELU into a matmul of its own"


def inductor_writes_matmuls() -> bool:
    return private_torch.inductor_config.max_autotune or private_torch.inductor_config.max_autotune_gemm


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
        return _in_the_matmuls_dtype(
            Draft([output], shape(linear.matmul), [self], starts=[linear.matmul]), linear, facts
        )

    def layers(self, alone: Draft) -> Draft | None:
        linear = self.linear
        if not 0 < hint(shape(linear.x)[0]) <= MOST_ROWS or not linear.has_fixed_sizes:
            return None
        activated = Pointwise("gelu_tanh", (linear.stage(linear.x, linear.weight, linear.bias),))
        return dataclasses.replace(alone, outputs=[Output(activated, [self.root])])


@dataclasses.dataclass(eq=False)
class ExactGelu(Match):
    """No vendor's matmul has it, so it is a kernel that overwrites the product, as Inductor's does."""

    family = LinearGelu.family
    grows = False

    linear: Linear

    def claims(self, facts: GraphFacts) -> Collection[Node]:
        return between([self.linear.matmul], [], [self.root], facts)

    def draft(self, facts: GraphFacts) -> Draft:
        if inductor_writes_matmuls():
            raise DeclinedError(IN_A_TEMPLATE)
        product = self.linear.matmul
        x = product if self.linear.result is product else Pointwise("add", (product, self.linear.bias))
        output = Output(Pointwise("gelu", (x,)), [self.root], takes_dtype=False, into=product)
        return _in_the_matmuls_dtype(Draft([output], shape(product), [self]), self.linear, facts)


def _in_the_matmuls_dtype(draft: Draft, linear: Linear, facts: GraphFacts) -> Draft:
    if planned(draft, facts).region.dtypes != [dtype(linear.x)]:
        raise DeclinedError("the GELU's result is kept in another dtype than the matmul's")
    return draft


def recognise(facts: GraphFacts) -> list[Match | NearMiss]:
    layers = (layer for layer in linears(facts) if layer.stage is stages.Linear and (layer.bias or _is_large(layer)))
    return list(filter(None, (guarded(LinearGelu.family, own.matmul, _after, own, facts) for own in layers)))


FAMILY = Family(LinearGelu.family, recognise, Precedence.MATMUL_EPILOGUE)


def _after(linear: Linear, facts: GraphFacts) -> Match | NearMiss | None:
    if (found := _gelu_of(linear.result, facts)) is None:
        return None
    (root, name), matmul = found, linear.matmul
    inside = between([matmul], [], [root], facts)
    is_only_use = all(user in inside for node in (inside | {matmul}) - {root} for user in kinds.readers(node))
    is_stored = all(op_of(reader) in (aten.mm, aten.addmm) for reader in final_readers(root))
    if name == "gelu" and is_only_use and is_stored and _is_large(linear):
        return ExactGelu(root, linear)
    if linear.bias is None:
        return None
    if name == "gelu":
        return NearMiss(LinearGelu.family, root, "its GELU is the exact one, and the op has only the tanh form")
    if not is_only_use:  # in training, the backward pass reads it too
        return NearMiss(LinearGelu.family, root, "the matmul has another use, so it would run twice")
    return LinearGelu(root, linear)


def _is_large(linear: Linear) -> bool:
    """With fewer rows the GELU joins a projection, and in float32 it takes less time than the memory does."""
    return hint(shape(linear.x)[0]) > MOST_ROWS and dtype(linear.x).itemsize == 2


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
