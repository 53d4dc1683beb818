"""Which element of an earlier tensor each element of a view, a copy or a repeat of it is.

Each axis is a run of digits, the most significant first. A digit steps through a part of one of the base's axes, or
else repeats. Unlike the map in `lanes.py` this follows no element by itself, so every size may stay symbolic.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from fusewright.common.sizes import Size, hint, same
from fusewright.passes.algebra.constant_indices import constant_lanes
from fusewright.passes.algebra.lanes import UntraceableError
from fusewright.passes.algebra.moves import axis_order
from fusewright.passes.graph import kinds, values
from fusewright.passes.graph.values import Value, argument, aten, op_of, shape, source


class Digit(NamedTuple):
    size: Size
    place: tuple[int, int] | None = None  # the base's axis and the step along it, or None for a repeat


Axis = tuple[Digit, ...]


@dataclasses.dataclass(frozen=True)
class AxisMap:
    base: Value
    axes: Sequence[Axis]

    @staticmethod
    def of(base: Value) -> AxisMap:
        return AxisMap(base, [_axis([Digit(size, (axis, 1))]) for axis, size in enumerate(shape(base))])

    @property
    def digits(self) -> list[Digit]:
        return [digit for axis in self.axes for digit in axis]

    @property
    def keeps_order(self) -> bool:
        """Whether it is a reshape of its base."""
        return all(digit.place for digit in self.digits) and _places(self.digits) == _places(self._in_the_base)

    def with_axes(self, axes: Iterable[Axis]) -> AxisMap:
        return AxisMap(self.base, list(axes))

    def broadcast(self, sizes: Sequence[Size]) -> AxisMap:
        padded = [()] * (len(sizes) - len(self.axes)) + list(self.axes)
        return self.with_axes(axis or repeat(size) for axis, size in zip(padded, sizes, strict=True))

    def moved(self, node: Node) -> AxisMap:
        """The map of a node whose only tensor is this one. Raises `UntraceableError`."""
        op, sizes = op_of(node), shape(node)
        if op in kinds.RESHAPES:
            return self.with_axes(regrouped(self.digits, sizes))
        if op in kinds.PERMUTES:
            return self.with_axes(self.axes[axis] for axis in axis_order(node))
        if op in (aten.cat, aten.stack, aten.repeat):
            return self._tiled(node)
        return self._indexed(node) if op in (aten.index, aten.index_select) else self.broadcast(sizes)

    def view(self) -> Value:
        """A planned view of the base, with size 1 along each axis that only repeats."""
        stored, axes = self._in_the_base, [axis if any(digit.place for digit in axis) else () for axis in self.axes]
        digits = [digit for axis in axes for digit in axis]
        order = [_places(stored).index(digit.place) for digit in digits if digit.place]
        view = self.base
        if order != sorted(order):
            view = values.permute(values.reshape(view, [digit.size for digit in stored]), order)
        if len(order) < len(digits):
            view = values.reshape(view, [digit.size if digit.place else 1 for digit in digits])
            view = values.broadcast(view, [digit.size for digit in digits])
        return values.reshape(view, list(map(size_of, axes)))

    @property
    def _in_the_base(self) -> list[Digit]:
        places = {digit.place: digit for digit in self.digits if digit.place}
        return [places[place] for place in sorted(places, key=lambda place: (place[0], -place[1]))]

    def _tiled(self, node: Node) -> AxisMap:
        axes = [()] * (len(shape(node)) - len(self.axes)) + list(self.axes)
        if op_of(node) is aten.stack:
            axes.insert(argument(node, 1, "dim", 0) % len(axes), axes.pop(0))
        tiles = (size // size_of(axis) for size, axis in zip(shape(node), axes, strict=True))
        return self.with_axes((*repeat(times), *axis) for times, axis in zip(tiles, axes, strict=True))

    def _indexed(self, node: Node) -> AxisMap:
        if op_of(node) is aten.index:
            given = {axis: index for axis, index in enumerate(argument(node, 1, "indices")) if index is not None}
        else:
            given = {argument(node, 1, "dim"): argument(node, 2, "index")}
        (axis, index), *others = given.items()
        axes, size = list(self.axes), size_of(self.axes[axis])
        picks, hinted = (None if others or len(shape(index)) != 1 else constant_lanes(index)) or ([], [])
        if not picks or hinted or not isinstance(size, int) or not (times := len(picks) // size):
            raise UntraceableError
        if picks == [*range(size)] * times:
            axes[axis] = (*repeat(times), *axes[axis])
        elif picks == sorted([*range(size)] * times):
            axes[axis] = (*axes[axis], *repeat(times))
        else:
            raise UntraceableError
        return self.with_axes(axes)


def moved_from(node: Any) -> Node | None:
    """The tensor whose elements a node may only rearrange or repeat."""
    op = op_of(node)
    if op in (aten.cat, aten.stack):
        return source(node)[0] if len(set(source(node))) == 1 else None
    is_move = op in kinds.RESHAPES | kinds.PERMUTES | kinds.EXPANDS | kinds.COPIES
    return source(node) if is_move or op in (aten.repeat, aten.index, aten.index_select) else None


def repeat(size: Size) -> Axis:
    return _axis([Digit(size)])


def size_of(axis: Axis) -> Size:
    return math.prod(digit.size for digit in axis)


def regrouped(digits: Sequence[Digit], sizes: Sequence[Size]) -> list[Axis]:
    """The same digits as axes of these sizes, split where they must be. Raises `UntraceableError`."""
    left, axes, unproved = list(digits), [], 0
    for size in reversed(sizes):
        taken: list[Digit] = []
        while not same(size, 1) and (not taken or hint(size_of(tuple(taken))) < hint(size)):
            taken.insert(0, _take(left, size // size_of(tuple(taken))))
        unproved += not same(size_of(tuple(taken)), size)
        axes.append(tuple(taken))
    if left or unproved > 1:  # one follows from the others; more may agree only by chance
        raise UntraceableError
    return axes[::-1]


def _take(digits: list[Digit], wanted: Size) -> Digit:
    """The last digit, or its low part."""
    if not digits or not hint(wanted) or not hint(digits[-1].size):
        raise UntraceableError
    last = digits.pop()
    if hint(wanted) % hint(last.size) == 0:
        return last
    if hint(last.size) % hint(wanted):
        raise UntraceableError
    digits.append(Digit(last.size // wanted, last.place and (last.place[0], last.place[1] * hint(wanted))))
    return Digit(wanted, last.place)


def _axis(digits: Iterable[Digit]) -> Axis:
    return tuple(digit for digit in digits if not same(digit.size, 1))


def _places(digits: Iterable[Digit]) -> list[Any]:
    """What to compare, since comparing sizes could add a guard."""
    return [digit.place for digit in digits]
