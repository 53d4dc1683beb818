"""The benchmark command's structure, never its speeds. Nothing here waits for a C++ compiler."""

import json

import pytest
import torch

from benchmarks import chart, cli
from benchmarks.contenders import check, checked_contenders
from benchmarks.options import Options
from benchmarks.suites.drift import training
from benchmarks.workloads import Contender, Workload
from benchmarks.workloads.blocks import BLOCKS
from benchmarks.workloads.chains import CHAINS
from fusewright.timing import clocks, profiling


@pytest.fixture
def run(tmp_path):
    def run(command):
        status = cli.main([*command.split(), "--small", "--device", "cpu", "--out", str(tmp_path)])
        return status, json.loads((tmp_path / "results.json").read_text())

    return run


def test_chains_and_blocks_are_measured_and_recorded(run, capsys):
    status, record = run("chains blocks --contenders eager hand floor")

    assert status == 0
    assert record["schema_version"] == 1
    assert record["machine"]["torch"]
    assert list(record["suites"]["chains"]) == list(CHAINS)
    assert list(record["suites"]["blocks"]) == list(BLOCKS)
    assert list(record["suites"]["chains"]["swiglu"]["contenders"]) == ["eager", "floor"]
    assert list(record["suites"]["blocks"]["minimax-h3"]["contenders"]) == ["eager", "hand"]
    assert "geometric mean of 13" in capsys.readouterr().out


def test_a_chain_takes_the_inputs_that_it_is_first_compiled_for():
    workload = CHAINS["edge-adaln-other-width"](Options("cpu"))
    first, timed = (workload.function(*draw()) for draw in (workload.first_inputs, workload.inputs))
    assert first.shape[-1] != timed.shape[-1]


@pytest.mark.slow
def test_serving_drift_and_passes(run):
    status, record = run("serving drift passes --only tp8-4 denoising *-stack --contenders eager op")

    assert status == 0
    assert list(record["suites"]["serving"]["tp8-4"]["contenders"]) == ["eager", "op"]
    assert 0 < record["suites"]["drift"]["denoising"]["contenders"]["eager"]["drift"] < 0.1
    for row in record["suites"]["passes"].values():
        result = row["contenders"]["always"]
        assert 0 < result["shallow"]["fused_ops"] < result["deep"]["fused_ops"]


def test_a_loss_that_strays_from_eagers_is_a_failure(run, monkeypatch, capsys):
    def compiled(model, name, options):
        model.model.norm.weight.data *= 1 if name == "stock" else 10
        return model

    monkeypatch.setattr(training, "compiled", compiled)
    status, record = run("drift --only training --contenders stock fusewright")

    output, stock = capsys.readouterr(), record["suites"]["drift"]["training"]["contenders"]["stock"]
    assert status == 1
    assert (len(stock["losses"]), stock["largest_gap"]) == (3, 0)
    assert "| contender | first loss | final loss | largest gap to eager |" in output.out
    assert "FAILED drift/training (fusewright): its loss strays" in output.err


def test_matmuls(run):
    status, record = run("matmuls --only *-32 --contenders eager")

    assert status == 0
    assert {"a8w8-32", "qkv-8b-32", "packed-3.8b-32", "int8-glu-3072-32"} <= record["suites"]["matmuls"].keys()


@pytest.mark.slow
def test_host_times(run):
    status, record = run("overhead --only host-time* --contenders eager")

    assert status == 0
    assert list(record["suites"]["overhead"]) == ["host-time", "host-time-int8"]


def test_a_failing_case_is_reported_and_the_rest_go_on(run, monkeypatch, capsys):
    def broken(options):
        raise RuntimeError("out of luck")

    monkeypatch.setitem(CHAINS, "rope-llama", broken)
    status, record = run("chains --only rope-llama swiglu --contenders eager")

    assert status == 1
    assert "eager" in record["suites"]["chains"]["swiglu"]["contenders"]
    assert "FAILED chains/rope-llama (case): RuntimeError: out of luck" in capsys.readouterr().err


def test_a_wrong_contender_is_not_timed():
    workload = Workload("8", torch.sin, lambda: (torch.randn(8),), {"op": Contender(torch.cos)})

    passed, errors = checked_contenders(workload, ["eager", "op", "liger"], Options("cpu"))

    assert list(passed) == ["eager"]
    assert "differs from eager" in errors["op"]


@pytest.mark.parametrize("wrong", [torch.full((4,), torch.nan), torch.ones(1, 4), torch.ones(4).double()])
def test_the_check_rejects_nans_shapes_and_dtypes(wrong):
    with pytest.raises(AssertionError):
        check(wrong, torch.ones(4))


@pytest.mark.parametrize(("suites", "patterns"), [(["chainz"], []), (["chains"], ["flux"])])
def test_an_unknown_name_lists_the_valid_ones(suites, patterns):
    with pytest.raises(ValueError, match="choose from"):
        cli.select(suites, patterns)


def test_each_round_starts_with_another_contender():
    assert "".join(clocks.take_turns("abc", 3)) == "abcbcacab"


def test_kernels_are_summed_by_kind():
    one_call = {
        "nvjet_sm90_tst_128x256_64x4_2x1_v_bz_coopA_bias_TNN": [100.0, 50.0],
        "cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16": [30.0],
        "triton_poi_fused__scaled_dot_product_flash_attention_addmm_3": [4.0],
        "fusewright_adaln_0": [2.0],
    }
    trace = {name: launches * profiling.CALLS_PER_TRACE for name, launches in one_call.items()}

    result = profiling.summarise_traces([trace, {}, trace])

    assert (result["us"], result["launches"]) == (186, 5)
    assert result["matmul"] == {"us": 150, "launches": 2}
    assert result["attention"] == {"us": 30, "launches": 1}
    assert result["glue"] == {"us": 6, "launches": 2}
    assert result["ours"] == {"us": 2, "launches": 1}
    assert [kernel["name"] for kernel in result["kernels"]] == list(one_call)


def test_the_chart_is_a_png(tmp_path):
    row = {"contenders": {"stock": {"us": 3.0}, "fusewright": {"us": 2.0}}}

    chart.draw({"chains": {"swiglu": row, "failed": {"contenders": {}}}}, "a card", tmp_path / "chart.png")

    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
