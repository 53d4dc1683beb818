"""`fusewright explain`, on scripts and on exported programs."""

import json
import shutil
import sys
import zipfile

import pytest
import torch

from fusewright.commands import main
from tests.explaining.faults import plant
from tests.models import Stack

QUICK = ("--policy", "always", "--provider", "reference", "--codegen", "none")

SCRIPT = """
import sys, torch
from tests.models import Stack
model = Stack(2)
{}
if __name__ == "__main__":
    with torch.no_grad():
        model(*Stack.inputs())
    print("arguments:", sys.argv[1:])
"""

OURS = "import fusewright; ours = fusewright.FusionPass(policy='always', only='glu'); "
WAYS_TO_COMPILE = {
    "stock": ("model = torch.compile(model)", {"rope": 2, "glu": 2}),
    "with a mode": ("model = torch.compile(model, mode='max-autotune-no-cudagraphs')", {"rope": 2, "glu": 2}),
    "by name": ("model.compile(backend='fusewright')", {"rope": 2, "glu": 2}),
    "each layer": ("for layer in model.layers: layer.compile()", {"rope": 1, "glu": 1}),
    "own settings": (
        "import fusewright; model.compile(backend=fusewright.backend(only='rope', codegen='none'))",
        {"rope": 2},
    ),
    "own pass": (OURS + "model.compile(options={'post_grad_custom_pre_pass': lambda graph: ours(graph)})", {"glu": 2}),
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def explain(*arguments):
    """Returns the exit status, or the line that the command ends with."""
    try:
        main(["explain", *map(str, arguments)])
    except SystemExit as exit:
        return exit.code
    return 0


@pytest.fixture
def script(tmp_path):
    def write(compiles="model = torch.compile(model)", then=""):
        (tmp_path / "script.py").write_text(SCRIPT.format(compiles) + then)
        return "script.py"

    return write


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "model.pt2"
    batch = {0: torch.export.Dim.DYNAMIC}
    torch.export.save(torch.export.export(Stack(2), tuple(Stack.inputs()), dynamic_shapes=(batch, None, None)), path)
    return path


@pytest.mark.parametrize(("compiles", "counts"), WAYS_TO_COMPILE.values(), ids=WAYS_TO_COMPILE)
def test_a_script_is_reported_however_it_compiles(script, tmp_path, compiles, counts):
    assert explain(*QUICK, "--json", "report.json", script(compiles)) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["counts"], report["graphs"]) == (counts, 1)


def test_a_script_gets_its_arguments_and_its_folder(script, tmp_path, capsys):
    (tmp_path / "beside_the_script.py").write_text("import os; os.mkdir('elsewhere'); os.chdir('elsewhere')")
    before = sys.argv, sys.path, torch._TorchCompileInductorWrapper.__call__
    outputs = "--html", "report.html", "--graphs", "graphs"
    assert explain(*QUICK, *outputs, script(then="import beside_the_script"), "-n", "3", "--json", "theirs") == 0

    printed = capsys.readouterr()
    assert "arguments: ['-n', '3', '--json', 'theirs']" in printed.out
    assert "--json follows the script, so it goes to the script" in printed.err
    assert "in Stack.layers.{0-1}.mlp" in printed.out
    assert "Stack.layers.{0-1}.mlp" in (tmp_path / "report.html").read_text()
    assert "torch.ops.fusewright" not in (tmp_path / "graphs/graph0.before.txt").read_text()
    assert "torch.ops.fusewright.rope" in (tmp_path / "graphs/graph0.after.txt").read_text()
    assert (sys.argv, sys.path, torch._TorchCompileInductorWrapper.__call__) == before


def test_a_script_that_trains_has_its_backward_graph_reported(script, tmp_path, capsys):
    trains = script(then="model(*Stack.inputs()).sum().backward()")
    assert explain(*QUICK, "--verify", "--json", "report.json", trains) == 0
    assert "declined in 4 graphs" in capsys.readouterr().out
    fused = [site for site in json.loads((tmp_path / "report.json").read_text())["sites"] if site["outcome"] == "fused"]
    assert {site["graph"] for site in fused} >= {"inference", "joint", "forward"}
    assert all(site["verification"]["passed"] for site in fused)


