"""Checks `fusewright.compare` against the models suite, and that with every family skipped it finds no difference."""

import argparse
import json
import multiprocessing
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

import fusewright
from benchmarks import tables
from benchmarks.autotuning import flushing_buffer
from benchmarks.contenders import benchmark_mode
from benchmarks.gpu_lock import alone_on_the_gpu, start_worker
from benchmarks.options import Options
from benchmarks.suites import Row, models
from benchmarks.suites.models.cases import CASES
from benchmarks.suites.models.clocks import DeviceTime, HostTime
from benchmarks.suites.models.compiling import cold_compiler
from benchmarks.suites.models.workers import spare_the_collector
from fusewright.passes.families import names

DECODE, TRAIN, DIFFUSION = "decode-qwen3-0.6b-1", "train-qwen3-0.6b-checkpointed", "diffusion-wan"
VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "skipped": {"skip": names()},
    "reduce-overhead": {"mode": "reduce-overhead"},  # only for decoding, and not judged: the suite has no such time
}
TOLERANCE = 0.03

Run = tuple[str, str]  # a case and a variant


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.agreement", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", default=[DECODE, TRAIN, DIFFUSION], choices=[DECODE, TRAIN, DIFFUSION])
    add("--variants", nargs="+", default=list(VARIANTS), choices=VARIANTS)
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--small", action="store_true", help="shrink everything, for a smoke test")
    add("--out", type=Path, default=Path("results"), metavar="DIR", help="for agreement.json; default: %(default)s")
    args = parser.parse_args(argv)
    options = Options(args.device, args.small, jobs=2 * len(args.only))
    runs = [(case, name) for case in args.only for name in args.variants if case == DECODE or name != "reduce-overhead"]
    if not runs:
        parser.error(f"reduce-overhead is only for {DECODE}")

    # Each in a new process, because the profiler slows every later launch in one.
    with ProcessPoolExecutor(len(runs), multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        futures = {run: pool.submit(_in_a_worker, run, options) for run in runs}
        suite = dict(models.measure_together(args.only, ("stock", "fusewright"), options))
        results = {run: future.result() for run, future in futures.items()}

    args.out.mkdir(parents=True, exist_ok=True)
    record = {"suite": suite, "compare": {" ".join(run): result for run, result in results.items()}}
    (args.out / "agreement.json").write_text(json.dumps(record, indent=1) + "\n")
    for case, row in suite.items():
        for name, error in row["errors"].items():
            print(f"FAILED the suite's {case} ({name}): {error}", file=sys.stderr)
    lines = list(judged(results, suite, options.device))
    print(tables.markdown(lines))
    return int(any(line["verdict"] == "FAILED" for line in lines))


def compared(run: Run, options: Options) -> fusewright.Comparison:
    case, variant = run
    with benchmark_mode(), cold_compiler(), alone_on_the_gpu():
        task = CASES[case].build(options)
        if options.device == "cuda":
            flushing_buffer()
        task.reset()
        return task.call_through(partial(fusewright.compare, fullgraph=True, progress=False, **VARIANTS[variant]))


def _in_a_worker(run: Run, options: Options) -> dict[str, Any] | None:
    try:
        start_worker(options.device)
        spare_the_collector()
        comparison = compared(run, options)
    except Exception:
        print(f"FAILED {', '.join(run)}: {traceback.format_exc()}", file=sys.stderr)
        return None
    print(f"## {', '.join(run)}\n{comparison}\n", flush=True)
    return json.loads(comparison.to_json())


def judged(results: Mapping[Run, Any], suite: Mapping[str, Row], device: str) -> Iterator[dict[str, str]]:
    """Where the suite keeps the host out of its time, it is held against `on_device`."""
    for (case, variant), result in results.items():
        line = {"case": case, "variant": variant}
        sides = suite[case]["contenders"]
        if result is None or len(sides) < 2:
            yield line | {"verdict": "FAILED"}
            continue
        on_device, expected = result["on_device"], sides["stock"]["us"] / sides["fusewright"]["us"]
        line |= {"as called": _spelled(result), "on the device": _spelled(on_device) if on_device else ""}
        if variant == "skipped":
            passed = result["within_noise"] and (on_device or result)["within_noise"] and not result["sites_fused"]
        else:
            has_the_host = CASES[case].clock_on(device) in (DeviceTime, HostTime) or variant == "reduce-overhead"
            gap = (result if has_the_host else on_device or result)["speedup"] / expected - 1
            passed = abs(gap) <= TOLERANCE
            line |= {"suite": f"{expected:.3f}", "gap": f"{gap:+.1%}"}
        yield line | {"verdict": "" if variant == "reduce-overhead" else "passed" if passed else "FAILED"}


def _spelled(ratio: Mapping[str, Any]) -> str:
    low, high = ratio["interval"]
    return f"{ratio['speedup']:.3f} ({low:.3f} to {high:.3f}, {ratio['clock']})"


if __name__ == "__main__":
    sys.exit(main())
