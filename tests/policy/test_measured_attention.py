"""`policy="measured"` on attention of many tokens, for a card that the rules do not trust."""

import pytest
import torch
import torch.nn.functional as F

import fusewright
from fusewright.common import private_torch
from fusewright.kernels.targets import assuming, target_named
from fusewright.passes.graph.values import named_arguments
from fusewright.policy import many_queries
from fusewright.policy.measuring import running
from fusewright.policy.measuring.store import Times
from tests.passes.attention import copying, long
from tests.passes.attention.back_ends import cudnn, efficient, outcome
from tests.passes.attention.common import repeated
from tests.passes.attention.long import GROUPED
from tests.passes.common import each
from tests.support import DEVICE, assert_matches

on_the_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="the stand-ins are for a CPU")


def attention_calls(module):
    return [named_arguments(node) for node in module.graph.nodes if "scaled_dot_product" in str(node.target)]


@pytest.fixture
def clock(card, monkeypatch):
    """For back ends that cannot run here. It has each form's time, against 10 µs."""
    times = {"flex": 6.0, "causal": 8.0, "as it is": 9.0}

    def timed(trial, _):
        calls = attention_calls(trial.ours)
        assert not any(own["dropout_p"] for own in (*calls, *attention_calls(trial.stock)))
        card.trials += 1
        return Times(10.0, times["flex" if not calls else "causal" if calls[0]["is_causal"] else "as it is"])

    monkeypatch.setattr(running, "timed", timed)
    return times


def with_dropout(*operands):
    return cudnn(*operands, dropout=0.1)


@pytest.mark.parametrize(
    ("back_end", "mask", "how", "times", "expected"),
    [
        (cudnn, "padded", {}, {}, "flex_attention" + GROUPED),
        (efficient, "padded", {"trains": False}, {}, "flex_attention" + GROUPED),
        (cudnn, "packed", {}, {"flex": 8.5}, "is_causal with the mask" + GROUPED),
        (cudnn, "packed", {}, {"flex": 12.0, "causal": 11.0}, "enable_gqa"),
        (cudnn, "packed", {}, {"flex": 12.0, "causal": 11.0, "as it is": 9.95}, "enable_gqa"),
        (with_dropout, "packed", {"tokens": 2001}, {}, "is_causal with the mask" + GROUPED),
        (cudnn, "packed", {"is_dynamic": True, "trains": False}, {}, "is_causal with the mask" + GROUPED),
        (efficient, "padded", {"target": "gfx942"}, {"causal": 1.0}, "flex_attention" + GROUPED),
        (
            efficient,
            "padded",
            {},
            {"flex": 12.0, "causal": 9.96},
            "measured as is_causal with the mask: 10.0 µs, against 10.0 as it is",
        ),
    ],
)
def test_the_fastest_form_is_taken(back_end, mask, how, times, expected, clock):
    clock |= times
    assert outcome(back_end, mask, policy="measured", **{"target": "sm_80"} | how) == expected


def test_what_the_rules_settle_is_not_timed(card, clock):
    assert outcome(efficient, "causal", "sm_80", policy="measured") == "is_causal"
    assert outcome(cudnn, "encoder", "sm_80", heads=(8, 8), policy="measured").startswith("its mask may hide too")
    assert not card.trials


def test_if_a_trial_fails_the_rules_decide(card, monkeypatch):
    monkeypatch.setattr(running, "timed", lambda *_: 1 / 0)
    with pytest.warns(RuntimeWarning, match="cannot measure: division by zero"):
        assert outcome(cudnn, "padded", "sm_90", policy="measured") == "flex_attention" + GROUPED
        assert outcome(efficient, "padded", "sm_80", policy="measured").startswith("estimated, not measured: flex")


def test_a_form_whose_trial_fails_is_left_out(clock):
    del clock["flex"]
    with pytest.warns(RuntimeWarning, match="cannot measure: 'flex'"):
        assert outcome(efficient, "padded", "sm_80", policy="measured") == "is_causal with the mask"


def test_a_backward_reads_the_mask_and_the_repeats_that_its_forward_stored(card, monkeypatch):
    graphs = []
    monkeypatch.setattr(running, "timed", lambda trial, _: graphs.append(trial.stock.graph) or Times(2.0, 1.0))
    outcome(efficient, "padded", "sm_80", policy="measured")
    stored = graphs[0].find_nodes(op="call_function", target=private_torch.force_stride_order)
    assert sorted(node.args[0].meta["val"].shape for node in stored) == [(4, 1, 2048, 2048), *[(4, 8, 4, 2048, 64)] * 2]


def two_padded_layers(query, key, value, kept):
    for _ in range(2):
        mask = long.causal(query) & kept
        query = F.scaled_dot_product_attention(query, repeated(key, query), repeated(value, query), mask)
    return query


@on_the_cpu
@pytest.mark.parametrize("hook", ["post_grad_custom_pre_pass", "joint_custom_post_pass"])
def test_each_form_computes_stocks_values_and_is_timed_once_for_all_layers(hook, card, sites, monkeypatch):
    for bound in ("_SHORTEST", "_FEWEST_SCORES", "_FEWEST_PROGRAMS"):
        monkeypatch.setattr(many_queries, bound, 1)
    operands = long.prompt(512, trains="joint" in hook, key_heads=1, group=2, width=64, dtype=torch.float16)
    with assuming(target_named("sm_80")):
        found = sites(two_padded_layers, *operands, long.padding(512, right=9), hook=hook)
    assert [site.outcome for site in found] == ["fused"] * 2
    assert card.trials == 2  # flex attention, and is_causal with the mask


@on_the_cpu
@each("fn", copying.COPIED | {"products": copying.joined_with_tokens_first})
def test_copies_are_spared_unless_the_call_gets_slower(fn, card, sites):
    def spared():
        return [site.op for site in sites(fn, *copying.inputs(batch=1))].count("no copy")

    card.ours = 10.05
    assert spared() == 1
    card.name, card.ours = "Another Card", 11.0
    assert spared() == 0


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.filterwarnings("error:fusewright")
def test_a_gpu_times_every_form_of_a_padded_training_step(folder):
    operands = long.prompt(2048, key_heads=8, group=2, width=64, dtype=torch.bfloat16)
    arguments = *operands, long.padding(2048, right=500)
    report = fusewright.explain(two_padded_layers, policy="measured", only="attention")(*arguments)

    assert len(list(folder.glob("*/*.json"))) >= 2
    assert [site.outcome for site in report.sites] == ["fused"] * 2
    ours, eagers = (long.with_gradients(own, operands) for own in (report.output, two_padded_layers(*arguments)))
    assert_matches(ours, eagers)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:fusewright")
@torch.no_grad()
def test_inductor_compiles_a_trial_of_copies(folder, request):
    if DEVICE == "cpu":
        request.getfixturevalue("card")
    fn, arguments = copying.made_contiguous, copying.inputs()
    report = fusewright.explain(fn, policy="measured", only="attention")(*arguments)

    assert len(list(folder.glob("*/*.json"))) == 1
    assert DEVICE != "cpu" or copying.spared(report) == 1
    assert_matches(report.output, fn(*arguments))
