"""A training step and a prefill of unmodified models."""

import functools

import pytest
import torch
import transformers

import fusewright
from tests.decoders import CONFIGS, LAYERS, VOCABULARY
from tests.passes.attention.long import DEFAULT, GROUPED, TOKENS, became, padding
from tests.support import ALWAYS, DEVICE, assert_matches

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::FutureWarning"),
    pytest.mark.skipif(DEVICE != "cpu", reason="the outcomes are those of the CPU's back end"),
]
CAUSAL, BOTH, FLEX = (form + GROUPED for form in ("is_causal", "is_causal with the mask", "flex_attention"))
INPUTS = {
    "plain": {},
    "padded": {"attention_mask": padding(left=3, right=4).flatten(1).long()},
    "packed": {"position_ids": torch.arange(TOKENS, device=DEVICE).expand(2, -1) % 10},
}


def model_named(name):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    llama = functools.partial(transformers.LlamaConfig, vocab_size=VOCABULARY, num_hidden_layers=LAYERS, **sizes)
    return transformers.AutoModelForCausalLM.from_config(CONFIGS.get(name, llama)()).eval()


def step(model, given, **settings):
    def results(output):
        return [output.logits, *(torch.autograd.grad(output.loss, [*model.parameters()]) if trains else ())]

    ids, trains = torch.randint(3, VOCABULARY, (2, TOKENS)), torch.is_grad_enabled()
    given = {"input_ids": ids, "labels": ids, "use_cache": False} | given
    report = fusewright.explain(model, **ALWAYS | {"only": "attention"} | settings)(**given)
    assert_matches(results(report.output), results(model(**given)), torch.float16)
    return became(report)


@pytest.mark.parametrize(
    ("name", "inputs", "outcome"),
    [
        ("qwen3", "plain", CAUSAL),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("qwen3", "padded", FLEX),
                ("llama", "packed", FLEX),
                ("gemma3", "plain", CAUSAL),
                ("mistral", "plain", FLEX),
                ("gpt2", "plain", "is_causal"),
            ]
        ),
    ],
)
def test_a_training_step(name, inputs, outcome):
    assert step(model_named(name), INPUTS[inputs]) == [outcome] * LAYERS


@pytest.mark.parametrize(("inputs", "outcome"), [("plain", CAUSAL), ("padded", FLEX)])
def test_a_checkpointed_step(inputs, outcome):
    model = model_named("llama").train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()  # its hook breaks the graph, and so would the wrappers of the `kernels` package
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        assert step(model, INPUTS[inputs]) == [outcome] * LAYERS


@torch.no_grad()
def test_a_padded_prefill_that_fills_a_cache():
    assert step(model_named("llama"), INPUTS["padded"] | {"use_cache": True}, **DEFAULT) == [BOTH] * LAYERS
