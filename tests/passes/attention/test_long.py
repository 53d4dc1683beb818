"""Attention on many query tokens, in inference and with its gradients."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import fusewright
from fusewright.passes.attention import flex, masks
from tests.passes.attention.common import as_bias, repeated, sdpa
from tests.passes.attention.long import (
    DEFAULT,
    GROUPED,
    TOKENS,
    became,
    calls,
    causal,
    checked,
    padding,
    prompt,
    saved_bytes,
    with_gradients,
)
from tests.support import ALWAYS, DEVICE, assert_matches, exported, randn

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="the outcomes are those of the CPU's back end")
slow = pytest.mark.slow
MIN = torch.finfo(torch.float32).min


def decoder(query, key, value):
    return sdpa(query, key, value, causal(query, key), scale=0.3)


def padded(query, key, value, kept):
    return sdpa(query, key, value, causal(query) & kept)


def windowed(query, key, value):
    return sdpa(query, key, value, causal(query).triu(1 - TOKENS))


def two_layers(query, key, value, kept):
    mask = causal(query) & kept
    return sdpa(sdpa(query, key, value, mask), key, value * 2, mask)


@pytest.mark.parametrize("trains", [False, True])
def test_a_causal_mask_and_the_repeat_go(trains):
    report = checked(decoder, *prompt(trains=trains), **DEFAULT)
    assert became(report) == ["is_causal" + GROUPED]
    assert not calls(report, "where") + calls(report, "expand") + calls(report, "sum")
    assert [(site.graph, site.provider) for site in report.sites] == [("joint" if trains else "inference", "cpu flash")]


def test_a_mask_that_hides_nothing_goes():
    report = checked(lambda *x: sdpa(*x, torch.ones(TOKENS, TOKENS).bool()), *prompt(group=1), **DEFAULT)
    assert became(report) == ["no mask"]


def test_with_no_mask_and_no_repeat_there_is_no_site():
    assert not checked(sdpa, *prompt(group=1, trains=False)).sites


@pytest.mark.parametrize("length", [TOKENS - 5, TOKENS + 5])
def test_other_lengths_of_keys_align_at_the_top_left(length):
    assert became(checked(decoder, *prompt(length=length, trains=False))) == ["is_causal" + GROUPED]


@pytest.mark.parametrize(
    ("diagonal", "length", "outcome"),
    [(1, TOKENS, "enable_gqa"), (5, TOKENS + 5, "enable_gqa"), (-1, TOKENS, "is_causal with the mask" + GROUPED)],
)
def test_a_nearly_causal_mask_stays(diagonal, length, outcome):
    def attend(*x):
        return sdpa(*x, torch.ones(TOKENS, length).tril(diagonal).bool())

    assert became(checked(attend, *prompt(length=length, trains=False), **DEFAULT)) == [outcome]


def test_a_mask_that_is_given_is_not_judged_by_its_values():
    x = prompt(group=1, trains=False)
    (reason,) = became(checked(sdpa, *x, as_bias(causal(x[0]))))
    assert "may be a bias" in reason


REPEATS = {
    "repeat_interleave": (lambda x: x.repeat_interleave(3, 1), "enable_gqa"),
    "repeat": (lambda x: x.repeat(1, 3, 1, 1), "not repeated in the order"),
    "before the transpose": (lambda x: x.transpose(1, 2).repeat_interleave(3, 2).transpose(1, 2), "enable_gqa"),
    "tiled": (lambda x: x[:, :, None].repeat(1, 1, 3, 1, 1).flatten(1, 2), "enable_gqa"),
    "indexed": (lambda x: x[:, torch.arange(6) // 3], "not just summed"),
}


@pytest.mark.parametrize("name", [name if "repeat" in name else pytest.param(name, marks=slow) for name in REPEATS])
def test_each_query_head_meets_its_own_key_head(name):
    repeat, outcome = REPEATS[name]
    (found,) = became(checked(lambda q, k, v: F.scaled_dot_product_attention(q, repeat(k), repeat(v)), *prompt()))
    assert outcome in found


@slow
@pytest.mark.parametrize(("key_heads", "group", "batch"), [(1, 4, 2), (2, 7, 1)])
def test_groups(key_heads, group, batch):
    x = prompt(key_heads=key_heads, group=group, batch=batch)
    assert became(checked(decoder, *x)) == ["is_causal" + GROUPED]


def test_a_repeat_with_another_reader_stays_for_its_gradient():
    def attend(query, key, value):
        key = repeated(key, query)
        return F.scaled_dot_product_attention(query, key, repeated(value, query), causal(query)) * key

    assert became(checked(attend, *prompt())) == ["is_causal"]


@slow
def test_a_frozen_key_needs_no_sum():
    query, key, value = prompt()
    assert became(checked(decoder, query, key.detach(), value)) == ["is_causal" + GROUPED]


def test_a_cast_may_lie_after_the_repeat():
    def attend(*x):
        with torch.autocast("cpu", torch.bfloat16):
            return decoder(*x)

    assert became(checked(attend, *prompt(), precision=torch.bfloat16)) == ["is_causal" + GROUPED]


def test_a_key_that_is_overwritten_after_its_repeat_is_read_as_it_was():
    def attend(query, key, value):
        old = repeated(key, query)
        key.mul_(2)
        return F.scaled_dot_product_attention(query, old, repeated(value, query))

    x = prompt(trains=False)
    graph = torch.fx.experimental.proxy_tensor.make_fx(attend, tracing_mode="fake")(*x)
    fusewright.FusionPass(only="attention")(graph.graph)
    assert_matches(graph(*(own.clone() for own in x)), attend(*x))


@pytest.mark.parametrize("trains", [False, True])
def test_layers_that_share_a_mask_share_its_blocks(trains):
    report = checked(two_layers, *prompt(trains=trains), padding(left=3, right=4))
    assert became(report) == ["flex_attention" + GROUPED] * 2
    assert len(calls(report, "sort")) == 4
    assert not calls(report, "scaled_dot_product")
    assert [pair.kind for pair in report.graphs] == (["joint", "forward"] if trains else ["inference"])


@pytest.mark.parametrize("opens_blind_rows", [False, True])
def test_the_blocks_are_those_that_torch_would_list(opens_blind_rows):
    """Run eagerly, flex attention does not read them."""
    mask = torch.ones(300, 520).tril(130).bool() & padding(520, left=200)
    visible, *lists = flex.sorted_blocks(opens_blind_rows, as_bias(mask))
    assert torch.equal(visible, mask | (opens_blind_rows & ~mask.any(-1, keepdim=True)))
    theirs = create_block_mask(lambda b, h, i, j: visible[b, h, i, j], 2, 1, 300, 520, "cpu")
    for ours, wanted in zip(lists, theirs.as_tuple()[2:10], strict=True):
        assert (ours.dtype, ours.stride(0)) == (wanted.dtype, ours.stride(1))
        assert torch.equal(ours, wanted)


@pytest.mark.parametrize(
    ("fill", "outcome"), [(-torch.inf, "flex_attention"), (-65504.0, "flex_attention"), (MIN, "may see nothing")]
)
def test_a_row_with_nothing_to_see_gets_what_stock_gives(fill, outcome):
    def attend(query, key, value, kept):
        return sdpa(query, key, value, as_bias(causal(query) & kept, fill))

    x = prompt(group=1, trains=False)
    (found,) = became(checked(attend, *x, padding(left=5), precision=torch.bfloat16))  # stock rounds its scores so
    assert outcome in found


def test_without_flex_a_padded_mask_is_causal_too():
    report = checked(padded, *prompt(), padding(left=3, right=4), **DEFAULT)
    assert became(report) == ["is_causal with the mask" + GROUPED]


@slow
def test_a_mask_for_each_head_and_a_scale():
    mask = randn(1, 6, TOKENS, TOKENS) > 0
    assert became(checked(lambda *x: sdpa(*x, scale=0.7), *prompt(), mask)) == ["flex_attention" + GROUPED]


def test_the_users_choice_of_back_end_holds():
    def attend(*x):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return padded(*x)

    assert became(checked(attend, *prompt(trains=False), padding(right=4))) == ["is_causal with the mask" + GROUPED]


def compiled_for_any_length(fn, lengths, trains, **settings):
    """How often it compiles."""
    passes = fusewright.FusionPass(**ALWAYS | {"only": "attention"} | settings)
    recorder = fusewright.explaining.recorder.Recorder()
    compiled = torch.compile(fn, backend=fusewright.driver.backend.Backend(passes))
    with recorder.watching(passes):
        for length in lengths:
            x = prompt(length, trains=trains)
            for own in x:
                torch._dynamo.maybe_mark_dynamic(own, 2)
            assert_matches(with_gradients(compiled(*x), x), with_gradients(fn(*x), x), torch.float32)
    return became(recorder.report())


@pytest.mark.parametrize("trains", [False, pytest.param(True, marks=slow)])
def test_a_window_that_is_causal_at_the_traced_length_is_guarded(trains):
    found = compiled_for_any_length(windowed, [20, TOKENS, TOKENS + 1, 50], trains, **DEFAULT)
    assert found == ["is_causal" + GROUPED, "is_causal with the mask" + GROUPED]


@slow
def test_flex_attention_serves_other_lengths():
    assert compiled_for_any_length(windowed, [200, 256, 300], True) == ["flex_attention" + GROUPED]


@slow
def test_an_exported_program_gets_no_guard_and_keeps_its_back_ends_open():
    x, tokens = prompt(20, group=1, trains=False), {2: torch.export.Dim("tokens", min=9, max=99)}
    for fn, is_causal in (decoder, True), (windowed, False):
        module = exported(fn, x, dynamic_shapes=((tokens,) * 3,)).module()
        fusewright.FusionPass(only="attention")(module.graph)
        (call,) = (node for node in module.graph.nodes if "scaled_dot_product" in str(node.target))
        assert (call.args[3] is None) == is_causal
        assert_matches(module(*(longer := prompt(50, group=1, trains=False))), fn(*longer))


def keeping_attention():
    def policy(context, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if "scaled_dot" in str(op) else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


@slow
@pytest.mark.parametrize("fn", [lambda q, k, v, kept: decoder(q, k, v), two_layers], ids=["causal", "flex"])
@pytest.mark.parametrize("how", [None, {}, {"context_fn": keeping_attention}], ids=["plain", "whole", "selective"])
def test_no_more_is_saved_than_stock_saves(fn, how):
    def block(packed, kept):
        def attend(packed):
            return fn(*packed.sin().split([6, 2, 2], 1), kept).sin()

        return attend(packed) if how is None else checkpoint(attend, packed, use_reentrant=False, **how)

    x, totals = (randn(2, 10, TOKENS, 16).requires_grad_(), padding(right=4)), []
    for settings in {"only": ()}, {}:
        with saved_bytes() as sizes:
            report = fusewright.explain(block, **ALWAYS | {"only": "attention"} | settings)(*x)
        totals.append(sum(sizes.values()))
    assert_matches(with_gradients(report.output, x), with_gradients(block(*x), x), torch.float32)
    assert {site.outcome for site in report.sites} == {"fused"}
    assert totals[1] <= totals[0]


def test_a_split_training_graph_is_left_as_it_is(monkeypatch):
    monkeypatch.setattr(fusewright.driver.fusion_pass._JointPass, "__call__", lambda self, graph: None)
    (reason,) = became(checked(decoder, *prompt()))
    assert "its backward is in another graph" in reason


def test_a_site_that_the_joint_graph_keeps_is_listed_once():
    x = prompt(group=1)
    report = checked(sdpa, *x, randn(TOKENS, TOKENS))
    assert [(site.outcome, site.graph) for site in report.sites] == [("kept", "joint")]
    assert "joint graph" in str(report)


def test_the_family_can_be_skipped():
    assert not checked(decoder, *prompt(trains=False), only=None, skip="attention").sites


def test_the_page_draws_it_and_verify_passes_it_by():
    report = checked(padded, *prompt(), padding(right=4), verify=True)
    assert "flex_attention_backward" in report.to_html()
    assert '"graph": "joint"' in report.to_json()


@pytest.mark.parametrize(("home", "name"), [(masks, "proved"), (flex.Flex, "_rest")])
def test_a_failure_costs_its_site_alone(monkeypatch, home, name):
    def attend(query, key, value, kept):
        return decoder(padded(query, key, value, kept), key, value)

    def failing_once(*args):
        monkeypatch.setattr(home, name, original)
        raise ZeroDivisionError

    original = getattr(home, name)
    monkeypatch.setattr(home, name, failing_once)
    monkeypatch.setenv("FUSEWRIGHT_STRICT", "0")
    with warnings.catch_warnings(action="ignore"):
        first, second = became(checked(attend, *prompt(trains=False), padding(right=4)))
    assert ("ZeroDivisionError" in first, second) == (True, "is_causal" + GROUPED)


@slow
def test_inductor_compiles_it():
    report = checked(decoder, *prompt(), codegen="inductor")
    assert became(report) == ["is_causal" + GROUPED]
