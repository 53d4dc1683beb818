"""Tables that a model copies to the device for each rotation."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import fusewright
from tests.passes.common import each, rms_norm, rope
from tests.support import DEVICE, assert_matches, ops_in, randn

UPLOAD = torch.ops.prims.device_put.default


def uploads_in(graph):
    return len(graph.find_nodes(op="call_function", target=UPLOAD))


def two_layers(q, k, cos, sin):
    for _ in range(2):
        q, k = (rope(rms_norm(x), cos[None].to(x.device), sin[None].to(x.device)).to(x.dtype) for x in (q, k))
        q, k = q @ k[:, : q.shape[-1]], k @ q[:, : q.shape[-1]]
    return q, k


@torch.no_grad()
def test_each_table_is_copied_once_and_q_joins_k():
    heads = [torch.empty(24, 4096, 128, device="meta", dtype=torch.bfloat16) for _ in range(2)]

    def model(q, k):
        angles = torch.arange(4096 * 128.0, device="cpu").view(4096, 128)
        return two_layers(q, k, angles.cos(), angles.sin())

    report = fusewright.explain(model, target="sm_90")(*heads)

    before, after = report.graphs[0].before, report.graphs[0].after
    assert (uploads_in(before.graph), uploads_in(after.graph), ops_in(after.graph)) == (8, 2, ["qk_rope"] * 2)


@pytest.mark.gpu
@torch.no_grad()
def test_on_a_gpu():
    given = randn(4, 40, 32), randn(4, 40, 32), torch.randn(40, 32), torch.randn(40, 32)
    report = fusewright.explain(two_layers, policy="always")(*given)
    assert uploads_in(report.graphs[0].after.graph) == 2
    assert_matches(report.output, two_layers(*given))


@pytest.mark.gpu
@torch.no_grad()
def test_new_tables_are_seen_under_cuda_graphs():
    graphs = []
    options = {"triton.cudagraphs": True, "post_grad_custom_post_pass": graphs.append}
    compiled = torch.compile(two_layers, options=fusewright.FusionPass(policy="always").options() | options)
    for _ in range(4):
        given = randn(4, 40, 32), randn(4, 40, 32), torch.randn(40, 32), torch.randn(40, 32)
        assert_matches(compiled(*given), two_layers(*given))
    assert uploads_in(graphs[0]) == 2


def rotated(x, table):
    return rope(x, table, table)


def moved(table):
    return UPLOAD(table, torch.device(DEVICE))


def twice(q, k, table):
    return rotated(q, moved(table)), rotated(k, moved(table))


def written_between(q, k, table):
    return rotated(q, moved(table * 1)), rotated(k, moved(table.add_(1) * 1))


def returned(q, k, table):
    return rotated(q, first := moved(table)), rotated(k, second := moved(table)), first, second


def as_large_as_the_result(q, k, table):
    return twice(q[0], k[0], table)


@each("fn", {fn.__name__: fn for fn in (twice, written_between, returned, as_large_as_the_result)})
@torch.no_grad()
def test_a_repeat_goes_only_if_it_is_a_table_and_nobody_could_tell(fn):
    q, k, table = randn(4, 9, 16), randn(4, 9, 16), torch.randn(9, 16)
    module = make_fx(fn, tracing_mode="fake")(q, k, table.clone())
    fusewright.FusionPass(policy="always")(module.graph)

    assert uploads_in(module.graph) == (1 if fn is twice else 2)
    assert "fusewright" in module.code
    assert_matches(module(q, k, table.clone()), fn(q, k, table.clone()))
