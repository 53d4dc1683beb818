"""An unmerged low-rank adapter with many rows: `base(x) + up(down(x)) * scale`.

With few rows its layers are projections like any others. It is never folded into the weight, which would round it away.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Sequence

import torch
from torch.fx import Node

from fusewright.common.sizes import count, hint, same_shape
from fusewright.ops.stages import linear as stages
from fusewright.passes.algebra.arithmetic import Term, is_float, terms
from fusewright.passes.graph import kinds, lifetimes
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import Value, aten, call, dtype, narrow, op_of, reshape, shape, source
from fusewright.passes.matmul.linear_layers import MOST_ROWS, Linear, available_at, is_parameter, linears
from fusewright.passes.rewriting.region import DeclinedError
from fusewright.passes.sites.match import Draft, Match, NearMiss, Output, guarded

_MOST_RANK = 128
_MATMULS = (aten.mm, aten.addmm, aten._scaled_mm)


@dataclasses.dataclass(eq=False)
class Downs(Match):
    """The first products of the adapters of one input, which each read all of it."""

    family = "projections"
    grows = False

    linears: Sequence[Linear]

    def claims(self, facts: GraphFacts) -> Collection[Node]:
        return [layer.matmul for layer in self.linears]

    def draft(self, facts: GraphFacts) -> Draft:
        weights = available_at(self.root, [layer.weight for layer in self.linears], facts)
        ranks = tuple(hint(shape(weight)[0]) for weight in weights)
        spans = zip(self.linears, itertools.accumulate(ranks, initial=0), ranks, strict=False)
        derived = {own.matmul: functools.partial(_columns, start=start, rank=rank) for own, start, rank in spans}
        joined = call(aten.cat.default, weights)  # at each call, so that a new adapter is seen
        output = Output(stages.Stacked(self.linears[0].x, joined, ranks), [*derived], False, derived)
        sizes = shape(self.root)[0], sum(ranks)
        return Draft([output], sizes, [self], starts=[*derived], early=self.root, keeps_strides=False)


def _columns(joined: Value, start: int, rank: int) -> Value:
    return narrow(joined, -1, start, rank)


@dataclasses.dataclass(eq=False)
class Up(Match):
    """The second product and its sum, where that would be a kernel of its own."""

    family = "projections"
    grows = False

    layer: Linear
    base: Node
    gain: float
    scale: Node | None  # a Python number that has changed between calls is an input

    def claims(self, facts: GraphFacts) -> Collection[Node]:
        return self.layer.matmul, self.root

    def draft(self, facts: GraphFacts) -> Draft:
        matmul = self.layer.matmul
        if facts.writes.touch(self.base) or facts.writes.touch(self.root):
            raise DeclinedError("the layer's result is written in place")
        if self.scale is not None and dtype(matmul) == torch.float16:
            raise DeclinedError("its scale is a tensor, and could overflow float16 before the second product")
        x = self.layer.x if self.scale is None else call(aten.mul.Tensor, self.layer.x, self.scale)
        stage = stages.Accumulated(x, self.layer.weight, reshape(self.base, shape(matmul)), self.gain)
        return Draft([Output(stage, [self.root], takes_dtype=False)], shape(matmul), [self], starts=[matmul])


def recognise(facts: GraphFacts) -> Iterator[Match | NearMiss]:
    siblings = collections.defaultdict(list)
    layers = {own.matmul: own for own in linears(facts) if own.matmul.target is aten.mm.default}
    for up in layers.values():
        if (down := layers.get(_unviewed(up.x))) is None or hint(shape(up.x)[-1]) > _MOST_RANK:
            continue
        if not _may_be_an_adapters(up) or not _may_be_an_adapters(down):
            continue
        if _uses(down.matmul) == [up.matmul]:  # in training, the backward pass reads it too
            siblings[facts.canonical(down.x), facts.writes.count_before(down.matmul)].append(down)
        if found := guarded(Up.family, up.matmul, _sum_of, up):
            yield found
    for group in (sorted(own, key=lambda layer: layer.matmul) for own in siblings.values() if len(own) > 1):
        yield Downs(group[0].matmul, group)


def _may_be_an_adapters(layer: Linear) -> bool:
    return is_parameter(layer.weight) and layer.has_fixed_sizes and hint(shape(layer.x)[0]) > MOST_ROWS


def _sum_of(up: Linear) -> Up | None:
    gain, scale, node = 1.0, None, up.matmul
    while len(readers := kinds.readers(node)) == 1 and _is_like(user := readers[0], up.matmul):
        if op_of(user) not in kinds.RESHAPES and not all(map(is_float, user.all_input_nodes)):
            return None
        match [Term(1.0, ((node, 1),))] if op_of(user) in kinds.RESHAPES else terms(user):
            case [Term(factor, ((_, 1),))] if factor:
                gain *= factor
            case [Term(1, ((left, 1), (right, 1)))] if scale is None and not (shape(left) and shape(right)):
                scale = right if left is node else left
            case [Term(_, ((_, 1),)), Term(_, ((_, 1),))] as both:
                own, other = sorted(both, key=lambda term: term.factors[0][0] is not node)
                base = other.factors[0][0]
                is_plain = other.coefficient == 1 and own.coefficient and same_shape(shape(base), shape(node))
                fits = is_plain and _is_like(base, up.matmul) and _is_a_result_for(user, base, up.matmul)
                return Up(user, up, base, gain * own.coefficient, scale) if fits and _is_stored(user) else None
            case _:
                return None
        node = user
    return None


def _is_like(node: Node, product: Node) -> bool:
    """A float32 adapter's sum with a 16-bit result is not, since that would need its operands rounded."""
    has_its_rows = is_float(node) and same_shape(shape(node)[-1:], shape(product)[-1:])
    return has_its_rows and dtype(node) == dtype(product) and count(shape(node)) == count(shape(product))


def _is_a_result_for(total: Node, base: Node, product: Node) -> bool:
    """Whether the base is another matmul's result, which nothing else reads."""
    matmul = _unviewed(base)
    return op_of(matmul) in _MATMULS and matmul is not product and _uses(matmul) == [total]


def _is_stored(total: Node) -> bool:
    """Any other sum joins the kernel that reads it, be that ours or Inductor's."""
    return not any(map(kinds.is_fusible, _uses(total)))


def _unviewed(node: Node) -> Node:
    while op_of(node) in kinds.RESHAPES and same_shape(shape(node)[-1:], shape(source(node))[-1:]):
        node = source(node)
    return node


def _uses(node: Node) -> list[Node]:
    return [reader for reader in lifetimes.readers(node) if not kinds.is_view(reader)]
