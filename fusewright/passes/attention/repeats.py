"""Finds the repeat of a key's or a value's heads, and the sum over each group that its gradient goes through."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from torch.fx import Node

from fusewright.common.sizes import Size, same, same_shape
from fusewright.passes.algebra.axis_maps import AxisMap, Digit, moved_from, size_of
from fusewright.passes.algebra.lanes import UntraceableError
from fusewright.passes.attention.readings import is_cast
from fusewright.passes.graph import kinds
from fusewright.passes.graph.values import MAX_VIEWS, Value, argument, aten, cast, dtype, op_of, reshape, shape, source


class Repeat(NamedTuple):
    heads: AxisMap  # each of them once
    group: Size  # the query heads that share one
    steps: Sequence[Node]  # from the base to the operand
    is_grouped: bool  # those query heads follow each other

    def unrepeated(self) -> Value:
        view = self.heads.view()
        for step in filter(is_cast, self.steps):
            view = cast(view, dtype(step))
        return view


class GroupSum(NamedTuple):
    places: AxisMap  # of its elements in a gradient with each head once
    steps: Sequence[Node]  # from the gradient to the sum

    def of(self, gradient: Node) -> Value:
        total = self.steps[-1]
        return cast(reshape(AxisMap(gradient, self.places.axes).view(), shape(total)), dtype(total))


def repeat_before(operand: Node) -> Repeat | None:
    """The last steps before a `[batch, heads, keys, width]` operand, if they repeat only its heads."""
    path = [operand]
    while len(path) <= MAX_VIEWS and (inner := source(path[-1]) if is_cast(path[-1]) else moved_from(path[-1])):
        path.append(inner)
        if op_of(inner) in (aten.unsqueeze, aten.clone):
            continue
        with contextlib.suppress(UntraceableError):
            found = AxisMap.of(inner)
            for step in reversed(path[:-1]):
                found = found if is_cast(step) else found.moved(step)
            batch, heads, *others = found.axes
            stored = tuple(digit for digit in heads if digit.place)
            once = found.with_axes([batch, stored, *others])
            if stored != heads and all(digit.place for digit in once.digits):
                group = size_of(tuple(digit for digit in heads if not digit.place))
                return Repeat(once, group, path[-2::-1], all(digit.place for digit in heads[: len(stored)]))
    return None


def sum_after(gradient: Node, repeat: Repeat) -> GroupSum | None:
    """If all that reads a gradient is a sum over exactly the heads of each group."""
    axes = list(AxisMap.of(repeat.heads.view()).axes)
    axes[1] = (*axes[1], Digit(repeat.group))
    found, steps = AxisMap(gradient, axes), [gradient]
    with contextlib.suppress(UntraceableError):
        while len(steps) <= MAX_VIEWS and len(steps[-1].users) == 1:
            steps += steps[-1].users
            if op_of(step := steps[-1]) is aten.sum:
                return _summed(found, steps[1:])
            if op_of(step) in kinds.RESHAPES | kinds.PERMUTES | kinds.COPIES:
                found = found.moved(step)
            elif not is_cast(step):
                break
    return None


def _summed(terms: AxisMap, steps: Sequence[Node]) -> GroupSum | None:
    summed = {axis % len(terms.axes) for axis in argument(steps[-1], 1, "dim") or range(len(terms.axes))}
    if any(bool(digit.place) == (axis in summed) for axis, own in enumerate(terms.axes) for digit in own):
        return None
    keeps_axes = len(shape(steps[-1])) == len(terms.axes)
    left = [() if axis in summed else own for axis, own in enumerate(terms.axes) if keeps_axes or axis not in summed]
    return GroupSum(terms.with_axes(left), steps) if same_shape([*map(size_of, left)], shape(steps[-1])) else None


def are_alike(key: Repeat | None, value: Repeat | None) -> bool:
    return key is not None and value is not None and same(key.group, value.group)
