import math

import pytest
import torch
import torch.nn.functional as F

from tests.passes.common import B, C, S, assert_fuses, assert_no_site, each, fused_ops, tensors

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
