"""Reads a write as one side of the rotary skeleton, and prints the functions for its slots."""

from __future__ import annotations

from typing import Any

from fusewright.common.errors import UnsupportedError
from fusewright.common.sizes import count
from fusewright.kernels import terms
from fusewright.kernels.source import pure_function
from fusewright.kernels.terms import LanesBefore, Load, Mean, Reduction, Rotated, Term, Write


class Side:
    def __init__(self, write: Write) -> None:
        self.write, self.shape = write, write.out.shape
        everything = terms.in_order([write.value])
        loads = [term for term in everything if isinstance(term, Load)]
        rotations = [term for term in everything if isinstance(term, Rotated)]
        self.rotation = next(iter(rotations), None)
        self.means = [term for term in everything if isinstance(term, Mean)]
        self.scalars = [load for load in loads if not load.tensor.ndim]
        self.streamed = [load for load in loads if load.tensor.ndim and count(load.tensor.shape) == count(self.shape)]
        self.shared = [load for load in loads if load not in (*self.scalars, *self.streamed)]

        self._before = terms.in_order(rotations) if rotations else everything
        is_odd = any(isinstance(term, LanesBefore | Reduction) and term not in self.means for term in everything)
        if is_odd or len(rotations) > 1 or any(load.args for load in loads) or not self.streamed:
            raise UnsupportedError("beside one rotation, the rotary kernel takes only pointwise work and means")
        if len({mean.heads_axis for mean in self.means}) > 1:
            raise UnsupportedError("one mean is over a head, and another across heads")
        if self.rotation and self.rotation.pairing.interleaved != self.rotation.pairing.interleaved_out:
            later = [arg for term in everything if term not in self._before for arg in term.args]
            if any(arg in self._before and arg is not self.rotation and _has_lanes(arg) for arg in later) or any(
                load.tensor.ndim and load not in self._before for load in loads
            ):
                raise UnsupportedError("an operand comes after a rotation that changes the pairing")

    @property
    def heads_axis(self) -> int | None:
        return self.means[0].heads_axis if self.means else None

    def functions(self) -> dict[str, Any]:
        early = [mean for mean in self.means if mean in self._before]
        late = [mean for mean in self.means if mean not in early]
        values: list[Term] = [*self.streamed, *self.shared, *filter(None, [self.rotation])]
        parameters = {"values": values, "known": [*self.scalars, *early, *late]}

        def argument_of(term: Term) -> Any:
            return pure_function(term.args[0], parameters)

        return {
            "MEANS": (tuple(map(argument_of, early)), tuple(map(argument_of, late))),
            "TO_ROTATE": argument_of(self.rotation) if self.rotation else (),
            "RESULT": pure_function(self.write.value, parameters),
        }


def _has_lanes(term: Term | float) -> bool:
    return isinstance(term, Term) and term.is_per_lane
