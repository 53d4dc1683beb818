"""Shows what fusewright does to diffusers' MiniMax-H3, unmodified and with random weights, and checks the result.

With a GPU it then times the model against stock `torch.compile`. Without one it previews what an H100 would get.
"""

import torch
from diffusers import MiniMaxH3Transformer3DModel

import fusewright

FULL_WIDTH, FULL_LENGTHS = {"num_layers": 2}, [128, 128, 3840]  # of the text, the audio and the video
SMALL = {"num_layers": 1, "num_attention_heads": 2, "hidden_size": 256, "ffn_dim": 512, "time_embed_hidden_dim": 64}
SMALL_LENGTHS = [8, 8, 112]

Inputs = dict[str, torch.Tensor]


def build(
    device: str, dtype: torch.dtype, config: dict[str, int], lengths: list[int]
) -> tuple[torch.nn.Module, Inputs]:
    with torch.device(device):
        model = MiniMaxH3Transformer3DModel(num_refiner_layers=1, text_dim=256, **config).eval()
        text, audio, video = (rows.clone() for rows in torch.arange(sum(lengths)).split(lengths))
        inputs = {
            "hidden_states": torch.randn(1, len(video), 96),
            "audio_hidden_states": torch.randn(1, len(audio), 32),
            "encoder_hidden_states": torch.randn(1, len(text), 256, dtype=dtype),
            "timestep": torch.rand(1),
            "timestep_indices": torch.zeros(sum(lengths), dtype=torch.int64),
            "token_tags": torch.cat([torch.full([n], tag) for n, tag in zip(lengths, (1, 2, 0), strict=True)]),
            "position_ids": torch.randint(32, (sum(lengths), 3)),
            "video_indices": video,
            "audio_indices": audio,
            "text_indices": text,
        }
    for name, weight in model.named_parameters():
        if set(name.split(".")).isdisjoint(model._keep_in_fp32_modules):  # as from_pretrained casts them
            weight.data = weight.data.to(dtype)
    return model, inputs


def check(report: fusewright.Report, model: torch.nn.Module, inputs: Inputs, tolerance: float) -> None:
    outputs = report.output, model(**inputs)
    got, wanted = (torch.cat([out.flatten() for out in own.to_tuple()]).float() for own in outputs)
    error = ((got - wanted).norm() / wanted.norm()).item()
    if not error < tolerance:
        raise SystemExit(f"The result differs from eager's: relative error {error:.1e}")
    fused = sum(site.outcome == "fused" for site in report.sites)
    print(f"The result matches eager's, with {fused} sites fused: relative error {error:.1e}")


def with_a_gpu() -> None:
    model, inputs = build("cuda", torch.bfloat16, FULL_WIDTH, FULL_LENGTHS)
    report = fusewright.explain(model)(**inputs)
    print(report, end="\n\n")
    check(report, model, inputs, tolerance=2e-2)
    print(f"\n{fusewright.compare(model)(**inputs)}")


def without_a_gpu() -> None:
    print("There is no GPU. This is what an H100 would get for two blocks at full size:\n")
    model, inputs = build("meta", torch.bfloat16, FULL_WIDTH, FULL_LENGTHS)  # which allocates nothing
    print(fusewright.explain(model, target="sm_90")(**inputs))

    print("\nNow one narrow block runs on the CPU, with every site rewritten to its op's reference code.")
    model, inputs = build("cpu", torch.float32, SMALL, SMALL_LENGTHS)
    check(fusewright.explain(model, policy="always", codegen="none")(**inputs), model, inputs, tolerance=1e-5)


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        if torch.cuda.is_available():
            with_a_gpu()
        else:
            without_a_gpu()
