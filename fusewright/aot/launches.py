"""The Triton launches that stand for all that a target will run."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import torch

from fusewright.aot import calls
from fusewright.kernels import targets, tuning
from fusewright.kernels.launch import Launch
from fusewright.kernels.tuning.tables import MATMULS
from fusewright.lowerings.registry import tensors_of
from fusewright.lowerings.triton import plan

_PREFILL_ROWS, _DECODE_ROWS = 8192, 16


@dataclasses.dataclass(frozen=True)
class Planned:
    op: str
    shape: list[int]  # of the first input
    launch: Launch

    @property
    def tile(self) -> dict[str, int]:
        """The constants that divide the work, and the compiler's options."""
        shaping = ("BLOCK", "ROWS", "HEADS")
        blocks = {name: value for name, value in self.launch.arguments.items() if name.startswith(shaping)}
        return blocks | {"num_warps": self.launch.num_warps, **self.launch.options}


def launches_for(target: targets.Target, table: str, everything: bool = False) -> list[Planned]:
    """A table's first sample in each of its bands and the others at one size; or else every sample in every band."""
    distinct: dict[str, Planned] = {}
    with targets.assuming(target):
        for planned in _plans(table, everything):
            distinct.setdefault(_identity(planned), planned)
    return list(distinct.values())


def _plans(table: str, everything: bool) -> Iterator[Planned]:
    hardest = _DECODE_ROWS if table in MATMULS else _PREFILL_ROWS  # with few rows, a matmul's tile is reshaped
    for place, sample in enumerate(calls.samples()[table]):
        for rows in _row_counts(table) if everything or place == 0 else [hardest]:
            op, call = calls.call_of(sample, rows)
            shape = list(next(x for x in tensors_of(call) if x.ndim > 1).shape)
            yield from (Planned(op.name, shape, launch) for launch in plan(op, call, op.allocate(call)))


def _row_counts(table: str) -> list[int]:
    """At least one in each band. Whatever lies just past a bound is in the next band, or in `any`."""
    tables = tuning.tables_for(table, torch.device("meta"))
    bounds = sorted({bound for own in tables for bound in (*own.at_most, *own.at_least)})
    return [_PREFILL_ROWS, _DECODE_ROWS, *filter(None, bounds), *(bound + 1 for bound in bounds)]


def _identity(planned: Planned) -> str:
    """What shapes the code, apart from the sizes."""
    launch = planned.launch
    constants = [value for name, value in launch.arguments.items() if name.isupper()]
    operands = [getattr(value, "dtype", value is None) for value in launch.arguments.values()]
    return repr((launch.kernel.__name__, planned.tile, constants, operands))
