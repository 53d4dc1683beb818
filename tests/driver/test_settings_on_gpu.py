"""Whole models under the settings that people combine, and weights and sizes that change after the first call."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.utils import run_and_get_code
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import fusewright
from tests.passes.common import each, layer_norm, rms_norm, swiglu
from tests.support import assert_matches, randn

MODES = "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs", "lite"
# The mode, dynamic, autocast and the C++ wrapper.
SETTINGS = [
    (mode, *(flag != flipped for flag in flags))
    for mode, flags in zip(MODES, itertools.cycle(itertools.product([False], [False, True], [False, True])))
    for flipped in (False, True)
]


def test_every_pair_of_settings_is_tried():
    for first, second in itertools.combinations(zip(*SETTINGS, strict=True), 2):
        assert set(zip(first, second, strict=True)) == set(itertools.product(first, second))


def language_model(_, kind="qwen3", **config):
    """Decodes a few tokens from a static cache, at two batch sizes. With float32 weights, autocast would fail in it."""
    from transformers import AutoConfig, AutoModelForCausalLM, StaticCache

    config |= {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 4, "num_key_value_heads": 2}
    config |= {"vocab_size": 256, "num_hidden_layers": 2, "head_dim": 128}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **config))
    model, tokens = model.to("cuda", torch.bfloat16).eval(), torch.randint(256, (5, 9), device="cuda")

    def outputs(forward, is_dynamic):
        for batch in (3, 5)[: 1 + is_dynamic]:
            cache = StaticCache(config=model.config, max_cache_len=24)
            model(tokens[:batch, :5].clone(), past_key_values=cache)
            for step in range(5, 9):
                yield forward(tokens[:batch, step : step + 1].clone(), past_key_values=cache).logits.clone()

    return model, outputs


def diffusion_model(dtype):
    """Denoises a few steps, at two sizes."""
    from diffusers import FluxTransformer2DModel

    sizes = {"num_attention_heads": 10, "joint_attention_dim": 64, "pooled_projection_dim": 32}
    model = FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes).to("cuda", dtype).eval()
    image, text, pooled = (randn(1, *shape, dtype=dtype) for shape in ((1000, 64), (48, 64), (32,)))
    places = torch.randint(30, (1000, 3), device="cuda").float()

    def outputs(forward, is_dynamic):
        for length, time in itertools.product((1000, 777)[: 1 + is_dynamic], torch.rand(3, 1).cuda()):
            inputs = image[:, :length], text, pooled, time, places[:length], places[:48]
            yield forward(*(x.clone() for x in inputs)).sample.clone()

    return model, outputs


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:fusewright fuses nothing")
@pytest.mark.parametrize(("mode", "dynamic", "autocast", "cpp_wrapper"), SETTINGS)
@pytest.mark.parametrize("build", [language_model, diffusion_model])
@torch.no_grad()
def test_a_model_gives_stocks_values(build, mode, dynamic, autocast, cpp_wrapper):
    model, outputs = build(torch.float32 if autocast else torch.bfloat16)

    def run(backend):
        torch._dynamo.reset()
        torch.manual_seed(1)
        compiled = torch.compile(model.forward, backend=backend, mode=mode, dynamic=dynamic)
        few_templates = {"test_configs.max_mm_configs": 1}
        with (
            config.patch({"cpp_wrapper": cpp_wrapper, **few_templates}),
            torch.autocast("cuda", torch.bfloat16, autocast),
        ):
            return run_and_get_code(lambda: list(outputs(compiled, dynamic)))

    try:
        expected, stock_code = run("inductor")
    except Exception as error:
        pytest.skip(f"stock fails too: {error!r}"[:300])
    actual, code = run("fusewright")

    assert ("fusewright_" in "".join(code)) == (mode != "lite")
    assert len(code) <= len(stock_code)
    assert_matches(actual, expected, torch.bfloat16)


def with_a_lora():
    from peft import LoraConfig, inject_adapter_in_model

    model, outputs = diffusion_model(torch.bfloat16)
    config = LoraConfig(r=16, target_modules=["to_q", "to_k", "to_v", "proj_mlp", "net.2"], init_lora_weights=False)
    return inject_adapter_in_model(config, model).eval(), outputs


def in_float8():
    ao = pytest.importorskip("torchao.quantization")
    recipe = ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow(), set_inductor_config=False)
    model, outputs = diffusion_model(torch.bfloat16)
    for blocks in (model.transformer_blocks, model.single_transformer_blocks):
        ao.quantize_(blocks, recipe)
    return model, outputs


def with_experts():
    """Each token takes every expert, so that rounding cannot change its choice."""
    experts = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
    return language_model(None, "qwen3_moe", experts_implementation="batched_mm", **experts)


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("build", "family"), [(with_a_lora, "projections"), (in_float8, "quantize"), (with_experts, "experts")]
)
@torch.no_grad()
def test_a_variant_gives_stocks_values_under_cuda_graphs(build, family, dynamic):
    model, outputs = build()

    def run(backend):
        torch._dynamo.reset()
        torch.manual_seed(1)
        counters.clear()
        compiled = torch.compile(model.forward, backend=backend, mode="reduce-overhead", dynamic=dynamic)
        return list(outputs(compiled, dynamic)), counters["inductor"]["cudagraph_skips"]

    def explained(*args, **kwargs):
        report = fusewright.explain(model.forward, codegen="none")(*args, **kwargs)
        assert (family, "fused") in {(site.family, site.outcome) for site in report.sites}
        return report.output

    next(outputs(explained, False))
    (expected, stock_skips), (actual, skips) = run("inductor"), run("fusewright")

    assert skips <= stock_skips
    assert_matches(actual, expected, torch.bfloat16)


class Normed(torch.nn.Module):
    def __init__(self, change_eps):
        super().__init__()
        self.eps, self.change_eps = 0.25, change_eps

    def forward(self, x, scale):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.change_eps(self.eps)) * (1 + scale)


@pytest.mark.gpu
@each("change_eps", {"as it is": lambda eps: eps, "doubled": lambda eps: eps * 2})
@torch.no_grad()
def test_an_eps_on_the_host_under_cuda_graphs(change_eps):
    model = Normed(change_eps)
    compiled = torch.compile(model, backend=fusewright.backend(policy="always"), dynamic=True, mode="reduce-overhead")
    counters.clear()
    for model.eps, length in itertools.product((0.25, 0.25, 0.25, 3.0), (5, 9)):
        inputs = randn(2, length, 64), randn(2, 1, 64)
        assert_matches(compiled(*inputs), model(*inputs))
    assert not counters["inductor"]["cudagraph_skips"]


class Projections(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(512, 1024, bias=False) for _ in range(4))

    def forward(self, x):
        query, key, gate, up = (layer(x) for layer in self.layers)
        return query, key, swiglu(gate, up)


def shifted(model):
    vector = parameters_to_vector(model.parameters())
    vector_to_parameters(F.pad(vector * 2, (1, 0))[1:], model.parameters())
    return model


@pytest.mark.gpu
@each("options", {"plain": {}, "cuda graphs": {"triton.cudagraphs": True}, "c++": {"cpp_wrapper": True}})
@torch.no_grad()
def test_weights_that_become_unaligned(options):
    first, x = Projections().to("cuda", torch.bfloat16), randn(4, 512, dtype=torch.bfloat16)

    def check(model):
        for _ in range(3):
            assert_matches(torch.compile(model, backend="fusewright", options=options)(x), model(x))

    _, (code, *_) = run_and_get_code(check, first)
    assert code.count("def fusewright_") >= 2
    check(shifted(copy.deepcopy(first)))
    check(shifted(first))


def quantised(x):
    scale = x.abs().amax(-1, keepdim=True) / 127
    return (x / scale).round().clamp(-128, 127).char() * scale


OVER_TIME = {
    "a norm": lambda x, y, gate: layer_norm(x) * (1 + y),
    "a gate": lambda x, y, gate: x + gate * y,
    "a gate and a norm": lambda x, y, gate: (z := x + gate * y, rms_norm(z) * (1 + gate)),
    "a glu of a slice": lambda x, y, gate: swiglu(x[:, 1:], y[:, :-1]),
    "a quantised glu": lambda x, y, gate: quantised(swiglu(x, y)),
}


@pytest.mark.gpu
@pytest.mark.parametrize("cpp_wrapper", [False, True])
@each("fn", OVER_TIME)
@torch.no_grad()
def test_a_dynamic_last_axis_compiles_once(fn, cpp_wrapper):
    options = {"cpp_wrapper": cpp_wrapper}
    compiled = torch.compile(fn, backend=fusewright.backend(policy="always"), dynamic=True, options=options)
    precision = torch.bfloat16 if fn is OVER_TIME["a quantised glu"] else torch.float32  # a tie may round either way

    def check(length):
        inputs = randn(2, 5, length), randn(2, 5, length), randn(2, 5, 1)
        assert_matches(compiled(*inputs), fn(*inputs), precision)

    assert "def fusewright_" in run_and_get_code(check, 1600)[1][-1]
    with torch.compiler.set_stance("fail_on_recompile"):
        for length in (1601, 48, 1600, 2050, 4000):
            check(length)
