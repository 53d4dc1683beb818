"""The kernels as Inductor embeds them, compiled for an H100."""

import re
import shutil

import pytest

from tests.passes.merging.neighbours import NOT_IN_PLACE, TWO_WRITES, WRITES
from tests.support import CHECKOUT, python, sampled

SCRIPT = "import runpy; runpy.run_module('tests.lowerings.compile_wrapper', run_name='__main__')"
WITHOUT_A_GPU = {"cwd": CHECKOUT, "TRITON_INTERPRET": 0, "CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.slow
@pytest.mark.parametrize("shapes", sampled(["static", "dynamic"], "static"))
def test_the_kernels_compile_with_vector_accesses_and_no_float64(shapes, tmp_path):
    # With this table a dynamic matmul has four launches, of which the wrapper must reach only one.
    shutil.copy(CHECKOUT / "fusewright/kernels/tuning/sm_90-GEMM-A8W8.json", tmp_path / "cpu-GEMM-A8W8.json")
    launches = python(SCRIPT, "launch_each_chain", shapes, **WITHOUT_A_GPU, FUSEWRIGHT_TUNING_DIR=tmp_path)

    names = [re.search(r"\.entry fusewright_([a-z0-9]+)", ptx)[1] for ptx in launches]
    assert names == [*["rotary"] * 4, "rows", "matmul", *["sweeps"] * (shapes == "dynamic")]
    for ptx in launches[:6]:
        assert set(re.findall(r"st\.global(\S*)", ptx)) == {".v4.b32"}
        assert "ld.global.b16" not in ptx
        assert ".f64" not in ptx


@pytest.mark.slow
@pytest.mark.parametrize("shapes", sampled(["static", "dynamic"], "static"))
def test_a_slice_is_written_in_place_unless_someone_could_tell(shapes):
    others = python(SCRIPT, "count_copies", shapes, **WITHOUT_A_GPU)
    assert {name: others[name] for name in WRITES | TWO_WRITES} == dict.fromkeys(WRITES | TWO_WRITES, 0) | {
        "into_zeros": 1
    }
    assert all(others[name] for name in NOT_IN_PLACE), others


@pytest.mark.slow
@pytest.mark.parametrize("shapes", sampled(["static", "dynamic"], "static"))
def test_a_kernel_stays_within_the_sizes_that_its_arguments_declare(shapes):
    names = python(SCRIPT, "try_each_launch", shapes, **WITHOUT_A_GPU)
    assert {name.split("_")[1] for name in names} >= {"rotary", "rows", "matmul"}


@pytest.mark.slow
def test_a_decoder_layer_is_six_launches():
    calls = python(SCRIPT, "decode", "static", **WITHOUT_A_GPU)
    ours = [name.split("_")[1] for name in calls if name.startswith("fusewright")]
    assert ours == ["matmul", "rotary", "attention", "matmul", "matmul", "matmul"] * 2 + ["matmul"]
    assert len(calls) - len(ours) <= 5  # for the whole step: the embedding, the angles, the mask and the counters


@pytest.mark.slow
def test_later_requests_share_one_graph_whose_layers_share_their_kernels():
    calls = python(SCRIPT, "decode", "dynamic", **WITHOUT_A_GPU)
    first, second = (name for name in calls if name.startswith("fusewright_attention"))
    assert first == second
    assert "extern_kernels" not in calls


@pytest.mark.slow
def test_a_cache_that_is_rotated_into_its_own_slots():
    assert python(SCRIPT, "roll_a_cache", "static", **WITHOUT_A_GPU)


@pytest.mark.exhaustive
def test_an_operand_that_is_a_copy_keeps_the_order_that_the_graph_gave_it():
    assert python(SCRIPT, "strides_of_a_transposed_stream", "static", **WITHOUT_A_GPU) == ["1440, 48, 1"]


@pytest.mark.exhaustive
def test_a_decoder_trains_at_any_batch_and_length():
    launches = python(SCRIPT, "train", "dynamic", **WITHOUT_A_GPU)
    assert launches["columns"] == launches["totals"] >= 8


@pytest.mark.slow
def test_a_backward_chain_writes_over_the_gradient_that_it_reads():
    assert python(SCRIPT, "gradient_allocations", "static", **WITHOUT_A_GPU) == [1, 1]


@pytest.mark.exhaustive
def test_small_diffusion_models_give_eagers_values():
    assert all(launches >= 10 for launches in python(SCRIPT, "diffusion_models", "static", **WITHOUT_A_GPU).values())


@pytest.mark.slow
def test_float8_needs_no_kernel_of_inductors():
    assert python(SCRIPT, "float8_layer", "dynamic", **WITHOUT_A_GPU) == 0


@pytest.mark.slow
@pytest.mark.parametrize("shapes", sampled(["static", "dynamic"], "static"))
def test_a_mixture_is_four_launches_for_one_token_and_six_for_more(shapes):
    after_the_router = ["pairs", "experts", "experts", "rows"] if shapes == "dynamic" else ["experts", "experts"]
    expected = [f"fusewright_{name}" for name in ("matmul", "router", *after_the_router)]
    assert python(SCRIPT, "mixture_layer", shapes, **WITHOUT_A_GPU) == [expected] * 2
