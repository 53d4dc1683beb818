"""Rotary embeddings on Q and K, with and without the norm before them, as real models spell them."""

import torch
from diffusers.models.embeddings import apply_rotary_emb
from diffusers.models.transformers.transformer_minimax_h3 import _apply_rotary_emb as apply_minimax_rope
from diffusers.models.transformers.transformer_qwenimage import apply_rotary_emb_qwen
from torch import Tensor, nn
from transformers.models.llama import modeling_llama
from transformers.models.qwen3 import modeling_qwen3

from benchmarks.options import Options
from benchmarks.workloads import Inputs, Workload, liger
from benchmarks.workloads.tensors import (
    DTYPE,
    HEAD_SIZE,
    MINIMAX_ROTARY_DIM,
    build,
    half_tables,
    interleaved_tables,
    randn,
    rotations,
)

EPS = 1e-6
Pair = tuple[Tensor, Tensor]


class QueryKey:
    """The sizes of Q and K, which a projection leaves in BSHD order."""

    def __init__(self, options: Options, tokens: int, query_heads: int, key_heads: int, batch: int = 1) -> None:
        self.options, self.batch, self.tokens = options, batch, options.tokens(tokens)
        self.heads = options.heads(query_heads), options.heads(key_heads)

    def __str__(self) -> str:
        return f"{self.batch * self.tokens}, {self.heads[0]}+{self.heads[1]}"

    def draw(self) -> Inputs:
        return tuple(randn(self.options, self.batch, self.tokens, heads, HEAD_SIZE) for heads in self.heads)

    def draw_with_llm_tables(self) -> Inputs:
        return *self.draw(), *half_tables(self.options, self.batch, self.tokens, HEAD_SIZE, dtype=DTYPE)

    def norms(self, norm: type[nn.Module]) -> list[nn.Module]:
        return [build(self.options, lambda: norm(HEAD_SIZE, eps=EPS)) for _ in self.heads]


def llama(options: Options, batch: int, tokens: int) -> Workload:
    qk = QueryKey(options, tokens, 32, 8, batch)

    def chain(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Pair:
        return modeling_llama.apply_rotary_pos_emb(query.transpose(1, 2), key.transpose(1, 2), cos, sin)

    return Workload(str(qk), chain, qk.draw_with_llm_tables, liger.rival(options, liger.rope))


def qwen3(options: Options, batch: int, tokens: int) -> Workload:
    qk = QueryKey(options, tokens, 32, 8, batch)
    norm_q, norm_k = qk.norms(modeling_qwen3.Qwen3RMSNorm)

    def chain(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Pair:
        return modeling_qwen3.apply_rotary_pos_emb(norm_q(query).transpose(1, 2), norm_k(key).transpose(1, 2), cos, sin)

    def with_liger(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Pair:
        return liger.rope(liger.rms_norm(query, norm_q.weight, EPS), liger.rms_norm(key, norm_k.weight, EPS), cos, sin)

    return Workload(str(qk), chain, qk.draw_with_llm_tables, liger.rival(options, with_liger))


def minimax(options: Options, normed: bool) -> Workload:
    qk = QueryKey(options, 8192, 56, 56)
    norm_q, norm_k = qk.norms(nn.RMSNorm if normed else nn.Identity)

    def chain(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Pair:
        return apply_minimax_rope(norm_q(query), cos, sin), apply_minimax_rope(norm_k(key), cos, sin)

    def with_liger(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Pair:
        if normed:
            query, key = liger.rms_norm(query, norm_q.weight, EPS), liger.rms_norm(key, norm_k.weight, EPS)
        query, key = liger.rope(query, key, cos, sin)
        return query.transpose(1, 2), key.transpose(1, 2)

    def inputs() -> Inputs:
        return *qk.draw(), *half_tables(options, qk.tokens, MINIMAX_ROTARY_DIM)

    return Workload(str(qk), chain, inputs, liger.rival(options, with_liger))


def flux(options: Options) -> Workload:
    qk = QueryKey(options, 4608, 24, 24)
    norm_q, norm_k = qk.norms(nn.RMSNorm)

    def chain(query: Tensor, key: Tensor, tables: Pair) -> Pair:
        query, key = norm_q(query), norm_k(key)
        return apply_rotary_emb(query, tables, sequence_dim=1), apply_rotary_emb(key, tables, sequence_dim=1)

    return Workload(str(qk), chain, lambda: (*qk.draw(), interleaved_tables(options, qk.tokens, HEAD_SIZE)))


def wan(options: Options) -> Workload:
    qk = QueryKey(options, 32760, 12, 12)

    # diffusers defines this inside WanAttnProcessor.__call__, where it cannot be imported from.
    def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
        cos, sin = cos[..., 0::2], sin[..., 1::2]
        out = torch.empty_like(x)
        out[..., 0::2] = even * cos - odd * sin
        out[..., 1::2] = even * sin + odd * cos
        return out.type_as(x)

    def chain(query: Tensor, key: Tensor, tables: Pair) -> Pair:
        return rotate(query, *tables), rotate(key, *tables)

    return Workload(str(qk), chain, lambda: (*qk.draw(), interleaved_tables(options, 1, qk.tokens, 1, HEAD_SIZE)))


def qwen_image(options: Options, tokens: int = 4096) -> Workload:
    qk = QueryKey(options, tokens, 24, 24)

    def chain(query: Tensor, key: Tensor, turns: Tensor) -> Pair:
        return apply_rotary_emb_qwen(query, turns, use_real=False), apply_rotary_emb_qwen(key, turns, use_real=False)

    def inputs() -> Inputs:
        return *qk.draw(), rotations(options, qk.tokens, HEAD_SIZE // 2)

    return Workload(str(qk), chain, inputs, liger.rival(options, liger.complex_rope))
