"""One step of a decoder that also attends to an encoder's output, whose keys and values are cached already."""

from collections.abc import Callable
from typing import Any

import transformers
from torch import Tensor
from transformers import EncoderDecoderCache, StaticCache

from benchmarks.options import Options
from benchmarks.workloads.models import Comparisons, Compiler, Task, compile_with, in_float32
from benchmarks.workloads.models.decoders import random_tokens
from benchmarks.workloads.tensors import DTYPE, build, randn

_SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}


def whisper_small(options: Options) -> Task:
    sizes = {"d_model": options.width(768), "decoder_ffn_dim": options.width(3072), "vocab_size": options.width(51865)}
    sizes |= {"decoder_layers": options.layers(12), "decoder_attention_heads": options.heads(12)}
    config = transformers.WhisperConfig(encoder_layers=1, encoder_attention_heads=2, **sizes, **_SPECIAL_TOKENS)
    model = build(options, lambda: transformers.AutoModelForSpeechSeq2Seq.from_config(config, dtype=DTYPE))
    return _step(options, model, cache_length=448, encoded=1500)


def t5_base(options: Options) -> Task:
    sizes = {"d_model": options.width(768), "d_ff": options.width(3072), "vocab_size": options.width(32128)}
    sizes |= {"num_layers": options.layers(12), "num_heads": options.heads(12)}
    config = transformers.T5Config(**sizes, **_SPECIAL_TOKENS)
    model = build(options, lambda: transformers.AutoModelForSeq2SeqLM.from_config(config, dtype=DTYPE))
    return _step(options, model, cache_length=256, encoded=512)


def _step(options: Options, model: Any, cache_length: int, encoded: int) -> Task:
    cache_length, encoded = options.tokens(cache_length), options.tokens(encoded)
    config, filled = model.config.get_text_config(decoder=True), cache_length // 2
    tokens, states = random_tokens(model, 1, filled + 1), randn(options, 1, encoded, model.config.d_model)
    cache = EncoderDecoderCache(*(StaticCache(config=config, max_cache_len=n) for n in (cache_length, encoded)))
    given = {"encoder_outputs": (states,), "past_key_values": cache, "use_cache": True}
    model(decoder_input_ids=tokens[:, :-1], **given)

    def bind(compiler: Compiler) -> Callable[[], Tensor]:
        step, token = compile_with(compiler, model), tokens[:, -1:].clone()
        return lambda: step(decoder_input_ids=token, **given).logits

    def rewind() -> None:
        for layer in cache.self_attention_cache.layers:
            layer.cumulative_length.fill_(filled)

    def compare(logits: Tensor) -> Comparisons:
        with in_float32(model):
            exact = model(decoder_input_ids=tokens, encoder_outputs=(states.float(),), use_cache=False)
        return {"output": (logits, exact.logits[:, -1:])}

    return Task(f"1, cache {cache_length}, {encoded} encoded", bind, compare, rewind)
