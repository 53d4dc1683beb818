"""The feed-forward part of one layer of a mixture of experts, at its published sizes, with its residual sum."""

from collections.abc import Callable
from functools import partial
from typing import Any

import transformers
from torch import Tensor, nn

from benchmarks.options import Options
from benchmarks.workloads.models import Task, inference
from benchmarks.workloads.models.decoders import decoder
from benchmarks.workloads.tensors import randn

Mixture = Callable[..., Any]  # builds a model


def _mixture(options: Options, experts: dict[str, int], inner: int, **config: Any) -> Any:
    counts = {name: min(count, 16) if options.small else count for name, count in experts.items()}
    sizes = {"layers": 1, "heads": 16, "key_heads": 16, "vocabulary": 1024, "ffn_width": inner}
    return decoder(options, **sizes, **counts, moe_intermediate_size=options.width(inner), **config)


def _of(family: Any, width: int, inner: int, chosen: int, experts: dict[str, int], **config: Any) -> Mixture:
    return partial(
        _mixture, family=family, width=width, inner=inner, num_experts_per_tok=chosen, experts=experts, **config
    )


MIXTURES = {
    "qwen3": _of(transformers.Qwen3MoeConfig, 2048, 768, 8, {"num_experts": 128}, norm_topk_prob=True),
    "mixtral": _of(transformers.MixtralConfig, 4096, 14336, 2, {"num_local_experts": 8}),
    # With an eighth of its 256 experts, which would take 22 GB in each process.
    "deepseek-v3": _of(transformers.DeepseekV3Config, 7168, 2048, 8, {"n_routed_experts": 32}, first_k_dense_replace=0),
    "gpt-oss": _of(transformers.GptOssConfig, 2880, 2880, 4, {"num_local_experts": 32}),
    "olmoe": _of(transformers.OlmoeConfig, 2048, 1024, 8, {"num_experts": 64}),
    "qwen1.5": _of(transformers.Qwen2MoeConfig, 2048, 1408, 4, {"num_experts": 60}),
}


class _WithResidual(nn.Module):
    def __init__(self, mlp: nn.Module) -> None:
        super().__init__()
        self.mlp = mlp

    def forward(self, x: Tensor) -> Tensor:
        y = self.mlp(x)
        return x + (y[0] if isinstance(y, tuple) else y)


def mixture_layer(options: Options, mixture: Mixture, batch: int, spelling: str) -> Task:
    model = mixture(options, experts_implementation=spelling)
    x = randn(options, batch, 1, model.config.hidden_size)
    return inference(f"{batch}, {spelling}", _WithResidual(model.model.layers[0].mlp), (x,))
