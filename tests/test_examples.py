"""Each example runs as a script, and fuses what it says. The quickstart and the collectives' are tested elsewhere."""

import json
import logging
import os
import re
import runpy
import sys
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pytest
import torch
from accelerate.state import AcceleratorState
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from fusewright.commands import main
from tests.support import DEVICE

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    def printed(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return printed


@pytest.fixture
def explain(tmp_path, capsys):
    def report(name, *options):
        main(["explain", *options, "--verify", "--json", str(tmp_path / "report.json"), str(EXAMPLES / name)])
        assert "The result matches eager's." in capsys.readouterr().out
        return json.loads((tmp_path / "report.json").read_text())

    return report


def test_repeated_blocks(explain):
    report = explain("repeated_blocks.py", "--policy", "always", "--codegen", "none")
    assert report["graphs"] < 6  # the layers
    assert report["counts"]["rope"] == 2 * report["graphs"] <= 2 * report["counts"]["adaln"]
    assert "FluxTransformerBlock.attn" in {site["module"] for site in report["sites"]}


@pytest.mark.slow
def test_own_pipeline(explain, tmp_path):
    (site,) = explain("own_pipeline.py", "--graphs", str(tmp_path))["sites"]
    assert (site["op"], site["outcome"]) == ("adaln", "fused")
    assert "aten._assert_async" not in (tmp_path / "graph0.before.txt").read_text()


def test_exported(run):
    printed = run("exported.py")
    assert all(f"{op}.default" in printed for op in ("adaln", "glu", "residual_gate"))
    assert "The result matches eager's." in printed


def test_inspection(run, tmp_path):
    assert "in model.layers.{0-1}.self_attn" in run("inspection.py")
    assert "qk_rope on" in (tmp_path / "report.html").read_text()


@pytest.fixture
def tiny_model(tmp_path):
    """The folder of a one-layer model with random weights, in place of the pretrained one."""
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(32)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w1", chat_template="{{ messages[0]['content'] }}"
    )
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "vocab_size": 32}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, eos_token_id=None, initializer_range=0.5, **sizes))
    for part in (tokenizer, model):
        part.save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


@pytest.mark.slow
def test_finetune(run, tiny_model, caplog, request, monkeypatch):
    caplog.set_level(logging.INFO, "fusewright")  # which restores the level afterwards
    request.addfinalizer(lambda: AcceleratorState._reset_state(reset_partial_state=True))
    monkeypatch.setattr("transformers.training_args.enable_tf32", lambda _: None)  # which would reach later tests

    # A hit in the cache would skip the passes, and Trainer leaves its settings in the environment.
    with torch._inductor.config.patch(fx_graph_cache=False), mock.patch.dict(os.environ):
        printed = run("finetune.py", tiny_model)

    losses = [float(loss) for loss in re.findall(r"'loss': '?([\d.]+)", printed)]
    assert len(losses) == 4 and all(later < earlier for earlier, later in pairwise(losses))
    fused = [int(count) for count in re.findall(r"(\d+) fused", caplog.text)]
    assert len(fused) >= 2  # the forward graph and the backward one
    assert DEVICE != "cpu" or any(fused)


@pytest.mark.slow
def test_generate(run, tiny_model):
    printed = run("generate.py", tiny_model)

    assert re.search(r"1×  attention +fused", printed)
    assert len(set(printed.splitlines()[1].split())) > 2
    assert DEVICE != "cpu" or printed.endswith("These are the tokens that eager writes.\n")


@pytest.mark.slow
@pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU it runs in bfloat16, where the tokens may differ")
def test_a_pretrained_model_writes_eagers_tokens_for_a_left_padded_batch(run):
    try:
        folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"])
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")

    printed = run("generate.py", folder)

    assert re.search(r"30×  attention +fused", printed)
    assert printed.endswith("These are the tokens that eager writes.\n")
