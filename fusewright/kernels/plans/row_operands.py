"""What a row kernel reads and writes, as the tuple `operands` of its skeleton."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from fusewright.common.errors import UnsupportedError
from fusewright.common.sizes import Size, hint, same
from fusewright.kernels import strides, terms
from fusewright.kernels.launch import Written
from fusewright.kernels.terms import InRuns, LanesBefore, Load, Picked, Reduction, Term, Write


class RowOperands:
    """The outputs come first. `places` says where each term's operand is."""

    def __init__(self, writes: Sequence[Write], summands: Sequence[Term] = ()) -> None:
        everything, out = terms.in_order([*(write.value for write in writes), *summands]), writes[0].out
        loads = [term for term in everything if isinstance(term, Load) and term.tensor.device == out.device]
        plain = [load for load in loads if load.is_per_lane and not isinstance(load, InRuns)]
        whole = [*(write.out for write in writes), *(load.tensor for load in plain)]
        ends = [load.window[1] for load in loads if load.window]
        self.widths = [tensor.shape[-1] for tensor in whole]  # a chunk's offset is written in the symbols of its width
        self.width = max([*self.widths, *ends], key=lambda size: (not same(size, 1), hint(size)))
        if any(hint(load.tensor.shape[-1]) != hint(self.width) for load in plain if not load.window):
            raise UnsupportedError("rows of different widths share work")
        self.reduces = any(isinstance(term, Reduction) for term in everything)

        shape = [*out.shape[:-1], self.width]
        walked: list[Load | Picked] = [*loads, *(term for term in everything if isinstance(term, Picked))]
        own = [strides.strides_over(shape, write.out) for write in writes]
        own += [strides.strides_of(term, shape) for term in walked]
        sizes, outer = strides.coalesce(shape, own, range(len(shape) - 1), strides.OUTER_AXES)
        steps = [(*rows, lanes[-1]) for rows, lanes in zip(outer, own, strict=True)]
        operands: list[Any] = [(Written(write.out), *step) for write, step in zip(writes, steps, strict=False)]
        found: dict[Term, Any] = {
            term: _operand(term, step) for term, step in zip(walked, steps[len(writes) :], strict=True)
        }
        found |= {term: (term.stop,) for term in everything if isinstance(term, LanesBefore)}
        found |= {term: (term.tensor,) for term in everything if isinstance(term, Load) and term not in found}

        self.places = {term: len(writes) + place for place, term in enumerate(found)}
        self.rows = math.prod(sizes)
        self.arguments = {"operands": (*operands, *found.values()), "rows": self.rows}
        self.arguments |= {"size1": sizes[1], "size2": sizes[2]}
        vectors = [own for own, write in zip(operands, writes, strict=True) if not same(write.out.shape[-1], 1)]
        vectors += [found[load] for load in loads if load.is_per_lane]
        self.strides = [stride for operand in vectors for stride in operand[1:4]]  # that vector accesses depend on


def _operand(term: Load | Picked, steps: tuple[Size, ...]) -> Any:
    if isinstance(term, Picked):
        return term.index, *steps[:3], term.limit
    return term.tensor, term.tensor.stride(0) if term.args else steps[0], *steps[1:], *(term.window or ())
