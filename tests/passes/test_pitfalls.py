"""Faults that pattern matchers are known for. Cycles, guards and training have files of their own."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

import fusewright
from tests.passes.common import (
    DTYPES,
    B,
    C,
    D,
    H,
    S,
    adaln,
    assert_fuses,
    assert_no_site,
    cat,
    chain,
    each,
    each_family,
    fused_ops,
    halves,
    layer_norm,
    modulate,
    quarter_turn,
    rms_norm,
    rope,
    rotate_half,
    swiglu,
    targets,
    tensors,
    turn,
)
from tests.support import ALWAYS, DEVICE, assert_matches, randn, rewritten

N = 8


def fp8(x):
    return x.to(torch.float8_e5m2).to(x.dtype)


# Each is one detail away from a site. It may be fused or not, but the detail must not be lost.
# The inputs are cubes, so no shape gives a wrong axis away.
DETAILS = {
    "rope with alpha": lambda x, c, s: torch.add(x * c, rotate_half(x) * s, alpha=2),
    "rope with value": lambda x, c, s: torch.addcmul(x * c, rotate_half(x), s, value=-0.5),
    "rope with one half doubled": lambda x, c, s: x * c + cat(-2 * x[..., 4:], x[..., :4]) * s,
    "rope with a third term": lambda x, c, s: x * c + x + rotate_half(x) * s,
    "rope with mirrored lanes": lambda x, c, s: x * c + x.flip(-1) * s,
    "rope with one odd sign": lambda x, c, s: x * c + cat(-x[..., 4:7], x[..., 7:], x[..., :4]) * s,
    "rope on another axis": lambda x, c, s: x * c + cat(*quarter_turn(*x.chunk(2, 1)), dim=1) * s,
    "rope joined on another axis": lambda x, c, s: cat(*turn(*halves(x), c[..., :4], s[..., :4]), dim=1),
    "rope with the partner transposed": lambda x, c, s: x * c + rotate_half(x.transpose(0, 1)) * s,
    "rope with a table transposed": lambda x, c, s: rope(x, c, s.mT),
    "rope with tables on different axes": lambda x, c, s: rope(x, c[0][:, None], s[0]),
    "rope with x broadcast": lambda x, c, s: rope(x[:1], c, s),
    "rope through fp8": lambda x, c, s: x * c + fp8(rotate_half(x)) * s,
    "glu with 2 in the divisor": lambda g, u, _: g / (2 + torch.exp(-g)) * u,
    "glu with the sign flipped": lambda g, u, _: g / (1 + torch.exp(g)) * u,
    "glu with another cubic": lambda g, u, _: 0.5 * g * (1 + torch.tanh(0.7978845608 * (g + 0.05 * g**3))) * u,
    "glu with another erf slope": lambda g, u, _: 0.5 * g * (1 + torch.erf(0.7 * g)) * u,
    "glu with gelu not halved": lambda g, u, _: g * (1 + torch.erf(g * 0.5**0.5)) * u,
    "glu with cubed relu": lambda g, u, _: F.relu(g) ** 3 * u,
    "glu with the sigmoid transposed": lambda g, u, _: g * torch.sigmoid(g.mT) * u,
    "glu with one factor clamped": lambda g, u, _: g * torch.sigmoid(g.clamp(max=0.5)) * u,
    "glu with the gate clamped below": lambda g, u, _: swiglu(g.clamp(min=-0.5), u.clamp(-1, 0.3) + 2),
    "glu through fp8": lambda g, u, _: fp8(F.silu(g)) * u,
    "glu through an integer": lambda g, u, _: F.silu(g).int() * u,
    "adaln with 2 added to the scale": lambda x, a, b: layer_norm(x) * (2 + a) + b,
    "adaln with the scale subtracted": lambda x, a, b: layer_norm(x) * (1 - a) - b,
    "adaln with alpha": lambda x, a, b: torch.add(layer_norm(x) * (1 + a), b, alpha=3),
    "adaln over another axis": lambda x, a, b: modulate(x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 0.1), a, b),
    "adaln over two axes": lambda x, a, b: modulate(F.layer_norm(x, (N, N)), a, b),
    "adaln without keepdim": lambda x, a, b: modulate(x * torch.rsqrt(x.pow(2).mean(-1) + 0.1), a, b),
    "adaln with a sum for the mean": lambda x, a, b: modulate(x * torch.rsqrt(x.pow(2).sum(-1, True) + 0.1), a, b),
    "adaln with eps outside the root": lambda x, a, b: modulate(x / (x.pow(2).mean(-1, True).sqrt() + 0.1), a, b),
    "adaln unbiased": lambda x, a, b: modulate((x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 0.1).sqrt(), a, b),
    "adaln not centred": lambda x, a, b: modulate(x * torch.rsqrt(x.var(-1, False, keepdim=True) + 0.1), a, b),
    "adaln with the norm transposed": lambda x, a, b: modulate(layer_norm(x).mT, a, b),
    "adaln with the weight on another axis": lambda x, a, b: modulate(rms_norm(x) * b[0, 0, :, None], a, b),
    "adaln through fp8": lambda x, a, b: modulate(fp8(layer_norm(x)), a, b),
    "gate with alpha": lambda x, g, y: torch.add(x, g * y, alpha=0.5),
    "gate with alpha on the residual": lambda x, g, y: torch.add(g * y, x, alpha=0.5),
    "gate with value": lambda x, g, y: torch.addcmul(x, g, y, value=2),
    "gate subtracted": lambda x, g, y: x - g * y,
    "gate with the product transposed": lambda x, g, y: x + (g[:, :1] * y).mT,
    "gate that is a mask": lambda x, g, y: x + (g[:, :1] > 0) * y,
    "gate on integers": lambda x, g, y: x.long() + (g[:, :1].long() + 2**40) * y.long(),
}

HALVES = {
    "chunk": halves,
    "split": lambda x: x.split(x.shape[-1] // 2, -1),
    "split with sizes": lambda x: x.split([x.shape[-1] // 2] * 2, -1),
    "tensor_split": lambda x: x.tensor_split(2, -1),
    "slices from the end": lambda x: (x[..., : -x.shape[-1] // 2], x[..., -x.shape[-1] // 2 :]),
    "narrow": lambda x: (x.narrow(-1, 0, x.shape[-1] // 2), x.narrow(-1, x.shape[-1] // 2, x.shape[-1] // 2)),
    "one chunk call each": lambda x: (halves(x)[0], halves(x)[1]),
}

# Each returns an intermediate beside the result.
SHARED = {
    "rope": lambda x, cos, sin: (partner := rotate_half(x), x * cos + partner * sin),
    "glu": lambda gate, up: (activated := F.silu(gate), activated * up),
    "adaln": lambda x, scale, shift: (normed := layer_norm(x), modulate(normed, scale, shift)),
    "residual_gate": lambda x, gate, y: (gated := gate * y, x + gated),
}


@each("fn", DETAILS)
def test_no_constant_keyword_or_axis_is_ignored(fn):
    assert rewritten(fn, *tensors(*[(N, N, N)] * 3)).graphs


def test_each_norm_keeps_its_eps():
    _, inputs = chain("adaln")
    assert_fuses(lambda *args: [adaln(*args, eps=eps) for eps in (1e-6, 0.1, 1.0)], *inputs, adaln=3)


@each("split", HALVES)
def test_halves_by_any_spelling(split):
    def fn(x, cos, sin, packed):
        return x * cos + cat(*quarter_turn(*split(x))) * sin, swiglu(*split(packed))

    assert_fuses(fn, *tensors((B, H, S, D), (S, D), (S, D), (B, S, 2 * C)), rope=1, glu=1)


@pytest.mark.parametrize("first, second, terms", list(itertools.product((1, -1), repeat=3)))
def test_each_operand_order(first, second, terms):
    def fn(x, cos, sin):
        products = torch.mul(*(x, cos)[::first]), torch.mul(*(rotate_half(x), sin)[::second])
        return torch.add(*products[::terms])

    assert_fuses(fn, *chain("rope")[1], rope=1)


@each_family
@each("dtype", DTYPES)
def test_dtype(family, dtype):
    fn, inputs = chain(family, dtype=dtype)
    report = assert_fuses(fn, *inputs, **{family: 1})
    if dtype == torch.float64 or DEVICE == "cpu":
        assert {site.provider for site in report.sites if site.outcome == "fused"} == {"reference"}


@each_family
@each(
    "narrow, wide", {"bf16 and fp32": (torch.bfloat16, torch.float32), "fp32 and fp64": (torch.float32, torch.float64)}
)
def test_mixed_dtypes_promote_as_in_eager(family, narrow, wide):
    fn, (x, *rest) = chain(family, dtype=wide)
    assert assert_fuses(fn, x.to(narrow), *rest, **{family: 1}).output.dtype == wide


@each_family
@each("narrow, wide", {"bf16 to fp32": (torch.bfloat16, torch.float32), "fp32 to fp64": (torch.float32, torch.float64)})
def test_nothing_is_computed_in_less_precision_than_written(family, narrow, wide):
    fn, (x, *rest) = chain(family, dtype=wide)
    report = rewritten(lambda x, *rest: fn(x.to(wide), *rest), x.to(narrow), *rest, precision=wide)
    assert report.counts == {family: 1}


@each_family
def test_autocast(family):
    fn, inputs = chain(family)
    weight = randn(*[inputs[0].shape[-1]] * 2)
    with torch.autocast(DEVICE, torch.bfloat16):
        report = rewritten(lambda x, *rest: fn(x @ weight, *rest), *inputs, precision=torch.bfloat16)
    assert report.counts == {family: 1, "projections": 1}


@each_family
def test_zero_rows(family):
    fn, inputs = chain(family, length=0)
    assert rewritten(fn, *inputs).output.shape == inputs[0].shape


@each_family
def test_an_intermediate_with_another_user(family):
    assert rewritten(SHARED[family], *chain(family)[1]).counts == {family: 1}


@each_family
def test_a_shared_intermediate_is_not_computed_twice_where_that_does_not_pay(family):
    report = rewritten(SHARED[family], *chain(family)[1], policy="profitable")
    assert report.counts == {family: 1}
    assert not fused_ops(report) or (family == "adaln" and DEVICE != "cpu")


@each_family
def test_an_input_that_is_overwritten_afterwards(family):
    fn, inputs = chain(family)
    assert_fuses(lambda x, *rest: (fn(x, *rest), x.zero_()), *inputs, **{family: 1})


def test_an_input_that_changes_midway():
    assert_no_site("rope", lambda x, cos, sin: x * cos + rotate_half(x.sin_()) * sin, *chain("rope")[1])


@pytest.mark.parametrize("family", ["rope", "glu", "residual_gate"])  # eager's LayerNorm is always contiguous
def test_a_view_that_depends_on_the_strides_of_the_result(family):
    fn, inputs = chain(family)
    transposed = [x.transpose(0, -2).contiguous().transpose(0, -2) for x in inputs]
    assert_fuses(lambda *args: fn(*args).transpose(0, -2).view(-1), *transposed, **{family: 1})


@pytest.fixture
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh(DEVICE, (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize("axis", [1, 2])
def test_swiglu_on_a_sharded_dtensor(mesh, axis):
    _, local = chain("glu")
    report = fusewright.explain(swiglu, **ALWAYS)(*(DTensor.from_local(x, mesh, [Shard(axis)]) for x in local))
    assert fused_ops(report) == {"glu": 1}
    assert not [op for op in targets(report) if "c10d" in op.namespace]
    assert report.output.placements == (Shard(axis),)
    assert_matches(report.output.to_local(), swiglu(*local))
