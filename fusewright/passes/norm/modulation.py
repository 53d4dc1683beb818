"""Adaptive norms: `(norm(x) * weight + bias) * (offset + scale) + shift`, with a scale that depends on the data."""

from __future__ import annotations

import dataclasses
import heapq
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from fusewright.common.sizes import count, hint, same, same_shape
from fusewright.ops.stages import norm as stages
from fusewright.passes.algebra.arithmetic import (
    ONE,
    Polynomial,
    add,
    computed,
    equal,
    expand,
    holds,
    is_float,
    is_kept_in,
    monomial,
    multiply,
    split_offset,
    stored,
    terms,
)
from fusewright.passes.algebra.moves import axis_order
from fusewright.passes.graph import kinds
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import Expr, Value, argument, aten, dtype, nodes_in, op_of, reshape, shape, source
from fusewright.passes.norm.statistics import MAY_END_A_STATISTIC, Anchor, Norm, anchor_at, power_of_size
from fusewright.passes.rewriting.region import between
from fusewright.passes.sites.family import Family, Precedence
from fusewright.passes.sites.match import Draft, Match, NearMiss, Output, guarded

_MAX_TERMS = 5  # in the whole formula, multiplied out
_NOT_QUITE = {"layer": "the norm is not quite a LayerNorm", "rms": "the norm is not quite an RMSNorm"}


@dataclasses.dataclass(eq=False)
class Normed(Match):
    """A norm. It is a site of its own only if it has a scale; without one it can still join a wider op."""

    family = "adaln"

    norm: Norm
    scale: Node | None = None
    offset: float = 0.0
    shift: Node | None = None
    is_last: bool = True  # of the nodes that one plain norm passes through, the last takes in the most
    _inside: frozenset[Node] | None = None

    @property
    def is_site(self) -> bool:
        return self.scale is not None

    def claims(self, facts: GraphFacts) -> Collection[Node]:
        return self.inside(facts) if self.is_site else (self.root,)

    def inside(self, facts: GraphFacts) -> frozenset[Node]:
        if self._inside is None:
            operands = list(nodes_in([self.scale, self.shift]))
            self._inside = frozenset(between(list(nodes_in(self.norm.x)), operands, [self.root], facts))
        return self._inside

    def inputs(self) -> Sequence[Value]:
        return [self.norm.x] if self.is_last else []

    def draft(self, facts: GraphFacts) -> Draft:
        (offset, scale), norm = self._offset_and_scale(), self.norm
        stage = stages.Norm(
            norm.x, norm.kind, norm.eps, norm.dynamic_eps, norm.weight, norm.bias, scale, self.shift, offset
        )
        sites = [self] * self.is_site
        return Draft([Output(stage, [self.root])], shape(self.root), sites, norm.pinned, inside=self.inside(facts))

    def _offset_and_scale(self) -> tuple[float, Value | None]:
        """Also takes in the constant of `(1 + scale)[:, None]`, which would otherwise cost a launch."""
        node = self.scale
        while node is not None and op_of(node) in kinds.RESHAPES and dtype(source(node)) == dtype(node):
            node = stored(source(node))
        found = split_offset(node) if node is not None and holds(dtype(node), dtype(self.norm.x)) else None
        if found is None or self.scale is None or count(shape(stored(found[1]))) != count(shape(self.scale)):
            return self.offset, self.scale
        return self.offset + found[0], reshape(stored(found[1]), shape(self.scale))


