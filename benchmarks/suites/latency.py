"""The chains, serving and matmuls suites: the time of one call, beside a copy of as many bytes."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import cycle, islice
from statistics import geometric_mean
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from benchmarks import tables
from benchmarks.contenders import NAMES, checked_contenders
from benchmarks.options import Options
from benchmarks.suites import Row, Suite
from benchmarks.workloads import Builder, Workload
from benchmarks.workloads.chains import CHAINS, LARGE_CHAINS
from benchmarks.workloads.matmuls import MATMULS
from benchmarks.workloads.serving import SERVING
from benchmarks.workloads.tensors import DTYPE, randn
from fusewright.timing.clocks import summarise, time_on_host, time_replays

ROUNDS = 25
# A batch of calls, each on its own inputs, moves this much: many times the last-level cache.
BATCH_BYTES = {"cuda": 2**30, "cpu": 2**28}
FEWEST_CALLS, MOST_CALLS = 4, 100
# Smaller cases cannot outgrow the cache, and half in it they would favour whoever works in place. So they reuse a few
# sets of inputs that stay in it, as they do in a decoder. Several captures spread their timing over a longer spell.
CACHED_BYTES, CACHED_SETS, CACHED_CAPTURES = 2**21, 4, 5


def measure(builders: Mapping[str, Builder], case: str, names: Sequence[str], options: Options) -> Row:
    workload = builders[case](options)
    contenders, errors = checked_contenders(workload, names, options)
    traffic = _bytes_moved(workload)
    calls = options.repeats(min(max(math.ceil(BATCH_BYTES[options.device] / traffic), FEWEST_CALLS), MOST_CALLS))
    sets, captures = (CACHED_SETS, CACHED_CAPTURES) if traffic < CACHED_BYTES else (calls, 1)

    input_sets = [workload.inputs() for _ in range(sets)]
    bound = {name: [contender.bind(inputs) for inputs in input_sets] for name, contender in contenders.items()}
    if "floor" in names:
        bound["floor"] = [partial(torch.neg, randn(options, traffic // 2 // DTYPE.itemsize)) for _ in range(sets)]
    batches = {name: list(islice(cycle(own), calls)) for name, own in bound.items()}

    clock = partial(time_replays, captures=captures) if options.device == "cuda" else time_on_host
    with torch.compiler.set_stance("fail_on_recompile"):
        samples = clock(batches, options.repeats(ROUNDS))
    results = {name: summarise(times) for name, times in samples.items()}
    return {"shape": workload.shape, "bytes": traffic, "calls": calls, "contenders": results, "errors": errors}


def tabulate(rows: Mapping[str, Row]) -> str:
    lines = [_line(case, row["shape"], row["contenders"]) for case, row in rows.items()]
    if means := _geometric_means(rows):
        lines.append(_line(f"**geometric mean of {len(LARGE_CHAINS)}**", "", means))
    return f"Microseconds a call; ± is the interquartile range.\n\n{tables.markdown(lines)}"


def _line(case: str, shape: str, results: Mapping[str, Mapping[str, float]]) -> dict[str, str]:
    return {
        "case": case,
        "shape": shape,
        **{name: tables.timing(results[name]) if name in results else "" for name in NAMES},
        "stock / fusewright": tables.ratio(results, "stock", "fusewright"),
        "fusewright / floor": tables.ratio(results, "fusewright", "floor"),
    }


def _geometric_means(rows: Mapping[str, Row]) -> dict[str, dict[str, float]]:
    """Only for contenders that ran every large chain: a mean over fewer would not compare."""
    chains = [rows[case]["contenders"] if case in rows else {} for case in LARGE_CHAINS]
    return {
        name: {"us": geometric_mean(chain[name]["us"] for chain in chains), "spread": 0.0}
        for name in NAMES
        if all(name in chain for chain in chains)
    }


def _bytes_moved(workload: Workload) -> int:
    """Each input read once, and each output written once."""

    def size(tensors: Any) -> int:
        return sum(tensor.nbytes for tensor in tree_leaves(tensors))

    inputs = workload.inputs()
    return (workload.bytes_read or size(inputs)) + size(workload.function(*inputs))


CHAINS_SUITE = Suite(
    cases=list(CHAINS),
    measure=partial(measure, CHAINS),
    tabulate=tabulate,
    default_contenders=("eager", "stock", "tuned", "fusewright", "liger", "floor"),
    extra_contenders=("always",),
)
SERVING_SUITE = Suite(
    cases=list(SERVING),
    measure=partial(measure, SERVING),
    tabulate=tabulate,
    default_contenders=("stock", "fusewright", "op", "liger", "floor"),
    extra_contenders=("eager", "tuned", "always"),
)
MATMULS_SUITE = Suite(
    cases=list(MATMULS),
    measure=partial(measure, MATMULS),
    tabulate=tabulate,
    default_contenders=("stock", "autotune", "fusewright"),
    extra_contenders=("eager", "tuned", "always"),
)
