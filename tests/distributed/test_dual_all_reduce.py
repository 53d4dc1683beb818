"""The pass and the op over gloo. Where a test needs the kernel, it runs on the host."""

import functools
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._inductor.utils import run_and_get_code
from torch.distributed import _functional_collectives as functional
from torch.fx.experimental.proxy_tensor import make_fx

import fusewright
from fusewright import ops
from fusewright.common.errors import UnsupportedError
from fusewright.distributed import peers
from fusewright.driver import cache_key
from tests.distributed.common import assert_same_bits, exact_sums, explained, graph_count, outcomes, reason
from tests.distributed.host import host_staging
from tests.distributed.world import on_ranks
from tests.support import ALWAYS, executed_ops

pytestmark = pytest.mark.slow


def reduced(*parts, dim=-1, group=None, op=dist.ReduceOp.SUM):
    joined = torch.cat(parts, dim)
    dist.all_reduce(joined, op, group)
    return joined


def by_split(a, b, dim=-1, **how):
    return reduced(a, b, dim=dim, **how).split([a.shape[dim], b.shape[dim]], dim)


def by_slices(a, b):
    joined = functional.all_reduce(torch.cat([a, b], 1), "sum", dist.group.WORLD)
    return joined[:, : a.shape[1]] * 2, joined[:, -b.shape[1] :] * 2


def flattened(a, b):
    joined = reduced(a.flatten(), b.flatten())
    return joined[: a.numel()].view_as(a), joined[a.numel() : joined.shape[0]].view_as(b)