def recognise(facts: GraphFacts, rotations: Sequence[Match]) -> Iterator[Match | NearMiss]:
    """Yields the adaptive norms, the longest reading first, and then the plain ones."""
    plain: list[Normed] = []
    rotated = {node for rotation in rotations for node in rotation.claims(facts)}  # `norm * cos` is not worth reading
    ends = facts.calls(MAY_END_A_STATISTIC)
    anchors = list(filter(None, (guarded(Normed.family, node, anchor_at, node, facts) for node in ends)))
    for anchor in anchors:  # which grows by the views of each norm
        fits = (
            anchor
            if isinstance(anchor, NearMiss)
            else guarded(Normed.family, anchor.node, _fits, anchor, rotated, facts)
        )
        if isinstance(fits, NearMiss):
            yield fits
            continue
        for fit in (fit for fit in fits if not fit.is_site and not fit.norm.objection):
            plain.append(fit)
            anchors += (view for view in _viewed(fit) if view.node not in rotated)
        yield from _modulated([fit for fit in fits if fit.is_site], facts)
    last = {fit.norm.x: fit for fit in plain if computed(fit.root) is fit.root}
    yield from (dataclasses.replace(fit, is_last=last.get(fit.norm.x) is fit) for fit in reversed(plain))


FAMILY = Family(Normed.family, recognise, Precedence.NORM, builds_on=("rope",))


def _modulated(fits: Sequence[Normed], facts: GraphFacts) -> Iterator[Match | NearMiss]:
    gated = {node for fit in fits if _is_gated_branch(fit) for node in fit.inside(facts)}
    missed: set[Node] = set()
    for fit in reversed(fits):
        if fit.root in gated or fit.root in missed:
            continue
        if objection := fit.norm.objection:
            missed |= fit.inside(facts)
            # Nor is the tail of a norm a gate.
            yield NearMiss(fit.family, fit.root, f"{_NOT_QUITE[fit.norm.kind]}: {objection}", blocks=True)
        else:
            yield fit


def _is_gated_branch(fit: Normed) -> bool:
    """`residual + norm(x) * gate` has the same formula, but the addend is the one that varies by token."""
    if fit.scale is None or fit.shift is None or fit.offset or not same_shape(shape(fit.shift), shape(fit.root)):
        return False
    gate = computed(fit.scale)
    while kinds.is_view(gate):
        gate = computed(source(gate))
    return count(shape(fit.scale)) < count(shape(fit.root)) or op_of(gate) is aten.tanh


def _fits(anchor: Anchor, barred: Collection[Node], facts: GraphFacts) -> list[Normed]:
    """Walks forwards from a norm through arithmetic, and lists each node that the formula describes."""
    atom, carriers = facts.canonical(anchor.node), set()

    def opens(used: Node) -> bool:
        node = computed(used)
        if node in carriers or facts.canonical(node) is atom or anchor.is_input(node, facts):
            return node in carriers and node is not anchor.node
        if offset := split_offset(node):  # in a dtype below that of x, 1 + scale is a rounding that counts
            return offset[1] not in facts.weights and is_kept_in(used, dtype(anchor.norm.x))
        found = terms(node) or ()
        return len(found) == 1 and any(anchor.is_input(factor, facts) for factor, _ in found[0].factors)

    fits: dict[Node, Normed] = {}
    pending = [(facts.position[anchor.node], anchor.node)]
    while pending:
        _, node = heapq.heappop(pending)
        if node in carriers or node in barred:
            continue
        carriers.add(node)
        if (fit := fits.get(computed(node))) and _is_only_rounded(node):
            polynomial, fit = {}, dataclasses.replace(fit, root=node)
        else:
            polynomial = expand(node, opens, facts)
            fit = _fit(node, polynomial, anchor, facts)
        fits |= {node: fit} if fit else {}
        if len(polynomial) <= _MAX_TERMS and (fit is None or fit.shift is None):
            for user in node.users:
                if is_float(user) and (terms(user) or computed(user) is not user):
                    heapq.heappush(pending, (facts.position[user], user))
    return list(fits.values())


def _is_only_rounded(node: Node) -> bool:
    return op_of(node) in kinds.CASTS and source(node) is computed(node) and dtype(node) != torch.float64


