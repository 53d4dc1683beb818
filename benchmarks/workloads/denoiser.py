"""A whole MiniMax-H3 transformer, narrow and a few blocks deep. It holds a site of every family."""

import torch
from diffusers import MiniMaxH3Transformer3DModel

from benchmarks.options import Options
from benchmarks.workloads import Inputs, Workload
from benchmarks.workloads.tensors import build, randn

VIDEO_CHANNELS, AUDIO_CHANNELS = 96, 32
VIDEO_TAG, TEXT_TAG, AUDIO_TAG = range(3)


def denoiser(options: Options) -> Workload:
    """Its inputs start with the video and audio latents, the prompt and the timestep."""
    lengths = [options.tokens(full) for full in (128, 128, 2048)]
    text, audio, video = lengths
    width, blocks = options.width(1536), 1 if options.small else 4

    def make() -> MiniMaxH3Transformer3DModel:
        model = MiniMaxH3Transformer3DModel(
            num_attention_heads=options.heads(12),
            hidden_size=width,
            num_layers=blocks,
            num_refiner_layers=1,
            ffn_dim=2 * width,
            text_dim=width,
            time_embed_hidden_dim=width,
            time_embed_dim=width,
        )
        # Unit gain: with the default weights every branch is small beside its residual, and so are its errors.
        for weight in model.parameters():
            if weight.ndim == 2:
                torch.nn.init.normal_(weight, std=weight.shape[1] ** -0.5)
        return model

    def inputs() -> Inputs:
        with torch.device(options.device):
            text_rows, audio_rows, video_rows = (rows.clone() for rows in torch.arange(sum(lengths)).split(lengths))
            return (
                randn(options, 1, video, VIDEO_CHANNELS, dtype=torch.float32),
                randn(options, 1, audio, AUDIO_CHANNELS, dtype=torch.float32),
                randn(options, 1, text, width),
                torch.rand(1),
                torch.zeros(sum(lengths), dtype=torch.int64),  # every token is at that one timestep
                torch.tensor([TEXT_TAG] * text + [AUDIO_TAG] * audio + [VIDEO_TAG] * video),
                torch.randint(32, (sum(lengths), 3)),
                video_rows,
                audio_rows,
                text_rows,
            )

    model = build(options, make, keep_fp32=MiniMaxH3Transformer3DModel._keep_in_fp32_modules)
    return Workload(f"{blocks} blocks, {sum(lengths)} × {width}", model, inputs)
