"""The public op, on the kernel and on its reference."""

import pytest
import torch
import torch.nn.functional as F

from fusewright import ops
from tests.passes.attention.common import filled, operands
from tests.passes.common import each
from tests.support import DEVICE, assert_matches, randn

attention = torch.ops.fusewright.attention


def exact(query, key, value, mask=None, scale=None):
    doubles = (x.double() for x in (query, key, value))
    return F.scaled_dot_product_attention(*doubles, mask, scale=scale, enable_gqa=True).to(query.dtype)


SIZES = {
    **{f"heads of {width}": {"width": width, "batch": 1} for width in (6, 64, 80, 96, 256)},
    **{f"{tokens} tokens": {"tokens": tokens} for tokens in (2, 5, 8)},
    "a cache of 1": {"length": 1},
    "more blocks than one scan": {"length": 9000, "batch": 1, "key_heads": 1},
    "no tokens": {"tokens": 0},
}


@pytest.mark.parametrize("provider", ["triton", "reference"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@each("sizes", SIZES)
def test_sizes(sizes, dtype, provider):
    query, key, value = operands(**sizes, dtype=dtype)
    mask = filled(key.shape[2] * 2 // 3, query.shape[2], key.shape[2])
    assert_matches(attention(query, key, value, mask, provider=provider), exact(query, key, value, mask))


def test_a_scale_and_a_soft_cap():
    query, key, value = operands(group=1)
    expected = ((query @ key.mT * 0.7 / 2).tanh() * 2).softmax(-1) @ value
    assert_matches(attention(query, key, value, None, 0.7, 2.0, provider="triton"), expected)


def test_a_batch_may_share_its_cache():
    query, key, value = operands(group=1)
    assert_matches(attention(query, key[:1], value[:1], provider="triton"), exact(query, key[:1], value[:1]))


@pytest.mark.parametrize("provider", ["triton", "reference"])
def test_an_empty_cache_gives_zeros(provider):
    assert not attention(*operands(length=0), provider=provider).any()


def test_the_gradient():
    inputs = [x.clone().requires_grad_() for x in operands(2)]
    grads = (torch.autograd.grad(fn(*inputs, filled(9, 2)).square().sum(), inputs) for fn in (ops.attention, exact))
    assert_matches(*grads)


@pytest.mark.gpu
def test_a_long_cache_past_32_bit_offsets():
    """Each sample's cache is a view that starts 2**30 elements after the last."""
    length, step = 131072, 2**30
    memory = torch.empty(2 * step + 2 * length * 128, dtype=torch.bfloat16, device=DEVICE)
    key, value = (memory.as_strided((3, 1, length, 128), (step, 0, 256, 1), start).normal_() for start in (0, 128))
    query, mask = randn(3, 4, 1, 128, dtype=torch.bfloat16) * 3, filled(length - 9, 1, length)
    assert_matches(ops.attention(query, key, value, mask), exact(query, key, value, mask))


BAD = {
    "query": lambda q, k, v: (q.long(), k, v),
    "query must be ...., tokens": lambda q, k, v: (q[0, 0, 0], k, v),
    "key must be torch.float32": lambda q, k, v: (q, k.half(), v),
    "key has shape": lambda q, k, v: (q[:, :5], k, v),
    "key has shape .2, 2, 40, 8": lambda q, k, v: (q, k[..., :8], v),
    "value has shape": lambda q, k, v: (q, k, v[:, :, :9]),
    "value must be .* 4 axes": lambda q, k, v: (q, k, v[0]),
    "mask has shape": lambda q, k, v: (q, k, v, filled(3, 2)),
    "mask must be boolean": lambda q, k, v: (q, k, v, filled(3).long()),
    "soft_cap": lambda q, k, v: (q, k, v, None, None, 0.0),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_operand_is_named(message):
    with pytest.raises(ValueError, match=message):
        ops.attention(*BAD[message](*operands()))
