"""The GPU's back ends on graphs of fake tensors, and what the passes make of them."""

import collections

import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

import fusewright
from fusewright.kernels.targets import assuming, target_named
from fusewright.passes.graph.values import named_arguments, op_of
from fusewright.passes.sites.family import Phase
from tests.passes.attention.common import repeated
from tests.passes.attention.long import GROUPED

aten = torch.ops.aten


def cudnn(query, key, value, mask, dropout=0.0):
    bias = torch.where(mask, 0.0, -65504.0).to(query.dtype)
    return aten._scaled_dot_product_cudnn_attention(query, key, value, bias, True, dropout)[0]


def efficient(query, key, value, mask):
    bias = mask if mask.is_floating_point() else torch.where(mask, 0.0, -torch.inf).to(query.dtype)
    bias = aten.constant_pad_nd(bias, [0, 8])[..., :-8].expand(*query.shape[:-1], -1)
    return aten._scaled_dot_product_efficient_attention(query, key, value, bias, True)[0]


def flash(query, key, value, mask):
    return aten._scaled_dot_product_flash_attention(query, key, value, 0.1, True)[0]


MASKS = {
    "causal": lambda i, j, given: j <= i,
    "padded": lambda i, j, given: (j <= i) & (given[:, None, None, :] > 0),
    "packed": lambda i, j, given: (j <= i) & (given[:, None, None, :] == given[:, None, :, None]),
    "window": lambda i, j, given: (i - j).abs() < 256,
    "encoder": lambda i, j, given: given[:, None, None, :] > 0,
    "learnt": lambda i, j, given: torch.where(j <= i, given[:, None, None, :], -torch.inf),
}


def outcome(back_end, mask, target="sm_90", batch=4, heads=(32, 8), tokens=2048, width=64, **options):
    """What the report says, once it is seen that nothing else of the old attention is left."""
    dtype, trains = options.get("dtype", torch.bfloat16), options.get("trains", True)

    def step(query, key, value, given):
        i = torch.arange(query.shape[2])
        result = back_end(query, repeated(key, query), repeated(value, query), MASKS[mask](i[:, None], i, given))
        trained = [x for x in (query, key, value, given) if x.requires_grad]
        return result, *(torch.autograd.grad(result, trained, query) if trains else ())

    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        if options.get("is_dynamic"):
            symbol = mode.shape_env.create_symbol(tokens, ConstantSource("tokens"), DimDynamic.DYNAMIC)
            tokens = mode.shape_env.create_symintnode(symbol, hint=tokens)
        operands = [torch.empty(batch, n, tokens, width, dtype=dtype, requires_grad=trains) for n in (*heads, heads[1])]
        given = torch.empty(batch, tokens, dtype=dtype if mask == "learnt" else torch.int64)
        module = make_fx(step)(*operands, given.requires_grad_(mask == "learnt"))
        wanted = [(x.shape, x.dtype) for x in module(*operands, given)]
        with assuming(target_named(target)):
            passes = fusewright.FusionPass(only="attention", policy=options.get("policy", "profitable"))
            (site,) = passes._run(module.graph, Phase.JOINT if trains else Phase.SPLIT)
        with torch.no_grad():
            assert [(x.shape, x.dtype) for x in module(*operands, given)] == wanted
    assert_only_what_is_needed(module.graph, site.op or "", trains)
    return site.reason or site.op


def assert_only_what_is_needed(graph, op, trains):
    """Inductor would keep a dead call, which is tagged as random."""
    ops = collections.Counter(map(op_of, graph.nodes))
    calls = [named_arguments(node) for node in graph.nodes if "scaled_dot_product" in str(node.target)]
    flex = [node for node in graph.nodes if "flex_attention" in str(node.meta.get("original_aten"))]
    assert (len(calls), len(flex)) == ((0, 1 + trains) if "flex" in op else (1 + trains, 0))
    assert len({(own["is_causal"], own.get("attn_bias") is None, own["key"], own["value"]) for own in calls}) <= 1
    if "enable_gqa" in op:
        assert not [node for node in graph.nodes if op_of(node) is aten.expand and node.meta["val"].ndim == 5]
    if op.removesuffix(GROUPED) == "is_causal":
        assert not ops[aten.where]
