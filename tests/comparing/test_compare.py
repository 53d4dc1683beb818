"""`compare()` from end to end. No test reads a real time."""

import copy
import itertools
import json
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusewright
from fusewright.common import private_torch
from fusewright.comparing import contest, timer
from fusewright.passes.families import names
from fusewright.timing import clocks, profiling
from tests.comparing.brief import keep_it_brief
from tests.decoders import cached, decoder, step_arguments
from tests.explaining.faults import plant
from tests.manual import snippets
from tests.models import HOSTILE
from tests.passes.common import swiglu
from tests.support import ALWAYS, CHECKOUT, DEVICE, assert_matches, randn, sampled


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    keep_it_brief(monkeypatch)


def gated(x):
    return swiglu(x, x.flip(0))


def broken(x):
    hidden = gated(x)
    torch._dynamo.graph_break()
    return swiglu(hidden, x)


class Broken(nn.Module):
    def forward(self, x):
        return broken(x)


def test_the_figures_the_text_and_the_json(tmp_path, capsys):
    def model(x, count):
        count.add_(1)
        return gated(F.scaled_dot_product_attention(x, x, x) @ x.mT) * count

    model.__name__, count = HOSTILE, torch.zeros((), device=DEVICE)

    result = fusewright.compare(model, only="glu", **ALWAYS)(randn(1, 2, 16, 16), count=count)

    assert (count, result.sites_fused, result.backward) == (0, 1, False)
    assert result.interval[0] <= result.speedup <= result.interval[1]
    for side in (result.stock, result.fusewright):
        assert min(side.us, side.matmul_us, side.attention_us, side.rest_us, side.compile_seconds) > 0
        assert side.peak_bytes >= 2 * 16 * 16 * 4
        assert side.errors == pytest.approx({"output": 0, "state": 0}, abs=1e-5)
    assert ("timed on a CPU" in str(result)) == (DEVICE == "cpu")
    assert "\x1b" not in str(result)
    assert capsys.readouterr().err.count("fusewright compare: ") == 5

    result.to_json(tmp_path / "result.json")
    written, (shown,) = (
        json.loads((tmp_path / "result.json").read_text()),
        snippets(CHECKOUT / "docs/compare.md", "json"),
    )
    assert (written["format_version"], written["speedup"], written["model"]) == (1, result.speedup, HOSTILE)
    assert (list(written), list(written["stock"])) == (list(json.loads(shown)), list(json.loads(shown)["stock"]))


@pytest.mark.slow
@pytest.mark.parametrize("steps", [0, 1])
def test_an_optimizer_is_timed_and_left_as_it_was(steps):
    model = nn.Linear(8, 8, device=DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)

    def train(x):
        (loss := gated(model(x)).sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    for _ in range(steps):
        train(randn(4, 8))
    groups = optimizer.state_dict()["param_groups"]
    before = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])

    result = fusewright.compare(train, only="glu", **ALWAYS)(randn(4, 8))

    assert result.backward and result.sites_fused
    assert result.fusewright.errors == pytest.approx({"output": 0, "state": 0}, abs=1e-4)
    assert model.weight.grad is None and optimizer.state_dict()["param_groups"] == groups
    torch.testing.assert_close([model.state_dict(), optimizer.state_dict()["state"]], before, rtol=0, atol=0)


def test_with_every_family_skipped_nothing_differs(monkeypatch, capsys):
    monkeypatch.setattr(clocks, "time", SimpleNamespace(perf_counter=itertools.count().__next__))

    result = fusewright.compare(gated, skip=names(), progress=False, **ALWAYS)(torch.randn(3, 8))

    assert (result.sites_fused, result.speedup, result.within_noise) == (0, 1, True)
    assert result.stock.errors == result.fusewright.errors
    assert str(result).startswith("fusewright: no difference from stock beyond the noise")
    assert "fusewright compare" not in capsys.readouterr().err


