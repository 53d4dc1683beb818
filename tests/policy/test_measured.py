"""`policy="measured"`. Without a GPU, the card and the clock are stand-ins, and the trials run on the CPU."""

import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import fusewright
from benchmarks.options import Options
from benchmarks.workloads.models import diffusion
from fusewright.policy import measured
from fusewright.policy.measuring import running
from fusewright.policy.measuring.store import Store, Times
from tests import mixtures
from tests.decoders import decoder, step_arguments
from tests.passes.common import adaln
from tests.support import CHECKOUT, DEVICE, assert_matches, ops_in, python, randn, sampled

MEASURED = {"policy": "measured", "provider": "inductor"}
on_the_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="the stand-ins are for a CPU")


def three_layers(x, scale, weight):
    for _ in range(3):
        x = adaln(x, scale, scale) @ weight
    return x


def operands(tokens=200):
    return randn(2, tokens, 16), randn(2, 1, 16), randn(16, 16)


def outcomes(sites):
    return [site.outcome for site in sites]


@on_the_cpu
def test_the_faster_side_is_taken_and_equal_sites_are_timed_once(card, sites):
    assert outcomes(sites(three_layers, *operands())) == ["fused"] * 3
    assert card.trials == 1

    card.ours = 9.95
    reasons = {site.reason for site in sites(three_layers, *operands(300))}
    assert reasons == {"measured with its neighbours: 9.9 µs, against 10.0 for Inductor's code"}


@pytest.mark.slow
@pytest.mark.parametrize(("ours", "outcome"), [(5.0, "fused"), (11.0, "kept")])
def test_a_patch_embedding_is_timed(card, monkeypatch, ours, outcome):
    def embedded(image, weight):
        return F.conv2d(image, weight, stride=2).flatten(2).mT.sum(-1)

    card.ours = ours
    monkeypatch.setattr(running, "compiled", lambda side, *_: side)
    given = randn(2, 4, 6, 6), randn(16, 4, 2, 2)
    report = fusewright.explain(embedded, policy="measured")(*given)
    assert report.sites[0].outcome == outcome
    assert card.trials
    assert_matches(report.output, embedded(*given), torch.float16)  # cuDNN may use TF32


@on_the_cpu
def test_times_are_remembered_by_card(card, sites):
    sites(three_layers, *operands())
    card.ours = 20.0
    assert (outcomes(sites(three_layers, *operands())), card.trials) == (["fused"] * 3, 1)
    card.name = "Another Card"
    assert (outcomes(sites(three_layers, *operands())), card.trials) == (["kept"] * 3, 2)


def test_a_trial_holds_the_neighbours_that_inductor_would_fuse_and_no_matmul(card, sites, monkeypatch):
    def fn(x, scale, weight):
        return adaln((x @ weight).cumsum(1).flip(1), scale, scale).amax(-1) @ weight.new_ones(200, 200)

    graphs = []
    monkeypatch.setattr(running, "timed", lambda trial, _: graphs.append(trial.text) or Times(2.0, 1.0))
    sites(fn, *operands())
    assert graphs
    assert all(text.count("rev.default") == text.count("amax.default") == 2 and "mm" not in text for text in graphs)


def test_a_norm_alone_is_charged_for_the_residual_sum_that_stock_computes_with_it(card, sites, monkeypatch):
    def fn(x, scale, weight):
        x = x + x @ weight
        return x + adaln(x, scale, scale) @ weight

    trials = []
    monkeypatch.setattr(running, "timed", lambda trial, _: trials.append(trial.ours.graph) or Times(2.0, 1.0))
    sites(fn, *operands())
    (alone,) = (graph for graph in trials if ops_in(graph) == ["adaln"])
    (total,) = alone.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor)
    assert alone.output_node() in total.users


def test_a_trial_writes_no_result_that_inductor_would_only_widen_for_a_later_kernel(card, sites, monkeypatch):
    def fn(x, scale, weight):
        x = x + x @ weight
        return (x.float() + adaln(x, scale, scale) @ weight).to(x.dtype)

    written = set()

    def timed(trial, _):
        written.update(y.dtype for y in trial.ours(*(torch.zeros(own.shape, dtype=own.dtype) for own in trial.inputs)))
        return Times(2.0, 1.0)

    monkeypatch.setattr(running, "timed", lambda *given: ThreadPoolExecutor(1).submit(timed, *given).result())
    sites(fn, *(x.bfloat16() for x in operands()))
    assert written == {torch.bfloat16}


INDICES = {
    "offset": lambda x: (x[..., 0] > 9).long().cumsum(1) + 2 - 2,
    "rounded": lambda x: (x[..., 0].abs().clamp_max(9) * 0.3).long(),
    "counted": lambda x: (x > 9).sum(-1),
}


@on_the_cpu
@pytest.mark.parametrize("index_of", INDICES.values(), ids=INDICES)
def test_an_index_is_in_range_whatever_a_trials_inputs_are(index_of, card, sites):
    def fn(x, steering, table):
        return adaln(x, table[index_of(steering)], table[0])

    assert outcomes(sites(fn, operands()[0], operands()[0] * 0, randn(3, 16))) == ["fused"]
    assert card.trials


def a_decode_step():
    return (model := decoder("qwen3", torch.float32, DEVICE)), [], step_arguments(model, batch=2)


@on_the_cpu
def test_no_trial_has_to_copy_a_cache(card, sites, monkeypatch):
    graphs = []
    monkeypatch.setattr(running, "timed", lambda trial, _: graphs.append(str(trial.stock.graph)) or Times(2.0, 1.0))
    model, _, arguments = a_decode_step()
    sites(model, **arguments)
    updates = [(text.count("aten.index_put."), text.count("aten.copy_.")) for text in graphs if "index_put" in text]
    assert updates and all(puts == writes for puts, writes in updates)


