"""Attention is found in every form that reaches the pass, with the repeat of K and V in any spelling."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusewright
from tests.passes.attention.common import (
    GROUP,
    KEY_HEADS,
    LENGTH,
    WIDTH,
    as_bias,
    assert_fused,
    filled,
    operands,
    read_by_the_op,
    repeated,
    sdpa,
    verdicts,
)
from tests.passes.common import each, targets
from tests.support import ALWAYS, DEVICE, assert_matches, executed_ops, exported, ops_in, randn, rewritten

HEADS = KEY_HEADS * GROUP
REPEATS = {
    "expand": lambda x: x[:, :, None].expand(-1, -1, GROUP, -1, -1).flatten(1, 2),
    "repeat_interleave": lambda x: x.repeat_interleave(GROUP, 1),
    "repeat": lambda x: x.repeat(1, GROUP, 1, 1),
    "repeat of a new axis": lambda x: x[:, :, None].repeat(1, 1, GROUP, 1, 1).flatten(1, 2),
    "cat": lambda x: torch.cat([x] * GROUP, 1),
    "stack": lambda x: torch.stack([x] * GROUP, 2).flatten(1, 2),
    "index": lambda x: x[:, torch.arange(HEADS, device=x.device) // GROUP],
    "index_select": lambda x: x.index_select(1, torch.arange(HEADS, device=x.device) % KEY_HEADS),
    "with tokens first": lambda x: x.transpose(1, 2).repeat_interleave(GROUP, 2).transpose(1, 2),
}


def assert_reads_the_cache(report, cache):
    assert [x.numel() for x in read_by_the_op(report)] == [cache.numel()] * 2


@each("repeat", REPEATS)
def test_the_repeat_is_dropped(repeat):
    query, key, value = operands(tokens=2)

    def fn(query, key, value, mask):
        return F.scaled_dot_product_attention(query, repeat(key), repeat(value), mask)

    assert_reads_the_cache(assert_fused(fn, query, key, value, filled(20, 2)), key)


def test_keys_and_values_that_repeat_in_different_orders():
    def fn(query, key, value):
        return F.scaled_dot_product_attention(query, REPEATS["repeat"](key), REPEATS["expand"](value))

    assert verdicts(rewritten(fn, *operands())) == ["its heads cannot be matched with the key's"]
    assert_fused(fn, *operands(key_heads=GROUP))


def test_heads_that_are_shuffled_keep_their_copy():
    def fn(query, key, value):
        order = torch.arange(HEADS, device=key.device).square() % 3 % KEY_HEADS
        return F.scaled_dot_product_attention(query, key[:, order], value[:, order])

    assert_fused(fn, *operands())


@pytest.mark.parametrize(("key_heads", "group"), [(3, 1), (2, 3), (2, 7), (1, 8), (1, 20)])
def test_each_query_head_meets_its_own_key_head(key_heads, group):
    assert_fused(sdpa, *operands(key_heads=key_heads, group=group), filled(30))
    assert_fused(
        lambda *x: F.scaled_dot_product_attention(*x, enable_gqa=True), *operands(2, group, key_heads=key_heads)
    )


BACK_ENDS = [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]
BACK_ENDS += [
    pytest.param(own, marks=pytest.mark.gpu) for own in (SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION)
]


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("back_end", BACK_ENDS, ids=str)
def test_each_back_end(back_end, tokens):
    takes_a_mask = DEVICE == "cpu" or back_end != SDPBackend.FLASH_ATTENTION
    query, key, value = operands(tokens, length=41, width=64, dtype=torch.bfloat16)
    with sdpa_kernel(back_end):
        report = assert_fused(sdpa, query, key, value, filled(20, tokens, 41) if takes_a_mask else None)
    assert_reads_the_cache(report, key)
    assert not any("scaled_dot" in str(op) or "bmm" in str(op) for op in targets(report))


def weighted(scores, value):
    return scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value


def as_a_sum(left, right):
    """What `coordinate_descent_tuning` makes of a product with one row, on a GPU."""
    a, b = left.flatten(0, 1).float(), right.flatten(0, 1).float()
    return (a.unsqueeze(-1) * b.unsqueeze(1)).sum(2).to(left.dtype).unflatten(0, left.shape[:2])


def by_groups(query, key, value, mask):
    grouped = query.unflatten(1, (KEY_HEADS, GROUP))
    scores = torch.einsum("bkgtd,bksd->bkgts", grouped, key) / 4 + as_bias(mask, dtype=key.dtype)
    return torch.einsum("bkgts,bksd->bkgtd", scores.softmax(-1), value).flatten(1, 2)


WRITTEN_OUT = {
    "an added mask": lambda q, k, v, m: weighted(q @ k.mT * 0.3 + as_bias(m, torch.finfo(q.dtype).min, q.dtype), v),
    "masked_fill": lambda q, k, v, m: weighted((q @ k.mT / math.sqrt(WIDTH)).masked_fill(~m, -torch.inf), v),
    "where": lambda q, k, v, m: weighted(torch.where(m, q @ k.mT, -1e4), v),
    "a scaled query": lambda q, k, v, m: weighted((q * 0.25) @ k.mT + as_bias(m, dtype=q.dtype), v),
    "a scale and no mask": lambda q, k, v, m: (q @ k.mT * 0.3).softmax(-1) @ v,
    "a soft cap": lambda q, k, v, m: weighted((q @ k.mT * 0.5 / 2).tanh() * 2 + as_bias(m, dtype=q.dtype), v),
    "a bias and a mask": lambda q, k, v, m: weighted((q @ k.mT + k[:, :, None, :, 0]).masked_fill(~m, -1e9), v),
    "a subtracted mask": lambda q, k, v, m: weighted(q @ k.mT - (~m).to(q.dtype) * 1e4, v),
    "a scale after the mask": lambda q, k, v, m: weighted((q @ k.mT).masked_fill(~m, -torch.inf) * 0.3, v),
    "baddbmm": lambda q, k, v, m: weighted(
        torch.baddbmm(as_bias(m[0], dtype=q.dtype), q.flatten(0, 1), k.flatten(0, 1).mT, alpha=0.3), v.flatten(0, 1)
    ),
    "einsum": lambda q, k, v, m: torch.einsum("bhts,bhsd->bthd", torch.einsum("bhtd,bhsd->bhts", q, k).softmax(-1), v),
    "sums": lambda q, k, v, m: as_a_sum((as_a_sum(q, k.mT) * 0.3).softmax(-1), v),
}


@pytest.mark.parametrize(
    ("tokens", "dtype"),
    [
        (1, torch.float32),
        *(pytest.param(*own, marks=pytest.mark.exhaustive) for own in ((3, torch.float32), (1, torch.bfloat16))),
    ],
    ids=str,
)
@each("attend", WRITTEN_OUT)
def test_attention_that_is_written_out(attend, tokens, dtype):
    def fn(query, key, value, mask):
        return attend(query, repeated(key, query), repeated(value, query), mask)

    query, key, value = operands(tokens, dtype=dtype)
    report = assert_fused(fn, query / 2, key, value, filled(20, tokens))
    assert_reads_the_cache(report, key)
    assert torch.ops.aten.bmm.default not in targets(report)


@pytest.mark.parametrize("tokens", [1, 2])
def test_groups_that_are_written_out(tokens):
    query, key, value = operands(tokens)
    assert_reads_the_cache(assert_fused(by_groups, query, key, value, filled(20, tokens)), key)


def test_a_single_token_needs_no_axis():
    def fn(query, key, value, bias):
        scores = torch.einsum("bhd,bhsd->bhs", query, key) + bias
        return torch.einsum("bhs,bhsd->bhd", scores.softmax(-1), value)

    query, key, value = operands(group=1, key_heads=10)
    assert_fused(fn, query[:, :, 0], key, value, randn(2, 1, LENGTH))


def test_a_cache_with_its_tokens_first_is_read_where_it_lies():
    def fn(query, key, value, mask):
        out = sdpa(*(x.transpose(1, 2) for x in (query, key, value)), mask)
        return out.transpose(1, 2).reshape(len(query), -1, HEADS * WIDTH)

    report = assert_fused(fn, *(x.transpose(1, 2).contiguous() for x in operands(3)), filled(9, 3))
    assert torch.ops.aten.clone.default not in targets(report)


def test_a_value_head_of_another_size():
    query, key, _ = operands()
    assert_fused(sdpa, query, key, randn(*key.shape[:-1], 24), filled(20))


def with_sinks(query, key, value):
    scores = query @ key.mT
    return torch.cat([scores, torch.ones_like(scores[..., :1])], -1).softmax(-1)[..., :-1] @ value


DECLINED = {
    "sinks": (with_sinks, "more than a scale"),
    "a square": (lambda q, k, v: weighted((q @ k.mT / 4).square(), v), "more than a scale"),
    "weights that are returned": (lambda q, k, v: ((w := (q @ k.mT).softmax(-1)) @ v, w), "used elsewhere"),
    "causal with more keys than queries": (lambda q, k, v: sdpa(q, k, v, is_causal=True), "causal"),
    "a wider result": (lambda q, k, v: weighted(q.bfloat16().float() @ k.mT, v), "different dtypes"),
}


@each(("fn", "reason"), DECLINED)
def test_what_the_kernel_lacks_is_declined_with_its_reason(fn, reason):
    query, key, value = operands(3, group=1)
    query = query.bfloat16() if "dtypes" in reason else query
    (verdict,) = verdicts(rewritten(fn, query, key, value))
    assert reason in verdict


@torch.no_grad()
def test_dropout_is_declined():
    report = fusewright.explain(lambda *x: sdpa(*x, dropout_p=1.0), **ALWAYS)(*(given := operands()))
    assert "fused" not in verdicts(report)
    assert_matches(report.output, sdpa(*given, dropout_p=1.0))  # zeros, or on a GPU NaN


LOOK_ALIKES = {
    "a softmax over the queries": lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
    "no softmax": lambda q, k, v: (q @ k.mT).relu() @ v,
    "a sum of other powers": lambda q, k, v: (s := q @ k.mT).exp() / (2 * s).exp().sum(-1, keepdim=True) @ v,
    "a prompt that attends to itself": lambda q, k, v: sdpa(q, q, q),
    "many queries": lambda q, k, v: sdpa(k[:, :, :9], k, v),
}


@each("fn", LOOK_ALIKES)
def test_a_look_alike_is_no_site(fn):
    assert not verdicts(rewritten(fn, *(x / 4 for x in operands(3, group=1))))


def test_training_keeps_its_back_end():
    inputs = [x.clone().requires_grad_() for x in operands()]
    compiled = torch.compile(sdpa, backend=fusewright.backend(**ALWAYS))
    assert_matches(*(torch.autograd.grad(fn(*inputs).square().sum(), inputs) for fn in (compiled, sdpa)))


class Scaled(torch.nn.Module):
    scale = 0.3

    def forward(self, query, key, value, mask):
        scores = query @ repeated(key, query).mT * self.scale + as_bias(mask) * 2
        return scores.softmax(-1) @ repeated(value, query)


@pytest.mark.parametrize("fn", [sdpa, Scaled()], ids=["sdpa", "written out"])
@torch.no_grad()
@pytest.mark.slow
def test_the_batch_the_tokens_and_the_length_stay_dynamic(fn):
    def inputs(batch, tokens, length):
        return *(x.clone() for x in operands(tokens, length=length, batch=batch)), filled(5, tokens, length)

    compiled = torch.compile(fn, backend=fusewright.backend(**ALWAYS, provider="triton"), dynamic=True)
    compiled(*inputs(3, 4, 41))
    with torch.compiler.set_stance("fail_on_recompile"), executed_ops() as ran:
        for given in (inputs(5, 2, 70), inputs(2, 11, 18)):
            assert_matches(compiled(*given), fn(*given))
    assert ran.total() == 2


@torch.no_grad()
def test_a_head_size_that_changes_compiles_as_often_as_stock():
    compiled = torch.compile(sdpa, backend=fusewright.backend(**ALWAYS, provider="triton"))
    for width, stance in ((16, "default"), (17, "default"), (18, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            given = [x.clone() for x in operands(width=width)]
            assert_matches(compiled(*given), sdpa(*given))


def test_a_query_that_is_a_residual_sum_keeps_its_dtype():
    def fn(x, key, value, weight):
        return F.scaled_dot_product_attention(*(own.float() for own in (x + x @ weight, key, value))).to(x.dtype)

    assert_fused(fn, *operands(group=1, dtype=torch.bfloat16), randn(WIDTH, WIDTH, dtype=torch.bfloat16) / 4)


def test_an_exported_program():
    inputs = *operands(), filled(20)
    module = exported(sdpa, inputs).module()
    fusewright.FusionPass(policy="always")(module.graph)
    assert ops_in(module.graph) == ["attention"]
    assert_matches(module(*inputs), sdpa(*inputs))
