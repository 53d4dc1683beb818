"""The routed layers: how they are spelled, and what is routed where."""

import pytest
import torch
import torch.nn.functional as F

import fusewright
from tests.passes.experts import spellings
from tests.passes.experts.spellings import EXPERTS, GATHERED, SORTED, broadcast_matmul, operands, swiglu, times
from tests.support import ALWAYS, assert_matches, executed_ops, rewritten

BF16 = torch.bfloat16


def outcomes(report):
    return [site.outcome for site in report.sites if site.family == "experts"]


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("function", [*GATHERED, *SORTED])
def test_each_spelling_leaves_no_matmul_and_no_sort(function, tokens):
    inputs = operands(tokens, choices=3 if tokens == 1 else 2, dtype=BF16 if function in SORTED else torch.float32)
    compiled = torch.compile(function, backend=fusewright.backend(**ALWAYS, provider="triton"))
    compiled(*inputs)
    with torch.autograd.profiler.profile() as profile:
        found = compiled(*inputs)
    assert_matches(found, function(*inputs))
    ran = [event.name for event in profile.function_events]
    assert ran.count("fusewright::chain") >= 1
    assert not {"aten::bmm", "aten::mm", "aten::_grouped_mm", "aten::sort"}.intersection(ran)


def test_weights_that_are_stored_transposed_with_gate_and_up_interleaved():
    *others, up, down = operands(5)
    inputs = *others, up.mT.contiguous().mT, down.mT.contiguous().mT
    assert outcomes(rewritten(spellings.transposed_with_biases, *inputs, provider="triton")) == ["fused"]


@pytest.mark.parametrize("tokens", [2, 70])
def test_every_token_goes_to_one_expert_twice(tokens):
    x, chosen, *others = operands(tokens)
    assert outcomes(rewritten(broadcast_matmul, x, torch.full_like(chosen, -2), *others, provider="triton")) == [
        "fused"
    ]


@pytest.mark.parametrize("tokens", [1, 2, 9])
def test_another_ranks_experts_add_nothing_whatever_the_scratch_holds(tokens, monkeypatch):
    x, chosen, *others = operands(tokens, dtype=BF16)
    chosen[::2, 0] = EXPERTS
    new_empty = torch.Tensor.new_empty

    def poisoned(tensor, *shape, **options):
        fresh = new_empty(tensor, *shape, **options)
        return fresh.fill_(torch.nan) if type(fresh) is torch.Tensor and fresh.is_floating_point() else fresh

    compiled = torch.compile(spellings.sorted_and_sorted_back, backend=fusewright.backend(**ALWAYS, provider="triton"))
    expected = spellings.sorted_and_sorted_back(x, chosen, *others)
    compiled(x, chosen, *others)
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    with executed_ops() as ran:
        assert_matches(compiled(x, chosen, *others), expected)
    assert ran == {"chain": 1}


@pytest.mark.parametrize("tokens", [1, 4])
def test_an_expert_that_nobody_chose_is_not_read(tokens):
    x, chosen, shares, up, down = operands(tokens)
    up[3:], down[3:] = torch.nan, torch.nan
    report = rewritten(broadcast_matmul, x, chosen % 3, shares, up, down, provider="triton")
    assert outcomes(report) == ["fused"]
    assert report.output.isfinite().all()


@pytest.mark.parametrize("function", [broadcast_matmul, spellings.sorted_and_added])
def test_one_graph_serves_any_number_of_tokens(function):
    compiled = torch.compile(function, backend=fusewright.backend(**ALWAYS, provider="triton"), dynamic=True)
    compiled(*operands(5, dtype=BF16))
    for tokens in (2, 40):
        inputs = operands(tokens, dtype=BF16)
        with torch.compiler.set_stance("fail_on_recompile"), executed_ops() as ran:
            found = compiled(*inputs)
        assert_matches(found, function(*inputs))
        assert ran == {"chain": 1}


def test_a_step_with_no_stage_splits_a_gathered_mixture_in_two():
    def normed(x, chosen, shares, up, down):
        inner = F.layer_norm(swiglu(times(up[chosen], x[:, None])), [spellings.INNER])
        return (times(down[chosen], inner) * shares[..., None]).sum(1)

    assert outcomes(rewritten(normed, *operands(), provider="triton")) == ["fused"] * 2