@pytest.mark.parametrize(("ending", "status"), [("sys.exit(3)", 3), ("raise KeyError('planted')", 1)])
def test_a_script_that_fails_keeps_its_status_and_its_report(script, tmp_path, capsys, ending, status):
    assert explain(*QUICK, "--json", "report.json", script(then=ending)) == status
    assert json.loads((tmp_path / "report.json").read_text())["counts"]["glu"] == 2
    assert ("KeyError: 'planted'" in capsys.readouterr().err) == (status == 1)


@pytest.mark.slow
def test_a_warm_cache_does_not_empty_a_scripts_report(script, capsys):
    arguments = "--policy", "always", script()
    assert explain(*arguments) == 0
    cold = capsys.readouterr().out
    torch._dynamo.reset()
    assert explain(*arguments) == 0
    assert "4 fused, 0 kept, 2 declined in 1 graph" in cold
    assert capsys.readouterr().out == cold


def test_an_exported_program(program, tmp_path, capsys):
    assert explain(program, *QUICK, "--verify", "--json", "report.json", "--skip", "glu,adaln") == 0
    assert "Verified 2 sites: none differs" in capsys.readouterr().out
    sites = [site for site in json.loads((tmp_path / "report.json").read_text())["sites"] if site["op"]]
    assert [(site["module"], site["op"]) for site in sites] == [("layers.0", "rope"), ("layers.1", "rope")]
    assert sites[0]["source"].startswith("models.py:")
    assert sites[0]["result"]["shape"][0].startswith("s")


def test_a_mismatch_fails_the_command(program, monkeypatch, capsys):
    plant(monkeypatch, "glu", 2, lambda right: right + 1)
    assert explain(*QUICK, "--verify", program) == 1
    assert "in layers.1.mlp" in next(line for line in capsys.readouterr().out.split("\n") if "MISMATCH" in line)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.py"], "there is no file missing.py"),
        (["missing\x1b[2J.pt2"], r"there is no file missing\x1b[2J.pt2"),
        (["."], ". is a folder"),
        (["syntax.py"], "syntax.py is neither a Python script nor a .pt2 file: '(' was never closed"),
        (["weights.pt"], "weights.pt is neither a Python script nor a .pt2 file"),
        (["short.pt2"], "short.pt2 is cut short, or was not written by torch.export.save"),
        (["weights.pt2"], "torch.export cannot load weights.pt2: "),
        (["damaged.pt2"], "torch.export cannot load damaged.pt2: JSONDecodeError"),
        (["idle.py"], "idle.py ran nothing through torch.compile"),
        (["--only", "rotary", "idle.py"], "unknown family 'rotary'"),
        (["--html", "idle.py", "idle.py"], "--html would overwrite the file to explain"),
        (["--html", "out", "--json", "out", "idle.py"], "--json would overwrite what --html writes"),
        (["--html", "missing/report.html", "idle.py"], "--html: there is no folder"),
        (["--graphs", "syntax.py", "idle.py"], "syntax.py is not a folder"),
    ],
)
def test_bad_input_gets_one_line(program, tmp_path, capfd, caplog, arguments, cause):
    (tmp_path / "syntax.py").write_text("print(")
    (tmp_path / "idle.py").write_text("import torch")
    (tmp_path / "short.pt2").write_bytes(program.read_bytes()[:2000])
    for name in ("weights.pt", "weights.pt2"):
        torch.save({}, name)
    with zipfile.ZipFile(program) as whole, zipfile.ZipFile("damaged.pt2", "w") as damaged:
        for name in whole.namelist():
            damaged.writestr(name, b"{" if name.endswith("/model.json") else whole.read(name))

    line = explain(*arguments)

    assert line.startswith("fusewright explain: ") and cause in line and line.isprintable()
    assert capfd.readouterr() == ("", "")
    assert not caplog.records


def test_a_suffix_in_capitals(program, capsys):
    shutil.copy(program, "MODEL.PT2")
    main(["explain", "MODEL.PT2", *QUICK])
    assert "rope on reference" in capsys.readouterr().out
