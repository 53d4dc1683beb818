"""A MiniMax-H3 block as one would speed it up without a compiler: its norms and rotations swapped for fused ops."""

import copy

from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor, nn

from fusewright import ops


class FusedRMSNorm(nn.Module):
    def __init__(self, norm: nn.RMSNorm) -> None:
        super().__init__()
        self.weight, self.eps = norm.weight, norm.eps

    def forward(self, x: Tensor) -> Tensor:
        return ops.adaln(x, weight=self.weight, norm="rms", eps=self.eps)


def attend_with_fused_rope(attn: nn.Module, x: Tensor, tables: tuple[Tensor, Tensor], mask: Tensor | None) -> Tensor:
    query, key, value = (project(x).unflatten(-1, (attn.heads, -1)) for project in (attn.to_q, attn.to_k, attn.to_v))
    cos, sin = (table[None, :, None, :] for table in tables)
    query = ops.rope(attn.norm_q(query), cos, sin, rotary_dim=cos.shape[-1])
    key = ops.rope(attn.norm_k(key), cos, sin, rotary_dim=cos.shape[-1])
    return attn.to_out[0](dispatch_attention_fn(query, key, value, attn_mask=mask).flatten(2, 3))


def with_fused_ops(block: nn.Module) -> nn.Module:
    """A copy of the block that shares its weights."""
    block = copy.deepcopy(block, memo={id(parameter): parameter for parameter in block.parameters()})
    block.norm1, block.norm2 = FusedRMSNorm(block.norm1), FusedRMSNorm(block.norm2)
    block.attn.norm_q, block.attn.norm_k = FusedRMSNorm(block.attn.norm_q), FusedRMSNorm(block.attn.norm_k)
    block.attn.set_processor(attend_with_fused_rope)
    return block
