"""Times fusewright against its peers. Prints Markdown tables, and writes results.json and results.png."""

import argparse
import sys
import time
import traceback
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import torch

from benchmarks import chart, contenders
from benchmarks.options import Options
from benchmarks.results import Results
from benchmarks.suites import Row, Suite
from benchmarks.suites.registry import SUITES
from benchmarks.warmup import warm_caches


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("no CUDA device is available; use --device cpu")
    # The passes suite spends minutes on the host, during which a GPU would sit idle.
    defaults = [name for name in SUITES if name != "passes" or args.device == "cpu"]
    try:
        selection = select(args.suites or defaults, args.only)
    except ValueError as error:
        parser.error(str(error))
    options = Options(args.device, args.small, args.dynamic, tuple(args.contenders), args.jobs)

    if options.jobs > 1:
        start = time.perf_counter()
        warm_caches(selection, options)
        print(f"warmed the caches in {time.perf_counter() - start:.0f} s", file=sys.stderr)

    results = Results(args.out / "results.json", options)
    print(", ".join(f"{key} {value}" for key, value in results.machine.items() if value))
    for name, cases in selection.items():
        start = time.perf_counter()
        for case in cases:
            results.add(name, case, _measure(SUITES[name], case, options))
        print(f"\n## {name} ({time.perf_counter() - start:.0f} s)\n")
        if rows := {case: row for case, row in results.suites[name].items() if row["contenders"]}:
            print(SUITES[name].tabulate(rows), flush=True)

    failures = results.failures()
    for failure in failures:
        print(f"FAILED {failure}", file=sys.stderr)
    chart.draw(results.suites, f"{results.machine['device']}, torch {torch.__version__}", args.out / "results.png")
    return 1 if failures else 0


def select(suites: Sequence[str], patterns: Sequence[str]) -> dict[str, list[str]]:
    """The cases to run, by suite."""
    if unknown := [name for name in suites if name not in SUITES]:
        raise ValueError(f"unknown suite {unknown[0]!r}; choose from {', '.join(SUITES)}")
    offered = {name: suite.cases for name, suite in SUITES.items() if name in suites}
    names = [case for cases in offered.values() for case in cases]
    for pattern in patterns:
        if not any(fnmatchcase(case, pattern) for case in names):
            raise ValueError(f"no case matches {pattern!r}; choose from {', '.join(names)}")
    wanted = {case for case in names for pattern in patterns or ["*"] if fnmatchcase(case, pattern)}
    return {name: chosen for name, cases in offered.items() if (chosen := [case for case in cases if case in wanted])}


def _measure(suite: Suite, case: str, options: Options) -> Row:
    start = time.perf_counter()
    try:
        with contenders.benchmark_mode():
            row = suite.measure(case, suite.contenders(options), options)
    except Exception:
        row = {"contenders": {}, "errors": {"case": traceback.format_exc()}}
    return {"errors": {}, **row, "caches": contenders.cache_outcomes(), "wall_seconds": time.perf_counter() - start}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="suite", help=f"any of {', '.join(SUITES)} (default: all; on a GPU, not passes)")
    add("--only", nargs="+", default=[], metavar="NAME", help="run only these cases; shell wildcards work")
    add("--contenders", nargs="+", default=[], choices=contenders.NAMES, help="default: all that apply, but 'always'")
    add("--dynamic", action="store_true", help="compile with dynamic=True")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--small", action="store_true", help="shrink everything, for a smoke test")
    add("--jobs", type=int, default=1, metavar="N", help="first compile in N processes, each using up to 4 GB of GPU")
    add("--out", type=Path, default=Path("results"), metavar="DIR", help="default: %(default)s")
    return parser
