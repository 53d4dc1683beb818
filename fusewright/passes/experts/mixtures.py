"""The family: the routed layers of a mixture with their weighted sum, as one site, and its router as another."""

from __future__ import annotations

import dataclasses
import heapq
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch.fx import Node

from fusewright.common import private_torch
from fusewright.common.sizes import Size, count, hint, is_data_dependent, same
from fusewright.ops.stages.experts.routed import Combined
from fusewright.ops.stages.pointwise import Pointwise
from fusewright.ops.stages.stage import Operand
from fusewright.passes.algebra.arithmetic import is_float, number
from fusewright.passes.algebra.axis_maps import AxisMap, repeat, size_of
from fusewright.passes.algebra.lanes import UntraceableError
from fusewright.passes.experts import indices, routers
from fusewright.passes.experts.indices import behind, rows_put
from fusewright.passes.experts.pairs import Pairs, unsorting
from fusewright.passes.experts.products import RoutedMatmul, routed_at, with_vectors
from fusewright.passes.graph import kinds
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import Value, argument, aten, call, op_of, reshape, shape, source
from fusewright.passes.matmul.products import PRODUCTS, product_at
from fusewright.passes.rewriting.region import DeclinedError, between
from fusewright.passes.sites.family import Family, Precedence
from fusewright.passes.sites.match import Draft, Match, NearMiss, Output, guarded

MOST_TOKENS = 512  # the reference copies an expert's weights for each pair
_REACH = 96  # nodes after a matmul


@dataclasses.dataclass(eq=False)
class Experts(Match):
    family = "experts"
    grows = False

    stage: Operand
    sizes: Sequence[Size]
    pairs: Pairs
    inside: frozenset[Node]
    glus: Sequence[Match]  # which are computed inside it
    order: Node | None = None  # where the root holds sorted pairs, the indices that sort them

    def claims(self, facts: GraphFacts) -> Collection[Node]:
        return self.root, *self.pairs.starts

    def draft(self, facts: GraphFacts) -> Draft:
        derived = {self.root: self._sorted} if self.order else None
        return Draft(
            [Output(self.stage, [self.root], derived=derived)],
            self.sizes,
            [*self.glus, self],
            self.pairs.pinned,
            starts=list(dict.fromkeys([*self.pairs.starts, self.root])),
            checked=self.inside.__contains__,
            absorbed=self.inside - {self.root},
        )

    def _sorted(self, result: Value) -> Value:
        return call(aten.index.Tensor, reshape(result, shape(self.root)), [self.order])

    def layers(self, alone: Draft) -> Draft | None:
        return None if self.order else alone

    def offers(self, alone: Draft) -> Mapping[Value, Draft]:
        return {} if self.order else {self.root: alone}


class _Sum(NamedTuple):
    """Over each token's choices, of the product of the `factors`."""

    tokens: Size
    choices: Size
    factors: Sequence[AxisMap]
    sort: Node | None = None
    addend: Node | None = None


def recognise(facts: GraphFacts, glus: Sequence[Match]) -> Iterator[Match | NearMiss]:
    matmuls = facts.calls([*PRODUCTS, *filter(kinds.is_grouped_op, facts.ops)]) if _may_have_experts(facts) else []
    attempts = {node: guarded(Experts.family, node, _routed, node) for node in matmuls}
    yield from (miss for miss in attempts.values() if isinstance(miss, NearMiss))
    products = {node: own for node, own in attempts.items() if isinstance(own, RoutedMatmul)}
    carried, sums = _followed(products, facts)
    by_root, covered, misses = {glu.root: glu for glu in glus}, set[Node](), dict[Node, NearMiss]()

    ends = [node for node in carried if node in products or unsorting(node)]  # for where the sum cannot be read
    for root in sorted({*sums, *ends}, reverse=True):
        if root not in covered:
            last = sums.get(root) or carried[root]
            found = guarded(Experts.family, root, _ending_at, root, products[last], carried, by_root, facts)
            if isinstance(found, Experts):
                covered |= found.inside
                yield found
            elif found:
                misses.setdefault(last, dataclasses.replace(found, root=last))
    inputs = {own.x.base for own in products.values()}
    feeding = {last for node, last in carried.items() if node in inputs}
    for node in (node for node in products if node not in covered and node not in feeding):  # once for a mixture
        yield misses.get(node) or NearMiss(Experts.family, node, "it has no result for any token")
    for chosen in dict.fromkeys(own.chosen for own in products.values() if _has_few_tokens(own)):
        yield from filter(None, [guarded(Experts.family, chosen, routers.behind_the_choices, chosen, facts)])


FAMILY = Family(Experts.family, recognise, Precedence.EXPERTS, builds_on=("glu",))


def _may_have_experts(facts: GraphFacts) -> bool:
    tables = map(source, facts.calls([aten.index, aten.index_select]))
    return any(map(kinds.is_grouped_op, facts.ops)) or any(len(shape(table)) == 3 for table in tables)


def _routed(node: Node) -> RoutedMatmul | NearMiss | None:
    try:
        return routed_at(node)
    except DeclinedError as error:
        return NearMiss(Experts.family, node, str(error))


def _has_few_tokens(product: RoutedMatmul) -> bool:
    return count(shape(product.chosen)[:-1] or shape(product.chosen)) <= MOST_TOKENS


