"""The recipes run as written, and do what they say. tests/test_examples.py runs the one for `Trainer`."""

import copy
import logging
import pickle
import re

import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel

import fusewright
from tests.decoders import decoder
from tests.manual import snippets
from tests.models import Stack
from tests.support import CHECKOUT, DEVICE, assert_matches, randn

pytestmark = pytest.mark.slow

PAGE = CHECKOUT / "docs/recipes.md"


@pytest.fixture
def follow(tmp_path, monkeypatch, caplog):
    """Runs the snippets that have a word, and returns their variables."""

    def run(word, **given):
        scope = {"torch": torch, "fusewright": fusewright, **given}
        for snippet in (own for own in snippets(PAGE) if word in own):
            exec(compile(snippet, PAGE, "exec"), scope)
        return scope

    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "fusewright")
    with torch.no_grad(), torch._inductor.config.patch(fx_graph_cache=False):  # a hit would skip the passes
        yield run


def sites_logged(caplog):
    return sum(int(fused) + int(kept) for fused, kept in re.findall(r"(\d+) fused, (\d+) kept", caplog.text))


def test_generate(follow):
    model, prompts = decoder("qwen3", torch.float32, DEVICE), {"input_ids": torch.tensor([[5, 6, 7]], device=DEVICE)}
    model.generation_config.max_new_tokens = 3
    expected = model.generate(**prompts)

    assert follow("CompileConfig", decoder=model, prompts=prompts)["tokens"].tolist() == expected.tolist()
    loaded = model.get_compiled_call(model.generation_config.compile_config).get_compiler_config()
    assert loaded["post_grad_custom_pre_pass"] == fusewright.FusionPass(skip="glu")


@pytest.mark.exhaustive
def test_a_diffusers_pipeline(follow, caplog):
    sizes = {"num_attention_heads": 1, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    transformer = FluxTransformer2DModel(num_layers=2, num_single_layers=0, **sizes).to(DEVICE).eval()
    absent = dict.fromkeys(["vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
    pipeline = FluxPipeline(FlowMatchEulerDiscreteScheduler(), transformer=transformer, **absent)
    request = {"prompt_embeds": randn(1, 8, 32), "pooled_prompt_embeds": randn(1, 32), "latents": randn(1, 16, 64)}
    request |= {"height": 64, "width": 64, "num_inference_steps": 2, "output_type": "latent"}
    expected = pipeline(**request).images

    images = follow("pipeline", pipeline=pipeline, request=request)["images"]

    assert_matches(images, expected, torch.float16)
    assert sites_logged(caplog) >= 6


@pytest.mark.exhaustive
def test_aotinductor(follow, caplog):
    model, inputs = Stack(1), tuple(Stack.inputs())
    assert_matches(follow("aoti", model=model, inputs=inputs)["outputs"], model(*inputs))
    assert sites_logged(caplog) == 2


def test_the_pass_survives_what_vllm_does_with_its_configuration(follow):
    """It is pickled for the workers, hashed by `uuid()`, and copied for Inductor."""
    given = follow("compilation_config")["compilation_config"]["inductor_compile_config"]
    ((hook, arrived),) = copy.deepcopy(pickle.loads(pickle.dumps(given))).items()

    assert hasattr(torch._inductor.config, hook) and arrived == fusewright.FusionPass()
    assert given[hook].uuid() == arrived.uuid() != fusewright.FusionPass(skip="glu").uuid()
