"""Reads a GELU that is written out, as Inductor decomposes it, as one stage. Op for op it is twice the work."""

from __future__ import annotations

from collections.abc import Collection

from torch.fx import Node

from fusewright.common.sizes import same_shape
from fusewright.ops.stages.pointwise import Pointwise
from fusewright.passes.algebra.activations import Activation, FunctionsOf, identify
from fusewright.passes.algebra.arithmetic import Term, is_float, stored, terms
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import dtype, shape
from fusewright.passes.rewriting.region import between
from fusewright.passes.sites.match import Draft, Output


def gelu_at(node: Node, owned: Collection[Node], facts: GraphFacts) -> Draft | None:
    match terms(node):
        case [Term(_, ((first, 1), (second, 1)))]:
            variables = [facts.canonical(_unscaled(factor)) for factor in (first, second)]
        case _:
            return None
    for x in (own for own in variables if is_float(own) and same_shape(shape(own), shape(node))):
        form = FunctionsOf(x, facts)(node)
        match form and identify(form, dtype(node)):
            case Activation("gelu" | "gelu_tanh" as name, 1.0, 1.0):
                inside = frozenset(between([x], [], [node], facts))
                if not any(own in owned for own in inside):
                    return Draft([Output(Pointwise(name, (x,)), [node])], shape(node), inside=inside)
    return None


def _unscaled(factor: Node) -> Node:
    match terms(stored(factor)):
        case [Term(_, ((inner, 1),))]:
            return stored(inner)
    return stored(factor)
