"""A residual stream is rounded only at every second norm."""

import math

import pytest
import torch

import fusewright
from benchmarks.options import Options
from benchmarks.workloads.models import diffusion
from fusewright.policy.estimated import Estimated
from fusewright.policy.interface import Gain
from tests.passes.common import B, C, S, adaln
from tests.support import DEVICE, assert_matches, randn, sampled

EVERY_SITE = {"codegen": "none", "provider": "triton"}


@pytest.fixture(autouse=True)
def every_site_gains(monkeypatch):
    monkeypatch.setattr(Estimated, "judge", lambda *_: Gain(math.inf))


def layers(x, m, *branches):
    """Returns the stream, and each sum's norm."""
    norms = []
    for branch in branches:
        x = x + m * branch
        norms.append(adaln(x, m, m))
    return x, norms


def operands(dtype, count=4):
    return [randn(*shape, dtype=dtype) for shape in ((B, S, C), (B, 1, C), *[(B, S, C)] * count)]


def results_of_each_op(report):
    calls = (node for node in report.graphs[0].after.graph.nodes if "fusewright" in str(node.target))
    return [len(node.users) for node in calls]


@pytest.mark.parametrize("dynamic", [False, True])
def test_every_second_sum_is_not_written(dynamic):
    x, m, *branches = inputs = operands(torch.bfloat16)
    for tensor in (x, *branches):
        torch._dynamo.maybe_mark_dynamic(tensor, [1] * dynamic)
    report = fusewright.explain(layers, **EVERY_SITE, verify=True)(*inputs)
    assert results_of_each_op(report) == [1, 2, 1, 2]
    assert_matches(report.output, layers(*inputs))
    for first, second in zip(branches[::2], branches[1::2], strict=True):
        x = (x.float() + m.float() * first + m.float() * second).bfloat16()
    assert (report.output[0] != x).float().mean() < 0.01


def test_float32_has_no_rounding_to_save():
    report = fusewright.explain(layers, **EVERY_SITE)(*(inputs := operands(torch.float32, 2)))
    assert results_of_each_op(report) == [2, 2]
    assert_matches(report.output, layers(*inputs))


def test_a_sum_that_another_reads_is_written():
    def fn(x, m, a, b):
        middle, first = layers(x, m, a)
        return middle, first, layers(middle, m, b)

    report = fusewright.explain(fn, **EVERY_SITE)(*(inputs := operands(torch.bfloat16, 2)))
    assert results_of_each_op(report) == [2, 2]
    assert_matches(report.output, fn(*inputs))


def test_a_branch_that_is_overwritten_before_the_second_sum():
    def fn(x, m, a, b):
        x, first = layers(x, m, a)
        a.zero_()
        return first, layers(x, m, b)

    ours, eagers = (inputs := operands(torch.bfloat16, 2)), [x.clone() for x in inputs]
    report = fusewright.explain(fn, **EVERY_SITE)(*ours)
    assert len(results_of_each_op(report)) == 2
    assert_matches((report.output, ours), (fn(*eagers), eagers))


@pytest.mark.parametrize("build", sampled([diffusion.wan, diffusion.sd3]))
@torch.no_grad()
def test_small_diffusion_models(build):
    task = build(Options(DEVICE, small=True))
    run = task.bind(None)
    report = fusewright.explain(run.func, **EVERY_SITE)(*run.args)
    found, exact = (own[0].float() for own in task.compare(report.output)["output"])
    assert results_of_each_op(report)
    assert (found - exact).norm() < 0.01 * exact.norm()
