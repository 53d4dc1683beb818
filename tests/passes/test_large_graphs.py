"""Long runs of steps and values with many uses cost neither the stack nor more than their share of work."""

import cProfile
import pstats

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import fusewright
from benchmarks.workloads.fanned_graphs import FANS, fan_inputs, fanned_graph
from tests.passes.common import cat, each, layer_norm, rms_norm, tensors
from tests.support import assert_matches

LONG = 1100  # past Python's limit on recursion
STEPS = {"transposes": lambda x: x.transpose(-1, -2), "copies": torch.clone, "negations": torch.neg}


def quantised(x, before_the_scale=lambda x: x):
    scale = before_the_scale(x.abs().amax(-1, keepdim=True)) / 127
    return (x / scale).round().clamp(-128, 127).char() // 64, scale


PLACES = {
    "a gate": lambda far, x, y: F.silu(far(x)) * y,
    "an activation": lambda far, x, y: far(F.silu(x)) * y,
    "a clamped activation": lambda far, x, y: far(F.silu(x).clamp(max=1)) * y,
    "a result": lambda far, x, y: far(F.silu(x) * y),
    "a modulation": lambda far, x, y: layer_norm(x) * (1 + far(y)),
    "an offset": lambda far, x, y: layer_norm(x) * far(1 + y),
    "a norm": lambda far, x, y: far(rms_norm(x)) * (1 + y),
    "a gathered gate": lambda far, x, y: x + far(y[0][torch.tensor([[1, 0, 1]] * 2)]) * y,
    "a rotated half": lambda far, x, y: x * y + cat(-far(x[..., 4:]), x[..., :4]) * y.cos(),
    "a rotation's input": lambda far, x, y: (z := far(x)) * y + cat(-z[..., 4:], z[..., :4]) * y.cos(),
    "a table": lambda far, x, y: x * far(y) + cat(-x[..., 4:], x[..., :4]) * y.cos(),
    "a scale": lambda far, x, y: quantised(x, far),
    "a weight": lambda far, x, y: (F.silu(x[0] @ far(y[0]).T) * (x[0] @ y[1].T), x[0] @ far(y[1]).T),
}
QUICK = [("transposes", "a gate"), ("transposes", "a modulation"), ("transposes", "a rotated half")]


@pytest.mark.parametrize(
    ("step", "place"),
    [pytest.param(s, p, marks=() if (s, p) in QUICK else pytest.mark.exhaustive) for s in STEPS for p in PLACES],
)
def test_a_long_run_of_steps(step, place):
    def far(x):
        for _ in range(LONG):
            x = STEPS[step](x)
        return x

    def fn(x, y):
        return PLACES[place](far, x, y), F.glu(x)

    inputs = tensors((2, 3, 8), (2, 3, 8))
    module = make_fx(fn)(*inputs)
    fusewright.FusionPass(policy="always")(module.graph)
    assert "fusewright.glu" in module.code
    assert_matches(module(*inputs), fn(*inputs))


@pytest.mark.slow
def test_a_report_draws_a_long_chain():
    def fn(gate, up):
        active = F.silu(gate)
        for _ in range(LONG):
            active = active.clone()
        return active * up

    assert "fused" in fusewright.explain(fn, policy="always", codegen="none")(*tensors((3, 8), (3, 8))).to_html()


@each("name", {name: name for name in FANS})
@pytest.mark.slow
def test_ten_times_the_uses_take_at_most_twelve_times_the_calls(name):
    def calls(size):
        module, profile = fanned_graph(name, size), cProfile.Profile()
        profile.runcall(fusewright.FusionPass(policy="always"), module.graph)
        assert_matches(module(*(inputs := fan_inputs(size))), FANS[name](*inputs))
        assert "fusewright." in module.code or name == "nested-maxima"
        return pstats.Stats(profile).total_calls

    calls(2)  # what is done once in a process
    assert calls(200) <= 12 * calls(20)
