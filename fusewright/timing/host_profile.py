"""What `profiling` finds on a GPU, for a CPU."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

from torch.profiler import ProfilerActivity, profile, record_function

from fusewright.timing.clocks import Call
from fusewright.timing.profiling import Trace

_WHOLE_CALL = "fusewright: the call"
_MATMULS = ("mm", "bmm", "baddbmm", "addmm", "mv", "addmv", "matmul", "linear", "linear_pointwise", "mkl_linear")


@contextmanager
def recording() -> Iterator[Trace]:
    """The trace is filled when the block ends. Inductor's loops are no ops, so the glue is the time that is left."""
    trace: Trace = defaultdict(list)
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as profiler, record_function(_WHOLE_CALL):
        yield trace
    whole = next(event for event in profiler.events() if event.name == _WHOLE_CALL)
    waiting = list(whole.cpu_children)
    while waiting:
        event = waiting.pop()
        if kind := _kind_of(event.name):
            trace[kind].append(event.time_range.elapsed_us())
        else:
            waiting += event.cpu_children
    trace["glue"] = [whole.time_range.elapsed_us() - sum(map(sum, trace.values()))]


def peak_bytes(call: Call) -> int:
    """The most that the call allocates beyond its weights and inputs."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as profiler:
        call()
    raw: Any = profiler.profiler
    changes = sorted(
        (each.start_ns(), each.nbytes()) for each in raw.kineto_results.events() if each.name() == "[memory]"
    )
    return int(max(accumulate((size for _, size in changes), initial=0)))


def _kind_of(op: str) -> str | None:
    name = op.partition("::")[2].lstrip("_")
    if "attention" in name:
        return "attention"
    return "matmul" if name in _MATMULS or name.endswith("_mm") else None
