"""Times every tile on every sample, and keeps the best for each band of rows."""

from __future__ import annotations

import contextvars
import dataclasses
import itertools
import logging
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from fusewright import _torch
from fusewright.kernels import tuning
from fusewright.kernels.tuning import Tile
from fusewright.lowerings.registry import provider_named
from fusewright.ops._define import OPS
from fusewright.tuner.samples import SAMPLES, Sample

BANDS = {"M_LEQ_64": 16, "M_LEQ_1024": 512, "any": 8192}  # and the rows that each is timed at
TILES = [Tile(*values) for values in itertools.product((1, 2, 4, 8), (8, 16, 32, 64))]

_LAUNCHES = 12  # in one timed graph
_REPLAYS = 5
_CAPTURES = 3  # some captures of a graph are slower by a third of a microsecond a launch, at every replay
_ROTATED_BYTES = 256e6  # well past any L2 cache

_log = logging.getLogger("fusewright")


def steps(kernel: str) -> int:
    return len(BANDS) * len(SAMPLES[kernel])


def tune(kernel: str, advance: Callable[[], None]) -> dict[str, Any]:
    """Returns a table's content. The best tile has the lowest geometric mean over the samples."""
    table: dict[str, Any] = {"version": tuning.VERSION, "measured_on": torch.cuda.get_device_name()}
    for band, rows in BANDS.items():
        times = []
        for place, sample in enumerate(SAMPLES[kernel]):
            times.append(_time_tiles(sample, rows))
            _log.info("%s, sample %d, %d rows: %s", kernel, place, rows, " ".join(f"{t:.2f}" for t in times[-1]))
            advance()
        means = [statistics.geometric_mean(per_sample) for per_sample in zip(*times, strict=True)]
        table[band] = dataclasses.asdict(TILES[means.index(min(means))])
    return table


def _time_tiles(sample: Sample, rows: int) -> list[float]:
    calls = [sample(rows)]
    size = sum(leaf.nbytes for leaf in _torch.pytree.tree_leaves(calls) if isinstance(leaf, torch.Tensor))
    calls += [sample(rows) for _ in range(min(int(_ROTATED_BYTES // size), _LAUNCHES - 1))]
    with ThreadPoolExecutor() as pool:  # the first launch compiles
        list(pool.map(lambda tile: _prepared(calls[0], tile)(), TILES))
    runs = [[_prepared(call, tile) for call in calls] for tile in TILES]
    return [min(_microseconds(own) for _ in range(_CAPTURES)) for own in runs]


def _prepared(call: tuple[str, dict[str, Any]], tile: Tile) -> Callable[[], None]:
    op, context = OPS[call[0]], contextvars.copy_context()
    context.run(tuning.FORCED.set, tile)
    run = context.run(provider_named("triton").prepare, op, op.bind(**call[1]))

    def launch() -> None:
        run()

    return launch


def _microseconds(runs: Sequence[Callable[[], None]]) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for run in itertools.islice(itertools.cycle(runs), _LAUNCHES):
            run()
        graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
    graph.replay()
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events)) * 1000 / _LAUNCHES
