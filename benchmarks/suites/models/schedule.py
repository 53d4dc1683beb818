"""Runs several cases at once: their contenders compile in parallel, and then take turns on the GPU."""

import time
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, nullcontext

from benchmarks.gpu_lock import gpu_reserved
from benchmarks.options import Options
from benchmarks.suites import Row
from benchmarks.suites.models.cases import CASES
from benchmarks.suites.models.contestant import Figures
from benchmarks.suites.models.workers import Pool, Worker, WorkerError
from fusewright.timing.clocks import take_turns

# Float8, or a token that rounding sends to another expert, errs by up to a few tenths. A wrong formula errs by about 1.
TOLERANCE = 0.5


def measure_together(cases: Sequence[str], names: Sequence[str], options: Options) -> Iterator[tuple[str, Row]]:
    """A case takes a job for each contender. Those that only some cases have come on top."""
    fewest = min(len(CASES[case].contenders(names, options.device)) for case in cases)
    threads = ThreadPoolExecutor(max(1, options.jobs // max(1, fewest)))
    with closing(Pool(options)) as pool:
        try:
            longest_first = sorted(cases, key=lambda case: -CASES[case].effort)
            futures = {threads.submit(_row, pool, case, names, options): case for case in longest_first}
            for future in as_completed(futures):
                yield futures[future], future.result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)


def _row(pool: Pool, case: str, names: Sequence[str], options: Options) -> Row:
    start, team = time.perf_counter(), Team()
    if obstacle := CASES[case].obstacle(options.device):
        return {"contenders": {}, "errors": {}, "skipped": obstacle}
    try:
        _measure(team, pool, case, CASES[case].contenders(names, options.device), options)
    except Exception:
        team.errors["case"] = traceback.format_exc()
    team.disband(pool)

    row: Row = {"contenders": {}, "errors": team.errors, "wall_seconds": time.perf_counter() - start}
    for name, figures in team.figures.items():
        row |= {key: figures.pop(key) for key in ("shape", "floor") if key in figures}
        if "us" in figures:
            row["contenders"][name] = figures
        for what, error in figures.get("error", {}).items():
            if not error <= TOLERANCE:  # negated, so that NaN fails
                team.errors[name] = f"wrong {what}: the relative error against float32 is {error:.3g}"
    return row


def _measure(team: "Team", pool: Pool, case: str, names: Sequence[str], options: Options) -> None:
    clock, on_gpu = CASES[case].clock_on(options.device), options.device == "cuda"
    # A used worker has run the profiler, and only summed kernel time is proof against its slower launches.
    team.enter(case, {name: pool.hire(fresh=on_gpu and clock.turns > 0) for name in names})
    if clock.turns:
        with gpu_reserved(), pool.paused(but=team.workers.values()) if clock.times_the_host else nullcontext():
            team.in_turns("sample", options.repeats(clock.turns))
    if on_gpu:
        team.together("start_profiler")
    with gpu_reserved():
        if on_gpu:
            team.in_turns("trace", options.repeats(clock.traces))
            team.together("read_traces")
        for name in list(team.workers)[:1]:  # first, since a copy can be a tenth slower just after the comparison
            team.ask(name, "time_floor")
        team.in_turns("compare")


class Team:
    """The workers of one case. One that fails is ended, and keeps the figures that it had; the others go on."""

    def __init__(self) -> None:
        self.workers: dict[str, Worker] = {}
        self.figures: dict[str, Figures] = {}
        self.errors: dict[str, str] = {}

    def enter(self, case: str, workers: dict[str, Worker]) -> None:
        self.workers, self.figures = workers, {name: {} for name in workers}
        for name, worker in workers.items():
            worker.send("enter", case, name)
        for name in list(workers):
            self._collect(name)

    def together(self, step: str) -> None:
        for worker in self.workers.values():
            worker.send("step", step)
        for name in list(self.workers):
            self._collect(name)

    def in_turns(self, step: str, rounds: int = 1) -> None:
        for name in take_turns(list(self.workers), rounds):
            if name in self.workers:
                self.ask(name, step)

    def ask(self, name: str, step: str) -> None:
        self.workers[name].send("step", step)
        self._collect(name)

    def disband(self, pool: Pool) -> None:
        for worker in self.workers.values():
            worker.send("leave")
        for name, worker in list(self.workers.items()):
            self._collect(name)
            if self.figures[name].pop("reusable", False):
                pool.take_back(worker)
            else:
                worker.end()

    def _collect(self, name: str) -> None:
        try:
            self.figures[name] |= self.workers[name].receive()
        except WorkerError as error:
            self.errors[name] = str(error)
            self.workers.pop(name).end()
