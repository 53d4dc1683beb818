"""The generation suite: tokens a second from a whole model, its memory, and the error of its logits.

Each contender has a process, since CUDA graphs in one process share their memory. They take turns.
"""

import multiprocessing
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any

import torch

from benchmarks import tables
from benchmarks.contenders import COMPILERS, benchmark_mode, relative_error
from benchmarks.gpu_lock import alone_on_the_gpu
from benchmarks.options import Options
from benchmarks.suites import Row, Suite
from benchmarks.timing import summarise, synchronize, take_turns
from benchmarks.workloads.language_model import Generator

ROUNDS, WARM_UPS = 15, 2

_generator: Generator  # of this process


def measure(case: str, names: Sequence[str], options: Options) -> Row:
    way, batch = case.split("-")
    with ExitStack() as stack:
        spawning = multiprocessing.get_context("spawn")
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawning)) for name in names}
        starting = {name: workers[name].submit(_start, name, way, int(batch), options) for name in names}
        results = {name: started.result() for name, started in starting.items()}
        samples: dict[str, list[float]] = {name: [] for name in names}
        for name in take_turns(names, options.repeats(ROUNDS)):
            samples[name].append(workers[name].submit(_microseconds_a_step, way).result())
    return {"batch": int(batch), "contenders": {name: results[name] | summarise(samples[name]) for name in names}}


def _start(name: str, way: str, batch: int, options: Options) -> dict[str, float]:
    global _generator
    with benchmark_mode(), alone_on_the_gpu(only_to_tune=True):
        _generator = Generator(options, batch, {"backend": "inductor"} | COMPILERS[name]() if name != "eager" else None)
        token = _generator.prefill()
        for _ in range(WARM_UPS):
            logits = _generator.in_a_loop(_generator.prefill()) if way == "loop" else _generator.with_generate(1)
        error = relative_error(logits, _generator.in_float32(token))
        del logits
        _time_steps(way)
        if options.device != "cuda":
            return {"error": error}
        # What is reserved includes the pool of the CUDA graphs.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        _time_steps(way)
        return {"error": error, "peak_bytes": torch.cuda.max_memory_reserved()}


@torch.no_grad()
def _microseconds_a_step(way: str) -> float:
    with alone_on_the_gpu(), torch.compiler.set_stance("fail_on_recompile"):
        return _time_steps(way)


def _time_steps(way: str) -> float:
    """The prompt is left out: `generate` is timed less a run of two steps."""
    steps = _generator.steps
    if way == "loop":
        return _microseconds(_generator.in_a_loop, _generator.prefill()) / steps
    return (_microseconds(_generator.with_generate, steps) - _microseconds(_generator.with_generate, 2)) / (steps - 2)


def _microseconds(function: Callable[..., Any], argument: Any) -> float:
    synchronize()
    start = time.perf_counter()
    function(argument)
    synchronize()
    return (time.perf_counter() - start) * 1e6


def tabulate(rows: Mapping[str, Row]) -> str:
    lines = [
        {
            "case": "" if position else case,
            "contender": name,
            "µs a step": tables.timing(result),
            "tokens a second": tables.number(row["batch"] * 1e6 / result["us"]),
            "stock / this": tables.ratio(row["contenders"], "stock", name),
            "error of the logits": f"{result['error']:.2e}",
            "peak MiB": tables.number(result["peak_bytes"] / 2**20) if "peak_bytes" in result else "",
        }
        for case, row in rows.items()
        for position, (name, result) in enumerate(row["contenders"].items())
    ]
    return f"The error is relative to float32; ± is the interquartile range.\n\n{tables.markdown(lines)}"


SUITE = Suite(
    cases=[f"{way}-{batch}" for way in ("loop", "generate") for batch in (1, 16)],
    measure=measure,
    tabulate=tabulate,
    default_contenders=("stock", "fusewright"),
    extra_contenders=("eager", "always"),
    on_host=True,
)
