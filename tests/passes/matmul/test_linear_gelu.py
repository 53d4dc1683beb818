import math

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

import fusewright
from fusewright.lowerings.providers.cublas import CublasProvider
from tests.passes.common import B, C, S, assert_fuses, assert_no_site, cat, each, fused_ops, targets, tensors
from tests.support import DEVICE, assert_matches, rewritten

N = 40


def gelu(x):
    return F.gelu(x, approximate="tanh")


def written_out(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def inputs(dtype=torch.float32):
    return tensors((B, S, C), (N, C), (N,), dtype=dtype)


SPELLINGS = {
    "linear": lambda x, w, b: gelu(F.linear(x, w, b)),
    "written out": lambda x, w, b: written_out(F.linear(x, w, b)),
    "bias added after": lambda x, w, b: gelu(b + x @ w.T),
    "addmm": lambda x, w, b: gelu(torch.addmm(b, x[0], w.T.contiguous())),
    "scaled afterwards": lambda x, w, b: 2 * gelu(F.linear(x, w, b)),
}
OTHER_FUNCTIONS = {
    "exact gelu": lambda x, w, b: F.gelu(F.linear(x, w, b)),
    "no bias": lambda x, w, b: gelu(F.linear(x, w)),
    "alpha": lambda x, w, b: gelu(torch.addmm(b, x[0], w.T, alpha=2)),
    "bias along the rows": lambda x, w, b: gelu(w @ w.T + b[:, None]),
    "bias that broadcasts the product": lambda x, w, b: gelu((x @ w.T).unsqueeze(-1) + b),
    "broadcast before": lambda x, w, b: gelu(F.linear(x[0], w, b).expand(3, -1, -1)),
    "scaled before": lambda x, w, b: gelu(2 * F.linear(x, w, b)),
    "matmul returned too": lambda x, w, b: (y := F.linear(x, w, b), gelu(y)),
    "gate of a glu": lambda x, w, b: gelu(F.linear(x, w, b)) * F.linear(x, w),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@each("fn", SPELLINGS)
def test_a_spelling_is_fused(fn, dtype):
    assert fused_ops(assert_fuses(fn, *inputs(dtype), linear_gelu=1)) == {"linear_gelu": 1}


@each("fn", OTHER_FUNCTIONS)
def test_another_function_is_no_site(fn):
    assert_no_site("linear_gelu", fn, *inputs())


def test_a_gelu_in_a_wider_dtype_is_declined():
    report = assert_no_site("linear_gelu", lambda x, w, b: gelu(F.linear(x, w, b).float()), *inputs(torch.bfloat16))
    assert [site.reason for site in report.sites if site.family == "linear_gelu"] == [
        "the GELU's result is kept in another dtype than the matmul's"
    ]


def test_the_exact_gelu_has_its_reason():
    report = assert_no_site("linear_gelu", OTHER_FUNCTIONS["exact gelu"], *inputs())
    assert [site.reason for site in report.sites if site.family == "linear_gelu"] == [
        "its GELU is the exact one, and the op has only the tanh form"
    ]


def many_rows(*shapes, dtype=torch.bfloat16):
    x, weight, *others = tensors((B, 70, C), (N, C), (N,), *shapes, dtype=dtype)
    return x, weight * C**-0.5, *others


FEED_FORWARDS = {
    "with a bias": lambda x, w, b: F.gelu(F.linear(x, w, b)) @ w,
    "with none": lambda x, w, b: F.gelu(F.linear(x, w)) @ w,
    "bias added after": lambda x, w, b: F.gelu(x @ w.T + b) @ w,
}


@each("fn", FEED_FORWARDS)
def test_the_exact_gelu_between_two_large_layers_is_a_kernel(fn):
    report = rewritten(fn, *many_rows(), provider="triton")
    assert (report.counts, fused_ops(report)) == ({"linear_gelu": 1}, {"chain": 1})
    assert torch.ops.aten.erf.default not in targets(report)


def test_the_exact_gelu_leaves_a_product_that_is_read_again():
    assert_no_site("linear_gelu", lambda x, w, b: (y := F.linear(x, w, b), F.gelu(y) @ w), *many_rows())


def joined(x, w, b, other, down, bias):
    return F.linear(cat(other, gelu(F.linear(x, w, b))), down, bias)


def with_a_cat(dtype=torch.bfloat16):
    return many_rows((B, 70, 16), (24, 16 + N), (24,), dtype=dtype)


BEFORE_A_CAT = {
    "last": joined,
    "first, with no bias after": lambda x, w, b, other, down, _: cat(gelu(F.linear(x, w, b)), other) @ down.T,
    "among three": lambda x, w, b, y, *down: F.linear(cat(y[..., 8:], gelu(F.linear(x, w, b)), -y[..., :8]), *down),
}
STILL_JOINED = {
    "the cat is returned too": lambda x, w, b, y, down, _: (both := cat(y, gelu(F.linear(x, w, b))), both @ down.T),
    "the gelu is returned too": lambda x, w, b, y, down, _: (own := gelu(F.linear(x, w, b)), cat(y, own) @ down.T),
    "along the tokens": lambda x, w, b, *_: cat(gelu(F.linear(x, w, b)), x[..., :N], dim=1) @ w,
    "rows are folded": lambda x, w, b, y, down, _: cat(y, gelu(F.linear(x, w, b))).view(-1, 28) @ down[:, :28].T,
}


@each("fn", BEFORE_A_CAT)
def test_the_layer_after_a_cat_reads_the_parts(fn):
    assert torch.ops.aten.cat.default not in targets(assert_fuses(fn, *with_a_cat(), linear_gelu=1))


@each("fn", STILL_JOINED)
def test_a_cat_that_is_more_than_a_layers_input_stays(fn):
    assert torch.ops.aten.cat.default in targets(assert_fuses(fn, *with_a_cat(), linear_gelu=1))


def test_a_sum_in_float16_is_not_split():
    assert torch.ops.aten.cat.default in targets(assert_fuses(joined, *with_a_cat(torch.float16), linear_gelu=1))


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_inductor_adds_the_parts_products_in_place(dynamic, monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(CublasProvider, "serves", lambda *_: True)
    backend, given = fusewright.backend(policy="always", provider="cublas"), with_a_cat()
    torch._dynamo.maybe_mark_dynamic(given[0], [1] * dynamic)
    torch._dynamo.maybe_mark_dynamic(given[3], [1] * dynamic)
    out, (code,) = run_and_get_code(torch.compile(joined, backend=backend), *given)
    assert_matches(out, joined(*given))
    assert (code.count("aten.addmm_.default("), code.count("torch._addmm_activation(")) == (1, 1)
