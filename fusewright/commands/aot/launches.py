"""The Triton launches that stand for all that a target will run."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from fusewright.commands.aot import unnamed
from fusewright.commands.samples import Typical, by_table
from fusewright.kernels import targets, tuning
from fusewright.kernels.launch import Launch
from fusewright.kernels.source import entry_point
from fusewright.kernels.tuning.names import MATMULS
from fusewright.lowerings.providers.triton import plan
from fusewright.lowerings.providers.writes import writes_of
from fusewright.ops.chains.chain import Chain
from fusewright.ops.chains.naming import named
from fusewright.ops.definition.definition import Call
from fusewright.ops.stages.stage import EXPERTS, ROWS

_PREFILL_ROWS, _DECODE_ROWS = 8192, 16
_META = torch.device("meta")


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
        for planned in _of_chains(unnamed.of_a_mixture()) if table == EXPERTS else _plans(table, everything):
            distinct.setdefault(_identity(planned), planned)
    return list(distinct.values())


def _plans(table: str, everything: bool) -> Iterator[Planned]:
    hardest = _DECODE_ROWS if table in MATMULS else _PREFILL_ROWS  # with few rows, a matmul's tile is reshaped
    samples = by_table()[table]
    for place, sample in enumerate(samples):
        yield from _planned(sample, _row_counts(table) if everything or place == 0 else [hardest])
    yield from _at_any_width(samples[-1].call(hardest))
    yield from _of_chains(unnamed.for_table(table))
    for columns, depth in _shapes(table):
        yield from _planned(samples[0], _row_counts(table, (columns, depth)), columns=columns, depth=depth)


def _of_chains(chains: list[Chain]) -> Iterator[Planned]:
    for chain in chains:
        op, arguments = named(chain, torch.is_tensor)
        call = op.bind(**arguments)
        yield from (_of(call, launch) for launch in plan(call, call.chain.empty_outputs()))


def _planned(sample: Typical, row_counts: list[int], **sizes: Any) -> Iterator[Planned]:
    for call in (sample.call(rows, **sizes) for rows in row_counts):
        yield from (_of(call, launch) for launch in plan(call, call.chain.empty_outputs()))


def _at_any_width(call: Call) -> Iterator[Planned]:
    """A chain that holds its rows has a second kernel, for a width that is known only at run time."""
    from fusewright.kernels.plans.rows import Rows  # which imports Triton

    chain = call.chain
    if chain.skeleton == ROWS and any(stage.reduces for stage in chain.stages):
        writes = writes_of(chain, chain.empty_outputs(), reads_them=False)
        yield _of(call, dataclasses.replace(Rows(writes, chain.tuning_table).sweeping(), label=call.op.name))


def _of(call: Call, launch: Launch) -> Planned:
    return Planned(call.op.name, list(next(x for x in call.tensors if x.ndim > 1).shape), launch)


def _shapes(table: str) -> list[tuple[int, int]]:
    """The weights that have tables of their own on this target."""
    shapes = {own.shape for tables in tuning.loaded_tables() for own in tables.values() if own.shape}
    return sorted(shape for shape in shapes if any(own.shape for own in tuning.tables_for(table, _META, shape)))


def _row_counts(table: str, shape: tuple[int, int] | None = None) -> list[int]:
    """At least one in each band. Whatever lies just past a bound is in the next band, or in `any`."""
    tables = tuning.tables_for(table, _META, shape)
    bounds = sorted({bound for own in tables for bound in (*own.at_most, *own.at_least)})
    return [_PREFILL_ROWS, _DECODE_ROWS, *filter(None, bounds), *(bound + 1 for bound in bounds)]


def _identity(planned: Planned) -> str:
    """What shapes the code, apart from the sizes."""
    launch = planned.launch
    constants = [value for name, value in launch.arguments.items() if name.isupper()]
    operands = [getattr(value, "dtype", None) for value in entry_point(launch, literal_sizes=False).arguments.values()]
    return repr((launch.skeleton.__name__, planned.tile, constants, operands))
