"""`fusewright explain --target`, on scripts and on exported programs."""

import json

import pytest
import torch
import torch.nn.functional as F

from fusewright.commands import main
from tests.passes.common import rope
from tests.support import exported, sampled

pytestmark = pytest.mark.slow

SCRIPT = """
import torch, fusewright
from tests.decoders import decoder, step_arguments
model = decoder("qwen3", torch.bfloat16, "cpu")
del model.model.layers[1:]
with torch.no_grad():
    torch.manual_seed(0)
    expected = model(**step_arguments(model)).logits
    torch.manual_seed(0)
    arguments = step_arguments(model)
    torch.testing.assert_close(torch.compile(model, {})(**arguments).logits, expected, rtol=0, atol=0)
    fusewright.explain(model, target="sm_90", policy="always")(**arguments).to_json("called.json")
"""


@pytest.fixture
def report(tmp_path, monkeypatch):
    def explain(file):
        main(["explain", "--target", "sm_90", "--policy", "always", "--json", "report.json", "--graphs", ".", file])
        return json.loads((tmp_path / "report.json").read_text())

    monkeypatch.chdir(tmp_path)
    return explain


def outline(report):
    return [[site[key] for key in ("family", "outcome", "op", "provider", "source")] for site in report["sites"]]


@pytest.mark.parametrize(
    "how", sampled(["mode='reduce-overhead'", "backend=fusewright.backend(policy='always')"], "mode='reduce-overhead'")
)
def test_a_script_gets_the_sites_of_a_call_and_goes_on_with_its_own_values(report, tmp_path, how):
    (tmp_path / "script.py").write_text(SCRIPT.format(how))
    found, called = report("script.py"), json.loads((tmp_path / "called.json").read_text())

    assert found["target"] == "sm_90" and ["rope", "fused", "chain", "triton"] in [own[:4] for own in outline(found)]
    assert outline(found) == outline(called)


def test_an_exported_program_gets_that_gpus_attention(report, tmp_path):
    def attend(x, cos, sin):
        return F.scaled_dot_product_attention(rope(x, cos, sin), x, x) + torch.arange(128, device=x.device)

    inputs = [torch.zeros(shape, dtype=torch.bfloat16) for shape in [(1, 8, 256, 128), (256, 128), (256, 128)]]
    torch.export.save(exported(attend, inputs), tmp_path / "model.pt2")

    assert [own[:4] for own in outline(report("model.pt2"))] == [["rope", "fused", "rope", "triton"]]
    assert "cudnn_attention" in (tmp_path / "graph0.before.txt").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--target", "h100"], "unknown target 'h100'; choose from sm_80"),
        (["--target", "sm_90", "--verify"], "cannot verify"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(SystemExit, match=message):
        main(["explain", *options, "script.py"])
