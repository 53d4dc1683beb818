"""A Qwen3-0.6B with random weights, which generates greedily with a static cache under CUDA graphs."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import CompileConfig, Qwen3Config, Qwen3ForCausalLM, StaticCache

from benchmarks.options import Options
from benchmarks.workloads.tensors import HEAD_SIZE, build

PROMPT, NEW_TOKENS = 128, 128


class Generator:
    """`compiler` holds the arguments of `torch.compile`, or is None for eager. The prompt always runs in eager."""

    def __init__(self, options: Options, batch: int, compiler: dict[str, Any] | None) -> None:
        config = Qwen3Config(
            vocab_size=options.width(151936),
            hidden_size=options.width(1024),
            intermediate_size=options.width(3072),
            num_hidden_layers=options.heads(28),
            num_attention_heads=options.heads(16),
            num_key_value_heads=options.heads(8),
            head_dim=HEAD_SIZE,
            tie_word_embeddings=True,
        )
        torch.manual_seed(0)
        self.model: Any = build(options, lambda: Qwen3ForCausalLM(config))
        self.prompt = torch.randint(config.vocab_size, (batch, options.tokens(PROMPT)), device=options.device)
        self.steps = options.repeats(NEW_TOKENS)
        self._cache = StaticCache(config=config, max_cache_len=self.prompt.shape[1] + self.steps + 1)
        self._compiler = compiler and {"mode": "reduce-overhead", "fullgraph": True} | compiler
        self._step = torch.compile(self._logits, **self._compiler) if self._compiler else self._logits

    def prefill(self) -> Tensor:
        self._cache.reset()
        return self._logits(self.prompt).argmax(-1)

    def in_a_loop(self, token: Tensor) -> Tensor:
        """The host runs ahead of the device, as in a server. Returns the logits of the first step."""
        first = logits = self._step(token).clone()
        for _ in range(self.steps - 1):
            logits = self._step(logits.argmax(-1))
        return first

    def with_generate(self, steps: int) -> Tensor:
        """Waits for the device after every token. Returns the logits of the first step after the prompt."""
        self._cache.reset()
        how = {"compile_config": CompileConfig(**self._compiler)} if self._compiler else {"disable_compile": True}
        kept = {"return_dict_in_generate": True, "output_logits": steps == 1}
        given = {"past_key_values": self._cache, "attention_mask": torch.ones_like(self.prompt)}
        result = self.model.generate(self.prompt, max_new_tokens=steps + 1, do_sample=False, **given, **how, **kept)
        return result.logits[1][:, None] if steps == 1 else result.sequences

    def in_float32(self, token: Tensor) -> Tensor:
        """The logits of the first step, to measure errors against."""
        return copy.deepcopy(self.model).float()(torch.cat([self.prompt, token], 1), logits_to_keep=1).logits

    def _logits(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, past_key_values=self._cache, use_cache=True, logits_to_keep=1).logits
