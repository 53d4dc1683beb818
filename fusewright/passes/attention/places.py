"""Where the element at a variable index of a view, a copy or an assembled tensor comes from."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.fx import Node

from fusewright.common.sizes import Size, hint, same
from fusewright.passes.algebra.moves import axis_order
from fusewright.passes.attention.inequalities import ZERO, Linear, Region
from fusewright.passes.attention.unknowns import Unknowns
from fusewright.passes.graph import kinds
from fusewright.passes.graph.values import argument, aten, dtype, example, op_of, prims, shape, source

Index: TypeAlias = Sequence[Linear]
Origins: TypeAlias = Iterator[tuple[Region, Any, Index]]  # in a region, an element of a tensor, a number, or None


class Lookup(NamedTuple):
    place: Index  # in the table, but for these axes
    axes: Sequence[int]
    indices: Sequence[tuple[Node, Index]]  # where the place along each of them is read


def origins(node: Node, index: Index, region: Region, unknowns: Unknowns) -> Origins | None:
    follow = _FOLLOWERS.get(op_of(node))
    return follow(node, index, region, unknowns) if follow else None


def broadcast(index: Index, sizes: Sequence[Size]) -> Index:
    own = index[len(index) - len(sizes) :]
    return [ZERO if same(size, 1) else place for place, size in zip(own, sizes, strict=True)]


def replaced(index: Index, axis: int, place: Linear) -> Index:
    return [*index[:axis], place, *index[axis + 1 :]]


def lookup(node: Node, index: Index) -> Lookup | None:
    if op_of(node) in (aten.gather, aten.index_select):
        if not index or not shape(source(node)):
            return None
        axis = argument(node, 1, "dim") % len(index)
        own = index if op_of(node) is aten.gather else [index[axis]]
        return Lookup(index, [axis], [(argument(node, 2, "index"), own)])
    given = {axis: picks for axis, picks in enumerate(argument(node, 1, "indices")) if picks is not None}
    first, rank = min(given), max(len(shape(picks)) for picks in given.values())
    if max(given) - first >= len(given) or any(dtype(picks) in (torch.bool, torch.uint8) for picks in given.values()):
        return None
    own = [*index[:first], *[ZERO] * len(given), *index[first + rank :]]
    return Lookup(own, list(given), [(picks, index[first : first + rank]) for picks in given.values()])


def _same_place(node: Node, index: Index, region: Region, unknowns: Unknowns) -> Origins:
    yield region, node.args[1] if op_of(node) is aten.copy else source(node), index


def _permuted(node: Node, index: Index, region: Region, unknowns: Unknowns) -> Origins:
    order = list(axis_order(node))
    yield region, source(node), [index[order.index(axis)] for axis in range(len(index))]


def _reshaped(node: Node, index: Index, region: Region, unknowns: Unknowns) -> Origins:
    """Axes that are merged or split must have constant sizes."""
    old = shape(source(node))
    axes = [axis for axis, size in enumerate(old) if not same(size, 1)]
    new = [(place, size) for place, size in zip(index, shape(node), strict=True) if not same(size, 1)]
    own = [ZERO] * len(old)
    for end in (0, -1):
        while axes and new and same(old[axes[end]], new[end][1]):
            own[axes.pop(end)] = new.pop(end)[0]
    inner = [*(old[axis] for axis in axes[1:]), *(size for _, size in new[1:])]
    if not all(hint(size) and same(size, hint(size)) for size in inner):
        yield region, None, ()
        return
    flat = ZERO
    for place, size in new:
        flat = flat * hint(size) + place
    for at, axis in enumerate(axes):
        step = math.prod(hint(old[later]) for later in axes[at + 1 :])
        own[axis] = unknowns.quotient(flat, step)
        flat -= own[axis] * step
    yield region, source(node), own


def _starts(node: Node, at: int, axis: int, region: Region, unknowns: Unknowns) -> Iterator[tuple[Region, Linear]]:
    """A negative one counts from the end, and stops at the beginning."""
    start = unknowns.size(example(argument(node, at, "index" if "select" in str(node.target) else "start")) or 0)
    from_the_end = start + unknowns.size(shape(source(node))[axis])
    for part, is_negative in unknowns.by_sign(start, region):
        if is_negative:
            yield from ((own, ZERO if is_cut else from_the_end) for own, is_cut in unknowns.by_sign(from_the_end, part))
        else:
            yield part, start


def _sliced(node: Node, index: Index, region: Region, unknowns: Unknowns) -> Origins:
    axis = argument(node, 1, "dim", 0) % len(shape(source(node)))
    step = argument(node, 4, "step", 1)
    for part, start in _starts(node, 2, axis, region, unknowns):
        if op_of(node) is aten.select:
            yield part, source(node), [*index[:axis], start, *index[axis:]]
        elif isinstance(step, int):
            yield part, source(node), replaced(index, axis, start + index[axis] * step)
        else:
            yield part, None, ()


def _inside(place: Linear, size: Linear, region: Region, unknowns: Unknowns) -> Iterator[tuple[Region, bool]]:
    for part, is_before in unknowns.by_sign(place, region):
        yield from [(part, False)] if is_before else unknowns.by_sign(place - size, part)


def _scattered(node: Node, index: Index, region: Region, unknowns: Unknowns) -> Origins:
    axis, piece = argument(node, 2, "dim", 0) % len(index), argument(node, 1, "src")
    is_slice = op_of(node) is aten.slice_scatter
    if argument(node, 5, "step", 1) != 1:
        yield region, None, ()
        return
    size = unknowns.size(shape(piece)[axis] if is_slice else 1)
    for whole, start in _starts(node, 3, axis, region, unknowns):
        own = [*index[:axis], *[index[axis] - start] * is_slice, *index[axis + 1 :]]
        for part, is_inside in _inside(index[axis] - start, size, whole, unknowns):
            yield (part, piece, own) if is_inside else (part, source(node), index)


def _joined(node: Node, index: Index, region: Region, unknowns: Unknowns) -> Origins:
    axis = argument(node, 1, "dim", 0) % len(index)
    place = index[axis]
    for piece in (piece for piece in source(node) if len(shape(piece)) == len(index)):  # an empty one may be flat
        size = unknowns.size(shape(piece)[axis])
        for part in unknowns.narrowed(region, place, size - place - 1):
            yield part, piece, replaced(index, axis, place)
        place -= size


def _padded(node: Node, index: Index, region: Region, unknowns: Unknowns) -> Origins:
    own, inside = list(index), [region]
    for axis, before in zip(reversed(range(len(index))), argument(node, 1, "pad")[::2], strict=False):
        own[axis] -= unknowns.size(example(before))
        size = unknowns.size(shape(source(node))[axis])
        parts = [part for whole in inside for part in _inside(own[axis], size, whole, unknowns)]
        yield from ((part, argument(node, 2, "value", 0), ()) for part, is_inside in parts if not is_inside)
        inside = [part for part, is_inside in parts if is_inside]
    yield from ((part, source(node), own) for part in inside)


def _flipped(node: Node, index: Index, region: Region, unknowns: Unknowns) -> Origins:
    for axis in (axis % len(index) for axis in argument(node, 1, "dims") if index):
        index = replaced(index, axis, unknowns.size(shape(node)[axis]) - index[axis] - 1)
    yield region, source(node), index


def _repeated(node: Node, index: Index, region: Region, unknowns: Unknowns) -> Origins:
    old, own = shape(source(node)), list[Linear]()
    for place, size, tiled in zip(index[::-1], old[::-1], shape(node)[::-1], strict=False):
        if not same(size, tiled) and not (hint(size) and same(size, hint(size))):
            yield region, None, ()
            return
        own.insert(0, place if same(size, tiled) else place - unknowns.quotient(place, hint(size)) * hint(size))
    yield region, source(node), own


def _triangle(node: Node, index: Index, region: Region, unknowns: Unknowns) -> Origins:
    above = index[-1] - index[-2] - unknowns.size(example(argument(node, 1, "diagonal", 0)))
    for part, is_cut in unknowns.by_sign(-above if op_of(node) is aten.tril else above, region):
        yield part, 0 if is_cut else source(node), index


_FOLLOWERS: dict[Any, Callable[[Node, Index, Region, Unknowns], Origins]] = {
    **dict.fromkeys(kinds.COPIES | kinds.CASTS | kinds.EXPANDS, _same_place),
    **dict.fromkeys([aten.copy, aten.detach, prims.device_put], _same_place),
    **dict.fromkeys(kinds.PERMUTES, _permuted),
    **dict.fromkeys(kinds.RESHAPES, _reshaped),
    **dict.fromkeys(kinds.SLICES, _sliced),
    **dict.fromkeys(kinds.SCATTERS, _scattered),
    **dict.fromkeys([aten.flip, prims.rev], _flipped),
    **dict.fromkeys([aten.tril, aten.triu], _triangle),
    aten.cat: _joined,
    aten.constant_pad_nd: _padded,
    aten.repeat: _repeated,
}
