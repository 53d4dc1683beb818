"""Fills Inductor's and Triton's disk caches from many processes, so that the timed, serial run compiles little.

Only code is kept. These processes share the GPU, so nothing they decide by timing may reach the timed run.
"""

import multiprocessing
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed

import torch._inductor.config

from benchmarks.contenders import COMPILERS, benchmark_mode, compiled
from benchmarks.options import Options
from benchmarks.suites.registry import SUITES

SLOWEST_FIRST = ("drift", "blocks", "overhead", "chains", "serving")


def warm_caches(selection: Mapping[str, Sequence[str]], options: Options) -> None:
    tasks = [
        (suite, case, contender)
        for suite in SLOWEST_FIRST
        for case in selection.get(suite, ())
        if case in SUITES[suite].workloads
        for contender in SUITES[suite].contenders(options)
        if contender in COMPILERS
    ]
    # A forked process cannot use CUDA.
    with ProcessPoolExecutor(options.jobs, mp_context=multiprocessing.get_context("spawn")) as pool:
        futures = {pool.submit(_compile, *task, options): task for task in tasks}
        for future in as_completed(futures):
            if error := future.exception():  # not fatal: the timed run compiles it again, and reports what it finds
                print(f"could not warm {'/'.join(futures[future])}: {error}", file=sys.stderr)


def _compile(suite: str, case: str, contender: str, options: Options) -> None:
    torch._inductor.config.compile_threads = 1  # the jobs already fill the cores; not part of the cache key
    try:
        with benchmark_mode():
            workload = SUITES[suite].workloads[case](options)
            # Inductor decides by timing whether to pad a matmul, and caches the choice with the graph. Turning
            # padding off changes the key, so the timed run reuses the Triton kernels and decides for itself.
            with torch._inductor.config.patch({"shape_padding": False} if workload.unaligned_matmuls else {}):
                compiled(workload.function, contender, options)(*workload.inputs())
    except Exception as error:
        # Compiler errors hold frames, which cannot be sent back to the parent.
        raise RuntimeError(repr(error)[:200]) from None
