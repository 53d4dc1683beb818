"""Follows a result that the model cuts along an outer axis, as it does to treat text and image tokens apart."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from torch.fx import Node

from fusewright.common.sizes import hint, same, same_shape
from fusewright.ops.chains.chain import activations_of, in_order, skeleton_of
from fusewright.ops.stages.cat import Cat
from fusewright.passes.graph import kinds
from fusewright.passes.graph.values import Value, argument, aten, dtype, example, op_of, shape, source
from fusewright.passes.merging.growth import Growth, ProducerOf
from fusewright.passes.merging.joins import edge_to, substituted
from fusewright.passes.merging.placement import cut_of, destination_of
from fusewright.passes.merging.views import CannotFollowError, Narrow, viewed
from fusewright.passes.rewriting.region import same_layout
from fusewright.passes.sites.match import Draft, Output

_OPEN_END = 2**62


def rejoined(draft: Draft) -> Draft | None:
    """The same chain up to `cat([y[:, :n], y[:, n:]], 1)`, if that is all that reads its result y."""
    *sides, result = draft.outputs
    parts = kinds.readers(root := result.roots[0]) if len(result.roots) == 1 else []
    cats = {reader for part in parts for reader in kinds.readers(part)}
    if len(parts) != 2 or len(cats) != 1 or (cat := cats.pop()).target is not aten.cat.default:
        return None
    if sorted(source(cat)) != sorted(parts) or not all(part.target is aten.slice.Tensor for part in parts):
        return None
    (axis, start, cut), (other_axis, resumed, stop) = (_bounds(part, 1) for part in source(cat))
    has_bounds = stop is None and all(own is not None for own in (start, cut, resumed))
    if not has_bounds or not same(start, 0) or not same(cut, resumed):
        return None
    is_along_it = axis == other_axis == _from_the_end(argument(cat, 1, "dim", 0), cat)
    if not is_along_it or not same_layout(example(cat), example(root)):
        return None
    outputs, inside = [*sides, result._replace(roots=[cat])], draft.inside | {*parts, cat}
    return dataclasses.replace(draft, outputs=outputs, inside=inside, absorbed=draft.absorbed | {root})


class _Placement(NamedTuple):
    """A chain's result in place of the first or the last rows of a tensor."""

    whole: Node
    part: Node
    axis: int
    is_last: bool
    others: Node | None = None  # the slice that holds the other rows, if a cat joins them


def _placement_at(node: Any, chain_of: ProducerOf) -> _Placement | None:
    """`y[:, n:] = part`, or `cat([y[:, :n], part], 1)`"""
    if op_of(node) is aten.slice_scatter:
        axis, start, stop = _bounds(node, 2)
        is_at_an_end = start is not None and (stop is None or same(start, 0))
        return _Placement(source(node), node.args[1], axis, stop is None) if is_at_an_end else None
    if op_of(node) is not aten.cat or len(parts := source(node)) != 2:
        return None
    is_last = edge_to(parts[1], chain_of) is not None
    others, part = parts if is_last else parts[::-1]
    if others.target is not aten.slice.Tensor or not same_shape(shape(source(others)), shape(node)):
        return None
    axis = _from_the_end(argument(node, 1, "dim", 0), node)
    return _Placement(source(others), part, axis, is_last, others) if dtype(others) == dtype(part) else None


def over_its_norm(root: Node, draft: Draft, growth: Growth) -> Draft | None:
    """`y = norm(x); y[:, n:] = chain(y[:, n:])`, as a cat of the first rows' norm and the others' norm and chain."""
    end: Any = destination_of(root)
    chain_of = dict[Any, Draft]({root: draft}).get
    if len(draft.outputs) > 1 or (placement := _placement_at(end, chain_of)) is None:
        return None
    (whole, part, axis, is_last, others), value = placement, draft.outputs[0].value
    written, normed = edge_to(part, chain_of), edge_to(whole, growth.plain)
    if not written or not normed or written.views or normed.views or axis == -1:
        return None
    length, rest = draft.shape[axis], shape(whole)[axis] - draft.shape[axis]
    own, other = Narrow(axis, rest if is_last else 0, length), Narrow(axis, 0 if is_last else length, rest)
    cuts = [x for x in activations_of([value]) if any(_is_a_cut(x, y, own) for y in (*normed.passed, normed.start))]
    has_its_norm = normed.start in draft.inside
    if hint(rest) <= 0 or not (cuts or has_its_norm) or (others and not _is_a_cut(others, whole, other)):
        return None

    norm = growth.with_pointwise_operands(normed.producer)
    try:
        (read,), (kept,) = (viewed([norm.outputs[-1].value], view) for view in (own, other))
    except CannotFollowError:
        return None
    parts = kept, *substituted([value], dict.fromkeys(cuts, read))
    joined = Cat(parts if is_last else parts[::-1], axis)
    if len(norm.outputs) > 1 or skeleton_of(in_order([joined])) is None:
        return None
    return Draft(
        [Output(joined, [end])],
        shape(end),
        [*norm.matches, *draft.matches],
        draft.pinned | norm.pinned,
        inside=draft.inside | norm.inside | {*written.passed, *normed.passed, end, others or end},
        absorbed=draft.absorbed | norm.absorbed | {root, whole, *norm.outputs[-1].roots},
        exact=draft.exact | norm.exact,
    )


def _is_a_cut(x: Value, whole: Value, cut: Narrow) -> bool:
    base = x
    while base is not whole and kinds.is_view(base):
        base = source(base)
    if base is not whole:
        return False
    own, wanted = ((*t.shape, *t.stride(), t.storage_offset()) for t in (example(x), example(cut.operand(whole))))
    return same_shape(own, wanted)


def _bounds(node: Node, first: int) -> tuple[int, Any, Any]:
    """The axis, start and stop of a slice. A start of None is one with a step, and a stop of None an open one."""
    axis, start, stop, step = example(cut_of(node, first))
    is_open = stop is None or (isinstance(stop, int) and stop >= _OPEN_END)
    start = 0 if start is None else start
    return _from_the_end(axis, node), start if same(step, 1) else None, None if is_open else stop


def _from_the_end(axis: int, node: Node) -> int:
    return axis % len(shape(node)) - len(shape(node))
