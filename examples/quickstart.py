"""Compiles diffusers' MiniMax-H3, unmodified and with random weights, and compares it with eager and Inductor."""

import time

import torch
from diffusers import MiniMaxH3Transformer3DModel

import fusewright

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
SMALL = {"num_attention_heads": 2, "hidden_size": 256, "ffn_dim": 512, "time_embed_hidden_dim": 64}


def build_model() -> torch.nn.Module:
    """Two blocks at full width on a GPU, and one narrow block on the CPU."""
    config = {"num_layers": 2} if ON_GPU else {"num_layers": 1, **SMALL}
    model = MiniMaxH3Transformer3DModel(num_refiner_layers=1, text_dim=256, **config)
    for name, weight in model.named_parameters():
        if set(name.split(".")).isdisjoint(model._keep_in_fp32_modules):  # as from_pretrained casts them
            weight.data = weight.data.to(DTYPE)
    return model.eval()


def build_inputs() -> dict[str, torch.Tensor]:
    lengths = [128, 128, 3840] if ON_GPU else [8, 8, 112]
    text, audio, video = (rows.clone() for rows in torch.arange(sum(lengths)).split(lengths))
    return {
        "hidden_states": torch.randn(1, len(video), 96),
        "audio_hidden_states": torch.randn(1, len(audio), 32),
        "encoder_hidden_states": torch.randn(1, len(text), 256, dtype=DTYPE),
        "timestep": torch.rand(1),
        "timestep_indices": torch.zeros(sum(lengths), dtype=torch.int64),
        "token_tags": torch.tensor([1, 2, 0]).repeat_interleave(torch.tensor(lengths)),
        "position_ids": torch.randint(32, (sum(lengths), 3)),
        "video_indices": video,
        "audio_indices": audio,
        "text_indices": text,
    }


def milliseconds(models: dict[str, torch.nn.Module], inputs: dict[str, torch.Tensor]) -> dict[str, float]:
    """Medians over rounds in which the models take turns, so that a changing clock speed falls on all alike."""
    samples: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(21):
        for name, model in models.items():
            start = time.perf_counter()
            model(**inputs)[0].sum().item()  # waits for the GPU
            samples[name].append(1000 * (time.perf_counter() - start))
    return {name: sorted(times)[len(times) // 2] for name, times in samples.items()}


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model, inputs = build_model(), build_inputs()
    settings = {} if ON_GPU else {"policy": "always"}
    if not ON_GPU:
        print('No GPU: forcing the rewrites with policy="always". They run as reference code, so expect no gain.\n')

    print(fusewright.explain(model, codegen="none", **settings)(**inputs), end="\n\n")

    ours = torch.compile(model, backend=fusewright.backend(**settings))
    got, wanted = (torch.cat([out.flatten() for out in run(**inputs).to_tuple()]).float() for run in (ours, model))
    error = ((got - wanted).norm() / wanted.norm()).item()
    if not error < (2e-2 if ON_GPU else 1e-5):
        raise SystemExit(f"The result differs from eager's: relative error {error:.1e}")
    print(f"The result matches eager's: relative error {error:.1e}\n")

    for name, median in milliseconds(
        {"eager": model, "Inductor": torch.compile(model), "fusewright": ours}, inputs
    ).items():
        print(f"{name:<12}{median:8.2f} ms")


if __name__ == "__main__":
    main()