def _followed(products: Collection[Node], facts: GraphFacts) -> tuple[dict[Node, Node], dict[Node, Node]]:
    """The nodes that hold a value for each pair, and those that may sum them. Each with the last matmul before it."""
    carried, sums = dict[Node, Node](), dict[Node, Node]()
    for product in products:
        pending, seen = [(facts.position[product], product)], {product}
        while pending and len(seen) < _REACH:
            _, node = heapq.heappop(pending)
            if node is not product and _may_sum(node):
                sums |= {} if node in products else {node: product}
            elif node is product or kinds.is_fusible(node) or rows_put(node):
                carried[node] = product
                for reader in (reader for reader in kinds.readers(node) if reader not in seen):
                    seen.add(reader)
                    heapq.heappush(pending, (facts.position[reader], reader))
    return carried, sums


def _may_sum(node: Node) -> bool:
    if op_of(node) is aten.sum:
        return not argument(node, 2, "keepdim") or _is_over_choices(node)
    return op_of(node) in PRODUCTS or kinds.is_grouped_matmul(node) or bool((rows_put(node) or [False])[-1])


def _is_over_choices(total: Node) -> bool:
    rank = len(shape(source(total)))
    return rank > 1 and [axis % rank for axis in argument(total, 1, "dim") or ()] == [rank - 2]


def _ending_at(
    root: Node, like: RoutedMatmul, carried: Collection[Node], glus: Mapping[Node, Match], facts: GraphFacts
) -> Experts | NearMiss | None:
    try:
        return _read(root, like, carried, glus, facts)
    except DeclinedError as error:
        return NearMiss(Experts.family, root, str(error))
    except UntraceableError:
        return NearMiss(Experts.family, root, "a tensor's axes cannot be matched with the tokens and their choices")


def _read(
    root: Node, like: RoutedMatmul, carried: Collection[Node], glus: Mapping[Node, Match], facts: GraphFacts
) -> Experts | None:
    *outer, last = shape(like.chosen) or [1]
    choices = last if outer and same(last, hint(last)) else 1
    order = _order_of(like, root, facts) if kinds.is_grouped_matmul(root) else None
    whole = _Sum(math.prod(outer) * last // choices, choices, [AxisMap.of(root)], order and source(order))
    total = whole if root in carried else _sum_at(root, carried)
    if total is None or hint(total.tokens) * hint(total.choices) != count(shape(like.chosen)) or not is_float(root):
        return None
    if not count(shape(root)) or is_data_dependent(total.tokens) or _may_be_a_length(total):
        return None
    if hint(total.tokens) > MOST_TOKENS:
        raise DeclinedError(f"it has over {MOST_TOKENS} tokens")

    pairs = Pairs(total.tokens, total.choices, like, carried, facts)
    stage, *weights = (pairs.of(factor, total.sort) for factor in total.factors)
    lanes = size_of(tuple(total.factors[0].digits)) // (total.tokens * total.choices)
    sizes = [total.tokens, total.choices, lanes]
    if total is not whole:
        stage, sizes = Combined(Pointwise("mul", (stage, *weights)) if weights else stage), [total.tokens, lanes]
    if total.addend is not None and number(total.addend) != 0:
        stage = Pointwise("add", (total.addend, stage))
    inside = frozenset({*between(pairs.starts, [], [root, *pairs.starts], facts), *pairs.starts, root})
    return Experts(root, stage, sizes, pairs, inside, [glus[node] for node in sorted(inside) if node in glus], order)


def _order_of(product: RoutedMatmul, matmul: Node, facts: GraphFacts) -> Node:
    for order in (user for sort in facts.calls([aten.sort]) for user in sort.users if user < matmul):
        if (sort := indices.sort_of(order)) and indices.flattened(source(sort)) is product.chosen:
            return order
    raise DeclinedError("its rows are not sorted by the experts that its offsets count")


def _may_be_a_length(total: _Sum) -> bool:
    """The kernels are compiled for one number of choices. With `dynamic=True`, every size of an input is symbolic."""
    is_known_to_vary = private_torch.dynamo.config.assume_static_by_default or same(total.tokens, hint(total.tokens))
    return not same(total.choices, hint(total.choices)) and bool(is_known_to_vary)


def _sum_at(node: Node, carried: Collection[Node]) -> _Sum | None:
    if product_at(node):  # as `einsum` spells a weighted sum
        for results, weights in (own for own in with_vectors(node) if own.matrices.base in carried):
            tokens, lanes, choices = results.axes
            each = weights.with_axes([weights.axes[0], weights.axes[2], repeat(size_of(lanes))])
            return _Sum(size_of(tokens), size_of(choices), [results.with_axes([tokens, choices, lanes]), each])
    if put := rows_put(node):
        table, index, rows, _ = put
        tokens = shape(table)[0]
        choices = shape(index)[0] // tokens
        sort = indices.sort_of_tokens(index, tokens, choices)
        return _Sum(tokens, choices, [behind(rows)], sort, table) if sort and len(shape(table)) == 2 else None
    if op_of(node) is aten.sum and _is_over_choices(node):
        *outer, choices, _ = shape(source(node))
        return _Sum(math.prod(outer), choices, [behind(source(node))])
    return None
