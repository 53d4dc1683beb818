"""The ways to run a workload, and the check that each passes before it is timed."""

import dataclasses
import os
import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import torch._functorch.config
import torch._inductor.config
from torch._dynamo.utils import counters
from torch._inductor.runtime.benchmarking import benchmarker
from torch.utils._pytree import tree_leaves

import fusewright
from benchmarks.autotuning import time_for_autotuning
from benchmarks.options import Options
from benchmarks.workloads import Contender, Workload
from fusewright.kernels import tuning
from fusewright.policy import costs

_TUNING = {"coordinate_descent_tuning": True, "max_autotune_pointwise": True}
COMPILERS: dict[str, Callable[[], dict[str, Any]]] = {
    "stock": lambda: {},
    "tuned": lambda: {"options": _TUNING},
    "tuned-fusewright": lambda: {"backend": fusewright.backend(), "options": _TUNING},
    "fusewright": lambda: {"backend": fusewright.backend()},
    "always": lambda: {"backend": fusewright.backend(policy="always")},
    "measured": lambda: {"backend": fusewright.backend(policy="measured")},
}
NAMES = ("eager", *COMPILERS, "autotune", "op", "hand", "liger", "floor")

# Two correct bf16 results differ by a few roundings of 2**-9 each; a wrong formula differs by about 1.
TOLERANCE = 2e-2


@contextmanager
def benchmark_mode() -> Iterator[None]:
    """The state for one case: nothing left from the last, and no graph or autotuning choice read from disk.

    Dynamic cases have equal graphs, so one would get the tiles and verdicts of another's sizes.
    """
    torch.compiler.reset()
    counters.clear()
    torch.manual_seed(0)
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    with (
        torch.no_grad(),
        torch._inductor.config.patch(autotune_local_cache=False, fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
        # Otherwise a pass that failed would only warn, and stock Inductor would be timed under our name.
        mock.patch.dict(os.environ, FUSEWRIGHT_STRICT="1"),
        mock.patch.object(benchmarker, "benchmark_gpu", time_for_autotuning),
    ):
        yield


@contextmanager
def as_an_unknown_card() -> Iterator[None]:
    """With no tuning table, no bound that was fitted to this GPU, and nothing measured yet."""
    with (
        tempfile.TemporaryDirectory() as store,
        mock.patch.dict(os.environ, FUSEWRIGHT_MEASUREMENTS_DIR=store),
        mock.patch.object(tuning, "loaded_tables", list),
        mock.patch.object(costs, "TIMED_AGAINST_RIVALS", ()),
    ):
        yield


def compiled(function: Callable[..., Any], name: str, options: Options) -> Callable[..., Any]:
    # fullgraph turns every fallback to eager into an error.
    return torch.compile(function, fullgraph=True, dynamic=options.dynamic, **COMPILERS[name]())


def _compiled_for(workload: Workload, name: str, options: Options) -> Contender:
    if workload.first_inputs is None:
        return Contender(compiled(workload.function, name, options))
    function = compiled(workload.function, name, dataclasses.replace(options, dynamic=True))
    function(*workload.first_inputs())
    return Contender(function)


def cache_outcomes() -> dict[str, int]:
    """How the graphs compiled for this case fared in the disk caches."""
    return {
        f"{cache}_{outcome}": counters[group][f"{cache}_cache_{outcome}"]
        for group, cache in (("inductor", "fxgraph"), ("aot_autograd", "autograd"))
        for outcome in ("hit", "miss", "bypass")
    }


def checked_contenders(
    workload: Workload, names: Iterable[str], options: Options
) -> tuple[dict[str, Contender], dict[str, str]]:
    """The contenders that apply to this workload and agree with eager, and the errors of those that do not."""
    offered = {"eager": Contender(workload.function), **workload.rivals}
    expected = _output_on_fixed_inputs(offered["eager"], workload)
    passed, errors = {}, {}
    for name in names:
        try:
            contender = _compiled_for(workload, name, options) if name in COMPILERS else offered.get(name)
            if contender is not None:
                check(_output_on_fixed_inputs(contender, workload), expected)
                passed[name] = contender
        except Exception:
            errors[name] = traceback.format_exc()
    return passed, errors


def check(actual: Any, expected: Any) -> None:
    for got, want in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            raise AssertionError(f"returned {got.dtype} {list(got.shape)}, eager {want.dtype} {list(want.shape)}")
        error = relative_error(got, want)
        if not error <= TOLERANCE:  # negated, so that NaN fails
            raise AssertionError(f"differs from eager by a relative error of {error:.3g}")


def relative_error(actual: Any, expected: Any) -> float:
    """Several tensors count as one long one."""
    pairs = list(zip(tree_leaves(actual), tree_leaves(expected), strict=True))
    distance = torch.stack([(got.float() - want.float()).norm() for got, want in pairs]).norm()
    return (distance / torch.stack([want.float().norm() for _, want in pairs]).norm()).item()


def _output_on_fixed_inputs(contender: Contender, workload: Workload) -> Any:
    # Drawn again for each contender, because some work in place.
    torch.manual_seed(0)
    return contender.bind(workload.inputs())()
