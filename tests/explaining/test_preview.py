"""`explain(model, target=...)`: what a GPU would get, found without one."""

import json
import re
import threading
from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, DynamicCache, MixtralConfig

import fusewright
from fusewright.explaining.preview.backward import gradients
from tests.decoders import decoder, step_arguments
from tests.explaining import previewed
from tests.passes.common import adaln, rope
from tests.support import assert_matches, sampled

pytestmark = pytest.mark.slow

preview = partial(fusewright.explain, target="sm_90")


def empty(*shapes, **options):
    return [torch.empty(shape, dtype=torch.bfloat16, device="meta", **options) for shape in shapes]


def fused(report):
    return Counter((site.family, site.provider) for site in report.sites if site.outcome == "fused")


def ops_of(report):
    return [str(node.target) for node in report.graphs[0].before.graph.nodes if node.op == "call_function"]


ROTATED = empty((2, 32, 4096, 128), (4096, 128), (4096, 128))


@torch.no_grad()
def test_a_decode_step_on_the_meta_device_gets_the_kernels():
    report = preview(previewed.decode_step("meta"))()

    assert fused(report) == {
        (f, "triton"): n for f, n in {"projections": 9, "rope": 4, "attention": 2, "glu": 2}.items()
    }
    assert previewed.back_ends(report) == ["cudnn"] * 2
    assert (report.output, report.graph_breaks, report.failures) == (None, (), ())


@pytest.mark.exhaustive
@torch.no_grad()
def test_a_diffusion_model_gets_the_kernels():
    found = fused(preview(previewed.denoising_step("meta"))())
    assert found["rope", "triton"] == 4 and found["adaln", "triton"] and found["linear_gelu", "cublas"]


@pytest.mark.parametrize("cache", sampled(["static", "dynamic"], "static"))
@torch.no_grad()
def test_a_model_and_its_cache_on_the_cpu_are_left_as_they_were(cache):
    model = decoder("mistral", torch.bfloat16, "cpu")
    model.lock, arguments = threading.Lock(), step_arguments(model, filled=2)
    if cache == "dynamic":
        arguments["past_key_values"] = DynamicCache(config=model.config)
        model(**arguments)
    layers = arguments["past_key_values"].layers
    before, keys = [dict(vars(layer)) for layer in layers], [layer.keys.clone() for layer in layers]
    weights, length = list(model.parameters()), int(layers[0].get_seq_length())

    report = preview(model)(**arguments)

    assert "model.layers.1.self_attn.o_proj" in {site.module for site in report.sites if site.outcome == "fused"}
    assert all(vars(layer)[name] is own for layer, was in zip(layers, before, strict=True) for name, own in was.items())
    assert all(a is b and a.is_cpu for a, b in zip(model.parameters(), weights, strict=True))
    assert_matches([layer.keys for layer in layers], keys)
    assert layers[0].get_seq_length() == length


def test_each_form_of_the_report_says_that_it_is_a_preview():
    report = fusewright.explain(rope, target="sm_90a", policy="always")(*ROTATED)

    assert report.target == json.loads(report.to_json())["target"] == "sm_90"
    assert str(report).startswith("fusewright preview for sm_90: 1 fused")
    assert "fusewright preview for sm_90" in report.to_html()
    with pytest.raises(AssertionError, match="preview for sm_90"):
        report.require(glu=1)


def test_the_target_decides():
    def layer(x, weight, bias):
        return F.gelu(F.linear(x, weight, bias), approximate="tanh")

    inputs = empty((4096, 3072), (12288, 3072), (12288,))
    assert fused(preview(layer)(*inputs)) == {("linear_gelu", "cublas"): 1}
    assert fusewright.explain(layer, target="gfx942")(*inputs).sites[0].outcome == "kept"
    assert preview(layer, skip="linear_gelu")(*inputs).sites == ()


