"""A fault in the passes costs as little as it can, and says so."""

import contextlib
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import fusewright
from fusewright.driver import pipeline
from fusewright.ops.definition import registry
from fusewright.passes.merging import growth
from fusewright.passes.norm import residual_gate
from fusewright.passes.rewriting import rewrite
from tests.passes.common import BLOCK_OPS, block, block_inputs, each, fused_ops, swiglu, tensors
from tests.support import assert_matches, rewritten


def plant(monkeypatch, owner, name, when, after=False):
    """Makes a function fail for the calls that `when` picks, before its work or `after` it."""
    function = getattr(owner, name)

    def failing(*args):
        result = function(*args) if after or not when(*args) else None
        if when(*args):
            raise RuntimeError(f"planted in {name}")
        return result

    monkeypatch.setattr(owner, name, failing)


def is_last(root):
    return any(user.op == "output" for user in root.users)


STEPS = {
    "recognising": (residual_gate, "_gated", lambda root, _: is_last(root)),
    "planning": (residual_gate.Residual, "draft", lambda match, _: is_last(match.root)),
    "choosing": (registry, "candidates", lambda call, _: call.op.name == "residual_gate"),
    "rewriting": (rewrite._Editor, "apply", lambda _, fusion, *rest: fusion.op.name == "residual_gate", True),
}


@contextlib.contextmanager
def our_warnings():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield (messages := [])
    messages += [str(w.message) for w in caught if "fusewright" in str(w.message)]


@each("step", STEPS)
def test_a_failure_at_one_site_costs_that_site_alone(step, monkeypatch):
    plant(monkeypatch, *step)
    with pytest.raises(Exception, match="planted"):
        rewritten(block, *block_inputs())

    monkeypatch.delenv("FUSEWRIGHT_STRICT")
    with our_warnings() as messages:
        reports = [rewritten(block, *block_inputs()) for _ in range(2)]

    cause = f"RuntimeError: planted in {step[1]}"
    assert messages == [f"fusewright left a site as it was, because a pass failed: {cause}"]
    for report in reports:
        assert fused_ops(report) == {op: count for op, count in BLOCK_OPS.items() if op != "residual_gate"}
        assert [site.reason for site in report.sites if site.reason] == [f"a pass failed on it: {cause}"]


def test_the_sites_of_a_merge_that_fails_are_fused_alone(monkeypatch):
    plant(
        monkeypatch,
        growth,
        "joined",
        lambda _, edge, *rest: any(own.family == "residual_gate" for own in edge.producer.matches),
    )
    monkeypatch.delenv("FUSEWRIGHT_STRICT")
    with pytest.warns(RuntimeWarning, match="unmerged"):
        report = rewritten(block, *block_inputs())
    assert fused_ops(report) == {"adaln": 2, "qk_rope": 1, "linear_glu": 1, "residual_gate": 2, "linears": 2}


def test_a_failure_of_no_one_site_leaves_the_graph_whole(monkeypatch):
    plant(monkeypatch, rewrite._Editor, "rewire_wide_users", lambda _: True)
    monkeypatch.delenv("FUSEWRIGHT_STRICT")
    cause = "RuntimeError: planted in rewire_wide_users"
    with pytest.warns(RuntimeWarning, match=f"left a graph as it was, because a pass failed: {cause}"):
        report = rewritten(block, *block_inputs())

    assert report.graphs[0].after.code == report.graphs[0].before.code
    assert report.failures == (cause,)
    assert all(cause in form for form in (str(report), report.to_html(), report.to_json()))
    with pytest.raises(AssertionError, match=cause):
        report.require(rope=2)


@pytest.mark.parametrize(
    ("value", "is_on"), [("", False), ("0", False), ("false", False), (" No", False), ("OFF", False), ("true", True)]
)
def test_the_strict_variable_is_read_as_people_type_it_and_is_in_the_cache_key(value, is_on, monkeypatch):
    plant(monkeypatch, pipeline, "run", lambda *_: True)
    graph, strict_key = make_fx(swiglu)(*tensors((2, 8), (2, 8))).graph, fusewright.FusionPass().uuid()
    monkeypatch.setenv("FUSEWRIGHT_STRICT", value)
    with pytest.raises(RuntimeError, match="planted") if is_on else our_warnings():
        fusewright.FusionPass()(graph)
    assert (fusewright.FusionPass().uuid() == strict_key) == is_on


def largest(x):
    return x.abs().amax(-1, keepdim=True)


EXTREME_CONSTANTS = {
    "a power that overflows": lambda x, y: x * torch.rsqrt((largest(x) * 1e30).pow(12) + 1),
    "a power of a moderate factor": lambda x, y: x * torch.rsqrt((largest(x) * 1e9).pow(40) + 1),
    "a subnormal divisor": lambda x, y: F.silu(x) / 1e-320 * y,
    "a factor that is undone": lambda x, y: (x * 1e38) * x.sigmoid() * 1e-38 * y,
    "a scale that underflows": lambda x, y: (x / (largest(x) * 1e-200 * 1e-200)).round().clamp(-9, 9).char(),
    "a gain that is zero": lambda x, y: F.silu(x) * 0 * y,
}


@each("fn", EXTREME_CONSTANTS)
def test_an_extreme_constant_is_no_fault(fn):
    def beside_a_glu(x, y, gate, up):
        return fn(x, y), swiglu(gate, up)

    inputs = [8 * x for x in tensors(*[(3, 16)] * 4)]
    module = make_fx(beside_a_glu)(*inputs)
    fusewright.FusionPass(policy="always")(module.graph)
    assert module.graph.output_node().args[0][1].target is torch.ops.fusewright.glu.default
    assert_matches(module(*inputs), beside_a_glu(*inputs))
