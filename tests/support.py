"""What the tests share."""

import contextlib
import copy
import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fusewright

CHECKOUT = Path(__file__).parent.parent
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# Every site is rewritten, and the graph runs op by op, which spares the time of an Inductor compile.
ALWAYS = {"policy": "always", "codegen": "none"}
# A graph that is one op on the reference leaves Inductor nothing to build.
QUICK = {"policy": "always", "provider": "reference"}

# As a share of the largest expected value. A fused op computes in fp32 and rounds once while eager rounds at
# every step, so where terms cancel the two differ by the rounding of the terms, not by that of the result.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def sampled(cases, *usual):
    """The cases of a test, of which all but the usual ones are exhaustive."""
    return [pytest.param(case, marks=[] if case in usual else pytest.mark.exhaustive) for case in cases]


def randn(*shape, dtype=torch.float32):
    """Draw on the CPU in fp32, so that one seed gives the same values on every device and in every real dtype."""
    return torch.randn(shape, dtype=torch.complex64 if dtype.is_complex else torch.float32).to(DEVICE, dtype)


def assert_matches(actual, expected, precision=torch.float64):
    """Compare nested outputs: shapes, dtypes, devices and values.

    The tolerance follows each tensor's dtype. ``precision`` names a coarser one that the values passed through.
    """
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if not isinstance(wanted, torch.Tensor):
            assert got == wanted
            continue
        atol = 0.0
        if wanted.dtype.to_real() in TOLERANCE and wanted.numel():
            largest = wanted.detach().abs().nan_to_num(posinf=0).max().item()
            atol = largest * max(TOLERANCE[wanted.dtype.to_real()], TOLERANCE[precision])
        torch.testing.assert_close(got, wanted, rtol=0, atol=atol, equal_nan=True)


@torch.no_grad()
def rewritten(fn, *args, precision=None, **settings):
    """Rewrite every site in ``fn``, check its outputs and its inputs afterwards against eager, and return the report.

    ``precision`` is that of the coarsest input unless given.
    """
    if precision is None:
        dtypes = {leaf.dtype for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)}
        precision = max(dtypes & TOLERANCE.keys(), key=TOLERANCE.get, default=torch.float64)
    ours, eagers = copy.deepcopy(args), copy.deepcopy(args)  # unlike clone, keeps strides, offsets and aliasing
    report = fusewright.explain(fn, **ALWAYS | settings)(*ours)
    assert_matches(report.output, fn(*eagers), precision)
    assert_matches(ours, eagers, precision)
    return report


@contextlib.contextmanager
def executed_ops():
    """Yield a counter that, once the block ends, holds how often each fused op ran in it: ``{"glu": 2}``.

    Compile before the block, because the calls made while tracing would count too.
    """

    def is_fused(event):
        return event.name.startswith("fusewright::")

    def is_nested(event):
        return event.cpu_parent is not None and (is_fused(event.cpu_parent) or is_nested(event.cpu_parent))

    counts = Counter()
    with torch.autograd.profiler.profile() as profile:
        yield counts
    counts.update(
        e.name.removeprefix("fusewright::") for e in profile.function_events if is_fused(e) and not is_nested(e)
    )


def ops_in(graph):
    names = (str(node.target).split(".") for node in graph.nodes)
    return sorted(name[1] for name in names if name[0] == "fusewright")


def exported(fn, inputs, **options):
    module = type("Block", (torch.nn.Module,), {"forward": lambda self, *inputs: fn(*inputs)})()
    return torch.export.export(module, tuple(inputs), **options)


def run(*command, cwd, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=500, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def python(script, *arguments, **options):
    return json.loads(run(sys.executable, "-c", script, *arguments, **options).splitlines()[-1])


def pip(*arguments, cwd):
    run(sys.executable, "-m", "pip", *arguments, "--no-deps", "--no-index", "--no-build-isolation", cwd=cwd)