def test_a_norm_on_the_sorted_results_keeps_only_the_sort():
    def normed(x, chosen, shares, up, down):
        _, order, ends = spellings.sorted_pairs(chosen)
        each = spellings.grouped_mm(swiglu(spellings.grouped_mm(x[order // 2], up, ends)), down, ends)
        return F.layer_norm(each + 1, [spellings.WIDTH])[order.argsort()].view(3, 2, -1).sum(1)

    report = rewritten(normed, *operands(dtype=BF16), provider="triton")
    assert outcomes(report) == ["fused"]
    assert "grouped_mm" not in report.graphs[0].after.code


def test_a_product_that_is_asked_for_in_float32():
    def widened(x, chosen, shares, up, down):
        return times(up[chosen].float(), x[:, None].float()).sum(1)

    assert outcomes(rewritten(widened, *operands(dtype=BF16), precision=torch.float32)) == ["declined"]


def test_one_expert_for_each_token_of_any_length():
    def top_one(x, chosen, weights):
        return times(weights[chosen], x)

    compiled, weights = torch.compile(top_one, backend=fusewright.backend(**ALWAYS)), operands()[3]
    for length, stance in ((3, "default"), (4, "default"), (5, "fail_on_recompile")):
        x, chosen = (own.unflatten(0, (2, length)) for own in operands(2 * length)[:2])
        with torch.compiler.set_stance(stance), executed_ops() as ran:
            assert_matches(compiled(x, chosen[..., 0], weights), top_one(x, chosen[..., 0], weights))
    assert ran == {"chain": 1}


def test_a_sum_over_the_tokens_is_not_one_over_the_choices():
    def over_tokens(x, chosen, shares, up, down):
        return (times(down[chosen], swiglu(times(up[chosen], x[:, None]))) * shares[..., None]).sum(0)

    assert outcomes(rewritten(over_tokens, *operands(2, 2), provider="triton")) == ["fused"]


def sorted_with(order_of=lambda flat: flat.argsort(), tokens_of=lambda order: order // 2, ends_of=lambda ends: ends):
    def mixture(x, chosen, shares, up, down):
        ends, order = ends_of(spellings.sorted_pairs(chosen)[2]), order_of(chosen.flatten())
        inner = swiglu(spellings.grouped_mm(x[tokens_of(order)], up, ends))
        each = spellings.grouped_mm(inner, down, ends)[order.argsort()]
        return (each.view(*chosen.shape, -1) * shares[..., None]).sum(1)

    return mixture


LOOK_ALIKES = {
    "descending": sorted_with(order_of=lambda flat: flat.argsort(descending=True)),
    "other numbers": sorted_with(order_of=lambda flat: (flat % 2).argsort()),
    "other offsets": sorted_with(ends_of=lambda ends: ends.clamp_min(2)),
    "other tokens": sorted_with(tokens_of=lambda order: order % 3),
}


@pytest.mark.parametrize("function", LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_look_alikes_are_declined(function):
    assert set(outcomes(rewritten(function, *operands(dtype=BF16)))) == {"declined"}


def test_many_tokens_stay_with_the_grouped_matmul():
    report = rewritten(spellings.sorted_and_added, *operands(600, dtype=BF16))
    assert [site.reason for site in report.sites if site.family == "experts"] == ["it has over 512 tokens"]


def test_training_keeps_eagers_gradients():
    x, chosen, *others = operands()
    leaves = [tensor.requires_grad_() for tensor in (x, *others)]
    compiled = torch.compile(broadcast_matmul, backend=fusewright.backend(**ALWAYS))
    found, expected = (
        torch.autograd.grad(own(x, chosen, *others).sum(), leaves) for own in (compiled, broadcast_matmul)
    )
    assert_matches(found, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 4])
def test_weights_of_over_two_billion_elements(tokens):
    def one_layer(x, chosen, weights):
        return times(weights[chosen], x[:, None]).sum(1)

    weights = torch.empty(130, 4096, 4096, dtype=BF16, device="cuda")
    weights[-2:].normal_()
    chosen = torch.tensor([[128, 129]] * tokens, device="cuda")
    x = torch.randn(tokens, 4096, dtype=BF16, device="cuda")
    report = fusewright.explain(one_layer)(x, chosen, weights)
    assert outcomes(report) == ["fused"]
    assert_matches(report.output, one_layer(x, chosen, weights))
