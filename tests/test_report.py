import inspect

import torch

import fusewright
from tests.recognition.common import BLOCK_SITES, block, block_inputs, cat, fused_ops, rope, swiglu, tensors
from tests.support import DEVICE, rewritten


def line_of(function):
    return f"common.py:{inspect.getsourcelines(function)[1] + 1}"


def test_a_site_names_its_source_op_and_provider():
    report = rewritten(block, *block_inputs())
    provider = "triton" if DEVICE == "cuda" else "reference"

    assert report.counts == BLOCK_SITES
    assert fusewright.Site("rope", "fused", line_of(rope), None, "qk_rope", provider) in report.sites
    assert fusewright.Site("glu", "fused", line_of(swiglu), None, "glu", provider) in report.sites
    assert "fusewright" not in report.graphs[0].before.code
    assert "torch.ops.fusewright.qk_rope" in report.graphs[0].after.code


def test_the_table_folds_equal_sites():
    lines = [
        " ".join(line.split()) for line in str(rewritten(block, *block_inputs(), provider="reference")).split("\n")
    ]
    assert lines[0] == "fusewright: 7 fused, 0 kept, 0 declined in 1 graph"
    assert f"2× rope fused {line_of(rope)} qk_rope on reference" in lines


def test_a_near_miss_says_what_is_wrong():
    report = rewritten(lambda x, c, s: x * c + cat(-x[..., 2:], x[..., :2]) * s, *tensors((3, 5, 8), (5, 8), (5, 8)))
    assert [(s.family, s.outcome, s.reason) for s in report.sites] == [
        ("rope", "declined", "the halves are 2 and 6 wide")
    ]
    assert not report.counts
    assert not fused_ops(report)


def test_each_graph_is_reported():
    def broken(gate, up):
        hidden = swiglu(gate, up)
        torch._dynamo.graph_break()
        return swiglu(hidden, up)

    report = rewritten(broken, *tensors((3, 8), (3, 8)))
    assert (len(report.graphs), report.counts) == (2, {"glu": 2})


def test_a_warm_cache_does_not_empty_the_report():
    inputs, settings = tensors((3, 8), (3, 8)), {"policy": "always", "provider": "reference"}
    torch.compile(swiglu, backend=fusewright.backend(**settings))(*inputs)
    assert [fusewright.explain(swiglu, **settings)(*inputs).counts for _ in range(2)] == [{"glu": 1}] * 2
