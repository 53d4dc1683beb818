"""Compiles the blocks of diffusers' Flux one by one with the backend, so that equal layers share their code.

To see what it fuses: fusewright explain examples/repeated_blocks.py
"""

import torch
from diffusers import FluxTransformer2DModel

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMALL = {"num_attention_heads": 2, "joint_attention_dim": 64, "pooled_projection_dim": 64}
IMAGE_TOKENS, TEXT_TOKENS = 64, 16


@torch.no_grad()
def main() -> None:
    with torch.device(DEVICE):
        model = FluxTransformer2DModel(num_layers=3, num_single_layers=3, **SMALL).eval()
        inputs = {
            "hidden_states": torch.randn(1, IMAGE_TOKENS, 64),
            "encoder_hidden_states": torch.randn(1, TEXT_TOKENS, 64),
            "pooled_projections": torch.randn(1, 64),
            "timestep": torch.rand(1),
            "img_ids": torch.randint(8, (IMAGE_TOKENS, 3)),
            "txt_ids": torch.zeros(TEXT_TOKENS, 3),
        }
    expected = model(**inputs).sample

    model.compile_repeated_blocks(backend="fusewright", fullgraph=True)

    torch.testing.assert_close(model(**inputs).sample, expected, rtol=1e-3, atol=1e-3)
    print("The result matches eager's.")


if __name__ == "__main__":
    main()