@pytest.mark.parametrize("column", sampled([1, 2, 3], 1))
def test_attention_gets_the_back_end_of_that_gpu(column):
    target = [None, "sm_90", "sm_80", "gfx942"][column]
    with torch.inference_mode():
        report = fusewright.explain(previewed.attentions("cpu"), target=target, only=())()
    assert Counter(previewed.back_ends(report)) == Counter(filter(None, (row[column] for row in previewed.ATTENTIONS)))


def test_sdpa_kernel_and_autocast_hold():
    (x,) = (own.float() for own in empty((2, 4, 128, 64)))
    explain = preview(lambda x: F.scaled_dot_product_attention(x, x, x))
    with torch.autocast("cpu", torch.bfloat16), sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        assert previewed.back_ends(explain(x)) == ["flash"]
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), pytest.raises(Exception, match="none of the attention back ends"):
        explain(x)


def test_the_model_sees_the_gpu_on_both_sides_of_a_graph_break():
    def model(x):
        cos = torch.ones(4096, 128, device=x.device, dtype=x.dtype).cumsum(0) * torch.tensor(2.0, device=x.device)
        x = rope(x, cos, cos.sin())
        torch._dynamo.graph_break()
        return rope(x, cos, cos.cos()) if x.is_cuda else x

    report = preview(model, policy="always")(ROTATED[0])
    assert (fused(report), len(report.graphs), len(report.graph_breaks)) == ({("rope", "triton"): 2}, 2, 1)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a card that is present answers for itself")
def test_a_model_can_ask_for_the_cards_properties():
    def model(x, cos, sin):
        card = torch.cuda.get_device_properties(torch.cuda.current_device())
        return rope(x.cuda(), cos, sin) if (card.major, card.multi_processor_count) == (9, 132) else x

    reports = [fusewright.explain(model, target=own, policy="always")(*ROTATED) for own in ("sm_90", "sm_80")]
    assert [report.counts for report in reports] == [{"rope": 1}, {}]


@pytest.mark.parametrize("target", sampled(["sm_90", "sm_80", "gfx942"], "sm_90"))
@torch.no_grad()
def test_a_mixture_whose_spelling_transformers_chooses(target):
    config = MixtralConfig(num_hidden_layers=1)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    report = fusewright.explain(model, target=target, policy="always")(torch.zeros(4, 1, dtype=torch.int64))
    assert fused(report)["experts", "triton"] == 2  # the router and the experts


TABLES = [own.new_empty(own.shape, device="cpu") for own in ROTATED[1:]]


def test_what_a_function_refers_to_is_on_the_gpu_too_and_stays_as_it_was():
    seen, norm = [], torch.nn.RMSNorm(128, dtype=torch.bfloat16)

    def model(x):
        seen.append(x)
        return rope(norm(x), *TABLES)

    with torch.no_grad():
        assert fused(preview(model)(ROTATED[0])) == {("rope", "triton"): 1}
    assert seen == [] and all(own.is_cpu for own in (*TABLES, norm.weight))


def test_a_weight_is_known_for_a_parameter_and_none_is_allocated():
    class Scaled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale, self.shift = map(torch.nn.Parameter, empty((1, 1, 1024), (1, 1, 1024)))
            self.table = torch.nn.Parameter(*empty((2**32, 1024)))  # 8 TiB

        def forward(self, tokens):
            return adaln(F.embedding(tokens, self.table), self.scale, self.shift)

    model, tokens = Scaled(), torch.zeros(2, 64, dtype=torch.int64)
    with torch.no_grad():
        assert not preview(model)(tokens).counts  # a plain norm, with its weight and its bias
        assert preview(adaln)(*empty((2, 64, 1024), (1, 1, 1024), (1, 1, 1024))).counts == {"adaln": 1}


