"""An all-reduce with the residual sum and the norm after it, over gloo. The kernel, where needed, runs on the host."""

import functools
import re

import pytest
import torch
import torch.distributed as dist
from torch._inductor.utils import run_and_get_code
from torch.distributed import _functional_collectives as collectives
from torch.nn import functional

import fusewright
from fusewright.distributed.peers import gathered
from fusewright.kernels.hip.epilogue import Epilogue
from fusewright.ops.collectives.all_reduce import ALL_REDUCE, columns_of
from tests.distributed.common import assert_same_bits, exact_sums, graph_count, outcomes
from tests.distributed.host import host_staging
from tests.distributed.world import on_ranks
from tests.support import ALWAYS, assert_matches, executed_ops, rewritten

pytestmark = pytest.mark.slow

WIDTH = 64
LEFT_OF_A_TAIL = r"aten\.(rsqrt|sqrt|mean|var|add|mul|cat)|_c10d_functional"


def reduced(x, group=None):
    return collectives.all_reduce(x, "sum", group or dist.group.WORLD)


def in_place(x, group=None):
    x = x.clone()
    dist.all_reduce(x, group=group)
    return x


def rms(x, eps=1e-6):
    x = x.float()
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def llama(x, residual, weight, group=None):
    summed = residual + in_place(x, group)
    return summed, weight * rms(summed).to(x.dtype)


def gemma(x, residual, weight):
    summed = reduced(x) + residual
    return summed, (rms(summed) * (1.0 + weight.float())).type_as(x)


def unrounded_sum(x, residual, weight):
    summed = reduced(x).float() + residual.float()
    return summed.to(x.dtype), rms(summed).to(x.dtype) * weight