def test_a_wrong_kernel_shows_on_our_side_alone_even_when_installed(monkeypatch):
    plant(monkeypatch, "glu", 1, torch.neg)
    with fusewright.installed(policy="always", provider="reference"):
        result = fusewright.compare(broken, provider="reference", **ALWAYS)(randn(3, 8))

    assert (result.stock.graphs, result.fusewright.graphs, result.sites_fused) == (2, 2, 2)
    assert result.stock.errors["output"] < 1e-5 < 1e-2 < result.fusewright.errors["output"]
    assert "far above stock's" in str(result)


@pytest.mark.parametrize("way", sampled(["function", "module", "in place", "inside"], "inside"))
def test_the_users_compilation_serves_neither_side_and_stays(way):
    graphs, x = [], randn(3, 8)

    def backend(module, inputs):
        graphs.append(module)
        return module.forward

    if way == "in place":
        (model := Broken()).compile(backend=backend)
    else:
        model = torch.compile(broken if way == "function" else Broken(), backend=backend)
    model = nn.Sequential(model) if way == "inside" else model
    model(x)

    result = fusewright.compare(model, **ALWAYS)(x)

    assert (result.stock.graphs, result.sites_fused, len(graphs)) == (2, 2, 2)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_matches(model(x), broken(x))
    model(randn(4, 8))
    assert len(graphs) == 4


def test_each_side_has_its_own_recompile_limit():
    def step(x, power):
        return x**power

    def model(x):
        for power in (2, 3):
            torch._dynamo.graph_break()
            x = step(x, power)
        return x

    with torch._dynamo.config.patch(recompile_limit=1):
        result = fusewright.compare(model, codegen="none")(randn(3))
    assert (result.stock.graphs, result.fusewright.graphs) == (1, 1)


def test_both_sides_get_the_arguments_of_compile():
    is_dynamic = []

    def spy(graph):
        is_dynamic.append(any(isinstance(node.meta.get("val"), torch.SymInt) for node in graph.nodes))

    fusewright.compare(gated, options={"post_grad_custom_pre_pass": spy}, dynamic=True, **ALWAYS)(randn(3, 8))
    assert is_dynamic == [True, True]
    with pytest.raises(torch._dynamo.exc.Unsupported, match="graph_break"):
        fusewright.compare(broken, fullgraph=True)(randn(3, 8))


@pytest.mark.parametrize("calls_backward", sampled([False, True], True))
def test_a_training_step(calls_backward):
    layer, x = nn.Linear(8, 8, device=DEVICE), randn(3, 8).requires_grad_()

    def model(x):
        loss = gated(layer(x)).sum()
        if calls_backward:
            loss.backward()
        return loss

    result = fusewright.compare(model, **ALWAYS)(x)

    assert result.backward
    assert result.sites_fused
    assert result.fusewright.errors == pytest.approx({"output": 0, "gradients": 0}, abs=1e-5)
    assert (x.grad, layer.weight.grad) == (None, None)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("failing_call", sampled([0, 5], 0))
def test_the_state_is_restored_after_a_failure(error, failing_call):
    calls, history, x = itertools.count(), [], torch.zeros(3, device=DEVICE)

    @torch.compiler.disable
    def fail():
        if next(calls) == failing_call:
            raise error

    def model(x):
        history.append(x.add_(1))
        fail()

    with pytest.raises(error):
        fusewright.compare(model, codegen="none")(x)
    assert (x.tolist(), history) == ([0, 0, 0], [])


@pytest.mark.exhaustive
def test_state_that_is_out_of_reach_is_an_error():
    class Counter:
        calls = 0

    @torch.compiler.disable
    def count():
        Counter.calls += 1
        return str(Counter.calls)

    with pytest.raises(RuntimeError, match="compiled again while it was timed"):
        fusewright.compare(lambda x: int(count()) * x, codegen="none")(randn(3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mode": "fast"}, "Unrecognized mode=fast"),
        ({"mode": "default", "options": {}}, "not both"),
        ({"options": {"fast": True}}, "Unexpected optimization option fast$"),
        ({"options": "fast"}, "options must be a dict"),
        ({"dynamic": "yes"}, "dynamic must be"),
        ({"fullgraph": None}, "fullgraph must be"),
        ({"progress": print}, "progress must be"),
        ({"skip": "ropes"}, "ropes"),
    ],
)
def test_a_bad_argument_is_named_before_anything_runs(arguments, message):
    with pytest.raises(ValueError, match=message):
        fusewright.compare(gated, **arguments)


