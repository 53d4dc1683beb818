"""Float8 keeps the recipe's bits: every scale, and every value of a quantisation that stands alone."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import fusewright
from fusewright.kernels.float8 import FORMATS
from tests.passes.common import B, C, S, adaln, each, fused_ops, rms_norm, swiglu, targets, tensors
from tests.passes.quantize.spellings import E4M3, in_float8, largest, saturated
from tests.support import ALWAYS, DEVICE, assert_matches, randn

on_each_provider = pytest.mark.parametrize("provider", ["reference", "triton"])
in_each_format = pytest.mark.parametrize("dtype", FORMATS, ids=str)


def by(scale, x, dtype=E4M3):
    return saturated(x.float() / scale, dtype), scale


def as_in_training(x, to_a_power_of_two=False):
    factor = (448 / largest(x).double().clamp(min=1e-12)).float()
    factor = factor.log2().floor().exp2() if to_a_power_of_two else factor
    return saturated(x.float() * factor), factor.reciprocal()


RECIPES = {
    "torchao's": in_float8,
    "widened first": lambda x: in_float8(x.float()),
    "bounded": lambda x: by((largest(x).float().clamp(2.5, 3.0) / 448).clamp(min=1e-4), x),
    "with an epsilon": lambda x: by(largest(x).float() * (1 / 448) + 1e-3, x),
    "torchao's power of two": lambda x: by((largest(x) / 448).log2().round().exp2().float(), x),
    "the next power of two": lambda x: by(2 ** (largest(x).float() / 448).log2().ceil(), x),
    "in float64": as_in_training,
    "in float64, to a power of two": partial(as_in_training, to_a_power_of_two=True),
    "scaled first": lambda x: (saturated(x.float() * 448 / (m := largest(x).float())), m / 448),
    "a flat scale": lambda x: (
        s := x.flatten(0, 1).abs().max(1).values.float() / 448,
        by(s[:, None], x.flatten(0, 1))[0],
    ),
    "by both ends": lambda x: by(torch.maximum(x.amax(-1, True), -x.amin(-1, True)).float() / 448, x),
    "its statistic too": lambda x: (m := largest(x), *by(m.float() / 448, x)),
    "a narrow quotient": lambda x: (saturated(x / (s := largest(x) / 448)), s),
    "scaled last": lambda x: (saturated(x.float() / (m := largest(x).float()) * 448), m),
    "a large whole number": lambda x: by((largest(x).float() * 1234567.3).round(), x),
    "narrower bounds": lambda x: ((x.float() / (s := largest(x).float() / 448)).clamp(-100, 224).to(E4M3), s),
}


def assert_same_bits(actual, expected):
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert (got.dtype, got.stride()) == (wanted.dtype, wanted.stride())
        got, wanted = got.double(), wanted.double()
        torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(got.nan_to_num(1).signbit(), wanted.nan_to_num(1).signbit())


def exactly(fn, *inputs, **settings):
    report = fusewright.explain(fn, **ALWAYS | settings)(*inputs)
    assert_same_bits(report.output, fn(*inputs))
    return report


def skip_unless_the_gpu_has(dtype, provider):
    if DEVICE != "cpu" and provider == "triton" and ("fnuz" in str(dtype)) != (torch.version.hip is not None):
        pytest.skip("this GPU has the other formats")


@on_each_provider
@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.exhaustive)], ids=str)
@each("fn", RECIPES)
def test_a_recipe_keeps_its_bits(fn, dtype, provider):
    report = exactly(fn, randn(B, S, C, dtype=dtype), provider=provider)
    assert (report.counts, fused_ops(report)) == ({"quantize": 1}, {"chain": 1})
    assert {torch.ops.aten.abs.default, torch.ops.aten.reciprocal.default}.isdisjoint(targets(report))


def awkward_rows(dtype):
    x = randn(8, C)
    x[0], x[1, 3], x[2, 5], x[3, :9] = 0, math.inf, math.nan, -0.0
    scales = [1e-6, 1e-5, 1e-4, 1e4] if dtype == torch.float16 else [1e-40, 1e-38, 1e-36, 1e37]
    return torch.cat([x[:4], x[4:] * x.new_tensor(scales)[:, None]]).to(dtype)


@on_each_provider
@in_each_format
@pytest.mark.parametrize(
    "given",
    [torch.bfloat16, *(pytest.param(own, marks=pytest.mark.slow) for own in (torch.half, torch.float))],
    ids=str,
)
def test_rows_that_are_zero_infinite_or_subnormal(given, dtype, provider):
    skip_unless_the_gpu_has(dtype, provider)
    report = exactly(partial(in_float8, dtype=dtype), awkward_rows(given), provider=provider)
    assert report.counts == {"quantize": 1}


@on_each_provider
@in_each_format
@pytest.mark.parametrize("clamps", [False, True])
def test_every_bfloat16_is_rounded_as_torch_rounds_it(clamps, dtype, provider):
    """The scale is 1, so that values pass the largest. Releases of torch differ in what those become."""

    def fn(x):
        steps = x.float() / largest(x).float().clamp(1, 1)
        return saturated(steps, dtype) if clamps else steps.to(dtype)

    skip_unless_the_gpu_has(dtype, provider)
    every = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(torch.bfloat16)
    assert exactly(fn, every[~every.isnan()].view(2, -1)[:, :32640].reshape(-1, 8160), provider=provider).counts


def test_a_negative_scale_and_a_row_of_one():
    assert exactly(lambda x: by(largest(x) / -448, x), randn(S, C) * 1e30, provider="triton").counts == {"quantize": 1}
    assert exactly(in_float8, randn(S, 1), provider="triton").counts == {"quantize": 1}


def test_a_gelu_of_integers_stays_outside():
    def fn(i):
        return in_float8(0.5 * i * (1 + torch.tanh(0.7978845608028654 * (i + 0.044715 * i * i * i))))[0].float()

    report = fusewright.explain(fn, **ALWAYS)(i := torch.arange(-8, 8, device=DEVICE).view(1, -1))
    assert_matches(report.output, fn(i))


@pytest.mark.parametrize("layout", ["by rows", "by columns"])
def test_scales_for_groups_keep_their_layout(layout):
    def fn(x):
        values, scales = in_float8(x.view(len(x), -1, 128))
        return values.view_as(x), scales[..., 0] if layout == "by rows" else scales[..., 0].T.contiguous().T

    assert exactly(fn, randn(6, 512, dtype=torch.bfloat16), provider="triton").counts == {"quantize": 1}


LOOK_ALIKES = {
    "one scale for all": lambda x: by(x.abs().amax().expand(B, S, 1) / 448, x),
    "over the tokens": lambda x: by(x.abs().amax(1, keepdim=True) / 448, x),
    "the largest value": lambda x: by(x.amax(-1, keepdim=True) / 448, x),
    "of another tensor": lambda x: by(largest(x + 2) / 448, x),
    "a bound that is a tensor": lambda x: by(largest(x).minimum(x[:1, :1, :1].exp()) / 448, x),
    "a root": lambda x: by(largest(x).sqrt(), x),
    "groups that are spread again": lambda x: by(
        (largest(x.view(B, S, 2, -1)) / 448)[..., 0].repeat_interleave(C // 2, -1), x
    ),
    "a rounded statistic": lambda x: by(largest(x.bfloat16()).float() / 448, x),
    "a power that is not whole": lambda x: by(largest(x).exp2(), x),
    "a plain cast": lambda x: x.to(E4M3),
}


@each("fn", LOOK_ALIKES)
def test_a_look_alike_is_no_site(fn):
    assert not exactly(fn, *tensors((B, S, C))).counts


def gated_norm(x, y, a):
    total = x + a * y
    return total, *in_float8(adaln(total, a, a))


def for_three_layers(x, y, a):
    z = adaln(x, a, a)
    (first, scale), *others = map(in_float8, (z, z, z))
    return *(own.float().isnan().any() | (s < 0).any() for own, s in others), first, scale


MERGED = {
    "a GLU": lambda x, y, a: in_float8(swiglu(x, y)),
    "a tanh GELU": lambda x, y, a: in_float8(F.gelu(x, approximate="tanh")),
    "the exact GELU": lambda x, y, a: in_float8(F.gelu(x + a)),
    "a plain norm": lambda x, y, a: in_float8(rms_norm(x)),
    "a modulated norm, flattened": lambda x, y, a: in_float8(adaln(x, a, a).view(-1, C)),
    "a gate and its norm": gated_norm,
    "for three layers": for_three_layers,
    "a cat": lambda x, y, a: in_float8(torch.cat([x, y], -1)),
}


@on_each_provider
@each("fn", MERGED)
def test_it_ends_the_chain_before_it(fn, provider):
    inputs = [x.bfloat16() for x in tensors((B, S, C), (B, S, C), (B, 1, C))]
    report = fusewright.explain(fn, **ALWAYS, provider=provider)(*inputs)
    (*others, values, scales), (*exact, _, _) = report.output, fn(*inputs)
    *_, wide, wide_scales = fn(*(x.float() for x in inputs))

    assert fused_ops(report) == {"chain": 1}, str(report)
    assert {torch.ops.aten.tanh.default, torch.ops.aten.erf.default, torch.ops.aten.abs.default}.isdisjoint(
        targets(report)
    )
    assert_matches(others, exact)
    assert torch.equal(scales, scales.bfloat16().float())
    torch.testing.assert_close(scales, wide_scales, rtol=2**-7, atol=0)
    torch.testing.assert_close(values.float(), wide.float(), rtol=2**-3, atol=2**-8)


def test_a_tanh_gelu_is_one_stage():
    report = fusewright.explain(MERGED["a tanh GELU"], **ALWAYS)(*tensors((B, S, C), (1,), (1,)))
    (call,) = report.graphs[0].after.graph.find_nodes(op="call_function", target=torch.ops.fusewright.chain.default)
    assert call.args[0].count("Pointwise") == call.args[0].count("gelu_tanh") == 1


@on_each_provider
def test_any_batch_and_width_share_a_graph(provider):
    compiled = torch.compile(in_float8, backend=fusewright.backend(**ALWAYS, provider=provider), dynamic=True)
    assert_same_bits(compiled(x := randn(3, 5, 64)), in_float8(x))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_bits(compiled(x := randn(2, 9, 75)), in_float8(x))


def test_torchaos_own_functions():
    quantization = pytest.importorskip("torchao.quantization")

    def fn(x):
        quantised = quantization.Float8Tensor.from_hp(x, granularity=quantization.PerRow())
        return quantised.qdata, quantised.scale

    report = exactly(fn, randn(B, S, C, dtype=torch.bfloat16), provider="triton")
    assert report.counts == {"quantize": 1}
