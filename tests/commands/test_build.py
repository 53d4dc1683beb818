"""`fusewright build`: real compilers, for targets that are not here. Nothing is run."""

import importlib
import json
import os
import pkgutil
import re
import subprocess
import sys
from importlib.metadata import version

import pytest

import fusewright.kernels.triton
from fusewright import commands
from fusewright.commands.aot import hip, triton
from fusewright.commands.aot.builds import KERNELS
from fusewright.commands.aot.launches import launches_for
from fusewright.commands.aot.usage import BuildError
from fusewright.kernels import tuning
from fusewright.kernels.targets import FAMILIES, target_named
from fusewright.kernels.tuning.names import ATTENTION, MATMULS
from tests.support import CHECKOUT, python, sampled

GPUS = [family.name for family in FAMILIES if family.vendor in ("nvidia", "amd")]
INT8_INSTRUCTIONS = {"sm_80": "mma.sync", "sm_89": "mma.sync", "sm_90": "wgmma", "sm_100": ("mma", "tcgen05")}
INT8_INSTRUCTIONS |= {name: "v_mfma" if name.startswith("gfx9") else "v_wmma" for name in GPUS if "gfx" in name}


def build(*arguments, **variables):
    """In another process, since this one interprets the kernels."""
    command = [sys.executable, "-m", "fusewright", "build", *arguments]
    environment = os.environ | {"TRITON_INTERPRET": "0"} | variables
    return subprocess.run(command, cwd=CHECKOUT, env=environment, capture_output=True, text=True, check=False)


def available(name):
    """The kernels that a target runs with this Triton."""
    needs_newer_triton = name == "gfx1250" and version("triton").startswith("3.6")
    with_matrices = {*MATMULS, ATTENTION, "experts"}
    return set(KERNELS) - set(target_named(name).family.lacks) - (with_matrices if needs_newer_triton else set())


@pytest.mark.slow
@pytest.mark.parametrize("name", sampled(GPUS, "sm_90", "sm_100", "gfx942", "gfx1100"))
def test_every_kernel_fits(name):
    result = build("--target", name)
    assert result.returncode == 0, result.stdout + result.stderr

    built = [row for row in map(str.split, result.stdout.splitlines()) if row and row[0] in KERNELS and row[1] != "-"]
    shared_memory = target_named(name).family.shared_kib * 1024
    for kernel, registers, spills, shared, *others, last in built:
        assert (int(registers) > 0, int(spills), int(shared) <= shared_memory) == (True, 0, True)
        multiplies = kernel in MATMULS or (kernel == "experts" and "BLOCK_M" in " ".join(others))
        assert not multiplies or re.search("mma|mfma", last)
    if int8 := [row[-1] for row in built if row[0] == "GEMM-A8W8"]:
        assert int8[0].startswith(INT8_INSTRUCTIONS[name])  # the first is the tile for prefill

    missing = available(name) - {row[0] for row in built}
    if missing == {"dual_all_reduce"} and not os.environ.get("CI"):
        pytest.skip("the Triton kernels fit, but the HIP source needs clang-22 and NVRTC")
    assert not missing


@pytest.mark.slow
@pytest.mark.parametrize("name", sampled(GPUS, "sm_90", "gfx942"))
def test_chains_with_no_name_build(name):
    has_matmuls = "linears" in available(name)
    script = "import runpy; runpy.run_module('tests.kernels.build_chains', run_name='__main__')"
    kernels = python(script, name, "with matmuls" if has_matmuls else "", cwd=CHECKOUT, TRITON_INTERPRET=0)
    skeletons = ["rows", "rotary", "rotary", "columns", "totals", "sweeps"]
    skeletons += ["rows"] * 2 * bool(target_named(name).float8) + ["matmul", "matmul", "attention"] * has_matmuls
    assert kernels == [f"fusewright_{skeleton}_chain" for skeleton in skeletons]


