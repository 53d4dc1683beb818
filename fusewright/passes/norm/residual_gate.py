"""Residual gates: `residual + gate * branch`, with a gate that depends on the data."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Iterator

from torch.fx import Node

from fusewright.common.sizes import count, same_shape
from fusewright.ops.stages.gate import Gate
from fusewright.passes.algebra.arithmetic import SUMS, Term, computed, is_float, stored, terms
from fusewright.passes.algebra.gathers import ungathered
from fusewright.passes.graph import kinds
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import op_of, reshape, shape, source
from fusewright.passes.sites.family import Family, Precedence
from fusewright.passes.sites.match import Draft, Match, NearMiss, Output, guarded


@dataclasses.dataclass(eq=False)
class Residual(Match):
    """A residual sum. It is a site of its own only if it has a gate; without one it can still join a norm."""

    family = "residual_gate"

    residual: Node
    gate: Node | None
    branch: Node
    like: Node  # has the shape that the product is computed in
    product: Node | None = None  # if that is a node of its own

    @property
    def is_site(self) -> bool:
        return self.gate is not None

    def claims(self, facts: GraphFacts) -> Collection[Node]:
        return (self.root, self.product or self.root)

    def draft(self, facts: GraphFacts) -> Draft:
        gate = Gate(reshape(self.residual, shape(self.like)), self.gate, self.branch)
        return Draft(
            [Output(gate, [self.root])], shape(self.like), [self] * self.is_site, inside=frozenset({self.root})
        )


def recognise(facts: GraphFacts) -> Iterator[Match | NearMiss]:
    sums = (node for node in facts.calls(SUMS) if len(terms(node) or ()) == 2)
    for node in sums:
        found = guarded(Residual.family, node, _gated, node, facts)
        yield from [found] if isinstance(found, NearMiss) else found


FAMILY = Family(Residual.family, recognise, Precedence.GATED_SUM)


def plain_sum(root: Node) -> Residual | None:
    match terms(root):
        case [Term(1.0, ((left, 1.0),)), Term(1.0, ((right, 1.0),))] if _is_full(left, root) and _is_full(right, root):
            return Residual(root, stored(left), None, stored(right), root) if shape(root) else None
    return None


def _gated(root: Node, facts: GraphFacts) -> list[Residual]:
    """A sum of two products has two readings, and either product may belong to another site."""
    found: list[Residual] = []
    if not is_float(root) or not shape(root):
        return found
    for first, second in itertools.permutations(terms(root) or ()):
        match first, _product(second, root):
            case Term(1.0, ((residual, 1.0),)), (Term(1.0, ((a, 1.0), (b, 1.0))), like, product):
                if not is_float(a) or not is_float(b):
                    continue
                gate, branch = sorted(map(stored, (a, b)), key=lambda factor: _size(factor, facts))
                is_data = all(shape(factor) and factor not in facts.weights for factor in (gate, branch))
                if is_data and _is_full(residual, root) and facts.canonical(gate) is not facts.canonical(branch):
                    found.append(Residual(root, stored(residual), gate, branch, like, product))
    return found


def _product(term: Term, root: Node) -> tuple[Term, Node, Node] | None:
    """A summand as a product, a node of the shape that it is computed in, and the node that computes it."""
    match term:
        case Term(1.0, ((node, 1.0),)):
            node, like = computed(node), root
            if op_of(node) in kinds.RESHAPES and _is_full(node, root) and is_float(source(node)):  # a gate per frame
                node = computed(like := source(node))
            found = terms(node) or []
            return (found[0], like, node) if len(found) == 1 and shape(like) else None
    return term, root, root


def _size(factor: Node, facts: GraphFacts) -> tuple[int, bool]:
    """Of two factors, the gate is the smaller, or else the gathered one."""
    return count(shape(factor)), ungathered([factor], facts)[1] is None


def _is_full(operand: Node, root: Node) -> bool:
    return is_float(operand) and same_shape(shape(stored(operand)), shape(root))
