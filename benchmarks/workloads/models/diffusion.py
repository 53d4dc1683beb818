"""Whole diffusion transformers, a few blocks deep, with diffusers' defaults but for what is given."""

from typing import Any

import diffusers
import torch
from torch import Tensor, nn

from benchmarks.options import Options
from benchmarks.workloads.models import Task, inference, shape_of
from benchmarks.workloads.tensors import build, interleaved_tables, randn

CHANNELS, T5_WIDTH = 16, 4096


def flux(options: Options) -> Task:
    model = _transformer(
        options, diffusers.FluxTransformer2DModel, heads=24, num_layers=1, num_single_layers=options.layers(2)
    )
    side, text = _side(options, 64), _text(options, 512)
    image, pooled = randn(options, 1, side * side, 4 * CHANNELS), randn(options, 1, 768)
    with torch.device(options.device):
        image_positions = torch.cartesian_prod(torch.zeros(1), *[torch.arange(side).float()] * 2)
        text_positions = torch.zeros(text.shape[1], 3)
    return _denoising(model, image, text, pooled, _timestep(options) / 1000, image_positions, text_positions)


def sd3(options: Options) -> Task:
    model = _transformer(
        options,
        diffusers.SD3Transformer2DModel,
        heads=24,
        num_layers=options.layers(3),
        caption_projection_dim=options.heads(24) * 64,
        qk_norm="rms_norm",
        dual_attention_layers=(0,),
    )
    latents = randn(options, 2, CHANNELS, _side(options, 128), _side(options, 128))
    return _denoising(model, latents, _text(options, 333, batch=2), randn(options, 2, 2048), _timestep(options, 2))


def cosmos(options: Options) -> Task:
    # The padding mask is one more input channel, and needs torchvision.
    model = _transformer(
        options, diffusers.CosmosTransformer3DModel, heads=16, num_layers=options.layers(2), concat_padding_mask=False
    )
    latents = randn(options, 1, CHANNELS, 4, _side(options, 88), _side(options, 80))
    return _denoising(model, latents, _timestep(options), _text(options, 512, width=1024))


def cogvideox(options: Options) -> Task:
    model = _transformer(
        options, diffusers.CogVideoXTransformer3DModel, heads=48, num_layers=2, use_rotary_positional_embeddings=True
    )
    frames, rows, columns = 4, _side(options, 60), _side(options, 90)
    latents = randn(options, 1, frames, CHANNELS, rows, columns)
    tables = interleaved_tables(options, frames * (rows // 2) * (columns // 2), 64)
    timestep_condition, offset = None, None
    return _denoising(model, latents, _text(options, 226), _timestep(options), timestep_condition, offset, tables)


def wan(options: Options) -> Task:
    model = _transformer(options, diffusers.WanTransformer3DModel, heads=12, num_layers=2, ffn_dim=options.width(8960))
    latents = randn(options, 1, CHANNELS, 5, _side(options, 60), _side(options, 104))
    return _denoising(model, latents, _timestep(options), _text(options, 512))


# The estimate was not fitted to the models below.


def hunyuan_video(options: Options) -> Task:
    layers = {"num_layers": 1, "num_single_layers": options.layers(2), "num_refiner_layers": 1}
    model = _transformer(options, diffusers.HunyuanVideoTransformer3DModel, heads=24, **layers)
    latents, text = randn(options, 1, CHANNELS, 4, _side(options, 60), _side(options, 68)), _text(options, 256)
    mask, guidance = torch.ones_like(text[..., 0], dtype=torch.bool), _timestep(options)
    return _denoising(model, latents, _timestep(options), text, mask, randn(options, 1, 768), guidance)


def ltx_video(options: Options) -> Task:
    model = _transformer(
        options,
        diffusers.LTXVideoTransformer3DModel,
        heads=32,
        num_layers=2,
        cross_attention_dim=options.heads(32) * 64,
    )
    frames, rows, columns, text = 13, _side(options, 16), _side(options, 22), _text(options, 128)
    latents, mask = randn(options, 1, frames * rows * columns, 128), torch.ones_like(text[..., 0])
    return _denoising(model, latents, text, _timestep(options), mask, frames, rows, columns)


def pixart(options: Options) -> Task:
    sizes = {"cross_attention_dim": options.heads(16) * 72, "caption_channels": T5_WIDTH, "num_layers": 2}
    model = _transformer(
        options, diffusers.PixArtTransformer2DModel, heads=16, use_additional_conditions=False, **sizes
    )
    latents = randn(options, 2, 4, _side(options, 128), _side(options, 128))
    return _denoising(model, latents, _text(options, 300, batch=2), _timestep(options, 2))


def cogview4(options: Options) -> Task:
    model = _transformer(
        options, diffusers.CogView4Transformer2DModel, heads=32, attention_head_dim=128, num_layers=options.layers(2)
    )
    latents = randn(options, 1, CHANNELS, _side(options, 128), _side(options, 128))
    size = torch.full((1, 2), 1024.0, device=options.device)
    return _denoising(model, latents, _text(options, 224), _timestep(options), size, size.clone(), size * 0)


def auraflow(options: Options) -> Task:
    sizes = {"caption_projection_dim": options.heads(12) * 256, "pos_embed_max_size": 9216}
    layers = {"num_mmdit_layers": 1, "num_single_dit_layers": options.layers(2)}
    model = _transformer(options, diffusers.AuraFlowTransformer2DModel, heads=12, **sizes, **layers)
    latents = randn(options, 1, 4, _side(options, 128), _side(options, 128))
    return _denoising(model, latents, _text(options, 256, width=2048), _timestep(options) / 1000)


FITTED = flux, sd3, cosmos, cogvideox, wan
HELD_OUT = hunyuan_video, ltx_video, pixart, cogview4, auraflow


def _transformer(options: Options, family: Any, heads: int, **config: Any) -> nn.Module:
    keep_fp32 = family._keep_in_fp32_modules or ()
    return build(options, lambda: family(num_attention_heads=options.heads(heads), **config), keep_fp32)


def _denoising(model: nn.Module, latents: Tensor, *conditions: Any) -> Task:
    return inference(shape_of(latents), model, (latents, *conditions))


def _side(options: Options, full: int) -> int:
    return 4 if options.small else full


def _text(options: Options, tokens: int, batch: int = 1, width: int = T5_WIDTH) -> Tensor:
    return randn(options, batch, options.tokens(tokens), width)


def _timestep(options: Options, batch: int = 1) -> Tensor:
    return torch.full((batch,), 500.0, device=options.device)
