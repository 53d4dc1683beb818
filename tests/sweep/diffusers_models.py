"""The sweep's architectures from diffusers."""

from functools import partial

import torch

from tests.sweep.registry import register
from tests.zoo import (
    AXES,
    BATCH,
    CHANNELS,
    COLS,
    FFN,
    FRAMES,
    HEAD_DIM,
    HEADS,
    PATCHES,
    ROWS,
    TEXT_DIM,
    TEXT_TOKENS,
    TOKENS,
    WIDTH,
    Sites,
    _diffusers_model,
    _fraction,
    _inputs,
    _one_block,
    _positions,
    _randn,
    _text_mask,
)

_entry = partial(register, "diffusers")

_IMAGE = (CHANNELS, ROWS, COLS)
_VIDEO = (CHANNELS, FRAMES, ROWS, COLS)
_LAST_TEXT_STREAM = Sites(adaln=1, gate=2)  # what a final joint block computes for the text after attention


def _tables(tokens: int, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Cosines and sines with an angle of their own in every lane, so that reading the wrong one shows."""
    angles = 3 * torch.randn(tokens, width)
    return angles.cos(), angles.sin()


@_entry(
    "hunyuan_video", Sites(4, 0, 9, 10),
    "the first frame has its own modulation: norms and branches are cut by token, scaled, and joined again",
    miss="two gates are `residual + cat(g1 * a, g2 * b)`: two gates in one sum, and the op takes one",
)
def _hunyuan_video(dtype):
    model = _one_block(
        "HunyuanVideoTransformer3DModel", out_channels=CHANNELS, num_single_layers=1, num_refiner_layers=1,
        text_embed_dim=TEXT_DIM, pooled_projection_dim=16, rope_axes_dim=AXES, guidance_embeds=False,
        image_condition_type="token_replace",
    )
    return model, _inputs(
        dtype, *_VIDEO, encoder_attention_mask=_text_mask(), pooled_projections=_randn(dtype, BATCH, 16)
    )


@_entry("hunyuan_dit", Sites(3, 1, 1, 0), "cross-attention rotates q alone; a shift without a scale is not adaLN")
def _hunyuan_dit(dtype):
    model = _one_block(
        "HunyuanDiT2DModel", patch_size=2, sample_size=8, hidden_size=WIDTH, activation_fn="geglu",
        cross_attention_dim=TEXT_DIM, cross_attention_dim_t5=16, pooled_projection_dim=16, text_len=TEXT_TOKENS,
        text_len_t5=TEXT_TOKENS, use_style_cond_and_image_meta_size=False,
    )
    return model, _inputs(
        dtype, *_IMAGE, timestep=_fraction(dtype), image_rotary_emb=_tables(PATCHES, HEAD_DIM),
        encoder_hidden_states_t5=_randn(dtype, BATCH, TEXT_TOKENS, 16),
        text_embedding_mask=_text_mask(), text_embedding_mask_t5=_text_mask(),
    )


@_entry(
    "cogview4", Sites(2, 0, 5, 4), "halves by reshape and unbind, assigned into a token slice; chunk(12)",
    dead=_LAST_TEXT_STREAM,
)
def _cogview4(dtype):
    model = _one_block(
        "CogView4Transformer2DModel", out_channels=CHANNELS, text_embed_dim=TEXT_DIM, time_embed_dim=16,
        condition_dim=8, rope_axes_dim=(16, 16),
    )
    sizes = {name: _randn(dtype, BATCH, 2) for name in ("original_size", "target_size", "crop_coords")}
    return model, _inputs(dtype, *_IMAGE, **sizes)


@_entry("cosmos", Sites(2, 0, 4, 3), "a timestep per frame, so per-token modulation; gated cross-attention")
def _cosmos(dtype):
    model = _one_block(
        "CosmosTransformer3DModel", out_channels=CHANNELS, text_embed_dim=TEXT_DIM, adaln_lora_dim=8,
        max_size=(4, 8, 8), concat_padding_mask=False, extra_pos_embed_type=None,
    )
    return model, _inputs(dtype, *_VIDEO, timestep=_randn(dtype, BATCH, 1, FRAMES, 1, 1))


@_entry(
    "ltx2", Sites(8, 0, 10, 6),
    "addcmul_ into views of x * cos; two norms feed two modulations each; a per-head sigmoid is not a GLU",
)
def _ltx2(dtype):
    model = _one_block(
        "LTX2VideoTransformer3DModel", out_channels=CHANNELS, cross_attention_dim=WIDTH, caption_channels=TEXT_DIM,
        audio_in_channels=6, audio_out_channels=6, audio_num_attention_heads=HEADS, audio_attention_head_dim=16,
        audio_cross_attention_dim=HEADS * 16, rope_type="split", gated_attn=True,
    )
    return model, _inputs(
        dtype, FRAMES * ROWS * COLS, CHANNELS, num_frames=FRAMES, height=ROWS, width=COLS,
        audio_hidden_states=_randn(dtype, BATCH, TOKENS, 6), audio_num_frames=TOKENS,
        audio_encoder_hidden_states=_randn(dtype, BATCH, TEXT_TOKENS, TEXT_DIM),
    )


@_entry("flux2", Sites(4, 3, 6, 5), "(1 + scale) * norm; SwiGLU on slices of a projection shared with q, k and v")
def _flux2(dtype):
    model = _one_block(
        "Flux2Transformer2DModel", num_single_layers=1, joint_attention_dim=TEXT_DIM, timestep_guidance_channels=16,
        axes_dims_rope=AXES, guidance_embeds=False,
    )
    return model, _inputs(
        dtype, PATCHES, CHANNELS, timestep=_fraction(dtype),
        img_ids=_positions(PATCHES, 3), txt_ids=_positions(TEXT_TOKENS, 3),
    )


@_entry("allegro", Sites(6, 0, 3, 2), "head chunked in three, each a rotate-half with tables read by F.embedding")
def _allegro(dtype):
    piece = 12
    model = _one_block(
        "AllegroTransformer3DModel", attention_head_dim=3 * piece, cross_attention_dim=HEADS * 3 * piece,
        caption_channels=TEXT_DIM, sample_height=ROWS, sample_width=COLS, sample_frames=FRAMES,
    )
    tables = [_tables(9, piece) for _ in range(3)]
    positions = [torch.randint(0, 9, (1, FRAMES * PATCHES)) for _ in range(3)]
    return model, _inputs(dtype, *_VIDEO, image_rotary_emb=(tables, positions))


@_entry("stable_audio", Sites(2, 1), "partial halves by reshape and unbind, the whole head in float32; up|gate")
def _stable_audio(dtype):
    model = _one_block(
        "StableAudioDiTModel", out_channels=CHANNELS, num_key_value_attention_heads=1, cross_attention_dim=HEAD_DIM,
        time_proj_dim=16, global_states_input_dim=16, cross_attention_input_dim=TEXT_DIM,
    )
    return model, _inputs(
        dtype, CHANNELS, TOKENS, timestep=_fraction(dtype), global_hidden_states=_randn(dtype, BATCH, 1, 16),
        rotary_embedding=_tables(1 + TOKENS, HEAD_DIM // 2),
    )


@_entry("stable_audio3", Sites(4, 1, 2, 2), "differential attention rotates two q and two k; gate is sigmoid(1 - g)")
def _stable_audio3(dtype):
    model = _diffusers_model(
        "StableAudio3DiTModel", io_channels=CHANNELS, embed_dim=HEADS * 64, depth=1, num_heads=HEADS, ff_mult=1,
        cond_token_dim=TEXT_DIM, global_cond_dim=16, timestep_features_dim=16, num_memory_tokens=2,
    )
    return model, _inputs(
        dtype, CHANNELS, TOKENS, timestep=_fraction(dtype), global_hidden_states=_randn(dtype, BATCH, 16)
    )


@_entry("longcat_audio", Sites(4, 0, 3, 2), "rotate-half by chunk, in cross-attention too; GRN is not adaLN")
def _longcat_audio(dtype):
    model = _diffusers_model(
        "LongCatAudioDiTTransformer", dit_dim=WIDTH, dit_depth=1, dit_heads=HEADS, dit_text_dim=TEXT_DIM,
        latent_dim=CHANNELS,
    )
    return model, _inputs(dtype, TOKENS, CHANNELS, timestep=_fraction(dtype), encoder_attention_mask=_text_mask())


@_entry(
    "kandinsky5", Sites(4, 0, 6, 5), "2x2 matrices, summed and always rounded to bfloat16; a rank-5 last adaLN",
    tolerance=1e-3,  # Inductor drops the round trip through bfloat16 before any pass runs
)
def _kandinsky5(dtype):
    model = _diffusers_model(
        "Kandinsky5Transformer3DModel", in_text_dim=TEXT_DIM, in_text_dim2=16, time_dim=16, model_dim=WIDTH,
        ff_dim=FFN, num_text_blocks=1, num_visual_blocks=1, axes_dims=AXES,
    )
    return model, _inputs(
        dtype, FRAMES, ROWS, COLS, CHANNELS, pooled_projections=_randn(dtype, BATCH, 16),
        visual_rope_pos=[torch.arange(size) for size in (FRAMES, ROWS // 2, COLS // 2)],
        text_rope_pos=torch.arange(TEXT_TOKENS),
    )


@_entry("prx", Sites(2, 1, 3, 2), "2x2 matrices applied column by column, as in the original Flux")
def _prx(dtype):
    model = _diffusers_model(
        "PRXTransformer2DModel", in_channels=CHANNELS, context_in_dim=TEXT_DIM, hidden_size=WIDTH, num_heads=HEADS,
        depth=1, axes_dim=[16, 16],
    )
    return model, _inputs(dtype, *_IMAGE, timestep=_fraction(dtype))


@_entry("sana_video", Sites(2, 1, 3, 2), "strided writes after a ReLU, with the unrotated q and k still in use")
def _sana_video(dtype):
    model = _one_block(
        "SanaVideoTransformer3DModel", out_channels=CHANNELS, num_cross_attention_heads=HEADS,
        cross_attention_head_dim=HEAD_DIM, cross_attention_dim=WIDTH, caption_channels=TEXT_DIM, rope_max_seq_len=16,
    )
    return model, _inputs(dtype, *_VIDEO)


@_entry("helios", Sites(2, 0, 3, 2), "strided writes from one cos|sin table; the last norm reads a token slice")
def _helios(dtype):
    model = _one_block(
        "HeliosTransformer3DModel", out_channels=CHANNELS, text_dim=TEXT_DIM, freq_dim=16, ffn_dim=FFN, rope_dim=AXES
    )
    return model, _inputs(
        dtype, *_VIDEO, latents_history_short=_randn(dtype, BATCH, CHANNELS, 1, ROWS, COLS),
        indices_latents_history_short=torch.full((BATCH, 1), 5),
    )


@_entry("auraflow", Sites(0, 3, 6, 6), "float32 LayerNorm; the last modulation has no norm, so is not adaLN")
def _auraflow(dtype):
    model = _diffusers_model(
        "AuraFlowTransformer2DModel", sample_size=8, num_mmdit_layers=1, num_single_dit_layers=1,
        attention_head_dim=HEAD_DIM, num_attention_heads=HEADS, joint_attention_dim=TEXT_DIM,
        caption_projection_dim=WIDTH, pos_embed_max_size=16,
    )
    return model, _inputs(dtype, *_IMAGE, timestep=_fraction(dtype))


@_entry("ernie_image", Sites(2, 1, 3, 2), "sequence first; rotate-half on pair-doubled tables; gate product cast down")
def _ernie_image(dtype):
    model = _diffusers_model(
        "ErnieImageTransformer2DModel", hidden_size=WIDTH, num_attention_heads=HEADS, num_layers=1, patch_size=2,
        ffn_hidden_size=FFN, in_channels=CHANNELS, out_channels=CHANNELS, text_in_dim=TEXT_DIM, rope_axes_dim=AXES,
    )
    inputs = _inputs(dtype, *_IMAGE, text_lens=_text_mask().sum(dim=1))
    inputs["text_bth"] = inputs.pop("encoder_hidden_states")
    return model, inputs


@_entry("krea2", Sites(2, 6, 3, 2), "sigmoid gates on every attention output; adaLN on an RMSNorm with weight + 1")
def _krea2(dtype):
    model = _one_block(
        "Krea2Transformer2DModel", num_key_value_heads=1, intermediate_size=FFN, timestep_embed_dim=16,
        text_hidden_dim=TEXT_DIM, num_text_layers=3, text_num_attention_heads=2, text_num_key_value_heads=2,
        text_intermediate_size=40, num_layerwise_text_blocks=1, num_refiner_text_blocks=1, axes_dims_rope=AXES,
    )
    return model, _inputs(
        dtype, PATCHES, CHANNELS, timestep=_fraction(dtype), position_ids=_positions(TEXT_TOKENS + PATCHES, 3),
        encoder_hidden_states=_randn(dtype, BATCH, TEXT_TOKENS, 3, TEXT_DIM),
    )


@_entry(
    "ideogram4", Sites(2, 1, 3, 3),
    "scale-only norms; tanh gate on a normed branch; image + mask * text is a per-token gate", gated_norms=2,
)
def _ideogram4(dtype):
    model = _one_block(
        "Ideogram4Transformer2DModel", intermediate_size=FFN, adaln_dim=16, llm_features_dim=TEXT_DIM,
        rope_theta=100, mrope_section=(6, 5, 5),
    )
    text, image = 3, 2  # the model's codes for the two kinds of token
    indicator = torch.tensor([[text] * TEXT_TOKENS + [image] * PATCHES] * BATCH)
    tokens = TEXT_TOKENS + PATCHES
    return model, _inputs(
        dtype, tokens, CHANNELS, timestep=_fraction(dtype), indicator=indicator,
        encoder_hidden_states=_randn(dtype, BATCH, tokens, TEXT_DIM),
        position_ids=torch.randint(0, 9, (BATCH, tokens, 3)), segment_ids=torch.ones_like(indicator),
    )


@_entry(
    "easyanimate", Sites(2, 0, 5, 4), "affine float32 LayerNorms, one of them as the gated branch; two norms in a row",
    dead=_LAST_TEXT_STREAM, gated_norms=2,
)
def _easyanimate(dtype):
    model = _one_block(
        "EasyAnimateTransformer3DModel", out_channels=CHANNELS, patch_size=2, mmdit_layers=1, time_embed_dim=16,
        text_embed_dim=TEXT_DIM, after_norm=True,
    )
    return model, _inputs(dtype, *_VIDEO)
