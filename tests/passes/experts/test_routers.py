"""The router before the experts."""

import pytest
import torch

import fusewright
from tests.passes.experts.spellings import times
from tests.support import ALWAYS, randn, rewritten

EXPERTS, CHOICES = 24, 3


def softmax_first(logits, bias):
    shares, chosen = logits.float().softmax(-1).topk(CHOICES)
    return chosen, shares


def renormalised(logits, bias):
    chosen, shares = softmax_first(logits, bias)
    return chosen, (2.5 * shares / shares.sum(-1, keepdim=True)).to(logits.dtype)


def softmax_last(logits, bias):
    best, chosen = logits.topk(CHOICES)
    return chosen, best.softmax(-1)


def biased(logits, bias):
    chosen = ((scores := logits.sigmoid()) + bias).topk(CHOICES).indices
    return chosen, scores.gather(1, chosen)


def in_groups(score, kept, fill):
    def router(logits, bias):
        grouped = (choice := (scores := logits.sigmoid()) + bias).view(-1, 6, 4)
        best = score(grouped).topk(kept, sorted=False).indices
        shown = torch.zeros_like(grouped[..., 0]).scatter(1, best, 1).unsqueeze(-1).expand(-1, 6, 4).flatten(1)
        chosen = choice.masked_fill(~shown.bool(), fill).topk(CHOICES).indices
        return chosen, (shares := scores.gather(1, chosen)) / (shares.sum(-1, keepdim=True) + 1e-20)

    return router


def sorted_by_hand(logits, bias):
    best, order = logits.sort(descending=True)
    return order[:, :CHOICES], best[:, :CHOICES].sigmoid()


def with_experts(router):
    def layer(logits, bias, x, weights):
        chosen, shares = router(logits, bias)
        return chosen, shares, (times(weights[chosen], x[:, None]) * shares[..., None]).sum(1)

    return layer


def operands(tokens=4):
    return [randn(tokens, EXPERTS), randn(EXPERTS), randn(tokens, 16), randn(EXPERTS, 16, 16)]


def outcomes(report):
    return [site.outcome for site in report.sites if site.family == "experts"]


ROUTERS = {router.__name__: router for router in (softmax_first, renormalised, softmax_last, biased)}
ROUTERS["the two best of two groups"] = in_groups(lambda x: x.topk(2).values.sum(-1), 2, -torch.inf)
ROUTERS["the best of one group"] = in_groups(lambda x: x.max(-1).values, 1, -9.0)


@pytest.mark.parametrize("provider", ["reference", "triton"])
@pytest.mark.parametrize("router", ROUTERS.values(), ids=ROUTERS)
def test_a_router_is_one_op_with_eagers_choices(router, provider):
    compiled = torch.compile(layer := with_experts(router), backend=fusewright.backend(**ALWAYS, provider=provider))
    compiled(*(inputs := operands()))
    with torch.autograd.profiler.profile() as profile:
        found = compiled(*inputs)
    torch.testing.assert_close(found, layer(*inputs), atol=1e-4, rtol=1e-4)
    outside = {event.name for event in profile.function_events if "fusewright" not in str(_outermost_op(event))}
    assert not {"aten::topk", "aten::exp", "aten::sigmoid", "aten::sum", "aten::bmm"} & outside


def _outermost_op(event):
    above = event.cpu_parent and _outermost_op(event.cpu_parent)
    return above or (event.name if "::" in event.name else None)


def test_an_unknown_router_is_left_and_its_experts_are_fused():
    assert outcomes(rewritten(with_experts(sorted_by_hand), *operands(), provider="triton")) == ["fused"]


def test_a_top_k_with_no_experts_is_no_site():
    assert not rewritten(renormalised, *operands()[:2]).sites


def test_a_score_is_not_recovered_from_a_large_bias():
    logits, bias, *others = operands()
    report = rewritten(with_experts(biased), logits - 4, bias * 1e4, *others, provider="triton")
    assert outcomes(report) == ["fused"] * 2


def test_scores_that_others_read_too_are_read_from_memory():
    def with_scores(logits, bias, x, weights):
        scores = logits.softmax(-1)
        return scores, with_experts(softmax_last)(scores, bias, x, weights)

    assert outcomes(rewritten(with_scores, *operands(), provider="triton")) == ["fused"] * 2


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["softmax_first", "softmax_last", "the two best of two groups"])
def test_ties_and_nan_give_the_first_experts(name):
    logits, bias, *others = operands(3)
    logits[0], logits[1], logits[2] = 1.0, torch.nan, -torch.inf
    report = fusewright.explain(with_experts(ROUTERS[name]), **ALWAYS, provider="triton")(logits, 0 * bias, *others)
    assert outcomes(report) == ["fused"] * 2
    assert report.output[0].tolist() == [list(range(CHOICES))] * 3


def test_groups_in_sixteen_bits_are_part_of_the_op():
    inputs = (x.bfloat16() for x in operands(2))
    report = rewritten(with_experts(ROUTERS["the two best of two groups"]), *inputs, provider="triton")
    assert "topk.default" not in report.graphs[0].after.code


def test_sixteen_bit_scores_are_rounded_as_in_eager():
    logits, bias, *others = (x.bfloat16() for x in operands(64))
    report = fusewright.explain(with_experts(biased), **ALWAYS, provider="triton")(logits, bias * 0 + 1, *others)
    scores = logits.sigmoid() + 1
    assert outcomes(report) == ["fused"] * 2
    assert torch.equal(report.output[0], scores.sort(descending=True, stable=True).indices[:, :CHOICES])
