"""The blocks suite: summed kernel time on a GPU, wall-clock time on a CPU."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from benchmarks import tables
from benchmarks.contenders import checked_contenders
from benchmarks.options import Options
from benchmarks.suites import Row, Suite
from benchmarks.workloads.blocks import BLOCKS
from fusewright.timing.clocks import summarise, time_on_host
from fusewright.timing.profiling import KINDS, profile_kernels

ROUNDS = 45  # the clock of a GPU at its power limit moves a large matmul by as much as the glue saves


def measure(case: str, names: Sequence[str], options: Options) -> Row:
    workload = BLOCKS[case](options)
    contenders, errors = checked_contenders(workload, names, options)
    inputs = workload.inputs()
    calls = {name: contender.bind(inputs) for name, contender in contenders.items()}
    with torch.compiler.set_stance("fail_on_recompile"):
        if options.device == "cuda":
            results = profile_kernels(calls, options.repeats(ROUNDS))
        else:
            samples = time_on_host({name: [call] for name, call in calls.items()}, options.repeats(ROUNDS))
            results = {name: summarise(times) for name, times in samples.items()}
    return {"shape": workload.shape, "contenders": results, "errors": errors}


def tabulate(rows: Mapping[str, Row]) -> str:
    lines = [
        {
            "block": "" if position else f"{case} ({row['shape']})",
            "contender": name,
            "total": tables.timing(result),
            "stock / this": tables.ratio(row["contenders"], "stock", name),
            **(_kernel_columns(result) if "kernels" in result else {}),
        }
        for case, row in rows.items()
        for position, (name, result) in enumerate(row["contenders"].items())
    ]
    return f"Microseconds, with launches in brackets; ± is the interquartile range.\n\n{tables.markdown(lines)}"


def _kernel_columns(result: Mapping[str, Any]) -> dict[str, str]:
    return {
        "launches": str(result["launches"]),
        **{part: f"{tables.number(result[part]['us'])} ({result[part]['launches']})" for part in (*KINDS, "ours")},
        "peak MiB": tables.number(result["peak_bytes"] / 2**20),
    }


SUITE = Suite(
    cases=list(BLOCKS),
    measure=measure,
    tabulate=tabulate,
    default_contenders=("eager", "stock", "fusewright", "hand"),
    extra_contenders=("tuned", "always"),
)