def test_the_backward_graph_is_covered_when_an_input_needs_a_gradient():
    def step(x, cos, sin):
        checkpoint(rope, x, cos, sin, use_reentrant=False).atan().sum().backward()

    (x,) = empty(ROTATED[0].shape, requires_grad=True)
    report = preview(step, policy="always")(x, *ROTATED[1:])

    assert [pair.kind for pair in report.graphs] == ["joint", "forward", "backward"]
    assert {site.graph for site in report.sites if site.outcome == "fused"} >= {"forward", "backward"}
    assert all(site.source.startswith("common.py:") for site in report.sites) and x.grad is None


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_checkpointed_attention_needs_no_generator_of_the_gpu(dropout):
    def attend(x, cos, sin):
        return F.scaled_dot_product_attention(rope(x, cos, sin), x, x, dropout_p=dropout).sin()

    (x,) = empty(ROTATED[0].shape, requires_grad=True)
    report = preview(partial(checkpoint, attend, use_reentrant=False), policy="always")(x, *ROTATED[1:])

    assert {site.graph for site in report.sites if site.outcome == "fused"} >= {"forward", "backward"}


def test_the_backward_pass_is_traced_op_for_op_as_by_the_engine():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, times, x):
            ctx.save_for_backward(x)
            return x * x, x + times

        @staticmethod
        def backward(ctx, first, second):
            return None, 2 * first * ctx.saved_tensors[0] + second

    def step(differentiate, x, weight, unused):
        first, second = (F.layer_norm(x, [8]) * weight.float() + x).chunk(2, -1)
        outputs = [Square.apply(3, first)[0] @ first.mT, F.silu(second) * second]
        return differentiate(outputs, [own.detach().cos() for own in outputs], [x, weight, unused])

    def by_the_engine(outputs, seeds, inputs):
        return torch.autograd.grad(outputs, inputs, seeds, allow_unused=True)

    inputs = [own.requires_grad_() for own in (torch.randn(2, 3, 8), torch.randn(8).bfloat16(), torch.randn(1))]
    ways = [partial(step, way) for way in (torch.no_grad()(gradients), by_the_engine)]
    assert_matches(*(way(*inputs) for way in ways))
    graphs = [make_fx(way)(*inputs).graph for way in ways]
    for graph in graphs:
        graph.eliminate_dead_code()
    ours, engines = ([node.target for node in graph.nodes][3:] for graph in graphs)
    assert ours == engines


def test_the_process_is_left_as_it_was(tmp_path, monkeypatch):
    def model(x):
        return F.scaled_dot_product_attention(rope(x, x[0, 0], x[0, 1]), x, x)

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    x, was_initialised = torch.randn(2, 4, 16, 64, requires_grad=True), torch.cuda.is_initialized()
    patched = torch.autograd._engine_run_backward, torch.cuda.get_device_capability, torch.get_rng_state().tolist()

    assert previewed.back_ends(preview(model)(x))[0] == "efficient"

    assert patched == (
        torch.autograd._engine_run_backward,
        torch.cuda.get_device_capability,
        torch.get_rng_state().tolist(),
    )
    assert torch.cuda.is_available() or torch.cuda.is_initialized() == was_initialised
    assert not [file for file in tmp_path.rglob("*") if file.is_file()]
    report = fusewright.explain(model, codegen="none")(x)
    assert report.target is None and "aten._scaled_dot_product_flash_attention_for_cpu.default" in ops_of(report)
    assert_matches(*(torch.autograd.grad(out.sum(), x) for out in (report.output, model(x))))


def test_a_branch_on_values_is_an_error_that_names_its_line():
    with pytest.raises(ValueError, match=r"test_preview.py:\d+ needs a tensor's values"):
        preview(lambda x: x.sin() if x.sum() > 0 else x)(torch.ones(3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": "h100"}, "unknown target 'h100'; choose from sm_80, sm_89, sm_90, sm_100, gfx90a"),
        ({"target": 90}, "unknown target 90; choose from sm_80"),
        ({"target": "ascend"}, "there is no preview for ascend"),
        ({"target": "sm_90", "verify": True}, "a preview computes nothing, so it cannot verify"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        fusewright.explain(rope, **arguments)