def through_views(x, residual, weight):
    summed = in_place(x.flatten()).view(1, -1, WIDTH) + residual.unsqueeze(0)
    return summed, functional.rms_norm(summed.view(-1, 2, WIDTH // 2), [WIDTH // 2], weight[: WIDTH // 2])


def written_out_layer_norm(x, residual, weight):
    summed = reduced(x) + residual
    centred = summed - summed.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weight + weight.flip(0)


def two_layers(x, residual, weight):
    residual, x = llama(x, residual, weight)
    return llama(x, residual, weight)


def into_its_input(x, residual, weight):
    dist.all_reduce(x)
    return functional.rms_norm(x + residual, [WIDTH], weight)


def dual(x, residual, weight, group=None):
    first, second = in_place(torch.cat([x[:, :32], x], -1).float(), group).split([32, WIDTH], -1)
    summed = second + residual.float()
    return functional.layer_norm(first, [32]), summed, rms(summed) * weight.float()


def dual_in_one_dtype(x, residual, weight):
    first, second = in_place(torch.cat([x, x.flip(0)], 0)).chunk(2)
    return first + residual, functional.rms_norm(second, [WIDTH], weight)


SPELLINGS = {
    "llama": llama,
    "gemma": gemma,
    "unrounded sum": unrounded_sum,
    "through views": through_views,
    "layer norm": lambda x, residual, weight: functional.layer_norm(residual + reduced(x), [WIDTH], weight, weight),
    "written-out layer norm": written_out_layer_norm,
    "no residual": lambda x, residual, weight: functional.rms_norm(reduced(x), [WIDTH], weight),
    "no weight": lambda x, residual, weight: rms(reduced(x) + residual).to(x.dtype),
    "no norm": lambda x, residual, weight: reduced(x) + residual,
    "nothing after it": lambda x, residual, weight: reduced(x.t()),
    "the total too": lambda x, residual, weight: (total := reduced(x), functional.rms_norm(total + residual, [WIDTH])),
    "two layers": two_layers,
    "into its input": into_its_input,
    "dual": dual_in_one_dtype,
}


def inputs(tokens=3, dtype=torch.bfloat16, width=WIDTH):
    return torch.randn(tokens, width).to(dtype), torch.randn(tokens, width).to(dtype), torch.randn(width).to(dtype)


def after(report):
    return report.graphs[0].after.code


@on_ranks(2)
@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_is_rewritten(ranks, name):
    report = rewritten(SPELLINGS[name], *inputs())
    assert {(site.outcome, site.op, site.provider) for site in report.sites} == {("fused", "all_reduce", "reference")}
    assert not re.search(LEFT_OF_A_TAIL, after(report)), after(report)


def late_residual(x, residual, weight):
    total = reduced(x)
    return functional.rms_norm(total + residual @ weight.diag(), [WIDTH])


def statistic_too(x, residual, weight):
    x = reduced(x).float()
    factor = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    return (x * factor).bfloat16(), factor


STAYS_OUTSIDE = {
    "an operand is computed only after": late_residual,
    "which the kernel cannot broadcast": lambda x, residual, weight: functional.rms_norm(reduced(x) + weight, [WIDTH]),
    "its residual is torch.float32": lambda x, residual, weight: rms(reduced(x) + residual.float() / 3).bfloat16(),
    "its weight is torch.float32": lambda x, residual, weight: (rms(reduced(x)) * weight.float().exp()).bfloat16(),
    "its result is not a contiguous tensor of torch.bfloat16": lambda x, residual, weight: rms(reduced(x)),
    "part of it is needed elsewhere": statistic_too,
    "part of an adaptive norm": lambda x, residual, weight: functional.rms_norm(reduced(x), [WIDTH]) * (1 + residual),
}


@on_ranks(2)
@pytest.mark.parametrize("why", STAYS_OUTSIDE)
def test_a_norm_that_cannot_join_stays_with_its_reason(ranks, why):
    report = rewritten(STAYS_OUTSIDE[why], *inputs(), only="all_reduce")
    assert outcomes(report, "all_reduce") == ["fused", "declined"], report
    assert why in report.sites[1].reason
    assert "rsqrt" in after(report)


LOOK_ALIKES = {
    "a difference": lambda x, residual, weight: rms(residual - reduced(x)),
    "a scaled residual": lambda x, residual, weight: rms(torch.add(reduced(x), residual, alpha=2)),
    "a coarser rounding": lambda x, residual, weight: rms(reduced(x).bfloat16().view(1, -1, WIDTH)),
    "columns": lambda x, residual, weight: rms(reduced(x).t()),
    "itself": lambda x, residual, weight: rms((total := reduced(x)) + total),
    "a strided residual first": lambda x, residual, weight: residual.t().contiguous().t() + reduced(x),
}


@on_ranks(2)
@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_no_tail(ranks, name):
    given = inputs(dtype=torch.float32)
    report = rewritten(LOOK_ALIKES[name], *given, only="all_reduce")
    assert outcomes(report, "all_reduce")[0] == "fused"
    assert "[None], [None], [None], [None], [0]" in after(report)
    assert report.output.stride() == LOOK_ALIKES[name](*given).stride()


@on_ranks(2)
def test_other_reductions_are_no_sites(ranks):
    def function(x):
        return collectives.all_reduce(x, "max", dist.group.WORLD), reduced(x.long())

    assert not rewritten(function, inputs()[0]).sites


@on_ranks(2)
def test_it_can_be_skipped_and_the_dual_then_takes_no_tail(ranks):
    assert not outcomes(rewritten(llama, *inputs(), skip="all_reduce"), "all_reduce")
    report = rewritten(dual_in_one_dtype, *inputs(), skip="all_reduce")
    assert [(site.outcome, site.op) for site in report.sites] == [("fused", "dual_all_reduce")]


@on_ranks(2)
def test_a_site_that_the_kernel_cannot_serve_is_kept_with_its_reason(ranks):
    group = host_staging(capacity=1024).group
    for why, own_group, given in [
        ("make a fusewright.ops.Staging", dist.new_group(), inputs()),
        ("exceed the staging capacity", group, inputs(9)),
        ("not a multiple of 128 bytes", group, inputs(width=40)),
        ("not torch.float64", group, inputs(1, torch.float64)),
    ]:
        report = rewritten(functools.partial(llama, group=own_group), *given, policy="profitable")
        assert [(site.outcome, why in site.reason) for site in report.sites] == [("kept", True)], report
        assert after(report) == report.graphs[0].before.code


@on_ranks(2)
@pytest.mark.parametrize("spelling", [llama, dual])
def test_ranks_that_differ_in_their_tails_meet_in_the_kernel(ranks, spelling):
    staging, odd = host_staging(), dist.get_rank() % 2

    def model(*given):
        outputs = spelling(*given, staging.group)
        return [given[0] * 2] if odd else outputs

    report = rewritten(model, *inputs(dtype=torch.float32), policy="profitable")
    assert [(site.outcome, site.provider) for site in report.sites] == [("fused", "hip")]
    assert odd or not re.search(LEFT_OF_A_TAIL, after(report))
    assert staging._communicator.launches == 1


@on_ranks(2)
def test_rows_that_do_not_suit_the_kernel_stay_with_inductor(ranks):
    staging = host_staging()
    function, given = functools.partial(llama, group=staging.group), inputs(4, torch.float32, width=8)
    report = rewritten(function, *given, policy="profitable")
    assert outcomes(report, "all_reduce") == ["fused", "declined"]
    assert "a row is not a multiple of 128 bytes" in report.sites[1].reason
    assert "rsqrt" not in after(rewritten(function, *given))  # when forced, the op finishes them itself
    assert staging._communicator.launches == 2


class Layer(torch.nn.Module):
    """With dynamic shapes, its eps is an input of the graph."""

    def __init__(self, group):
        super().__init__()
        self.group, self.weight, self.eps = group, torch.nn.Parameter(torch.linspace(-1, 1, WIDTH)), 0.25

    def forward(self, x, residual):
        summed = residual + in_place(x.view(-1, WIDTH), self.group).view(x.shape)
        return summed, rms(summed, self.eps) * self.weight


@on_ranks(2)
@pytest.mark.parametrize("codegen", ["inductor", "none"])
def test_dynamic_rows_take_the_kernel_while_they_fit(ranks, codegen):
    staging = host_staging(capacity=4096)
    model = Layer(staging.group).requires_grad_(False)
    compiled, before = torch.compile(model, backend=fusewright.backend(codegen=codegen), dynamic=True), graph_count()
    for tokens in (3, 5, 8, *[40, 50] * (codegen == "none")):
        x, launches = torch.randn(2, tokens, WIDTH), staging._communicator.launches
        residual = gathered(torch.randn_like(x), staging.group)[0]
        outputs, code = run_and_get_code(compiled, x, residual) if tokens == 3 else (compiled(x, residual), [])
        assert_matches(outputs, model(x, residual))
        assert_same_bits(*gathered(outputs, staging.group))
        assert staging._communicator.launches - launches == (tokens <= 8)
        assert not any("cpp_fused" in own for own in code)
    assert graph_count() - before <= 2


@on_ranks(2)
def test_a_size_that_cannot_be_guarded_on_is_kept(ranks):
    staging, (x, residual, weight) = host_staging(), inputs()
    for tensor in (x, residual):
        torch._dynamo.mark_dynamic(tensor, 0, min=2, max=100_000)
    with torch.no_grad():
        report = fusewright.explain(llama, codegen="none")(x, residual, weight, staging.group)
    assert_matches(report.output, llama(x, residual, weight, staging.group))
    assert [(site.outcome, "cannot be guarded" in site.reason) for site in report.sites] == [("kept", True)]


@on_ranks(2)
def test_the_fallback_meets_a_rank_that_is_not_compiled(ranks):
    given, compiled = inputs(40, torch.float32), torch.compile(llama, backend=fusewright.backend(**ALWAYS))
    function = compiled if dist.get_rank() % 2 else llama
    function(*given)
    with executed_ops() as executed:
        outputs = function(*given)
    assert executed["all_reduce"] == dist.get_rank() % 2
    assert_same_bits(outputs[0], llama(*given)[0])
    assert_matches(outputs, llama(*given))


@on_ranks(2)
def test_a_training_step_has_eagers_gradients(ranks):
    def function(x, residual, weight):
        return functional.rms_norm(reduced(x) + residual, [WIDTH], weight)

    given = [x.requires_grad_() for x in inputs(dtype=torch.float32)]
    compiled = torch.compile(function, backend=fusewright.backend(**ALWAYS))
    compiled(*given)
    with executed_ops() as executed:
        gradients = torch.autograd.grad(compiled(*given).sin().sum(), given[1:])
    assert executed["all_reduce"] == 1
    assert_matches(gradients, torch.autograd.grad(function(*given).sin().sum(), given[1:]))


def called(x, epilogue):
    return ALL_REDUCE([x], None, dist.group.WORLD.group_name, None, *columns_of([epilogue]))


@on_ranks(2)
def test_the_op_has_gradients(ranks):
    x, residual, weight = given = [x.requires_grad_() for x in inputs(dtype=torch.float32)]
    actual = torch.autograd.grad(called(x, Epilogue(residual, weight, width=WIDTH, eps=1e-6))[2].sin().sum(), given)
    total = exact_sums(x.detach())[0].requires_grad_()
    own, *others = torch.autograd.grad((rms(total + residual) * weight).sin().sum(), [total, residual, weight])
    assert_matches(actual, [*exact_sums(own), *others])


@on_ranks(2)
def test_an_operand_that_does_not_fit_is_named(ranks):
    x, residual, weight = inputs()
    for epilogue, message in [
        (Epilogue(residual[1:]), "the residual must have 192 elements"),
        (Epilogue(weight=weight.float(), width=WIDTH), "the weight must have 64 elements of torch.bfloat16"),
        (Epilogue(width=50), "cannot be cut into rows of 50"),
    ]:
        with pytest.raises(ValueError, match=message):
            called(x, epilogue)
