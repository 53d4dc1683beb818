"""How far a denoising loop in bf16 ends from the same loop in fp32."""

import copy
from collections.abc import Callable, Sequence
from statistics import mean
from typing import Any

import torch

from benchmarks import tables
from benchmarks.contenders import checked_contenders, relative_error
from benchmarks.options import Options
from benchmarks.suites import Row
from benchmarks.workloads import Inputs
from benchmarks.workloads.denoiser import denoiser

STEPS, SEEDS = 30, 5


def denoise(model: Callable[..., Any], inputs: Inputs, steps: int) -> torch.Tensor:
    """Euler steps of flow matching. The latents stay in fp32, so all the error is the model's."""
    video, audio, prompt, timestep, *layout = inputs
    for step in range(steps):
        velocity = model(video, audio, prompt, torch.full_like(timestep, 1 - step / steps), *layout)
        video, audio = video - velocity.sample / steps, audio - velocity.audio_sample / steps
    return video


def measure(names: Sequence[str], options: Options) -> Row:
    workload = denoiser(options)
    contenders, errors = checked_contenders(workload, names, options)
    steps = options.repeats(STEPS)
    drifts: dict[str, list[float]] = {name: [] for name in contenders}
    for seed in range(options.repeats(SEEDS)):
        torch.manual_seed(seed)
        workload.function.load_state_dict(denoiser(options).function.state_dict())  # new weights, the same code
        inputs = workload.inputs()
        exact = denoise(copy.deepcopy(workload.function).float(), inputs, steps)
        with torch.compiler.set_stance("fail_on_recompile"):
            for name, contender in contenders.items():
                drifts[name].append(relative_error(denoise(contender.function, inputs, steps), exact))
    results = {name: {"drift": mean(by_seed), "by_seed": by_seed} for name, by_seed in drifts.items()}
    return {"shape": workload.shape, "steps": steps, "contenders": results, "errors": errors}


def tabulate(row: Row) -> str:
    lines = [
        {
            "contender": name,
            "mean": f"{result['drift']:.3e}",
            "over stock": tables.ratio(row["contenders"], name, "stock", key="drift"),
            "by seed": ", ".join(f"{drift:.2e}" for drift in result["by_seed"]),
        }
        for name, result in row["contenders"].items()
    ]
    return f"Relative error against fp32 after {row['steps']} steps ({row['shape']}).\n\n{tables.markdown(lines)}"
