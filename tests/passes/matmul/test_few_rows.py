"""Linear layers of few rows take in the norm before them and the pointwise work after them."""

import pytest
import torch
import torch.nn.functional as F

import fusewright
from tests.passes.common import each, fused_ops, rms_norm, swiglu, targets, tensors
from tests.support import ALWAYS, DEVICE, randn, rewritten

K, N = 72, 24
aten = torch.ops.aten


def inputs(rows=1, dtype=torch.float32, depth=K):
    x, gain, residual = tensors((rows, 1, depth), (depth,), (rows, 1, N), dtype=dtype)
    return x, gain, *(weight / depth**0.5 for weight in tensors((N, depth), (N, depth), dtype=dtype)), residual


def assert_one_op(fn, *args, **settings):
    report = rewritten(fn, *args, **{"provider": "triton"} | settings)
    assert fused_ops(report).total() == 1, str(report)
    computed = [op for op in targets(report) if op.namespace == "aten" and not op.is_view]
    assert not computed
    return report


CHAINS = {
    "alone": lambda x, g, v, w, r: F.linear(x, v),
    "a residual": lambda x, g, v, w, r: r + F.linear(x, v, g[:N]),
    "an activation": lambda x, g, v, w, r: F.relu(F.linear(x, v)).square(),
    "the exact gelu": lambda x, g, v, w, r: F.gelu(F.linear(x, v, g[:N])),
    "a norm": lambda x, g, v, w, r: F.linear(rms_norm(x, g), v),
    "a norm with an offset weight": lambda x, g, v, w, r: F.linear(rms_norm(x, 1 + g), v),
    "a norm and siblings": lambda x, g, v, w, r: (F.linear(y := rms_norm(x, g), v), F.linear(y, w)),
    "a norm and a glu": lambda x, g, v, w, r: swiglu(F.linear(y := rms_norm(x, g), v), F.linear(y, w)),
    "a layer norm and a gelu": lambda x, g, v, w, r: F.gelu(
        F.linear(F.layer_norm(x, g.shape, g, g), v, g[:N]), approximate="tanh"
    ),
    "a transposed weight": lambda x, g, v, w, r: r + rms_norm(x, g) @ v.view(K, N),
}


@pytest.mark.parametrize(("rows", "dtype"), [(1, torch.float32), (1, torch.bfloat16), (3, torch.bfloat16)], ids=str)
@each("fn", CHAINS)
def test_a_chain_is_one_op(fn, rows, dtype):
    assert_one_op(fn, *inputs(rows, dtype))


def test_one_row_of_many_blocks():
    assert_one_op(CHAINS["a norm and a glu"], *inputs(depth=9 * 1024 + 8))


def test_a_norm_that_is_needed_elsewhere_stays():
    report = rewritten(lambda x, g, v, w, r: (y := rms_norm(x, g), F.linear(y, v)), *inputs())
    assert fused_ops(report) == {"linears": 1}


@torch.no_grad()
def test_a_lone_product_with_a_growing_operand_compiles_once():
    compiled = torch.compile(F.linear, backend=fusewright.backend(**ALWAYS, provider="triton"), dynamic=True)
    compiled(randn(4, K), randn(20, K))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(randn(4, K), randn(21, K)).shape == (4, 21)


def test_two_layers_that_meet_in_one_sum():
    report = rewritten(lambda x, g, v, w, r: r + F.linear(x, v) + F.linear(x.sin(), w), *inputs(), provider="triton")
    assert fused_ops(report) == {"linears": 1, "chain": 1}


@pytest.mark.parametrize("rows", [1, 3])
@torch.no_grad()
def test_a_residual_stream_is_not_rounded_between_layers(rows):
    """Each branch is too small to change a sum in bfloat16, and all of them together are not."""

    def fn(x, gain, weight):
        for _ in range(8):
            x = x + F.linear(rms_norm(x, gain), weight)
        return x

    x, weight = (
        torch.ones_like(inputs(rows, torch.bfloat16)[0]),
        torch.eye(K, dtype=torch.bfloat16, device=DEVICE) / 512,
    )
    report = fusewright.explain(fn, **ALWAYS, verify=True)(x, x[0, 0].clone(), weight)
    assert fused_ops(report) == {"chain": 8}
    assert torch.equal(report.output, x + 8 / 512)
    assert all(site.error <= site.tolerance for site in report.sites)


def summed(x, weight):
    """What `coordinate_descent_tuning` makes of a linear layer with one row, on a GPU."""
    terms = x.flatten(0, -2).float().unsqueeze(2) * weight.T.float().unsqueeze(0)
    return terms.sum(1).to(x.dtype).view(*x.shape[:-1], -1)


def summed_with_no_casts(x, weight):
    """And that, once Inductor has dropped the casts that undo each other."""
    return (x.unsqueeze(2) * weight.T.float().unsqueeze(0)).sum(1)


SUMS = {
    "with a residual": lambda x, g, v, w, r: r + summed(x, v),
    "with a norm and a glu": lambda x, g, v, w, r: swiglu(summed(y := rms_norm(x, g), v), summed(y, w)),
    "in float32": lambda x, g, v, w, r: summed_with_no_casts(rms_norm(x[0].float()), v).tanh(),
}


@pytest.mark.parametrize("provider", ["triton", "reference"])
@each("fn", SUMS)
def test_a_matmul_that_became_a_sum_is_found(fn, provider):
    precision = torch.float32 if fn is SUMS["in float32"] else torch.bfloat16
    assert_one_op(fn, *inputs(dtype=torch.bfloat16), provider=provider, precision=precision)


HARD_ROWS = {
    "float16 near 6e4": (rms_norm, torch.float16, lambda x: x.clamp(-1, 1) * 6e4),
    "float16 near 1e-6": (rms_norm, torch.float16, lambda x: x * 1e-6),
    "a mean 1000 times the spread": (lambda x, g: F.layer_norm(x, g.shape, g), torch.float32, lambda x: x + 1000),
}


@pytest.mark.parametrize("rows", [1, 4])
@each(("norm", "dtype", "harden"), HARD_ROWS)
@torch.no_grad()
def test_a_norm_is_applied_before_the_sum(norm, dtype, harden, rows):
    def fn(x, gain, weight):
        return F.linear(norm(x, gain), weight)

    x, gain, weight, *_ = inputs(rows, depth=512)
    given = [own.to(dtype) for own in (harden(x), gain * 4, weight)]
    exact = fn(*(own.double() for own in given))
    report = fusewright.explain(fn, **ALWAYS, provider="triton")(*given)
    ours, eagers = ((out - exact).norm() for out in (report.output, fn(*given)))
    assert fused_ops(report) == {"chain": 1}
    assert ours <= 2 * eagers


@pytest.mark.parametrize("depth", [K, 4096])
@torch.no_grad()
def test_a_row_does_not_depend_on_its_batch_mates(depth):
    x, *others = inputs(4, torch.bfloat16, depth)
    compiled = torch.compile(CHAINS["a norm and a glu"], backend=fusewright.backend(**ALWAYS, provider="triton"))
    beside_others = torch.cat([x[:1], randn(3, 1, depth, dtype=x.dtype) * torch.inf])
    assert torch.equal(compiled(x, *others)[0], compiled(beside_others, *others)[0])
