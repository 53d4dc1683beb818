"""The sweep's architectures from transformers."""

from functools import partial
from typing import Any

import torch

from tests.sweep.registry import register
from tests.zoo import (
    _GATED,
    _MHA,
    _MOE,
    _PLAIN,
    BATCH,
    COLS,
    FFN,
    FRAMES,
    HEAD_DIM,
    HEADS,
    TOKENS,
    VOCAB,
    WIDTH,
    Sites,
    _hf_model,
    _randn,
    _rope,
    _text_model,
)

_entry = partial(register, "transformers")

_ONE_LAYER = {"hidden_size": WIDTH, "intermediate_size": FFN, "num_hidden_layers": 1, "num_attention_heads": HEADS}
_BATCHED_EXPERTS = {"experts_implementation": "batched_mm"}  # a loop over the chosen experts would break the graph


def _text(name: str, model_class: str, sites: Sites, note: str, miss: str = "", **options: Any) -> None:
    """Register a text model. An option set to ``...`` is left out of the config."""
    _entry(name, sites, note, miss=miss)(partial(_text_model, model_class, options))


_text("cohere", "CohereModel", _GATED, "interleaved in float32, after a per-head LayerNorm", use_qk_norm=True)
_text("olmo2", "Olmo2Model", _GATED, "float32 tables, result cast down; q and k normed across heads")
_text("ernie4_5", "Ernie4_5Model", _GATED, "interleaved; x and its rotation are cast up separately")
_text("nanochat", "NanoChatModel", _PLAIN, "rotate-half with the opposite sign, ahead of the norm")
_text("bitnet", "BitNetModel", _GATED, "squared ReLU as the activation; the product feeds a norm")
_text(
    "modernbert", "ModernBertModel", _GATED, "rotates views of a packed qkv; packed erf GeGLU",
    cls_token_id=1, sep_token_id=2, **_MHA,
)
_text("persimmon", "PersimmonModel", _PLAIN, "partial rotate-half after a LayerNorm; squared ReLU is not a GLU", **_MHA)
_text(
    "roformer", "RoFormerModel", Sites(rope=3), "v is rotated too; tables doubled by stack; stack and reshape_as",
    embedding_size=WIDTH, rotary_value=True, **_MHA,
)
_text(
    "codegen", "CodeGenModel", _PLAIN, "partial interleaved on a qkv packed in four shards",
    hidden_size=4 * HEAD_DIM, num_attention_heads=4, rotary_dim=16, n_inner=FFN, intermediate_size=..., **_MHA,
)
_text(
    "t5", "T5EncoderModel", Sites(glu=1), "GeGLU with the tanh GELU written out by hand",
    feed_forward_proj="gated-gelu", d_ff=FFN, intermediate_size=..., num_key_value_heads=...,
)
_text(
    "qwen2_5_vl_text", "Qwen2_5_VLTextModel", _GATED, "tables pieced together from three position axes",
    rope_parameters=_rope(mrope_section=[4, 6, 6]),
)
_text(
    "lfm2", "Lfm2Model", Sites(rope=2, glu=2), "the convolution's two products have no activation, so are not GLUs",
    num_hidden_layers=2, layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False,
)
_text(
    "llama4", "Llama4TextModel", Sites(rope=2, glu=2), "complex product ahead of the norm; packed GLU between bmms",
    intermediate_size_mlp=FFN, **_MOE,
)
_text(
    "qwen2_moe", "Qwen2MoeModel", Sites(rope=2, glu=2, gate=1), "one sigmoid per token gates the shared expert",
    num_experts=4, num_experts_per_tok=2, moe_intermediate_size=40, shared_expert_intermediate_size=FFN,
    **_BATCHED_EXPERTS,
)
_text(
    "privacy_filter", "OpenAIPrivacyFilterModel", _GATED, "four products, stacked in pairs; clamped SwiGLU on halves",
    swiglu_limit=1.0, max_position_embeddings=..., **_MOE, **_BATCHED_EXPERTS,
)
_text(
    "gemma3n", "Gemma3nTextModel", Sites(rope=2, glu=2, gate=1),
    "GeGLU on a thresholded gate, and on an embedding; a per-token gate whose residual is added in place",
    layer_types=["full_attention"], activation_sparsity_pattern=[0.5], num_kv_shared_layers=0, laurel_rank=8,
    vocab_size_per_layer_input=VOCAB, hidden_size_per_layer_input=16,
)


