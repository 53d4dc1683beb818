"""Finds the copies that a model makes around attention only to move its heads before or after its tokens.

A projection leaves `[batch, tokens, heads, width]`, the next one wants that again, and the back ends take either order.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch.fx import Node

from fusewright.common.sizes import count, hint, same, same_shape
from fusewright.passes.algebra.moves import axis_order
from fusewright.passes.attention import built_in, few_queries
from fusewright.passes.graph import aliases, kinds
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import argument, aten, dtype, example, is_tensor, op_of, shape, source
from fusewright.passes.rewriting import strides
from fusewright.passes.rewriting.building import Builder
from fusewright.passes.rewriting.region import same_layout

_SWAP = [0, 2, 1, 3]
_PRODUCTS = (aten.mm, aten.addmm)
_ALIGNMENT = 16  # bytes
_REACH = 32  # nodes before an operand


class Copies(NamedTuple):
    """Those of one call."""

    call: Node
    before: list[Node]  # where its operands come to lie with their heads first
    of_the_result: Node | None

    @property
    def root(self) -> Node:
        return self.of_the_result or self.before[-1]

    @property
    def products(self) -> list[Node]:
        """Those that will be written in place."""
        return [product for own in self.before for product in _products_joined_in(own)]


def around_each(calls: Iterable[Node], facts: GraphFacts) -> list[Copies]:
    return list(filter(None, (_around(call, facts) for call in calls)))


def _around(call: Node, facts: GraphFacts) -> Copies | None:
    reading = built_in.read(call)
    if reading is None or len(reading.scores) != 4 or few_queries.is_for_few_queries(reading):
        return None
    if any(own is not reading.result and own.users for own in call.users):  # a backward pass reads it all again
        return None
    after = _copy_after(reading.result)
    of_the_query = list(_origins(reading.query)) if after else []
    turned = [*of_the_query, *_origins(reading.key)] if of_the_query else []
    attended: tuple[Any, ...] = reading.key, reading.value
    spared = [own for own in attended if _is_a_copied_product(own) or _products_joined_in(own)]
    before = sorted(own for own in {*turned, *spared} if not _could_be_told(own, facts))
    return Copies(call, before, after if turned else None) if before else None


def spare(copies: Copies, builder: Builder) -> list[Node]:
    """Returns what stands in their place."""
    new = []
    for old in filter(kinds.readers, copies.before):  # calls may share an operand
        with builder.before(old):
            new.append(_as_it_lay(old, builder))
        strides.replace(old, new[-1])
    if clone := copies.of_the_result:
        if not same_layout(example(clone), example(source(clone))):
            raise strides.StridesMatterError
        new.append(source(clone))
        strides.replace(clone, source(clone))
    return new


def _as_it_lay(old: Node, builder: Builder) -> Node:
    if products := _products_joined_in(old):  # Inductor has each product written into a cat of matrices
        joined = builder.call(aten.cat.default, products, 0)
        _, heads, _, width = map(hint, shape(old))
        return builder.call(
            aten.permute.default, builder.call(aten.reshape.default, joined, [1, -1, heads, width]), _SWAP
        )
    if op_of(old) is aten.cat:
        parts = [builder.call(aten.permute.default, part, _SWAP) for part in source(old)]
        return builder.call(aten.permute.default, builder.call(aten.cat.default, parts, 1), _SWAP)
    return _copied(old)


def _copy_after(result: Node) -> Node | None:
    with contextlib.suppress(ValueError):
        (swapped,) = kinds.readers(result)
        (clone,) = kinds.readers(swapped)
        if _is_a_swap(swapped) and op_of(clone) is aten.clone and example(clone).is_contiguous():
            return None if aliases.is_returned(clone) else clone
    return None


def _origins(operand: Any) -> Iterator[Node]:
    """The copies and cats from which an operand has its layout."""
    pending, seen = [operand], {operand}
    for node in pending:
        if not _is_like(node, operand) or _has_tokens_first(node) or len(seen) > _REACH:
            continue
        if _has_tokens_first(_copied(node)) or (_is_along(node, 2) and all(map(_has_tokens_first, source(node)))):
            yield node
        elif strides.inherits_strides(node) or op_of(node) in (aten.slice_scatter, aten.clone):
            pending += [own for own in node.all_input_nodes if own not in seen]
            seen.update(pending)


def _copied(node: Node) -> Node:
    """The tensor of the same shape that a node is a copy of, as after `contiguous()` or a repeat by one."""
    inner = node
    while op_of(inner) in kinds.RESHAPES | kinds.EXPANDS | {aten.clone} and count(shape(inner)) == count(shape(node)):
        inner = source(inner)
    return inner if same_shape(shape(inner), shape(node)) else node


def _is_a_copied_product(node: Any) -> bool:
    inner = _copied(node)
    return inner is not node and _is_a_swap(inner) and _has_tokens_first(inner) and bool(_product_in(source(inner)))


def _products_joined_in(node: Any) -> list[Node]:
    """Those whose rows are the tokens of one sample, if nothing else reads them."""
    batch, heads, _, width = shape(node)
    if _is_a_swap(node) and _is_along(source(node), 1):
        parts = source(source(node))
    elif _is_along(node, 2) and all(map(_is_a_swap, source(node))):
        parts = list(map(source, source(node)))
    else:
        return []
    products = [own for own in map(_product_in, parts) if own and dtype(own) == dtype(node)]
    has_fixed_sizes = same_shape([batch, heads, width], [1, hint(heads), hint(width)])
    are_whole = all(same(shape(own)[-1], heads * width) for own in products)
    return products if has_fixed_sizes and are_whole and len(set(products)) == len(parts) else []


def _product_in(node: Node) -> Node | None:
    while op_of(node) in kinds.RESHAPES and len(kinds.readers(node)) == 1:
        node = source(node)
    return node if op_of(node) in _PRODUCTS and len(kinds.readers(node)) == 1 else None


def _could_be_told(node: Node, facts: GraphFacts) -> bool:
    return aliases.is_returned(node) or any(map(facts.writes.touch, (node, _copied(node))))


def _is_along(node: Any, axis: int) -> bool:
    is_a_cat = node.target is aten.cat.default and all(len(shape(part)) == 4 for part in source(node))
    return is_a_cat and argument(node, 1, "dim", 0) % 4 == axis


def _is_a_swap(node: Node) -> bool:
    return op_of(node) in kinds.PERMUTES and axis_order(node) == _SWAP


def _is_like(node: Node, operand: Node) -> bool:
    return is_tensor(node) and same_shape(shape(node), shape(operand))


def _has_tokens_first(node: Node) -> bool:
    """And is aligned, as the back ends need."""
    tensor = example(node)
    sample, head, token, lane, start = map(hint, (*tensor.stride(), tensor.storage_offset()))
    is_aligned = all(step * tensor.itemsize % _ALIGNMENT == 0 for step in (sample, head, token, start))
    return lane == 1 and 0 < head < token and is_aligned
