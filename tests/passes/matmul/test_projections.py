import pytest
import torch
import torch.nn.functional as F

import fusewright
from tests.passes.common import B, C, S, assert_fuses, assert_no_site, each, fused_ops, swiglu, targets, tensors
from tests.support import ALWAYS, assert_matches, executed_ops, randn, rewritten

N = 40
MATMULS = {torch.ops.aten.mm.default, torch.ops.aten.addmm.default}


def inputs(length=S, dtype=torch.float32):
    return [t / 4 for t in tensors((B, length, C), (N, C), (N, C), (N,), dtype=dtype)]


def clamped(packed):
    gate, up = packed[..., ::2].clamp(max=0.5), packed[..., 1::2].clamp(-0.5, 0.5)
    return (up + 1) * (gate * torch.sigmoid(1.702 * gate))


SIBLINGS = {
    "two": lambda x, v, w, b: (F.linear(x, v), F.linear(x, w, b)),
    "used in turn": lambda x, v, w, b: F.linear(x, v).tanh() @ F.linear(x, w).sin().mT @ F.linear(x, w[:8]),
    "bias added after": lambda x, v, w, b: (x @ v.T + b, b + x @ w.T),
    "rounded after": lambda x, v, w, b: (F.linear(x, v).bfloat16(), F.linear(x, w)),
}
GATED = {
    "two weights": lambda x, v, w, b: swiglu(F.linear(x, v), F.linear(x, w, b)),
    "up first": lambda x, v, w, b: F.linear(x, w) * F.gelu(b + x @ v.T),
    "packed": lambda x, v, w, b: swiglu(*F.linear(x, v, b).chunk(2, -1)),
    "packed, up first": lambda x, v, w, b: swiglu(*F.linear(x, v, b).split(N // 2, -1)[::-1]),
    "packed by unbind": lambda x, v, w, b: swiglu(*F.linear(x, v).unflatten(-1, (2, -1)).unbind(-2)),
    "built in": lambda x, v, w, b: F.glu(F.linear(x, v, b)),
    "interleaved and clamped": lambda x, v, w, b: clamped(F.linear(x, v, b)),
    "in float32": lambda x, v, w, b: swiglu(F.linear(x, v).float(), F.linear(x, w).float()).to(x.dtype),
}
NOT_GATED = {
    "two inputs": lambda x, v, w, b: swiglu(F.linear(x, v), F.linear(x + 1, w)),
    "halves of the batch": lambda x, v, w, b: swiglu(*F.linear(x, v).chunk(2)),
    "rows reordered": lambda x, v, w, b: swiglu(F.linear(x, v), F.linear(x, w).view(S, B, N).transpose(0, 1)),
    "gate returned too": lambda x, v, w, b: (gate := F.linear(x, v), swiglu(gate, F.linear(x, w))),
    "a third part returned": lambda x, v, w, b: (y := F.linear(x, v).split(16, -1), swiglu(*y[:2]))[1:] + y[2:],
    "one column each": lambda x, v, w, b: swiglu(*F.linear(x, v[:2]).chunk(2, -1)),
    "a computed weight": lambda x, v, w, b: swiglu(F.linear(x, v), F.linear(x, w.sin())),
}


@each("fn", SIBLINGS)
def test_siblings_share_a_launch(fn):
    report = assert_fuses(fn, *inputs(), projections=1)
    assert fused_ops(report) == {"linears": 1}
    assert not MATMULS & set(targets(report))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@each("fn", GATED)
def test_projections_take_in_their_glu(fn, dtype):
    report = assert_fuses(fn, *inputs(dtype=dtype), projections=1, glu=1)
    assert fused_ops(report) == {"linear_glu": 1}
    assert not MATMULS & set(targets(report))


@each("fn", NOT_GATED)
def test_a_glu_of_something_else_stays_alone(fn):
    assert fused_ops(rewritten(fn, *inputs())).keys() - {"linears"} == {"glu"}


def test_a_weight_that_needs_an_earlier_result_is_no_sibling():
    report = assert_fuses(lambda x, v, w, b: F.linear(x, w * F.linear(x, v).mean()), *inputs(), projections=1)
    assert MATMULS & set(targets(report))


@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_an_expert_that_is_chosen_later_is_no_sibling():
    def fn(x, v, w, b):
        routed = F.linear(x, v)
        expert = (routed.sum() > 0).long().item()
        torch._check(expert >= 0)
        torch._check(expert < 2)
        return routed, F.linear(x, w.view(2, -1, C)[expert])

    assert_no_site("projections", fn, *inputs())


def test_cached_keys_are_no_weight():
    x, keys, *rest = inputs()
    torch._dynamo.mark_dynamic(keys, 0)
    (site,) = assert_no_site("projections", SIBLINGS["two"], x, keys, *rest).sites
    assert "may be a length" in site.reason


def test_a_direct_call_ignores_autocast():
    x, v, _, b = inputs()
    with torch.autocast(x.device.type, torch.bfloat16):
        out = fusewright.ops.linears(x, [v], [b])
    assert_matches(out, [F.linear(x, v, b)])


def test_many_rows_are_no_site():
    assert fused_ops(assert_no_site("projections", GATED["two weights"], *inputs(65))) == {"glu": 1}


@pytest.mark.parametrize(("skip", "op"), [("glu", "linears"), ("projections", "glu")])
def test_either_family_can_be_skipped(skip, op):
    assert fused_ops(rewritten(GATED["two weights"], *inputs(), skip=skip)) == {op: 1}


def test_a_write_between_two_matmuls_parts_them():
    def fn(x, v, w, b):
        first = x[0] @ v.T
        w.mul_(2)
        return first, x[0] @ w.T

    given = inputs()
    module = torch.fx.experimental.proxy_tensor.make_fx(fn, tracing_mode="fake")(*given)
    fusewright.FusionPass(policy="always")(module.graph)
    assert_matches(module(*(t.clone() for t in given)), fn(*given))
    assert module.code.count("fusewright.linears") == 1


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.gate, self.up = (torch.nn.Linear(64, 64) for _ in range(4))

    def forward(self, x):
        x = self.q(x) + self.k(x)
        return swiglu(self.gate(x), self.up(x))


@pytest.mark.parametrize("mode", [None, pytest.param("reduce-overhead", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_a_weight_that_is_updated_or_swapped_is_seen(mode):
    x = randn(4, 64)
    layer, settings = Layer().to(x.device), ALWAYS | {"provider": "triton", "codegen": "inductor" if mode else "none"}
    assert fused_ops(fusewright.explain(layer, **settings)(x)) == {"linears": 1, "linear_glu": 1}
    compiled = torch.compile(layer, backend=fusewright.backend(**settings), mode=mode)
    for name in ("q", "k", "gate", "up"):
        getattr(layer, name).weight.mul_(2)
        assert_matches(compiled(x), layer(x))
        getattr(layer, name).weight = torch.nn.Parameter(randn(64, 64) / 8)
        assert_matches(compiled(x), layer(x))


@pytest.mark.parametrize("fn", [SIBLINGS["two"], GATED["packed"], GATED["interleaved and clamped"]])
def test_the_length_stays_dynamic(fn):
    compiled = torch.compile(fn, backend=fusewright.backend(**ALWAYS, provider="triton"), dynamic=True)
    compiled(*inputs(5))
    with torch.compiler.set_stance("fail_on_recompile"), executed_ops() as ran:
        for given in (inputs(17), inputs(300)):
            assert_matches(compiled(*given), fn(*given))
    assert ran in ({"linears": 2}, {"linear_glu": 2})