@_entry(
    "deepseek_v4", Sites(rope=3, glu=2, gate=2),
    "the head's last channels rotate, and back after attention; clamped SwiGLU; gate and branch both broadcast",
)
def _deepseek_v4(dtype):
    options = {
        "layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"], "partial_rotary_factor": 0.5,
        "q_lora_rank": 24, "o_groups": HEADS, "o_lora_rank": 16, "n_routed_experts": 4, "num_experts_per_tok": 2,
        "moe_intermediate_size": FFN, "intermediate_size": ..., "swiglu_limit": 1.0, "hc_sinkhorn_iters": 2,
    }
    model, inputs = _text_model("DeepseekV4Model", options | _BATCHED_EXPERTS, dtype)
    # In transformers 5.17 a norm pinned to float32 hands float32 to a bfloat16 projection, which raises.
    model._keep_in_fp32_modules_strict = [name for name in model._keep_in_fp32_modules_strict if "norm" not in name]
    return model, inputs


@_entry("clvp", Sites(rope=3, glu=1), "q, k and v partly rotated, tables gathered by position; packed up|gate GeGLU")
def _clvp(dtype):
    # The rotated width is at least 32, so a partial rotation needs a wider head.
    model = _hf_model(
        "ClvpEncoder", hidden_size=WIDTH, intermediate_size=FFN, num_hidden_layers=1, num_attention_heads=2,
        vocab_size=VOCAB, bos_token_id=1, projection_dim=16,
    )
    return model, {"input_ids": torch.randint(3, VOCAB, (BATCH, TOKENS))}


@_entry("vjepa2", Sites(rope=6), "three interleaved rotations and a remainder per head; a pair's two angles differ")
def _vjepa2(dtype):
    model = _hf_model(
        "VJEPA2Model", hidden_size=WIDTH, num_hidden_layers=1, num_attention_heads=HEADS, mlp_ratio=1, patch_size=2,
        crop_size=COLS, frames_per_clip=FRAMES, tubelet_size=1, pred_hidden_size=24, pred_num_hidden_layers=0,
    )
    return model, {"pixel_values_videos": _randn(dtype, BATCH, FRAMES, 3, COLS, COLS), "skip_predictor": True}


@_entry("gemma4_vision", Sites(rope=4, glu=1), "head and tables split in two, each part a rotate-half")
def _gemma4_vision(dtype):
    # The encoder alone: the full model ends by dropping padded tokens, which breaks the graph.
    model = _hf_model("Gemma4VisionModel", **_ONE_LAYER, num_key_value_heads=1, head_dim=HEAD_DIM).encoder
    return model, {
        "inputs_embeds": _randn(dtype, BATCH, TOKENS, WIDTH),
        "attention_mask": None,
        "pixel_position_ids": torch.randint(0, 9, (BATCH, TOKENS, 2)),
    }


@_entry("pe_audio", _GATED, "2x2 rotation matrices: a broadcast product, then a sum", graphs=2, graph_breaks=1)
def _pe_audio(dtype):
    codec = {"encoder_hidden_size": 4, "downsampling_ratios": [2], "codebook_dim": 8, "n_codebooks": 1}
    model = _hf_model("PeAudioEncoder", **_ONE_LAYER, head_dim=HEAD_DIM, dac_config=codec)
    return model, {"input_values": _randn(dtype, BATCH, 1, 2 * TOKENS)}


@_entry("conformer", Sites(rope=1, glu=1), "rotates ahead of the projections, sequence first; nn.GLU on channels")
def _conformer(dtype):
    model = _hf_model(
        "Wav2Vec2ConformerModel", **_ONE_LAYER, position_embeddings_type="rotary", conv_dim=[8], conv_kernel=[2],
        conv_stride=[2], conv_depthwise_kernel_size=3, num_conv_pos_embeddings=4,
    )
    return model, {"input_values": _randn(dtype, BATCH, 2 * TOKENS)}