def test_what_cannot_be_timed_is_named():
    with pytest.raises(TypeError, match="not str"):
        fusewright.compare("model")
    with pytest.raises(ValueError, match="nothing to time"):
        fusewright.compare(gated)(torch.ones(3, 8, device="meta"))
    with pytest.raises(ValueError, match="lazy module"):
        fusewright.compare(nn.LazyLinear(3))(torch.ones(3, 8))
    with pytest.raises(RuntimeError, match="made no graph"):
        fusewright.compare(torch.compiler.disable(gated))(randn(3, 8))


@pytest.mark.skipif(torch.cuda.is_available(), reason="it replaces parts of torch.cuda")
@pytest.mark.parametrize("obstacle", sampled([None, "a wait", "a graph break"], None))
def test_a_launch_bound_call_is_also_timed_without_the_host(obstacle, monkeypatch):
    """A call takes 2 ms between events, all of it on the host. A replay takes 0.5 ms, and the kernels 40 µs."""
    replayed, x = [], torch.zeros(3)

    @contextmanager
    def recording():
        yield {"gemm": [30], "triton_poi": [10]}

    class Graph:
        def replay(self):
            replayed.append(x.add_(1).tolist())

    def forbid_waits(mode):
        if obstacle == "a wait" and mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")

    head_starts = []
    event = SimpleNamespace(record=lambda: None, elapsed_time=lambda end: 0.5 if replayed else 2.0)
    stand_ins = {"Event": lambda enable_timing: event, "CUDAGraph": Graph, "graph": lambda *_, **__: nullcontext()}
    stand_ins |= {"Stream": lambda device: None, "current_device": lambda: 0}
    for name in ("synchronize", "reset_peak_memory_stats", "memory_allocated", "max_memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda: 0)
    for name, value in (stand_ins | {"get_sync_debug_mode": lambda: 0, "set_sync_debug_mode": forbid_waits}).items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(clocks, "time", SimpleNamespace(perf_counter=itertools.count(0, 2e-3).__next__))
    monkeypatch.setattr(profiling, "recording", recording)
    monkeypatch.setattr(private_torch, "keep_the_gpu_busy", head_starts.append)
    monkeypatch.setattr(contest, "timer_for", lambda devices, state: nullcontext(timer.CudaTimer(devices, state)))

    def model(x):
        x.add_(1)
        if obstacle == "a graph break":
            torch._dynamo.graph_break()

    result = fusewright.compare(model, codegen="none")(x)

    clock, device_us = ("kernels", 40) if obstacle else ("replay", 500)
    assert (result.clock, result.stock.us, result.on_device.clock) == ("events", 2000, clock)
    assert (result.stock.device_us, result.stock.matmul_us, result.stock.launches) == (device_us, 30, 2)
    assert "The GPU idles during this call" in str(result)
    assert all(values == [1, 1, 1] for values in replayed)
    assert len(head_starts) == len(replayed[2:])  # each side's first replay shows what it writes
    assert not x.any()


@pytest.mark.parametrize(
    "mode", [pytest.param(None, marks=pytest.mark.exhaustive), pytest.param("reduce-overhead", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("name", ["qwen3", "mistral"])
@torch.no_grad()
def test_a_decode_step_through_inductor(name, mode):
    model = decoder(name, torch.float32, DEVICE)
    arguments = step_arguments(model)
    before = [[x.clone() for x in layer] for layer in cached(arguments)]

    result = fusewright.compare(model, mode=mode, fullgraph=True, policy="always")(**arguments)

    assert result.sites_fused
    assert max(*result.stock.errors.values(), *result.fusewright.errors.values()) < 1e-3
    torch.testing.assert_close(cached(arguments), before, rtol=0, atol=0)
    if DEVICE == "cuda":
        assert result.on_device.clock == ("kernels" if mode else "replay")