def _fit(root: Node, polynomial: Polynomial, anchor: Anchor, facts: GraphFacts) -> Normed | None:
    """Picks an atom for each role in the formula, and checks that the formula then multiplies out to the same."""
    atom, norm = facts.canonical(anchor.node), anchor.norm
    inner = {a for atoms in polynomial for a, _ in atoms if any(other is atom for other, _ in atoms)} - {atom}
    outer = {a for atoms in polynomial for a, _ in atoms if atoms == monomial(a)} - {atom}
    widths = {a: power for a in inner if norm.pinned and (power := power_of_size(a, shape(norm.x)[-1]))}
    inner -= widths.keys()
    if not all(map(is_float, inner | outer)) or not same_shape(shape(root), shape(norm.x)):
        return None
    normed: Polynomial = {monomial(atom): 1.0}
    if anchor.power is not None:
        x = next((a for a in inner if anchor.is_input(a, facts)), None)
        if x is None or (norm.kind == "rms" and not holds(dtype(norm.x), dtype(x))):
            return None  # or only the statistic reads a rounded x
        inner.remove(x)
        normed = {frozenset({(atom, anchor.power), (x, 1.0)}): anchor.gain}
    if len(widths) == 1:  # the root of a dynamic width makes a sum of squares a mean, at every width
        ((width, power),) = widths.items()
        normed = multiply(normed, {frozenset({(width, 0.5 / power)}): hint(shape(norm.x)[-1]) ** -0.5})
        norm = norm if norm.eps else dataclasses.replace(norm, pinned=frozenset())

    weight = next((a for a in inner if a in facts.weights), None)
    scale = next((a for a in inner if a not in facts.weights), None)
    beside = {a for atoms in polynomial for a, _ in atoms if a in facts.weights and atoms == monomial(a, scale)}
    bias = next(iter(beside), None)
    shift = next((a for a in outer if a is not bias and scale is not None), None)
    if (weight and (norm.weight or norm.bias)) or (bias and norm.bias) or not all(map(shape, filter(None, inner))):
        return None
    if scale and (statistic := anchor_at(scale, facts)) and statistic.power is not None:
        return None  # a norm of a norm

    expected = multiply(normed, {monomial(weight): 1.0})
    ((leading, gain),) = expected.items()
    offset = polynomial.get(leading, 0.0) / gain if scale else 0.0
    expected = add(expected, {monomial(bias): 1.0} if bias else {})
    if scale:
        expected = multiply(expected, {monomial(scale): 1.0} | ({ONE: offset} if offset else {}))
    if not equal(polynomial, add(expected, {monomial(shift): 1.0} if shift else {}), dtype(root)):
        return None
    if any(operand is not None and not shape(operand) for operand in (bias, shift)):
        return None  # a scalar may be on the host
    norm = dataclasses.replace(norm, weight=weight or norm.weight, bias=bias or norm.bias)
    return Normed(root, norm, scale, offset, shift)


def _viewed(plain: Normed) -> Iterator[Anchor]:
    """A view of a norm that keeps its rows whole is the norm of that view of x."""
    norm = plain.norm
    if any(operand is not None and len(shape(operand)) > 1 for operand in (norm.weight, norm.bias)):
        return
    views: list[Any] = list(plain.root.users)
    for view in views:
        op, last = op_of(view), len(shape(plain.root)) - 1
        if op in kinds.RESHAPES and is_float(view) and dtype(view) == dtype(plain.root) and len(shape(view)):
            keeps_rows = same(shape(view)[-1], shape(plain.root)[-1])
            moved = Expr(aten.reshape.default, (norm.x, list(shape(view))))
        elif op in kinds.PERMUTES or op is aten.slice:
            axis = argument(view, 1, "dim", 0) if op is aten.slice else None
            keeps_rows = axis_order(view)[-1] == last if axis is None else axis not in (-1, last)
            moved = Expr(view.target, (norm.x, *view.args[1:]), dict(view.kwargs))
        else:
            continue
        if keeps_rows and _leads_to_arithmetic(view):
            yield Anchor(view, dataclasses.replace(norm, x=moved))


def _leads_to_arithmetic(view: Node, steps: int = 8) -> bool:
    users = view.users if steps else ()
    return any(terms(user) or (kinds.is_move(user) and _leads_to_arithmetic(user, steps - 1)) for user in users)
