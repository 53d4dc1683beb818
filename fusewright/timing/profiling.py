"""Which kernels a call launches on the GPU, how long each runs, and how much memory the call needs."""

import gc
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import median
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from fusewright.timing.clocks import Call, summarise, take_turns

CALLS_PER_TRACE = 4
KINDS = ("matmul", "attention", "glue")

# The first match wins. Inductor names its kernels after neighbouring ops too, such as addmm or flash_attention.
KIND_PATTERNS = (
    ("glue", r"^triton_(?!tem)"),
    ("attention", r"flash|fmha|sdpa|attention|dot_do_o|convert_dq"),
    ("matmul", r"gemm|gemv|matmul|experts|nvjet|cublas|cutlass|splitk|^triton_tem"),
)

Trace = dict[str, list[float]]  # a kernel's name to the microseconds of each of its launches


def kind_of(kernel: str) -> str:
    return next((kind for kind, pattern in KIND_PATTERNS if re.search(pattern, kernel, re.IGNORECASE)), "glue")


def profile_kernels(calls: Mapping[str, Call], rounds: int) -> dict[str, dict[str, Any]]:
    traces = defaultdict(list)
    for name in take_turns(list(calls), rounds):
        traces[name].append(trace_calls(calls[name]))
    return {name: {**summarise_traces(traces[name]), "peak_bytes": peak_bytes(call)} for name, call in calls.items()}


def summarise_traces(traces: Sequence[Trace]) -> dict[str, Any]:
    """The breakdown of one call, with its summed kernel time."""
    totals = [sum(map(sum, trace.values())) / CALLS_PER_TRACE for trace in traces]
    return {**break_down(traces), **summarise(totals)}


def break_down(traces: Sequence[Trace], calls: int = CALLS_PER_TRACE) -> dict[str, Any]:
    """Medians over the traces for one of the `calls` in each: by kind and by kernel."""
    names = list(dict.fromkeys(name for trace in traces for name in trace))
    if not names:
        raise RuntimeError("the profiler recorded no kernels: CUPTI is missing, or another tool holds it")

    def launches(trace: Trace, kernels: Sequence[str]) -> list[float]:
        return [duration for name in kernels for duration in trace.get(name, ())]

    def cost(kernels: Sequence[str]) -> dict[str, float]:
        return {
            "us": median(sum(launches(trace, kernels)) for trace in traces) / calls,
            "launches": round(median(len(launches(trace, kernels)) for trace in traces) / calls),
        }

    return {
        "launches": cost(names)["launches"],
        **{kind: cost([name for name in names if kind_of(name) == kind]) for kind in KINDS},
        "ours": cost([name for name in names if name.startswith("fusewright_")]),
        "kernels": [{"name": name, "kind": kind_of(name), **cost([name])} for name in names],
    }


def trace_calls(call: Call) -> Trace:
    call()  # brings the clocks back up after the host's pause
    with recording() as trace:
        for _ in range(CALLS_PER_TRACE):
            call()
    return trace


@contextmanager
def recording() -> Iterator[Trace]:
    """The trace is filled when the block ends."""
    trace: Trace = defaultdict(list)
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        yield trace
        torch.cuda.synchronize()
    for event in profiler.events():
        if event.device_type == DeviceType.CUDA and not event.is_user_annotation:
            trace[event.name].append(event.time_range.elapsed_us())


def peak_bytes(call: Call) -> int:
    """The most that the call allocates beyond its weights and inputs."""
    gc.collect()  # or an earlier call's results could be freed during this one, and be taken off its peak
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before
