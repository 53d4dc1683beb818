"""Whatever tile a table gives, the launch fits the card."""

import json
import os
import subprocess
import sys

import pytest
import torch

from fusewright import ops
from fusewright.commands.aot.launches import launches_for
from fusewright.kernels import tuning
from fusewright.kernels.targets import target_named, target_of
from fusewright.kernels.tuning.matmul import MatmulTile, Problem
from fusewright.kernels.tuning.names import MATMULS
from fusewright.kernels.tuning.tables import written
from tests.support import CHECKOUT, assert_matches, randn

INT8, INT8_TO_FLOAT32, FLOAT32_GLU = (1, 2, 1), (1, 4, 1), (4, 4, 2)  # bytes in, bytes out, and weights


def fitted(name, kind, m, n, k, stages):
    problem = Problem(8192, 131072, 4096, *kind)
    tile = MatmulTile(m, n, k, num_stages=stages).fitted(problem, 1, target_named(name).family)
    return tile.block_size_m, tile.block_size_n, tile.block_size_k, tile.num_stages


@pytest.mark.parametrize(
    ("name", "kind", "given", "expected"),
    [
        pytest.param("sm_90", INT8, (128, 128, 2048, 1), (128, 128, 512, 1), id="one stage"),
        pytest.param("sm_90", INT8, (128, 128, 2048, 0), (128, 128, 512, 1), id="no stage"),
        pytest.param("gfx942", FLOAT32_GLU, (16, 512, 32, 2), (16, 128, 32, 1), id="too wide at any depth"),
        pytest.param("sm_90", INT8, (512, 512, 32, 2), (128, 256, 32, 2), id="sums in registers"),
        pytest.param("sm_89", INT8_TO_FLOAT32, (128, 256, 32, 2), (128, 128, 32, 2), id="sums on their way out"),
        pytest.param("gfx950", INT8, (128, 128, 128, 5), (128, 128, 64, 5), id="padding"),
        pytest.param("sm_100", INT8, (16, 64, 2048, 1), (16, 64, 512, 1), id="tensor memory"),
        pytest.param("gfx950", INT8, (256, 256, 128, 2), (256, 256, 128, 2), id="large, but fits"),
    ],
)
def test_a_tile_is_cut_to_the_card(name, kind, given, expected):
    assert fitted(name, kind, *given) == expected


def write_tables(folder, architecture, tile):
    for kernel in MATMULS:
        (folder / tuning.file_name(architecture, kernel)).write_text(json.dumps({"any": written(tile)}))


LARGEST = MatmulTile(512, 512, 2048, num_warps=16, num_stages=1)
SHARED_MEMORY = """
import sys
from fusewright.commands.aot import launches, triton
from fusewright.kernels.targets import target_named
for target in map(target_named, sys.argv[1:]):
    planned, *_ = launches.launches_for(target, "GEMM-A8W8")
    print(triton.compiled(planned.launch, target).metadata.shared)
"""


@pytest.mark.slow
def test_the_compiler_agrees_that_a_cut_tile_fits(tmp_path):
    tiles = {"sm_90": LARGEST, "gfx942": LARGEST, "gfx950": MatmulTile(128, 128, 128, num_warps=8, num_stages=5)}
    for name, tile in tiles.items():
        write_tables(tmp_path, name, tile)
    environment = os.environ | {"TRITON_INTERPRET": "0", "FUSEWRIGHT_TUNING_DIR": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", SHARED_MEMORY, *tiles], cwd=CHECKOUT, env=environment)
    for name, shared in zip(tiles, printed.split(), strict=True):
        assert 0 < int(shared) <= target_named(name).family.shared_bytes


@pytest.mark.parametrize("kernel", MATMULS)
def test_every_launch_of_the_largest_tile_is_cut(tmp_path, monkeypatch, kernel):
    write_tables(tmp_path, "gfx1100", LARGEST)
    monkeypatch.setenv("FUSEWRIGHT_TUNING_DIR", str(tmp_path))
    for planned in launches_for(target_named("gfx1100"), kernel, everything=True):
        m, n, k = (planned.tile[f"BLOCK_{side}"] for side in "MNK")
        assert max((m + n) * k * planned.launch.arguments["x"][0].element_size(), m * n * 2) <= 64 * 1024


@pytest.mark.parametrize(("name", "elements"), [("gfx942", 16384), ("sm_90", 32768)])
def test_a_tile_of_rows_fits_shared_memory_in_float32(tmp_path, monkeypatch, name, elements):
    (tmp_path / f"{name}-residual_gate.json").write_text(json.dumps({"any": written(tuning.Tile(16, 128))}))
    monkeypatch.setenv("FUSEWRIGHT_TUNING_DIR", str(tmp_path))
    (planned,) = launches_for(target_named(name), "residual_gate")
    assert planned.tile["ROWS"] * planned.tile["BLOCK"] == elements


@pytest.mark.gpu
@pytest.mark.parametrize("tile", [LARGEST, MatmulTile(128, 128, 2048, num_warps=8, num_stages=0)], ids=["wide", "deep"])
def test_a_table_too_large_for_the_card_gives_the_right_values(tmp_path, monkeypatch, tile):
    write_tables(tmp_path, target_of(torch.device("cuda")).architecture, tile)
    monkeypatch.setenv("FUSEWRIGHT_TUNING_DIR", str(tmp_path))
    x, gate, up = (randn(rows, 2048, dtype=torch.bfloat16) / 8 for rows in (4096, 8192, 8192))
    integers = {"x": (x * 100).to(torch.int8), "weight": (gate * 100).to(torch.int8)}
    calls = {
        ops.a8w8: integers | {"x_scale": None, "weight_scale": None, "out_dtype": torch.float32},
        ops.linear_glu: {"x": x, "gate_weight": gate, "up_weight": up},
        ops.linears: {"x": x, "weights": [gate, up], "biases": [None, None]},
    }
    for op, arguments in calls.items():
        assert_matches(op(**arguments, provider="triton"), op(**arguments, provider="reference"))
