"""`fusewright compare`, on scripts and on exported programs."""

import json
from pathlib import Path

import pytest
import torch

from fusewright.commands import main
from tests.comparing.brief import keep_it_brief
from tests.passes.common import swiglu
from tests.support import exported, randn, sampled

QUICK = ("--policy", "always", "--provider", "reference", "--codegen", "none")

SCRIPT = """
import sys, torch, fusewright
from tests.passes.common import swiglu
from tests.support import DEVICE

class Layer(torch.nn.Module):
    def forward(self, x, count):
        return swiglu(x, x.flip(0)) * count.add_(1)

layers, count = [Layer(), Layer()], torch.zeros((), device=DEVICE)
{}
for rows in sys.argv[1:]:
    for layer in layers:
        layer(torch.ones(int(rows), 8, device=DEVICE), count)
print("count:", int(count))
"""
OP_BY_OP = "backend=fusewright.backend(policy='always', codegen='none')"
OWN = f"layers = [torch.compile(layer, {OP_BY_OP}) for layer in layers]"
WAYS_TO_COMPILE = {
    "stock": ("layers = [torch.compile(layer) for layer in layers]", 1),
    "in place": ("for layer in layers: layer.compile(backend='fusewright', dynamic=True)", 1),
    "decorator": (f"layers = [torch.compile({OP_BY_OP})(layer.forward) for layer in layers]", 1),
    "by name": ("for layer in layers: layer.compile(backend='fusewright?skip=glu&codegen=none')", 0),
    "own pass": ("for layer in layers: layer.compile(options=fusewright.FusionPass(skip='glu').options())", 0),
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keep_it_brief(monkeypatch)


def compare(*arguments):
    """Returns the exit status, or the line that the command ends with."""
    try:
        main(["compare", *arguments])
    except SystemExit as exit:
        return exit.code
    return 0


def script(compiles=OWN, then=""):
    Path("script.py").write_text(SCRIPT.format(compiles) + then)
    return "script.py"


def written():
    document = json.loads(Path("out.json").read_text())
    assert document["format_version"] == 1
    return document["comparisons"]


def test_a_script_runs_as_it_would_and_each_kind_of_call_is_compared_once(capsys):
    assert compare("--json", "out.json", "--limit", "1", script(then="sys.exit(7)"), "3", "3", "4") == 7

    (comparison,), printed = written(), capsys.readouterr()
    assert (comparison["model"], comparison["sites_fused"]) == ("Layer", 1)
    assert "count: 6" in printed.out
    assert "error of the output" in printed.out
    assert "1 more of the script's calls were not compared" in printed.err


@pytest.mark.parametrize("way", sampled(WAYS_TO_COMPILE, "decorator"))
def test_each_way_to_compile(way, capsys):
    compiles, fused = WAYS_TO_COMPILE[way]
    assert compare("--json", "out.json", *QUICK, script(compiles), "3") == 0
    assert [comparison["sites_fused"] for comparison in written()] == [fused]
    assert "count: 2" in capsys.readouterr().out


def test_a_script_goes_on_after_a_comparison_fails(capsys):
    lazy = f"Layer.lazy = torch.nn.LazyLinear(1); {OWN}"
    assert compare(script(lazy), "3") == 1
    printed = capsys.readouterr()
    assert "Layer was not compared: ValueError: the model has a lazy module" in printed.err
    assert "count: 2" in printed.out


def test_a_program():
    torch.export.save(exported(swiglu, (randn(3, 8), randn(3, 8))), "model.pt2")
    assert compare("model.pt2", "--json", "out.json", "--options", '{"fallback_random": true}', *QUICK) == 0
    (comparison,) = written()
    assert (comparison["model"], comparison["sites_fused"]) == ("model.pt2", 1)
    assert comparison["fusewright"]["errors"]["output"] < 1e-5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.py", "there is no file missing.py"),
        ("missing.pt2", "there is no file missing.pt2"),
        ("script.py", "ran nothing through torch.compile"),
        ("--json script.py script.py", "would overwrite"),
        ("--json nowhere/out.json script.py", "there is no folder"),
        ("--json . script.py", "is a folder"),
        ("--limit 0 script.py", "at least 1"),
        ("--mode fast script.py", "Unrecognized mode"),
        ("--options fast script.py", "not JSON"),
        ("--options [] script.py", "must be a dict"),
        ("--skip ropes script.py", "ropes"),
    ],
)
def test_bad_input_is_named_in_one_line(arguments, message):
    script()
    status = compare(*arguments.split())
    assert status.startswith("fusewright compare: ")
    assert message in status
    assert "\n" not in status
