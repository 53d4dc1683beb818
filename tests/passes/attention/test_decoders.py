"""A step of unmodified decoders: every attention and every linear layer is fused, and the caches end as in eager."""

import copy

import pytest
import torch

import fusewright
from tests.decoders import CONFIGS, LAYERS, cached, decoder, step_arguments
from tests.passes.attention.common import verdicts
from tests.passes.common import fused_ops, targets
from tests.support import ALWAYS, DEVICE, assert_matches

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::FutureWarning")]
MATMULS = {torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default}


@torch.no_grad()
def explained(name, attention=None, **sizes):
    model = decoder(name, torch.float32, DEVICE, attention)
    eagers = copy.deepcopy(ours := step_arguments(model, **sizes))
    report = fusewright.explain(model, **ALWAYS)(**ours)
    assert_matches((report.output.logits, cached(ours)), (model(**eagers).logits, cached(eagers)), torch.float16)
    assert verdicts(report) == ["fused"] * LAYERS * (1 + model.config.is_encoder_decoder), str(report)
    return report


@pytest.mark.parametrize("name", CONFIGS)
def test_a_step(name):
    report = explained(name)
    assert sum(op in MATMULS for op in targets(report)) <= 2  # some releases multiply matrices for RoPE's angles


@pytest.mark.parametrize("name", ["gemma2", "gpt2", "whisper"])
def test_a_step_with_attention_written_out(name):
    explained(name, "eager", batch=2)


@pytest.mark.parametrize("sizes", [{}, {"batch": 2, "tokens": 3}], ids=str)
def test_a_layer_is_six_ops(sizes):
    report = explained("qwen3", **sizes)
    assert fused_ops(report).total() == 6 * LAYERS + 1
    assert not {torch.ops.aten.index_put.default, torch.ops.aten.rsqrt.default} & set(targets(report))
