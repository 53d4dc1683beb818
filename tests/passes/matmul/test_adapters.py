"""An unmerged LoRA with many rows."""

import re

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from torch._inductor.utils import run_and_get_code

import fusewright
from fusewright.lowerings.providers.cublas import CublasProvider
from tests.passes.common import adaln, each
from tests.support import ALWAYS, DEVICE, assert_matches, randn, rewritten

TOKENS, WIDTH, RANK = 70, 32, 8


def inputs(dtype=torch.float32):
    return [randn(*shape, dtype=dtype) for shape in ((2, TOKENS, WIDTH), (WIDTH, WIDTH), (RANK, WIDTH), (WIDTH, RANK))]


def delta(x, down, up):
    return F.linear(F.linear(x, down), up)


def stages_in(report):
    calls = report.graphs[-1].after.graph.find_nodes(op="call_function", target=torch.ops.fusewright.chain.default)
    return sorted(re.search(r"'stages':\[\{'(\w+)'", call.args[0])[1] for call in calls)


SUMS = {
    "scaled last": lambda x, w, *lora: F.linear(x, w, w[0]) + delta(x, *lora) * 0.5,
    "not scaled": lambda x, w, *lora: delta(x, *lora) + F.linear(x, w),
    "with alpha": lambda x, w, *lora: torch.sub(F.linear(x, w), delta(x, *lora) / 4, alpha=3),
    "by a scalar tensor": lambda x, w, *lora: F.linear(x, w) + w[0, 0] * delta(x, *lora),
    "flat, before a matmul": lambda x, w, *lora: (F.linear(y := x.flatten(0, 1), w) + 2 * delta(y, *lora)) @ w,
}


@each("fn", SUMS)
def test_the_second_product_accumulates_into_the_first(fn):
    report = rewritten(fn, *inputs())
    assert (report.counts, stages_in(report)) == ({"projections": 1}, ["Accumulated"])


NO_SUMS = {
    "a pointwise op reads it": lambda x, w, *lora: (F.linear(x, w) + delta(x, *lora)).relu(),
    "the base is an input": lambda x, w, *lora: x + delta(x, *lora),
    "the base is returned too": lambda x, w, *lora: (y := F.linear(x, w), y + delta(x, *lora)),
    "the product is returned too": lambda x, w, *lora: (d := delta(x, *lora), F.linear(x, w) + d),
    "the base is scaled": lambda x, w, *lora: torch.add(delta(x, *lora), F.linear(x, w), alpha=2),
    "the base is broadcast": lambda x, w, *lora: F.linear(x[:1], w) + delta(x, *lora),
    "a scale for each channel": lambda x, w, *lora: F.linear(x, w) + delta(x, *lora) * w[0],
    "times zero": lambda x, w, down, up: F.linear(x, w) + delta(x, down, up * torch.inf) * 0.0,
}


@each("fn", NO_SUMS)
def test_any_other_sum_stays(fn):
    assert not stages_in(rewritten(fn, *inputs()))


def test_a_scale_that_could_overflow_float16_is_declined():
    report = rewritten(SUMS["by a scalar tensor"], *inputs(torch.float16))
    assert "could overflow float16" in report.sites[0].reason


@torch.no_grad()
def test_a_scale_that_is_a_length_stays():
    x, *weights = inputs()
    weights = [nn.Parameter(own) for own in weights]

    def fn(x):
        return F.linear(x, weights[0]) + delta(x, *weights[1:]) * x.shape[1]

    assert_matches(torch.compile(fn, backend=fusewright.backend(**ALWAYS), dynamic=True)(x), fn(x))


def test_a_sum_before_a_norm_is_a_stage_of_its_chain():
    def fn(x, w, *lora):
        return adaln(F.linear(x, w) + delta(x, *lora) * 0.5, x[:, :1], x[:, 1:2])

    report = rewritten(fn, *inputs())
    assert (report.counts, stages_in(report)) == ({"adaln": 1}, ["Pointwise"])


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        heads = (layer(x).unflatten(-1, (2, -1)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        return self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


def adapted(dtype=torch.float32):
    config = LoraConfig(r=RANK, rank_pattern={"k": 16}, target_modules="q|k|v|out", init_lora_weights=False)
    return inject_adapter_in_model(config, Attention()).eval().to(DEVICE, dtype)


def test_the_adapters_of_one_input_share_a_launch():
    report = rewritten(adapted(), inputs()[0])
    assert stages_in(report) == [*["Accumulated"] * 4, "Stacked"]


@torch.no_grad()
def test_an_adapter_that_is_swapped_or_rescaled_is_seen():
    model, x = adapted(), inputs()[0]
    compiled = torch.compile(model, backend=fusewright.backend(**ALWAYS))
    for scale in (1.0, 0.5, 3.0, 0.25):
        model.k.lora_A["default"].weight.normal_()
        model.v.lora_B["default"].weight = nn.Parameter(randn(WIDTH, RANK))
        for layer in (model.q, model.v):
            layer.set_scale("default", scale)
        assert_matches(compiled(x), model(x))


@torch.no_grad()
def test_float32_adapters_on_a_narrow_base_keep_their_precision():
    model, x = adapted(torch.bfloat16), inputs(torch.bfloat16)[0]
    for name, parameter in model.named_parameters():
        parameter.data = parameter.float() * 1.001 if "lora" in name else parameter.data
    report = fusewright.explain(model, **ALWAYS)(x)
    assert stages_in(report) == ["Stacked"]
    assert (report.output != model(x)).float().mean() < 0.01


def test_training_gives_eagers_gradients():
    model, x = adapted(), inputs()[0]
    report, trained = fusewright.explain(model, **ALWAYS)(x), [own for own in model.parameters() if own.requires_grad]
    assert report.counts["projections"] >= 4
    assert_matches(*(torch.autograd.grad(out.square().sum(), trained) for out in (report.output, model(x))))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"cpp_wrapper": True}], ids=str)
@torch.no_grad()
def test_inductor_adds_in_place(options, monkeypatch):
    monkeypatch.setattr(CublasProvider, "serves", lambda *_: True)
    model, x = adapted(), inputs()[0]
    backend = fusewright.backend(policy="always", provider="cublas")
    compiled = torch.compile(model, backend=backend, options=options, dynamic=not options)
    out, (code,) = run_and_get_code(compiled, x)
    assert_matches(out, model(x))
    assert options or (code.count("aten.addmm_.default("), code.count("extern_kernels.mm(")) == (4, 2)
