"""The two distributed examples' models."""

import contextlib

import pytest
import torch

import fusewright
from examples import moe_tail, ulysses
from tests.collectives.common import graph_count, outcomes, splits_seen
from tests.collectives.world import on_ranks
from tests.support import ALWAYS, assert_matches, executed_ops


@on_ranks(2, 4)
def test_the_moe_tail(ranks):
    model = moe_tail.MoeTail().requires_grad_(False)
    report = fusewright.explain(model, **ALWAYS)(*moe_tail.inputs(1))
    assert outcomes(report, "dual_all_reduce") == ["fused"]
    assert_matches(report.output, model(*moe_tail.inputs(1)))

    compiled, before = torch.compile(model, backend=fusewright.backend(**ALWAYS), dynamic=True), graph_count()
    for tokens in (5, 17, 300):
        assert_matches(compiled(*moe_tail.inputs(tokens)), model(*moe_tail.inputs(tokens)))
    with executed_ops() as executed:
        compiled(*moe_tail.inputs(9))
    assert executed["dual_all_reduce"] == 1
    assert graph_count() == before + 1


def gated_norms(report):
    """The `gate_index` of each gate that was fused with the norm after it."""
    op = torch.ops.fusewright.residual_adaln.default
    position = [argument.name for argument in op._schema.arguments].index("gate_index")
    calls = [node for pair in report.graphs for node in pair.after.graph.find_nodes(op="call_function", target=op)]
    return [node.args[position] for node in calls]


@on_ranks(2, 4)
@pytest.mark.parametrize("route", ["equal_splits", "keep_eager"])
def test_the_ulysses_block(ranks, route):
    model, in_graph = ulysses.Block().requires_grad_(False), route == "equal_splits"
    settings = ALWAYS | {"equal_splits": in_graph}
    with contextlib.nullcontext() if in_graph else fusewright.keep_eager("all_to_all_single"):
        report = fusewright.explain(model, **settings)(*ulysses.inputs(7))
        compiled = torch.compile(model, backend=fusewright.backend(**settings), dynamic=True, fullgraph=in_graph)
        for tokens in (5, 17):
            assert_matches(compiled(*ulysses.inputs(tokens)), model(*ulysses.inputs(tokens)))
        with splits_seen() as splits:
            compiled(*ulysses.inputs(9))

    assert splits == [[[], []]] * 2
    assert_matches(report.output, model(*ulysses.inputs(7)))
    assert outcomes(report, "all_to_all") == ["fused"] * 2 * in_graph
    assert outcomes(report, "residual_gate") == ["fused"] * 2
    assert (len(report.graphs) == 1) == in_graph
    (gate_index,) = gated_norms(report)
    assert (gate_index is not None) == in_graph  # otherwise the gather came before the break
