"""What becomes of the GPU's back ends, on graphs of fake tensors."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusewright
from fusewright.kernels.targets import assuming, target_named
from fusewright.passes.graph.values import named_arguments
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


def outcome(back_end, mask, target="sm_90", batch=4, heads=(32, 8), tokens=2048, width=64, dtype=torch.bfloat16):
    def step(query, key, value, given):
        i = torch.arange(tokens)
        result = back_end(query, repeated(key, query), repeated(value, query), MASKS[mask](i[:, None], i, given))
        return result, torch.autograd.grad(result, [x for x in (query, key, value, given) if x.requires_grad], query)

    with FakeTensorMode():
        operands = [torch.empty(batch, n, tokens, width, dtype=dtype, requires_grad=True) for n in (*heads, heads[1])]
        given = torch.empty(batch, tokens, dtype=dtype if mask == "learnt" else torch.int64)
        module = make_fx(step)(*operands, given.requires_grad_(mask == "learnt"))
        wanted = [(x.shape, x.dtype) for x in torch.utils._pytree.tree_leaves(module(*operands, given))]
        with assuming(target_named(target)):
            (site,) = fusewright.FusionPass(only="attention")._run(module.graph, Phase.JOINT)
        with torch.no_grad():
            assert [(x.shape, x.dtype) for x in torch.utils._pytree.tree_leaves(module(*operands, given))] == wanted
    pair = [named_arguments(node) for node in module.graph.nodes if "scaled_dot_product" in str(node.target)]
    assert len(pair) == (0 if "flex" in (site.op or "") else 2)
    assert len({(own["is_causal"], own.get("attn_bias") is None, own["key"], own["value"]) for own in pair}) <= 1
    return site.reason or site.op


@pytest.mark.parametrize(
    ("back_end", "mask", "sizes", "expected"),
    [
        (cudnn, "causal", {}, "is_causal" + GROUPED),
        (efficient, "causal", {"target": "sm_80"}, "is_causal"),
        (flash, "causal", {}, "enable_gqa"),
        (flash, "causal", {"target": "gfx942"}, "its back end is not known to take grouped heads"),
        (cudnn, "padded", {}, "flex_attention" + GROUPED),
        (efficient, "window", {}, "flex_attention" + GROUPED),
        (cudnn, "padded", {"batch": 1, "heads": (14, 2)}, "flex_attention"),
        (cudnn, "padded", {"target": "sm_100"}, "enable_gqa"),
        (cudnn, "padded", {"tokens": 128}, "enable_gqa"),
        (cudnn, "packed", {"width": 256}, "is_causal with the mask" + GROUPED),
        (efficient, "padded", {"dtype": torch.float32}, "is_causal with the mask"),
        (lambda *x: cudnn(*x, dropout=0.1), "padded", {}, "enable_gqa"),
        (cudnn, "encoder", {"heads": (8, 8)}, "its mask may hide too little for skipping blocks to pay"),
        (efficient, "learnt", {"heads": (8, 8)}, "its mask needs a gradient"),
    ],
)
def test_the_default(back_end, mask, sizes, expected):
    assert outcome(back_end, mask, **sizes) == expected


def test_a_back_end_that_is_chosen_around_the_compilation_holds():
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        assert outcome(cudnn, "window") == "enable_gqa"
