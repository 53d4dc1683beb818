"""A site's kernel takes in the pointwise ops, cats and writes around it."""

import pytest
import torch

import fusewright
from tests.passes.common import B, C, S, adaln, each, fused_ops, rms_norm, swiglu, tensors
from tests.passes.merging.checks import assert_one_op, work_left
from tests.passes.merging.neighbours import CATS, NOT_IN_PLACE, POINTWISE, WRITES, inputs
from tests.support import ALWAYS, assert_matches, executed_ops, rewritten

each_dtype = each("dtype", {"fp32": torch.float32, "bf16": torch.bfloat16})


@each("fn", POINTWISE)
@each_dtype
def test_pointwise_neighbours_are_in_the_kernel(fn, dtype):
    assert_one_op(fn, *inputs(dtype=dtype))


@each("fn", WRITES)
def test_the_kernel_writes_into_the_slice(fn):
    assert_one_op(fn, *inputs(), precision=torch.bfloat16)


@each(("fn", "launches"), CATS)
def test_the_parts_of_a_cat_are_used_where_they_lie(fn, launches):
    assert_one_op(fn, *inputs(), launches=launches)


@each("fn", NOT_IN_PLACE)
def test_a_write_that_must_not_be_in_place(fn):
    assert fused_ops(rewritten(fn, *inputs(), provider="triton")).keys() - {"linears"} == {"chain"}


@each("fn", POINTWISE | WRITES | {name: fn for name, (fn, _) in CATS.items()})
@torch.no_grad()
@pytest.mark.exhaustive
def test_the_length_stays_dynamic(fn):
    compiled = torch.compile(fn, backend=fusewright.backend(**ALWAYS), dynamic=True)
    compiled(*inputs(9))
    ours = inputs(13)
    eagers = [x.clone() for x in ours]
    with torch.compiler.set_stance("fail_on_recompile"), executed_ops() as ran:
        assert_matches((compiled(*ours), ours), (fn(*eagers), eagers), torch.bfloat16)
    assert ran


@each("fn", {name: WRITES[name] for name in ("into_zeros", "into_an_input")})
@pytest.mark.slow
def test_inductor_compiles_the_reference(fn):
    report = rewritten(fn, *inputs(), codegen="inductor", provider="inductor", precision=torch.bfloat16)
    assert {(site.op, site.provider) for site in report.sites} == {("chain", "inductor")}


def test_a_chain_has_the_gradient_of_its_nodes():
    given = [x.requires_grad_() for x in inputs()]
    fn = POINTWISE["a glu between expressions"]
    module = torch.fx.experimental.proxy_tensor.make_fx(fn)(*given)
    fusewright.FusionPass(policy="always")(module.graph)

    with executed_ops() as ran:
        ours = torch.autograd.grad(module(*given).sum(), given[:3])

    assert ran == {"chain": 1}
    assert_matches(ours, torch.autograd.grad(fn(*given).sum(), given[:3]))


STAYS_OUTSIDE = {
    "an op that no stage has": (lambda x, y, m: swiglu(x.atan(), y), "atan"),
    "a value that others read": (lambda x, y, m: (z := x.cos(), swiglu(z, y)), "cos"),
    "float64": (lambda x, y, m: swiglu(x.double().cos().float(), y), "cos"),
    "a sum of masks": (lambda x, y, m: swiglu(x, y) * ((x > 0) + (y > 0)), "add"),
    "a fill that gives the shape": (lambda x, y, m: adaln(m + torch.full_like(x, 2), m, m), "add"),
    "a comparison of two dtypes": (lambda x, y, m: torch.where(x.half() >= m[0, 0, 0], swiglu(x, y), 9), "where"),
    "integers": (lambda x, y, m: swiglu(x * y.long(), y), "mul"),
    "what a reduction reads": (lambda x, y, m: adaln(x, m, m).cos().sum(1), "cos"),
    "a broadcast of the result": (lambda x, y, m: swiglu(m, m.flip(0)) - x, "sub"),
}


@each(("fn", "op"), STAYS_OUTSIDE)
def test_what_stays_outside(fn, op):
    report = rewritten(fn, *tensors((B, S, C), (B, S, C), (B, 1, C)))
    assert fused_ops(report).total() == 1
    assert op in {target.overloadpacket.__name__ for target in work_left(report)}


def test_the_nodes_of_a_family_that_is_skipped_stay():
    report = rewritten(lambda x, y, m: adaln(swiglu(x, y), m, m), *inputs()[:3], skip="glu")
    assert fused_ops(report) == {"adaln": 1}


@each(
    "rounded",
    {"by a cast": lambda x, m: (x * m).bfloat16().float(), "by its dtype": lambda x, m: x * (m.half() * m.half())},
)
def test_a_coarser_rounding_is_kept(rounded, request):
    if torch.__version__ < "2.12" and "cast" in request.node.name:
        pytest.skip("this Inductor drops the round trip before any pass sees it")
    assert_one_op(lambda x, y, m, _: rms_norm(rounded(x, m)) * (1 + m), *inputs())