def a_mixture():
    return mixtures.layer("deepseek_v3", "grouped_mm", torch.bfloat16, DEVICE), [randn(3, 1, 128).bfloat16()], {}


def a_diffusion_model():
    run = diffusion.wan(Options(DEVICE, small=True)).bind(None)
    return run.func, run.args, {}


def a_backward_pass():
    inputs = [x.requires_grad_() for x in (randn(2, 300, 32), randn(2, 1, 32), randn(32, 32))]
    return lambda x, m, w: F.layer_norm(x @ w, [32]) * (1 + m) @ w, inputs, {"hook": "joint_custom_post_pass"}


@on_the_cpu
@pytest.mark.parametrize("build", sampled([a_decode_step, a_mixture, a_diffusion_model, a_backward_pass], a_mixture))
def test_every_site_of_a_model_can_be_measured(build, card, sites):
    model, args, kwargs = build()
    found = sites(model, *args, **kwargs)
    assert card.trials
    assert "fused" in outcomes(found)
    assert "kept" not in outcomes(found)


@on_the_cpu
def test_a_gain_at_few_rows_is_guarded(card, sites, monkeypatch):
    guards = []
    monkeypatch.setattr(fusewright.driver.arithmetic, "guard_on", guards.extend)
    assert outcomes(sites(torch.nn.Linear(32, 64), randn(5, 32), dynamic=True)) == ["fused"]
    assert [str(guard).partition(" ")[2] for guard in guards] == ["<= 64"]


@on_the_cpu
@pytest.mark.slow
@torch.no_grad()
def test_inductor_compiles_the_trials_inside_a_compilation_and_again_once_they_are_deleted(card, folder, monkeypatch):
    def fn(x, scale):
        return adaln(x, scale, scale)

    # The stand-in is no CUDA device, so its times would be missing from Inductor's cache key.
    monkeypatch.setattr(measured, "fingerprint", lambda: [measured.store_for(torch.device(DEVICE)).fingerprint()])
    inputs, seed = operands()[:2], torch.get_rng_state()
    for trials in (1, 2):
        torch._dynamo.reset()
        with fusewright.installed(**MEASURED):
            assert_matches(torch.compile(fn)(*inputs), fn(*inputs))
        assert card.trials == trials
        next(folder.glob("*/*.json")).unlink()
    assert torch.equal(torch.get_rng_state(), seed)


@on_the_cpu
def test_without_a_gpu_it_estimates_and_says_so():
    with pytest.warns(RuntimeWarning, match="estimates where .* cannot measure: with codegen"):
        report = fusewright.explain(three_layers, policy="measured", codegen="none")(*operands())
    assert {site.reason for site in report.sites} == {"estimated, not measured: on the CPU, only complex RoPE gains"}


def damaged(entry):
    return {
        "torn": json.dumps(entry)[:40],
        "empty": "",
        "a list": "[]",
        "another version": json.dumps(entry | {"version": 2}),
        "another trial's": json.dumps(entry | {"key": "0"}),
        "no time": json.dumps(entry | {"stock_us": math.nan}),
    }


@pytest.mark.parametrize("damage", damaged({}))
def test_a_damaged_entry_is_measured_again(damage, folder):
    assert Store("card", "").times("trial", lambda: Times(2.0, 1.0)) == (2, 1)
    (file,) = folder.glob("*/*.json")
    file.write_text(damaged(json.loads(file.read_text()))[damage])
    assert Store("card", "").times("trial", lambda: Times(4.0, 3.0)) == (4, 3)
    assert Store("card", "").times("trial", pytest.fail) == (4, 3)


def test_two_stores_that_ask_at_once_measure_once():
    started, finish, found = threading.Event(), threading.Event(), []

    def slowly():
        started.set()
        assert finish.wait(30)
        return Times(2.0, 1.0)

    first = threading.Thread(target=Store("card", "").times, args=("trial", slowly))
    second = threading.Thread(target=lambda: found.append(Store("card", "").times("trial", lambda: Times(9.0, 9.0))))
    first.start()
    assert started.wait(30)
    second.start()
    finish.set()
    first.join(30), second.join(30)
    assert found == [(2, 1)]


def test_the_times_are_part_of_the_cache_key(card, folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    key, times = fusewright.FusionPass(policy="measured").uuid, measured.store_for(torch.device(DEVICE)).times
    assert key() != key()
    times("trial", lambda: Times(2.0, 1.0))
    assert (first := key()) == key()
    next(folder.glob("*/*.json")).unlink()
    times("trial", lambda: Times(1.0, 2.0))
    assert key() != first


SCRIPT = """
import json, logging, torch, fusewright
from tests.decoders import decoder, step_arguments
from tests.support import assert_matches
lines = []
logging.getLogger("fusewright").setLevel(logging.INFO)
logging.getLogger("fusewright").addFilter(lambda record: lines.append(record.msg))
model = decoder("qwen2", torch.bfloat16, "cuda").requires_grad_(False)
arguments = [torch.manual_seed(0) and step_arguments(model) for _ in range(2)]
report = fusewright.explain(model, policy="measured", only=["attention", "rope"])(**arguments[0])
assert_matches(report.output.logits, model(**arguments[1]).logits)
print(json.dumps([sum(line.startswith("measured") for line in lines), [site.outcome for site in report.sites]]))
"""


@pytest.mark.gpu
def test_a_second_process_measures_nothing():
    (trials, first), (again, second) = (
        python(SCRIPT, cwd=CHECKOUT, PYTHONWARNINGS="error:fusewright") for _ in range(2)
    )
    assert (trials > 0, again, second) == (True, 0, first)
    assert "fused" in first
