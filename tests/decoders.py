"""Tiny decoders of transformers, each ready for a step against a static cache."""

import torch
import transformers
from transformers import EncoderDecoderCache, StaticCache

VOCABULARY, WIDTH, HEADS, LAYERS = 128, 128, 4, 2
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SIZES = {"hidden_size": WIDTH, "intermediate_size": 192, "num_attention_heads": HEADS, "num_hidden_layers": LAYERS}
_SIZES |= _TOKENS
_GROUPED = _SIZES | {"num_key_value_heads": 2, "head_dim": 32}
_SEQ2SEQ = {"d_model": WIDTH, "decoder_start_token_id": 1, **_TOKENS}

CONFIGS = {
    "qwen3": lambda: transformers.Qwen3Config(**_GROUPED),
    "qwen2": lambda: transformers.Qwen2Config(**_GROUPED | {"num_key_value_heads": 1}),
    "mistral": lambda: transformers.MistralConfig(**_GROUPED, sliding_window=4),
    "gemma2": lambda: transformers.Gemma2Config(**_GROUPED, sliding_window=16, attn_logit_softcapping=1.0),
    "gemma3": lambda: transformers.Gemma3TextConfig(**_GROUPED),
    "olmo2": lambda: transformers.Olmo2Config(**_SIZES),
    "phi3": lambda: transformers.Phi3Config(**_SIZES),
    "neox": lambda: transformers.GPTNeoXConfig(**_SIZES),
    "gpt2": lambda: transformers.GPT2Config(n_embd=WIDTH, n_head=HEADS, n_layer=LAYERS, **_TOKENS),
    "t5": lambda: transformers.T5Config(d_kv=32, d_ff=192, num_layers=LAYERS, num_heads=HEADS, **_SEQ2SEQ),
    "whisper": lambda: transformers.WhisperConfig(
        encoder_layers=1, decoder_layers=LAYERS, encoder_attention_heads=1, decoder_attention_heads=HEADS, **_SEQ2SEQ
    ),
}


def decoder(name, dtype, device, attention=None):
    config = CONFIGS[name]()
    kind = {"t5": transformers.AutoModelForSeq2SeqLM, "whisper": transformers.AutoModelForSpeechSeq2Seq}
    kind = kind.get(name, transformers.AutoModelForCausalLM)
    return kind.from_config(config, dtype=dtype, attn_implementation=attention).to(device).eval()


@torch.no_grad()
def step_arguments(model, batch=1, tokens=1, length=40, filled=5):
    """The cache has been filled by a prompt."""
    given = torch.randint(3, VOCABULARY, (batch, filled + tokens), device=model.device)
    config, name = model.config.get_text_config(decoder=True), "input_ids"
    shared = {"past_key_values": StaticCache(config=config, max_cache_len=length), "use_cache": True}
    if model.config.is_encoder_decoder:
        cache = EncoderDecoderCache(shared["past_key_values"], StaticCache(config=config, max_cache_len=30))
        encoded = torch.randn(batch, 30, WIDTH, dtype=model.dtype, device=model.device)
        shared, name = shared | {"past_key_values": cache, "encoder_outputs": (encoded,)}, "decoder_input_ids"
    model(**{name: given[:, :filled]}, **shared)
    return {name: given[:, filled:].clone(), **shared}


def cached(arguments):
    cache = arguments["past_key_values"]
    layers = getattr(cache, "self_attention_cache", cache).layers
    return [(layer.keys, layer.values, layer.cumulative_length) for layer in layers]