@pytest.mark.parametrize("name", ["sm_90", "gfx942", "xpu"])
def test_the_launches_cover_every_kernel(name):
    package = fusewright.kernels.triton
    modules = [importlib.import_module(f"{package.__name__}.{m.name}") for m in pkgutil.iter_modules(package.__path__)]
    kernels = {name for module in modules for name in vars(module) if name.startswith("fusewright_")}
    tables = *tuning.KERNELS, "experts"
    launches = [planned.launch for table in tables for planned in launches_for(target_named(name), table)]
    assert {launch.skeleton.__name__ for launch in launches} == kernels


@pytest.mark.parametrize("file", [name for name in tuning.loaded_tables()[-1] if name[:-5].endswith(MATMULS)])
def test_the_launches_cover_every_tile_of_a_matmul_table(file):
    table, (name, kernel) = tuning.loaded_tables()[-1][file], file.removesuffix(".json").split("-", 1)
    tiles = filter(None, (*table.at_most.values(), *table.at_least.values(), table.otherwise))
    listed = {(t.block_size_m, t.block_size_n, t.block_size_k, t.num_warps, t.num_stages) for t in tiles}
    keys = "BLOCK_M", "BLOCK_N", "BLOCK_K", "num_warps", "num_stages"
    assert listed <= {tuple(map(planned.tile.get, keys)) for planned in launches_for(target_named(name), kernel)}


@pytest.mark.slow
def test_a_spill_fails_the_build(tmp_path):
    crowded = {"BLOCK_SIZE_M": 128, "BLOCK_SIZE_N": 128, "BLOCK_SIZE_K": 64, "waves_per_eu": 8}
    (tmp_path / "gfx942-GEMM-A8W8.json").write_text(json.dumps({"any": crowded}))
    result = build("--target", "gfx942", "--only", "GEMM-A8W8", FUSEWRIGHT_TUNING_DIR=str(tmp_path))
    assert "FAILED: spills" in result.stdout
    assert (result.returncode, result.stderr) == (1, "fusewright build: some kernels failed for gfx942\n")


HUNGRY = """
#ifdef __HIP__
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#endif
__global__ void hungry(int* x) {
  __shared__ volatile int common[%d];
  volatile int own[256];
  own[x[0]] = common[x[1]];
  x[2] = own[x[3]];
}
"""


@pytest.mark.parametrize("name", ["sm_80", "gfx950"])
def test_the_stack_and_shared_memory_are_read_from_the_compilers_output(name):
    if not (hip.clang() if "gfx" in name else hip.nvrtc()):
        pytest.skip("needs clang-22 and NVRTC")
    target = target_named(name)
    usage = hip.build(HUNGRY % 1000, "hungry", target)
    assert usage.shared_bytes == 4000
    assert usage.spilled_bytes >= 1024
    with pytest.raises(BuildError, match="error"):
        hip.build(HUNGRY % -1, "hungry", target)


def test_shared_memory_is_held_against_the_targets():
    if not hip.clang():
        pytest.skip("needs clang-22")
    usage = hip.build(HUNGRY % 20480, "hungry", target_named("gfx950"))
    complaint = "asks for 81920 bytes of shared memory, and there are 65536"
    assert complaint in usage.faults(target_named("gfx1100").family)
    assert not any("shared" in fault for fault in usage.faults(target_named("gfx950").family))


def test_a_missing_compiler_is_a_skip_that_says_so(monkeypatch, capsys):
    monkeypatch.setattr(triton, "require", lambda _: None)
    monkeypatch.setenv("PATH", "")
    commands.main(["build", "--target", "gfx1101", "--only", "dual_all_reduce"])
    printed = capsys.readouterr().out
    assert "gfx1101 (untested, with gfx1100's settings)" in printed
    assert "skipped: needs amdclang or clang-22" in printed
    assert "0 built, 0 failed, 6 skipped" in printed


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gfx9999", "unknown target 'gfx9999'; choose from " + ", ".join(family.name for family in FAMILIES)),
        ("ascend", "there is nothing to build for ascend"),
        ("xpu", "has no backend for xpu"),
    ],
)
def test_a_target_that_cannot_be_built_is_one_line(name, message):
    with pytest.raises(SystemExit, match=f"^fusewright build: .*{message}.*$"):
        commands.main(["build", "--target", name])
