"""What can only be seen from another process: installs, caches on disk, a missing Triton, and the quickstart."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.support import CHECKOUT, DEVICE, pip, python, run

ADALN = """
import json, sys, torch
def adaln(x, scale):
    return torch.nn.functional.layer_norm(x, [8]) * (1 + scale)
x, scale = torch.randn(2, 3, 8), torch.randn(2, 1, 8)
"""

BY_NAME = """
assert "fusewright" not in sys.modules
torch.testing.assert_close(torch.compile(adaln, backend="fusewright")(x, scale), adaln(x, scale))
assert "fusewright.kernels.triton" not in sys.modules
tables = sys.modules["fusewright.kernels.tuning"].loaded_tables()[-1]
print(json.dumps({"package": sys.modules["fusewright"].__file__, "tables": len(tables)}))
"""

CACHE_HITS = """
import fusewright
hits = []
for settings in ({}, {"skip": "glu"})[: int(sys.argv[1])]:
    torch._dynamo.utils.counters.clear()
    torch.compile(adaln, backend=fusewright.backend(policy="always", **settings))(x, scale)
    hits.append(torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"])
print(json.dumps(hits))
"""

WITHOUT_TRITON = """
import fusewright
report = fusewright.explain(adaln, policy="always", provider="triton")(x, scale)
assert torch.equal(report.output, torch.compile(adaln)(x, scale))
print(json.dumps([(site.outcome, site.reason) for site in report.sites]))
"""


@pytest.fixture
def copy(tmp_path):
    shutil.copytree(CHECKOUT / "fusewright", tmp_path / "copy/fusewright", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, tmp_path / "copy")
    return tmp_path / "copy"


def as_wheel(copy):
    pip("wheel", ".", "--wheel-dir", "dist", cwd=copy)
    return str(next((copy / "dist").glob("*.whl")))


def as_git_url(copy):
    if not shutil.which("git"):
        pytest.skip("needs git")
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
        run("git", *command.split(), cwd=copy)
    return f"git+{copy.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("publish", [as_wheel, as_git_url])
def test_the_name_works_with_no_import(publish, copy, tmp_path):
    site = tmp_path / "site"
    pip("install", publish(copy), "--target", str(site), cwd=tmp_path)

    found = python(ADALN + BY_NAME, cwd=tmp_path, PYTHONPATH=site)

    assert Path(found["package"]).parent == site / "fusewright"
    assert found["tables"] > 0
    assert (site / "fusewright/py.typed").exists()
    assert "fusewright.driver.backend:DEFAULT" in next(site.glob("*.dist-info/entry_points.txt")).read_text()


@pytest.mark.exhaustive
@pytest.mark.parametrize("publish", [as_wheel, as_git_url])
def test_the_compare_command_works_outside_the_checkout(publish, copy, tmp_path):
    site = tmp_path / "site"
    pip("install", publish(copy), "--target", str(site), cwd=tmp_path)
    (tmp_path / "script.py").write_text(ADALN + "torch.compile(adaln)(x, scale); print(sys.modules['fusewright'])")

    printed = run(site / "bin/fusewright", "compare", "--policy", "always", "script.py", cwd=tmp_path, PYTHONPATH=site)

    assert "1 site fused" in " ".join(printed.split())
    assert str(site / "fusewright") in printed


@pytest.mark.slow
def test_the_cache_hits_until_a_setting_a_table_or_a_kernel_changes(copy, tmp_path):
    def hits(settings=1):
        return python(ADALN + CACHE_HITS, str(settings), cwd=copy, TORCHINDUCTOR_CACHE_DIR=tmp_path / "cache")

    assert hits() == [0]
    assert hits(settings=2) == [1, 0]
    (copy / "fusewright/kernels/tuning/sm_80-glu.json").write_text(
        '{"any": {"num_warps": 1, "elements_per_thread": 8}}'
    )
    assert hits() == [0]
    with (copy / "fusewright/kernels/triton/rows.py").open("a") as helpers:
        helpers.write("CHANGED = True\n")
    assert hits() == [0]


@pytest.mark.slow
def test_without_triton_the_site_is_kept_and_the_bits_are_stock():
    blocked = "import sys; sys.modules['triton'] = None\n"
    assert python(blocked + ADALN + WITHOUT_TRITON, cwd=CHECKOUT) == [["kept", "Triton is not installed"]]


@pytest.mark.slow
def test_the_quickstart():
    printed = run(sys.executable, "examples/quickstart.py", cwd=CHECKOUT)
    assert "qk_rope on triton" in printed
    assert "The result matches eager's" in printed
    assert ("fusewright preview for sm_90" in printed) == (DEVICE == "cpu")
