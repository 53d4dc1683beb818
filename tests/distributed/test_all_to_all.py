"""The pass, the op, and `keep_eager`."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._inductor.utils import run_and_get_code
from torch.distributed import all_to_all_single

import fusewright
from fusewright import ops
from tests.distributed.common import assert_same_bits, explained, graph_count, outcomes, reason, splits_seen
from tests.distributed.world import on_ranks

pytestmark = pytest.mark.slow

EMPTY, TRACED = [[], []], [[1, 1], [1, 1]]


def exchange(x, splits=None):
    received = torch.empty_like(x, memory_format=torch.contiguous_format)
    all_to_all_single(received, x.contiguous(), splits, splits)  # bound at import, as in a model that we may not edit
    return received


def compiled(function, **options):
    return torch.compile(function, backend=fusewright.backend(codegen="none"), **options)


def splits_of(function, x):
    with splits_seen() as splits:
        result = function(x)
    assert_same_bits(result, exchange(x))
    return splits


@on_ranks(2)
def test_without_the_promise_the_site_is_kept(ranks):
    report = explained(exchange, torch.randn(4, 3))
    assert outcomes(report, "all_to_all") == ["kept"]
    assert "equal_splits=True" in reason(report)
    assert splits_of(compiled(exchange), torch.randn(4, 3)) == [[[2, 2], [2, 2]]]


@on_ranks(2)
def test_explicit_equal_splits_are_rewritten_and_uneven_ones_are_not(ranks):
    assert outcomes(explained(exchange, torch.randn(4, 3), [2, 2], equal_splits=True), "all_to_all") == ["fused"]
    report = explained(exchange, torch.randn(4, 3), [[1, 3], [3, 1]][dist.get_rank()], equal_splits=True)
    assert outcomes(report, "all_to_all") == ["declined"]
    assert "not all equal" in reason(report)


@on_ranks(2)
def test_equal_here_and_unequal_there_is_untouched_by_default(ranks):
    splits = [[1, 1], [1, 3]][dist.get_rank()]
    report = explained(exchange, torch.randn(sum(splits), 3), splits)
    assert report.graphs[0].after.code == report.graphs[0].before.code


@on_ranks(2)
def test_under_inductor_the_op_keeps_its_wait_and_a_dynamic_size(ranks):
    function, before = (
        torch.compile(exchange, backend=fusewright.backend(equal_splits=True), dynamic=True),
        graph_count(),
    )
    _, (code,) = run_and_get_code(function, torch.randn(4, 3))
    assert code.index("= torch.ops.fusewright.all_to_all") < code.index(
        "torch.ops._c10d_functional.wait_tensor.default("
    )
    for rows in (4, 6, 300):
        assert splits_of(function, torch.randn(rows, 3)) == [EMPTY]
    assert graph_count() <= before + 2  # reading the code resets Dynamo


@on_ranks(2, 4)
def test_the_op_and_its_gradient(ranks):
    x, weights = torch.randn(3, 2 * ranks).t().requires_grad_(), torch.randn(2 * ranks, 3)
    for function in (ops.all_to_all, compiled(lambda x: ops.all_to_all(x), fullgraph=True, dynamic=True)):
        with splits_seen() as splits:
            result = function(x)
            (gradient,) = torch.autograd.grad(result, x, weights)
        assert splits == [EMPTY] * 2
        assert_same_bits((result, gradient), (exchange(x.detach()), exchange(weights)))
    with pytest.raises(ValueError, match=rf"\[3\] cannot be cut into {ranks} equal parts"):
        ops.all_to_all(torch.ones(3))


class Model(torch.nn.Module):
    def forward(self, x):
        return self.swap(x * 2) / 2

    def swap(self, x):
        return exchange(x)


@on_ranks(2)
@pytest.mark.parametrize("target", ["name", "function", "method", "bound method"])
def test_keep_eager_holds_within_its_scope_only(ranks, target):
    model, x = Model(), torch.randn(2, 3)
    target = {"name": "all_to_all_single", "function": exchange, "method": Model.swap, "bound method": model.swap}[
        target
    ]
    function, counts = compiled(model), []
    for _ in range(2):
        with fusewright.keep_eager(target):
            with fusewright.keep_eager(target):
                assert splits_of(function, x) == [EMPTY]
            assert splits_of(function, x) == [EMPTY]
        assert splits_of(function, x) == [TRACED]
        counts.append(graph_count())
    assert counts[0] == counts[1]


@on_ranks(2)
def test_keep_eager_does_not_reuse_a_graph_that_holds_the_collective(ranks):
    function, x = compiled(Model()), torch.randn(2, 3)
    assert splits_of(function, x) == [TRACED]
    with fusewright.keep_eager("all_to_all_single"):
        assert splits_of(function, x) == [EMPTY]


@on_ranks(2)
def test_with_no_arguments_keep_eager_follows_the_table(ranks):
    with fusewright.keep_eager():
        assert splits_of(compiled(Model()), torch.randn(2, 3)) == [TRACED]
    with mock.patch.dict(fusewright.keep_eager.by_backend, gloo=["all_to_all_single"]), fusewright.keep_eager():
        assert splits_of(compiled(Model()), torch.randn(2, 3)) == [EMPTY]


@on_ranks(2)
@pytest.mark.parametrize("by_name", [True, False])
def test_fullgraph_names_the_alternative_and_the_mark_is_undone(ranks, by_name):
    function = compiled(Model(), fullgraph=True)
    with (
        pytest.raises(torch._dynamo.exc.Unsupported, match="equal_splits=True"),
        fusewright.keep_eager("all_to_all_single" if by_name else Model.swap),
    ):
        function(torch.randn(2, 3))
    assert splits_of(function, torch.randn(2, 3)) == [TRACED]


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"unknown collective 'alltoall'; choose from .*all_to_all_single"):
        fusewright.keep_eager("alltoall")
    with pytest.raises(TypeError, match="a Python function or method"):
        fusewright.keep_eager(Model())
    with pytest.raises(RuntimeError, match="init_process_group"), fusewright.keep_eager():
        pass
    with pytest.raises(ValueError, match="equal_splits must be True or False"):
        fusewright.backend(equal_splits="yes")


def test_a_tangent_is_an_error_and_not_zero():
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(lambda x: torch.ops.fusewright.all_to_all(x, 2, "0"), (torch.ones(2),), (torch.ones(2),))
