"""Unmodified diffusers and transformers blocks, with the inputs that their parent models pass them."""

from functools import partial

import torch
from diffusers.models.transformers.transformer_flux import FluxTransformerBlock
from diffusers.models.transformers.transformer_minimax_h3 import MiniMaxH3TransformerBlock
from diffusers.models.transformers.transformer_qwenimage import QwenImageTransformerBlock
from diffusers.models.transformers.transformer_wan import WanTransformer3DModel, WanTransformerBlock
from transformers.models.qwen3.modeling_qwen3 import Qwen3Config, Qwen3DecoderLayer

from benchmarks.options import Options
from benchmarks.workloads import Builder, Contender, Inputs, Workload
from benchmarks.workloads.hand_called import with_fused_ops
from benchmarks.workloads.tensors import (
    DTYPE,
    HEAD_SIZE,
    MINIMAX_ROTARY_DIM,
    build,
    half_tables,
    interleaved_tables,
    modality_indices,
    randn,
    rotations,
)


def minimax_h3(options: Options) -> Workload:
    tokens, heads = options.tokens(4096), options.heads(56)
    width, ffn_width, time_width = options.width(5376), options.width(14336), options.width(2688)
    block = build(
        options, lambda: MiniMaxH3TransformerBlock(width, heads, HEAD_SIZE, ffn_width, time_width, 1e-5, 1e-5)
    )

    def inputs() -> Inputs:
        time = randn(options, 1, time_width, dtype=torch.float32)
        tables = half_tables(options, tokens, MINIMAX_ROTARY_DIM)
        return randn(options, 1, tokens, width), time, modality_indices(options, tokens), tables

    return Workload(str(tokens), block, inputs, {"hand": Contender(with_fused_ops(block))})


def flux(options: Options) -> Workload:
    image, text, heads = options.tokens(4096), options.tokens(512), options.heads(24)
    width = heads * HEAD_SIZE
    block = build(options, lambda: FluxTransformerBlock(width, heads, HEAD_SIZE))

    def inputs() -> Inputs:
        streams = randn(options, 1, image, width), randn(options, 1, text, width)
        return *streams, randn(options, 1, width), interleaved_tables(options, text + image, HEAD_SIZE)

    return Workload(f"{image} + {text}", block, inputs)


def wan(options: Options) -> Workload:
    video, text, heads = options.tokens(8190), options.tokens(512), options.heads(12)
    width = heads * HEAD_SIZE
    block = build(
        options,
        lambda: WanTransformerBlock(width, options.width(8960), heads, cross_attn_norm=True),
        keep_fp32=WanTransformer3DModel._keep_in_fp32_modules,
    )

    def inputs() -> Inputs:
        streams = randn(options, 1, video, width), randn(options, 1, text, width)
        return *streams, randn(options, 1, 6, width), interleaved_tables(options, 1, video, 1, HEAD_SIZE)

    return Workload(f"{video}, {text} text", block, inputs)


def qwen_image(options: Options) -> Workload:
    image, text, heads = options.tokens(4096), options.tokens(256), options.heads(24)
    width = heads * HEAD_SIZE
    block = build(options, lambda: QwenImageTransformerBlock(width, heads, HEAD_SIZE))

    def inputs() -> Inputs:
        streams = randn(options, 1, image, width), randn(options, 1, text, width)
        turns = rotations(options, image, HEAD_SIZE // 2), rotations(options, text, HEAD_SIZE // 2)
        text_mask = None  # one prompt needs no padding
        return *streams, text_mask, randn(options, 1, width), turns

    return Workload(f"{image} + {text}", block, inputs)


def qwen3(options: Options, width: int, ffn_width: int, heads: int, batch: int, tokens: int) -> Workload:
    tokens, width = options.tokens(tokens), options.width(width)
    config = Qwen3Config(
        hidden_size=width,
        intermediate_size=options.width(ffn_width),
        num_attention_heads=options.heads(heads),
        num_key_value_heads=options.heads(8),
        head_dim=HEAD_SIZE,
        attn_implementation="sdpa",
    )
    block = build(options, lambda: Qwen3DecoderLayer(config, layer_idx=0))

    def inputs() -> Inputs:
        mask, positions, kv_cache, use_cache = None, None, None, False
        tables = half_tables(options, 1, tokens, HEAD_SIZE, dtype=DTYPE)
        return randn(options, batch, tokens, width), mask, positions, kv_cache, use_cache, tables

    return Workload(f"{batch} × {tokens}", block, inputs)


qwen3_8b = partial(qwen3, width=4096, ffn_width=12288, heads=32)
qwen3_600m = partial(qwen3, width=1024, ffn_width=3072, heads=16)

BLOCKS: dict[str, Builder] = {
    "minimax-h3": minimax_h3,
    "flux": flux,
    "wan": wan,
    "qwen-image": qwen_image,
    "qwen3-8b-prefill": partial(qwen3_8b, batch=2, tokens=2048),
    "qwen3-0.6b-prefill": partial(qwen3_600m, batch=8, tokens=1024),
    "qwen3-8b-decode": partial(qwen3_8b, batch=16, tokens=1),
    "qwen3-0.6b-decode": partial(qwen3_600m, batch=16, tokens=1),
}