SPELLINGS = {
    "split": by_split,
    "slices": by_slices,
    "flattened": flattened,
    "first axis": lambda a, b: by_split(a.t(), b.t(), 0),
    "written-in sizes": lambda a, b: reduced(a, b).split([8, 16], 1),
    "chunk": lambda a, b: reduced(a, b[:, :8]).chunk(2, -1),
    "narrow": lambda a, b: reduced(a, b).narrow(1, 8, 16),
    "twice": lambda a, b: by_split(*by_split(a, b)),
    "mixed dtypes": lambda a, b: by_split(a.bfloat16(), b),
    "max": lambda a, b: by_split(a, b, op=dist.ReduceOp.MAX),
    "channels last": lambda a, b: by_channels(*(x.view(-1, 2, 2, x.shape[1] // 4).permute(0, 3, 1, 2) for x in (a, b))),
}


def by_channels(a, b):
    return functional.all_reduce(torch.cat([a, b], 1), "sum", dist.group.WORLD).split([a.shape[1], b.shape[1]], 1)


NEAR_MISSES = {
    "it is joined at 8, and cut from 0 to 12": lambda a, b: reduced(a, b).chunk(2, -1),
    "it is joined along axis 1 and cut along axis 0": lambda a, b: reduced(a, b)[:2],
    "it is cut with a step": lambda a, b: reduced(a, b)[:, :16:2],
    "it joins 3 tensors, not two": lambda a, b: reduced(a, b, a).split([8, 16, 8], 1),
    "a piece is read by its strides": lambda a, b: by_split(a, b)[0].as_strided((2, 2), (9, 1)) * 2,
    "the joined tensor has another use": lambda a, b: (joined := reduced(a, b), joined[:, :8] + 1),
}


def pair(tokens=3, dtype=torch.float32):
    return torch.randn(tokens, 8).to(dtype), torch.randn(tokens, 16).to(dtype)


@on_ranks(2)
@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_is_rewritten(ranks, name):
    report = explained(SPELLINGS[name], *pair())
    assert set(outcomes(report, "dual_all_reduce")) == {"fused"}, report
    assert not re.search(r"aten\.cat|_c10d_functional", report.graphs[0].after.code)


@on_ranks(2)
@pytest.mark.parametrize("name", ["slices", "flattened", "written-in sizes"])
def test_dynamic_shapes_compile_once(ranks, name):
    compiled, before = torch.compile(SPELLINGS[name], backend=fusewright.backend(**ALWAYS), dynamic=True), graph_count()
    compiled(*pair(5))
    for inputs in map(pair, (5, 17, 300)):
        with executed_ops() as executed:
            assert_same_bits(compiled(*inputs), SPELLINGS[name](*inputs))
        assert executed == {"dual_all_reduce": 1}
    assert graph_count() == before + 1


@on_ranks(2)
def test_a_traced_graph_that_asks_for_the_joined_size(ranks):
    def function(a, b):
        joined = functional.wait_tensor(torch.ops._c10d_functional.all_reduce(torch.cat([a, b], 1), "sum", "0"))
        return joined[:, : a.shape[1]] * joined.shape[1]

    module, inputs = make_fx(function, tracing_mode="symbolic")(*pair()), pair(5)
    fusewright.FusionPass(policy="always")(module.graph)
    assert "aten.cat" not in module.code
    assert_same_bits(module(*inputs), function(*inputs))


@on_ranks(4)
def test_the_fallback_has_the_bits_of_the_original_even_beside_it(ranks):
    inputs = pair(40)
    compiled = torch.compile(by_split, backend=fusewright.backend(**ALWAYS))
    assert_same_bits((compiled if dist.get_rank() % 2 else by_split)(*inputs), by_split(*inputs))


@on_ranks(2)
@pytest.mark.parametrize("why", NEAR_MISSES)
def test_a_near_miss_is_declined(ranks, why):
    report = explained(NEAR_MISSES[why], *pair())
    assert outcomes(report, "dual_all_reduce") == ["declined"]
    assert why in reason(report)


@on_ranks(2)
def test_a_use_of_the_join_before_the_reduction_is_declined(ranks):
    def function(a, b):
        joined = torch.cat([a, b], 1)
        return joined * 2, functional.all_reduce(joined, "sum", dist.group.WORLD)[:, :8] * 2

    assert reason(explained(function, *pair())) == "the joined tensor has another use"


@on_ranks(2)
def test_with_no_kernel_the_default_policy_changes_nothing(ranks):
    group = dist.new_group()
    for why in ("make a fusewright.ops.Staging", "the kernel does not run on cpu"):
        report = explained(functools.partial(by_split, group=group), *pair(), policy="profitable")
        assert outcomes(report, "dual_all_reduce") == ["kept"]
        assert why in reason(report)
        assert report.graphs[0].after.code == report.graphs[0].before.code
        ops.Staging(group)


@on_ranks(2, 4)
def test_ranks_that_differ_locally_meet_in_the_kernel_in_source_order(ranks):
    staging, odd = host_staging(), dist.get_rank() % 2

    def function(a, b, c):
        first, second = by_split(a, b, group=staging.group)
        c = functional.all_reduce(c, "sum", staging.group)
        return [c] if odd else [c, first, second]

    (a, b), c = pair(), torch.ones(4)
    a = a.t().contiguous().t() if odd else a
    report = fusewright.explain(function, codegen="none")(a, b, c)

    assert [(site.outcome, site.provider) for site in report.sites] == [("fused", "hip"), ("kept", None)]
    assert re.findall(r"(\w*all_reduce)\.default", report.graphs[0].after.code) == ["dual_all_reduce", "all_reduce"]
    assert_same_bits(report.output, [c * ranks, *exact_sums(a, b)][: len(report.output)])
    assert staging._communicator.launches == 1


@on_ranks(2)
@pytest.mark.parametrize("direct", [False, True])
def test_inductor_neither_drops_nor_reorders_the_op(ranks, direct):
    odd = dist.get_rank() % 2

    def function(a, b):
        sums = ops.dual_all_reduce(a, b) if direct else by_split(a, b)
        later = functional.all_to_all_single(a, None, None, dist.group.WORLD)
        return [later] if odd else [later, sums[1]]

    a, b = pair(4)
    backend = "inductor" if direct else fusewright.backend(policy="always")
    actual, (code,) = run_and_get_code(torch.compile(function, backend=backend, fullgraph=True), a, b)
    assert_same_bits(actual, function(a, b))
    assert re.findall(r"= torch\.ops\.\w+\.(\w*all_\w+)\.default\(", code) == ["dual_all_reduce", "all_to_all_single"]


@on_ranks(2)
def test_the_choice_follows_the_sizes_of_each_call_and_not_those_of_the_first(ranks):
    staging = host_staging(capacity=1024)
    function = functools.partial(by_split, group=staging.group)
    compiled = torch.compile(function, backend=fusewright.backend(codegen="none"), dynamic=True)
    for step, (tokens, fits) in enumerate([(300, False), (5, True), (7, True), (40, False), (3, True)]):
        if step == 3 and dist.get_rank() == 0:
            torch.compiler.reset()  # so this rank alone compiles again, with other example sizes
        inputs, before = pair(tokens), staging._communicator.launches
        assert_same_bits(compiled(*inputs), function(*inputs))
        assert staging._communicator.launches - before == fits


@on_ranks(2)
def test_a_size_that_depends_on_the_data_is_left_to_the_op(ranks):
    staging, (a, b) = host_staging(), torch.randn(2, 3, 8)

    def function(a, b, mask):
        return by_split(a[mask], b, 0, group=staging.group)[0] * 2

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        explained(function, a, b, torch.tensor([True, False, True]), policy="profitable")
    assert staging._communicator.launches == 1


def test_the_kernel_source_is_in_the_cache_key():
    read, digest = Path.read_bytes, cache_key.source_digest.__wrapped__
    with mock.patch.object(Path, "read_bytes", lambda file: read(file) + b" " * (file.suffix == ".hip")):
        changed = digest()
    assert changed != digest()


@on_ranks(2)
def test_a_staging_changes_the_cache_key(ranks):
    before = fusewright.FusionPass().uuid()
    host_staging()
    assert fusewright.FusionPass().uuid() != before


@on_ranks(2, 4)
def test_the_op_is_right_for_any_input(ranks):
    staging = host_staging(capacity=4096)
    ones = torch.ones
    cases = [
        (ones(2, 4), ones(3, 4)[1:].t(), "sum", None),
        (ones(9)[1:], ones(1).expand(8), "sum", None),
        (ones(512), ones(512), "sum", None),
        (ones(512), ones(516), "sum", "exceed the staging capacity of 4096 bytes"),
        (ones(0, 4), ones(4), "sum", "an input is empty"),
        (ones(()), ones(3), "sum", "not a multiple of 16 bytes"),
        (ones(8).half(), ones(8), "sum", "takes one dtype"),
        (ones(4).double(), ones(4).double(), "sum", "not torch.float64"),
        (ones(4).long(), ones(4).long(), "sum", "not torch.int64"),
        (ones(4), ones(4), "max", "only sums"),
    ]
    for first, second, op, why in cases:
        assert (staging.kernel_for(first, second, op) is None) == bool(why)
        assert (why or "None") in str(staging.why_not(first, second, op))
        sums = ops.dual_all_reduce(first, second, op=op, staging=staging)
        dtype = torch.promote_types(first.dtype, second.dtype)
        assert_same_bits(sums, [x.to(dtype) * (ranks if op == "sum" else 1) for x in (first, second)])
        assert all(x.eq(1).all() for x in (first, second))
        assert len({x.untyped_storage().data_ptr() for x in (first, second, *sums)}) == 4 - (first.numel() == 0)
    assert staging._communicator.launches == 3


@on_ranks(2)
def test_the_limit_is_exclusive(ranks):
    staging, half = host_staging(), torch.ones(80 * 1024 // 4)
    assert staging.why_not(half, half[4:]) is None
    assert "not under 160 KiB" in staging.why_not(half, half)


@on_ranks(2)
def test_gradients(ranks):
    staging, (a, b) = host_staging(), (x.requires_grad_() for x in pair())
    weights = pair()

    def direct(a, b):
        return ops.dual_all_reduce(a, b, staging=staging)

    def spelled_out(a, b):
        joined = functional.all_reduce(torch.cat([a, b], 1), "sum", staging.group)
        return joined[:, :8].clone(), joined[:, 8:].clone()

    compiled = functools.partial(torch.compile, backend=fusewright.backend(codegen="none"), fullgraph=True)
    for function, launches in ((direct, 2), (compiled(direct), 2), (compiled(spelled_out), 1)):
        before = staging._communicator.launches
        assert_same_bits(torch.autograd.grad(function(a, b), (a, b), weights), exact_sums(*weights))
        assert staging._communicator.launches - before == launches


@on_ranks(4)
def test_ranks_agree_on_what_stands_in_the_way(ranks):
    def check_device(device):
        if dist.get_rank() == 2:
            raise UnsupportedError("the kernel does not run on gfx1250")

    with mock.patch.object(peers, "_check_device", check_device):
        assert ops.Staging(dist.new_group()).why_not(*pair()) == "on rank 2, the kernel does not run on gfx1250"
    three = dist.new_group([0, 1, 2])
    if dist.get_rank() < 3:
        assert ops.Staging(three).why_not(*pair()) == "the kernel takes 2, 4, 6 or 8 ranks, not 3"
    with pytest.raises(ValueError, match=r"same capacity, not \[64, 65, 66, 67\]"):
        ops.Staging(capacity=64 + dist.get_rank())


@on_ranks(2)
def test_bad_input_is_named(ranks):
    a, b = pair()
    for call, message in [
        (lambda: ops.dual_all_reduce(a, b, op="mean"), "unknown op 'mean'; choose from sum"),
        (lambda: ops.dual_all_reduce(a, b, dim=0), r"\[3, 8\] and \[3, 16\] cannot be joined along axis 0"),
        (lambda: ops.dual_all_reduce(a, b, "0"), "group must be a ProcessGroup"),
        (lambda: ops.dual_all_reduce(a, b, staging=a), "staging must be a fusewright.ops.Staging"),
        (lambda: ops.dual_all_reduce(a, b, dist.group.WORLD, staging=host_staging()), "another process group"),
        (lambda: ops.Staging(capacity=0), "capacity must be"),
        (lambda: ops.Staging(timeout=float("inf")), "timeout must be"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_with_no_process_group_the_error_says_so():
    with pytest.raises(RuntimeError, match="init_process_group"):
        ops.dual_all_reduce(*pair())
