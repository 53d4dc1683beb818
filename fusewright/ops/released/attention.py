"""Attention for a few query tokens."""

from typing import Any

import torch
from torch import Tensor

from fusewright.ops.chains.chain import Chain
from fusewright.ops.definition.definition import Sample
from fusewright.ops.definition.fused_op import fused_op
from fusewright.ops.released.samples import randn
from fusewright.ops.stages.attention import Attention
from fusewright.ops.stages.store import Store

_KEY_HEADS, _CACHED = 8, 1 << 18


def _step(rows: int, heads: int = 32, width: int = 128) -> dict[str, Any]:
    """`rows` counts the key heads of a batch. The caches are half full, and as long as fits in a fixed memory."""
    batch = max(rows // _KEY_HEADS, 1)
    length = min(max(_CACHED // (batch * _KEY_HEADS), 64), 2048)
    key, value = (randn(batch, _KEY_HEADS, length, width) for _ in range(2))
    return {
        "query": randn(batch, heads, 1, width),
        "key": key,
        "value": value,
        "mask": torch.arange(length) < length // 2,
    }


@fused_op(Tensor, samples=[Sample(_step), Sample(lambda rows: _step(rows, width=64))])
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
) -> Chain:
    """`scaled_dot_product_attention` with `enable_gqa=True`, for a few query tokens against a cache.

    K and V are not read for a block of keys that the mask hides. With a `soft_cap`, the scaled scores pass through
    `soft_cap * tanh(score / soft_cap)` before the mask.
    """
    return Chain(Store(Attention(query, key, value, mask, scale, soft_cap)))
