"""Language models of transformers at their published sizes, with random weights."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedConfig, Qwen3Config, Qwen3MoeConfig

from benchmarks.options import Options
from benchmarks.workloads.tensors import DTYPE, HEAD_SIZE, build

Decoder = Callable[[Options], Any]  # builds a model


def decoder(
    options: Options,
    family: type[PreTrainedConfig],
    layers: int,
    width: int,
    ffn_width: int,
    heads: int,
    key_heads: int = 8,
    head_size: int = HEAD_SIZE,
    vocabulary: int = 151936,
    **settings: Any,
) -> Any:
    config = family(
        num_hidden_layers=options.layers(layers),
        hidden_size=options.width(width),
        intermediate_size=options.width(ffn_width),
        num_attention_heads=options.heads(heads),
        num_key_value_heads=1 if options.small else key_heads,  # so that heads still share keys
        head_dim=head_size,
        vocab_size=options.width(vocabulary),
        **settings,
    )
    return build(options, lambda: AutoModelForCausalLM.from_config(config, dtype=DTYPE))


_qwen3 = partial(decoder, family=Qwen3Config, rope_parameters={"rope_type": "default", "rope_theta": 1e6})
qwen3_600m = partial(_qwen3, layers=28, width=1024, ffn_width=3072, heads=16, tie_word_embeddings=True)
qwen3_8b = partial(_qwen3, layers=36, width=4096, ffn_width=12288, heads=32)
llama_1b = partial(
    decoder,
    family=LlamaConfig,
    layers=16,
    width=2048,
    ffn_width=8192,
    heads=32,
    head_size=64,
    vocabulary=128256,
    tie_word_embeddings=True,
    rope_parameters={"rope_type": "default", "rope_theta": 5e5},
)

# Other head counts, widths, biases, norms and windows.
_tied = partial(decoder, tie_word_embeddings=True)
qwen2_500m = partial(_tied, family=transformers.Qwen2Config, layers=24, width=896, ffn_width=4864, heads=14)
qwen2_500m = partial(qwen2_500m, key_heads=2, head_size=64)
gemma3_1b = partial(_tied, family=transformers.Gemma3TextConfig, layers=26, width=1152, ffn_width=6912, heads=4)
gemma3_1b = partial(gemma3_1b, key_heads=1, head_size=256, vocabulary=262144, sliding_window=512)
olmo2_1b = partial(decoder, family=transformers.Olmo2Config, layers=16, width=2048, ffn_width=8192, heads=16)
olmo2_1b = partial(olmo2_1b, key_heads=16, vocabulary=100352)
phi3_mini = partial(decoder, family=transformers.Phi3Config, layers=32, width=3072, ffn_width=8192, heads=32)
phi3_mini = partial(phi3_mini, key_heads=32, head_size=96, vocabulary=32064, pad_token_id=0)


def pythia_410m(options: Options) -> Any:
    sizes = {"hidden_size": options.width(1024), "intermediate_size": options.width(4096)}
    sizes |= {"num_hidden_layers": options.layers(24), "num_attention_heads": options.heads(16)}
    config = transformers.GPTNeoXConfig(vocab_size=options.width(50304), **sizes)
    return build(options, lambda: AutoModelForCausalLM.from_config(config, dtype=DTYPE))


def gpt2(options: Options) -> Any:
    sizes = {"n_layer": options.layers(12), "n_embd": options.width(768), "n_head": options.heads(12)}
    config = transformers.GPT2Config(vocab_size=options.width(50257), bos_token_id=0, eos_token_id=0, **sizes)
    return build(options, lambda: AutoModelForCausalLM.from_config(config, dtype=DTYPE))


def qwen3_moe(options: Options, experts_implementation: str) -> Any:
    """Six layers of Qwen3-30B-A3B, with so small a vocabulary that the logits do not outweigh them."""
    return _qwen3(
        options,
        family=Qwen3MoeConfig,
        layers=6,
        width=2048,
        ffn_width=6144,
        heads=32,
        key_heads=4,
        vocabulary=1024,
        num_experts=4 if options.small else 128,
        num_experts_per_tok=options.heads(8),
        moe_intermediate_size=options.width(768),
        norm_topk_prob=True,
        experts_implementation=experts_implementation,
    )


def random_tokens(model: Any, batch: int, length: int) -> Tensor:
    return torch.randint(model.config.vocab_size, (batch, length), device=model.device)


def right_padded_mask(tokens: Tensor, lengths: Sequence[int]) -> Tensor:
    positions = torch.arange(tokens.shape[1], device=tokens.device)
    return (positions < tokens.new_tensor(lengths)[:, None]).long()
