"""Ops write contiguous outputs. A frame turns a chain's axes so that this is the layout its result had."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from fusewright.common.sizes import count, hint
from fusewright.ops.chains.chain import in_order
from fusewright.ops.stages.stage import Operand
from fusewright.passes.graph.values import Value, example, permute, reshape, shape
from fusewright.passes.merging.views import CannotFollowError, Permute, viewed
from fusewright.passes.sites.match import Draft


@dataclasses.dataclass(frozen=True)
class Frame:
    order: Sequence[int] | None = None

    def result(self, value: Value) -> Value:
        return permute(value, [self.order.index(axis) for axis in range(len(self.order))]) if self.order else value


def framed(draft: Draft, results: Sequence[Operand]) -> tuple[Frame, Sequence[Operand]]:
    """Sorts the axes by the strides of the largest root: an axis of size 1 has none."""
    free = [output for output in reversed(draft.outputs) if not output.in_slots]
    lead = max((root for output in free for root in output.roots), key=lambda root: count(shape(root)), default=None)
    if lead is None or count(shape(lead)) != count(draft.shape) or any(output.into for output in free):
        return Frame(), results
    if _by_stride(lead, len(shape(lead))) == list(range(len(shape(lead)))):
        return Frame(), results
    keeps_rows = any(stage.axes() for stage in in_order(results))
    order = _by_stride(reshape(lead, draft.shape), len(draft.shape) - 1 if keeps_rows else len(draft.shape))
    try:
        return (Frame(), results) if order == sorted(order) else (Frame(order), viewed(results, Permute(order)))
    except CannotFollowError:
        return Frame(), results


def _by_stride(value: Value, outer_rank: int) -> list[int]:
    tensor = example(value)
    moving = [axis for axis in range(outer_rank) if hint(tensor.shape[axis]) != 1]
    by_stride = iter(sorted(moving, key=lambda axis: -hint(tensor.stride(axis))))
    return [next(by_stride) if axis in moving else axis for axis in range(tensor.ndim)]
