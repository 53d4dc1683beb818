"""The two distributed examples' models."""

import contextlib

import pytest
import torch

import fusewright
from examples import moe_tail, ulysses
from tests.distributed.common import graph_count, outcomes, splits_seen
from tests.distributed.world import on_ranks
from tests.support import ALWAYS, assert_matches, executed_ops


@on_ranks(2, 4)
@pytest.mark.slow
def test_the_moe_layer(ranks):
    model = moe_tail.MoeLayer().requires_grad_(False)
    report = fusewright.explain(model, **ALWAYS)(*moe_tail.inputs(1))
    assert outcomes(report, "all_reduce") == outcomes(report, "dual_all_reduce") == ["fused"]
    assert "rsqrt" not in report.graphs[0].after.code
    assert_matches(report.output, model(*moe_tail.inputs(1)))

    compiled, before = torch.compile(model, backend=fusewright.backend(**ALWAYS), dynamic=True), graph_count()
    for tokens in (5, 17, 300):
        assert_matches(compiled(*moe_tail.inputs(tokens)), model(*moe_tail.inputs(tokens)))
    with executed_ops() as executed:
        compiled(*moe_tail.inputs(9))
    assert executed["all_reduce"] == 2
    assert graph_count() == before + 1


def gated_norms(report):
    """The `gate_index` of each gate that was fused with the norm after it."""
    op = torch.ops.fusewright.residual_adaln.default
    position = [argument.name for argument in op._schema.arguments].index("gate_index")
    calls = [node for pair in report.graphs for node in pair.after.graph.find_nodes(op="call_function", target=op)]
    return [node.args[position] for node in calls]


ROUTES = {"equal_splits": contextlib.nullcontext, "keep_eager": lambda: fusewright.keep_eager("all_to_all_single")}


@pytest.mark.slow
@on_ranks(2, 4)
@pytest.mark.parametrize("route", ROUTES)
def test_the_ulysses_block_equals_eager_and_sends_empty_splits(ranks, route):
    model, in_graph = ulysses.Block().requires_grad_(False), route == "equal_splits"
    compiled = torch.compile(model, backend=fusewright.backend(**ALWAYS, equal_splits=in_graph), fullgraph=in_graph)
    counts = []
    with ROUTES[route]():
        for tokens in (7, 5, 17):  # static, then dynamic, then that graph again
            assert_matches(compiled(*ulysses.inputs(tokens)), model(*ulysses.inputs(tokens)))
            counts.append(graph_count())
            with splits_seen() as splits:
                compiled(*ulysses.inputs(tokens))
            assert splits == [[[], []]] * 2
    assert counts[0] < counts[1] == counts[2]


@on_ranks(2)
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.slow
def test_the_ulysses_gate_fuses_with_the_norm_after_it(ranks, route):
    model, in_graph = ulysses.Block().requires_grad_(False), route == "equal_splits"
    with ROUTES[route]():
        report = fusewright.explain(model, **ALWAYS, equal_splits=in_graph)(*ulysses.inputs(7))

    assert_matches(report.output, model(*ulysses.inputs(7)))
    assert outcomes(report, "all_to_all") == ["fused"] * 2 * in_graph
    assert outcomes(report, "residual_gate") == ["fused"] * 2
    assert (len(report.graphs) == 1) == in_graph
    (gate_index,) = gated_norms(report)
    assert (gate_index is not None) == in_graph  # otherwise the gather came before the break
