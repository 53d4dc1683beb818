"""Tiny mixtures of experts from transformers."""

import torch
import transformers

from tests.decoders import HEADS, VOCABULARY, WIDTH

EXPERTS, CHOSEN, INNER = 8, 2, 64
_SIZES = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": 1, "num_attention_heads": HEADS}
_SIZES |= {"num_key_value_heads": HEADS, "num_experts_per_tok": CHOSEN}
_SIZES |= {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_NARROW = _SIZES | {"moe_intermediate_size": INNER}
_GROUPS = _NARROW | {"n_routed_experts": EXPERTS, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0}
_LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32}

CONFIGS = {
    "qwen3_moe": lambda: transformers.Qwen3MoeConfig(**_NARROW, num_experts=EXPERTS, norm_topk_prob=True),
    "qwen2_moe": lambda: transformers.Qwen2MoeConfig(
        **_NARROW, num_experts=EXPERTS, shared_expert_intermediate_size=96
    ),
    "mixtral": lambda: transformers.MixtralConfig(**_SIZES, num_local_experts=EXPERTS),
    "olmoe": lambda: transformers.OlmoeConfig(**_SIZES, num_experts=EXPERTS),
    "deepseek_v3": lambda: transformers.DeepseekV3Config(**_GROUPS, **_LATENT),
    "glm4_moe": lambda: transformers.Glm4MoeConfig(**_GROUPS | {"n_group": 1}),
    "gpt_oss": lambda: transformers.GptOssConfig(**_SIZES, num_local_experts=EXPERTS, head_dim=32),
}


def mixture(name, spelling, dtype, device):
    """Its weights are large enough for the experts to matter, and its biases are not zero."""
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name](), dtype=dtype, experts_implementation=spelling)
    with torch.no_grad():
        for tensor in model.model.layers[0].mlp.state_dict().values():
            tensor.normal_(std=0.1)
    return model.to(device).eval()


def layer(name, spelling, dtype, device):
    """Its feed-forward part, with the residual sum."""
    mlp = mixture(name, spelling, dtype, device).model.layers[0].mlp

    def with_residual(x):
        y = mlp(x)
        return x + (y[0] if isinstance(y, tuple) else y)

    return with_residual
