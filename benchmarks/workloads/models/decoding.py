"""One step of a language model against a static cache that is half full, unless it is said to be full."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from transformers import DynamicCache, StaticCache

from benchmarks.options import Options
from benchmarks.workloads.models import Comparisons, Compiler, Task, compile_with, in_float32
from benchmarks.workloads.models.decoders import Decoder, random_tokens
from benchmarks.workloads.tensors import randn

_ROOM = 16  # in a full cache, for the steps that run between two rewinds


def decode_step(
    options: Options, decoder: Decoder, batch: int, cache_length: int, tokens: int = 1, is_full: bool = False
) -> Task:
    model, cache_length = decoder(options), options.tokens(cache_length)
    config, filled = model.config, cache_length - _ROOM if is_full else cache_length // 2
    token, cache = random_tokens(model, batch, tokens), StaticCache(config=config, max_cache_len=cache_length)
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    history = []
    for index, layer in enumerate(cache.layers):
        given = randn(options, 2, batch, heads, filled, width)
        cache.update(*given, index)
        history.append(given if layer.is_sliding else (layer.keys[:, :, :filled], layer.values[:, :, :filled]))
    windows = [layer for layer in cache.layers if layer.is_sliding]

    def bind(compiler: Compiler) -> Callable[[], Tensor]:
        compiled = compile_with(compiler, model)

        def step() -> Tensor:
            for layer in windows:  # these also count on the host, where a new count would be compiled anew
                layer.cumulative_length_int = filled
            return compiled(token, past_key_values=cache, use_cache=True).logits

        return step

    def rewind() -> None:
        # A step advances a counter on the device in each layer, and so does a replay of it.
        for layer, given in zip(cache.layers, history, strict=True):
            layer.cumulative_length.fill_(filled)
            if layer.is_sliding:  # once it is full, a step moves its contents
                layer.reset()
                layer.update(*given)

    def compare(logits: Tensor) -> Comparisons:
        exact_cache = DynamicCache(config=config)
        for index, (keys, values) in enumerate(history):
            exact_cache.update(keys.float(), values.float(), index)
        with in_float32(model):
            return {"output": (logits, model(token, past_key_values=exact_cache, use_cache=True).logits)}

    def least_bytes() -> int:
        rewind()
        seen = sum(2 * layer.keys[:, :, :filled].nbytes for layer in cache.layers)
        return _bytes_of_used_weights(model, bind(None)) + seen

    shape = f"{batch}{f' × {tokens}' * (tokens > 1)}, cache {cache_length}{', full' * is_full}"
    return Task(
        shape,
        bind,
        compare,
        rewind,
        least_bytes,
        call_through=lambda wrap: wrap(model)(token, past_key_values=cache, use_cache=True),
    )


def _bytes_of_used_weights(model: Any, step: Callable[[], Tensor]) -> int:
    """All but the experts that no token chooses, and an embedding table that is only looked up."""
    unused = [] if model.config.tie_word_embeddings else [model.get_input_embeddings().weight.nbytes]

    def note_idle_experts(experts: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        _, choices, _ = inputs
        idle = experts.num_experts - len(choices.unique())
        unused.extend(idle * weight[0].nbytes for weight in experts.parameters())

    if mixtures := [module for name, module in model.named_modules() if name.endswith(".experts")]:
        with ExitStack() as hooks:
            for experts in mixtures:
                hooks.enter_context(experts.register_forward_pre_hook(note_idle_experts))
            step()
    return sum(weight.nbytes for weight in model.parameters()) - sum(unused)
