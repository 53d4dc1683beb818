"""Which part of the package may know which."""

import ast
import collections
import graphlib
import re
from pathlib import Path

import pytest

import fusewright

PACKAGE = Path(fusewright.__file__).parent

FX = r"torch\.fx|fusewright\.(passes|report|driver|explaining)"
DEVICES = r"triton|torch\.(cuda|xpu|mps|backends|version)|fusewright\.(kernels|lowerings|commands)"
# torch.ops holds operators and not modules, and some of their public names begin with an underscore.
PRIVATE_TORCH = r"torch(?!\.ops\.)(\.\w+)*\._(?!_)\w+"


def names_in(source):
    """Every dotted name that a module imports, or reaches from something that it imports."""
    tree, imported = ast.parse(source), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield alias.name
                top = alias.name.partition(".")[0]
                imported[alias.asname or top] = alias.name if alias.asname else top
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            for alias in node.names:
                imported[alias.asname or alias.name] = f"{node.module}.{alias.name}"
                yield f"{node.module}.{alias.name}"
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield from (item.value for item in node.args if isinstance(item, ast.Constant))
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            if first in imported and re.fullmatch(r"[\w.]+", rest):
                yield f"{imported[first]}.{rest}"


def uses(pattern, source):
    return {name for name in names_in(source) if re.match(rf"({pattern})\b", name)}


def offences(pattern, folder):
    files = list((PACKAGE / folder).rglob("*.py"))
    assert files
    return {(file.relative_to(PACKAGE).as_posix(), name) for file in files for name in uses(pattern, file.read_text())}


def module_of(file):
    return ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


def imports(sources):
    """The modules that each one imports: at its top, inside a function, or for type checking alone."""

    def home(name):
        return name if name in sources or not name else home(name.rpartition(".")[0])

    return {module: set(map(home, names_in(source))) - {"", module} for module, source in sources.items()}


SOURCES = {module_of(file): file.read_text() for file in PACKAGE.rglob("*.py")}
LAYERS = (  # noqa: SIM905
    "common timing extend kernels distributed ops passes lowerings policy report driver explaining comparing commands"
).split()


def test_imports_have_no_circle():
    assert len(list(graphlib.TopologicalSorter(imports(SOURCES)).static_order())) == len(SOURCES)


def test_a_circle_through_a_function_would_be_seen():
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports({"a": "import b", "b": "def f():\n    from a import g"})).prepare()


def test_each_folder_imports_only_those_below_it():
    def layer(module):
        folder = [*module.split("."), ""][1]
        return LAYERS.index(folder) if folder in LAYERS else len(LAYERS) - 1.5  # the commands use the public names

    upward = {
        (module, other) for module, own in imports(SOURCES).items() for other in own if layer(other) > layer(module)
    }
    assert upward == {("fusewright.__main__", "fusewright.commands")}


def test_no_folder_has_over_20_modules_and_the_root_has_no_private_one():
    for root in (PACKAGE, PACKAGE.parent / "tests"):
        assert max(collections.Counter(file.parent for file in root.rglob("*.py")).values(), default=0) <= 20
    assert {file.stem for file in PACKAGE.glob("*.py")} == {"__init__", "__main__", "extend"}


def test_no_test_imports_another():
    tests = Path(__file__).parent.rglob("*.py")
    assert not {name for file in tests for name in uses(r"tests(\.\w+)*\.test_\w+", file.read_text())}


def test_kernels_know_no_fx():
    assert not offences(FX, "kernels")


def test_ops_know_no_fx_but_to_keep_a_collective_alive():
    assert all("torch.fx.node.has_side_effect".startswith(name) for _, name in offences(FX, "ops"))


def test_passes_know_no_device():
    assert not offences(DEVICES, "passes")


def test_private_torch_names_are_in_one_file():
    assert {file for file, _ in offences(PRIVATE_TORCH, ".")} <= {"common/private_torch.py"}


@pytest.mark.parametrize(
    ("pattern", "source"),
    [
        (FX, "from torch import fx"),
        (FX, "def plan():\n    from fusewright.passes.rewriting.fusion import Fusion"),
        (DEVICES, "import torch\ntorch.cuda.is_available()"),
        (DEVICES, "import importlib\nimportlib.import_module('triton')"),
        (PRIVATE_TORCH, "from torch.utils import _pytree"),
        (PRIVATE_TORCH, "import torch.distributed as dist\ndist._functional_collectives"),
    ],
)
def test_each_way_to_reach_a_name_is_seen(pattern, source):
    assert uses(pattern, source)
