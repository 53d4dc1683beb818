"""Times the first call of a compiled model in a new process: with empty caches, then with what that left in them."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from benchmarks.contenders import cache_outcomes, compiled
from benchmarks.options import Options
from benchmarks.workloads.denoiser import denoiser
from fusewright.timing.clocks import synchronize


def time_cold_and_warm(names: Sequence[str], options: Options) -> dict[str, dict[str, Any]]:
    """With several jobs the contenders compile side by side, each with an equal share of the compile threads."""
    at_once = min(options.jobs, len(names))
    threads = max(1, (os.cpu_count() or 1) // at_once)

    def cold_then_warm(name: str) -> dict[str, Any]:
        with TemporaryDirectory() as cache:
            cold, warm = (_in_new_process(name, options, Path(cache), threads) for _ in range(2))
        return {
            "cold_seconds": cold["seconds"],
            "warm_seconds": warm["seconds"],
            "warm_hit": warm["caches"]["fxgraph_hit"] > 0 and warm["caches"]["fxgraph_miss"] == 0,
            "cold_caches": cold["caches"],
            "warm_caches": warm["caches"],
        }

    with ThreadPoolExecutor(at_once) as pool:
        return dict(zip(names, pool.map(cold_then_warm, names), strict=True))


def _in_new_process(name: str, options: Options, cache: Path, threads: int) -> dict[str, Any]:
    answer = cache / "answer.json"
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
        "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"),
        "TRITON_CACHE_DIR": str(cache / "triton"),
        "TORCHINDUCTOR_COMPILE_THREADS": str(threads),
    }
    command = [sys.executable, "-m", __name__, name, json.dumps(asdict(options)), str(answer)]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if process.returncode:
        raise RuntimeError(f"compiling with {name} failed:\n{process.stderr[-4000:]}")
    return json.loads(answer.read_text())


@torch.no_grad()
def _first_call(name: str, options: Options) -> dict[str, Any]:
    workload = denoiser(options)
    inputs = workload.inputs()
    workload.function(*inputs)  # starting cuBLAS and cuDNN is no part of compiling
    synchronize()
    start = time.perf_counter()
    compiled(workload.function, name, options)(*inputs)
    synchronize()
    return {"seconds": time.perf_counter() - start, "caches": cache_outcomes()}


if __name__ == "__main__":
    contender, fields, destination = sys.argv[1:]
    Path(destination).write_text(json.dumps(_first_call(contender, Options(**json.loads(fields)))))
