"""The models suite's cases and how it runs them, never its speeds."""

import dataclasses
import json
import signal
import sys
import traceback
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.autograd import DeviceType
from torch.utils._pytree import tree_leaves
from transformers.models.llama import modeling_llama

from benchmarks import cli, gpu_lock
from benchmarks.contenders import relative_error
from benchmarks.options import Options
from benchmarks.suites.models import SUITE, cases, clocks, contestant, schedule, workers
from benchmarks.suites.models.cases import CASES
from benchmarks.workloads import liger
from benchmarks.workloads.models import decoders, generating
from fusewright.timing import clocks as timing
from fusewright.timing import profiling

SMALL, FULL_SIZE = Options("cpu", small=True), Options("meta")
IN_FLOAT8 = [name for name, case in CASES.items() if case.package == "torchao"]


class LocalWorker:
    """A worker in this process, which spares the time to start one."""

    def __init__(self, options):
        self.host = workers.Host(options)

    def send(self, *request):
        self.request = request

    def receive(self):
        method, *arguments = self.request
        try:
            return getattr(self.host, method)(*arguments)
        except Exception:
            if hasattr(self.host._contestant, "_modes"):
                self.host._contestant.close()
            raise workers.WorkerError(traceback.format_exc()) from None

    def signal(self, number):
        pass

    def end(self):
        pass


class NoThreads(Executor):
    """With no GPU, torch 2.11 crashes once a thread that used fake tensors has ended."""

    def submit(self, function, *arguments):
        future = Future()
        future.set_result(function(*arguments))
        return future


@pytest.fixture(autouse=True)
def own_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_lock, "LOCK_FILE", tmp_path / "lock")


@pytest.fixture
def local_workers(monkeypatch):
    monkeypatch.setattr(workers, "Worker", LocalWorker)
    monkeypatch.setattr(schedule, "ThreadPoolExecutor", lambda count: NoThreads())
    monkeypatch.setattr(workers, "gc", mock.Mock())  # a collection takes longer than most cases


@pytest.fixture
def run(tmp_path):
    def run(arguments):
        status = cli.main(["models", *arguments.split(), "--small", "--device", "cpu", "--out", str(tmp_path)])
        return status, json.loads((tmp_path / "results.json").read_text())["suites"]["models"]

    return run


def is_a_larger_batch(name):
    return name.startswith("experts") and int(name.rpartition("-")[2]) > 4


def needs_its_package(name):
    if CASES[name].package:
        pytest.importorskip(CASES[name].package)


@pytest.mark.parametrize("name", [name for name in CASES if name not in IN_FLOAT8 and not is_a_larger_batch(name)])
def test_a_tiny_case_is_timed_and_is_close_to_float32(name, local_workers):
    needs_its_package(name)

    ((_, row),) = SUITE.measure_together([name], ["eager"], SMALL)

    assert not row["errors"]
    result = row["contenders"]["eager"]
    assert result["us"] > 0
    assert set(result["error"]) == ({"output", "gradients"} if name.startswith("train") else {"output"})
    assert all(0 < error < 0.04 for error in result["error"].values())
    assert ("floor" in row) == name.startswith(("decode", "gelu", "lora-linear"))


@pytest.mark.parametrize("name", IN_FLOAT8)
@torch.no_grad()
def test_a_tiny_block_runs_in_float8_and_leaves_inductors_settings_alone(name, monkeypatch):
    recipes = pytest.importorskip("torchao.quantization.quant_api")
    scales = []

    def scaled_mm(a, b, scale_a, scale_b, bias, out_dtype, **_):
        scales.append((scale_a.numel(), scale_b.numel()) == (a.shape[0], b.shape[1]))
        return (a.float() @ b.float() * scale_a * scale_b + (0 if bias is None else bias)).to(out_dtype)

    # A CPU has no matmul with a scale for each row.
    monkeypatch.setattr(recipes, "_check_hardware_support", lambda _: None)
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    task = CASES[name].build(SMALL)

    assert relative_error(*task.compare(task.bind(None)())["output"]) < 0.1
    assert scales and all(scales)
    assert not torch._inductor.config.coordinate_descent_tuning


@pytest.mark.parametrize(
    ("decoder", "billions"), [(decoders.qwen3_600m, 0.596), (decoders.qwen3_8b, 8.191), (decoders.llama_1b, 1.236)]
)
def test_a_decoder_has_its_published_size(decoder, billions):
    model = decoder(FULL_SIZE)

    assert round(model.num_parameters() / 1e9, 3) == billions
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(("diffusion", "lora"))])
@torch.no_grad()
def test_the_full_size_inputs_fit_the_model(name):
    needs_its_package(name)
    task = CASES[name].build(FULL_SIZE)

    actual, exact = (tree_leaves(side) for side in task.compare(task.bind(None)())["output"])

    assert [(x.shape, x.dtype) for x in actual] == [(x.shape, torch.bfloat16) for x in exact]
    assert {x.dtype for x in exact} == {torch.float32}


def test_the_floor_of_a_step_counts_the_filled_cache_and_not_a_table_that_is_looked_up():
    weights, embeddings, cache = 8_190_735_360, 151936 * 4096, 36 * 2 * 8 * 1024 * 128

    assert CASES["decode-qwen3-8b-1"].build(FULL_SIZE).least_bytes() == 2 * (weights - embeddings + cache)


@torch.no_grad()
def test_the_floor_of_a_step_counts_only_the_chosen_experts():
    model = decoders.qwen3_moe(SMALL, "batched_mm")
    experts = sum(weight.nbytes for name, weight in model.named_parameters() if ".experts." in name)
    others = sum(weight.nbytes for weight in model.parameters()) - experts - model.model.embed_tokens.weight.nbytes
    cache = 2 * 2 * 12 * 128 * 2

    assert CASES["decode-qwen3-moe-1"].build(SMALL).least_bytes() == others + experts // 2 + cache  # two of four


@torch.no_grad()
def test_a_step_is_repeated_only_after_a_reset():
    task = CASES["decode-llama-1b-1"].build(SMALL)
    step = task.bind(None)
    first, second = step(), step()
    task.reset()

    assert not torch.equal(second, first)
    assert torch.equal(step(), first)


@pytest.mark.parametrize(
    ("variant", "count", "dtype", "passes"),
    [("checkpointed", 24, torch.bfloat16, 2), ("lora", 28, torch.float32, 1), ("autocast", 24, torch.float32, 1)],
)
def test_a_variant_of_training_is_what_its_name_says(variant, count, dtype, passes):
    needs_its_package(name := f"train-qwen3-0.6b-{variant}")
    task = CASES[name].build(SMALL)
    attention = torch.nn.functional.scaled_dot_product_attention

    with mock.patch("torch.nn.functional.scaled_dot_product_attention", side_effect=attention) as spy:
        logits, gradients = task.bind(None)()

    assert task.shape == "2 layers, 4 × 24"
    assert (logits.dtype, spy.call_count) == (torch.bfloat16, 2 * passes)
    assert [gradient.dtype for gradient in gradients] == [dtype] * count
    assert all(gradient.any() for gradient in gradients)


@pytest.mark.parametrize(("device", "found", "runs"), [("cuda", 1, True), ("cuda", None, False), ("cpu", 1, False)])
def test_liger_needs_its_package_and_a_gpu(device, found, runs, monkeypatch):
    monkeypatch.setattr(liger, "find_spec", lambda name: found)

    assert ("liger" in CASES["train-llama-1b"].contenders(SUITE.default_contenders, device)) == runs


def test_ligers_patches_reach_neither_the_reference_nor_a_later_case(local_workers, monkeypatch):
    rope, unpatched = modeling_llama.apply_rotary_pos_emb, modeling_llama.LlamaForCausalLM.forward
    their_rope, their_losses = mock.Mock(side_effect=rope), []

    def patch_as_liger_does(model):
        def forward(*arguments, **keywords):
            their_losses.append(unpatched(model, *arguments, **keywords).loss)
            return SimpleNamespace(loss=their_losses[-1], logits=None)

        modeling_llama.apply_rotary_pos_emb, model.forward = their_rope, forward

    package = SimpleNamespace(_apply_liger_kernel_to_instance=patch_as_liger_does)
    for name in ("liger_kernel.transformers", "liger_kernel.transformers.monkey_patch"):
        monkeypatch.setitem(sys.modules, name, package)
    monkeypatch.setattr(liger, "can_run", lambda device: True)

    ((_, row),) = SUITE.measure_together(["train-llama-1b"], ["liger"], SMALL)

    assert not row["errors"]
    assert list(row["contenders"]["liger"]["error"]) == ["gradients"]
    assert their_rope.call_count == 2 * len(their_losses) > 0
    assert {call.args[0].dtype for call in their_rope.call_args_list} == {torch.bfloat16}
    assert modeling_llama.apply_rotary_pos_emb is rope


def test_padded_prompts_end_together():
    request = generating.Request(decoders.qwen3_600m(SMALL), batch=4, length=32, padded=True)

    assert request.mask.sum(1).tolist() == [32, 30, 28, 26]
    assert request.mask[:, 6:].all()


def test_a_sample_of_generate_leaves_out_the_prompt_and_the_token_that_waits_for_it(monkeypatch):
    def generate(tokens, after_token):
        for _ in range(tokens):
            after_token()

    monkeypatch.setattr(clocks, "time", SimpleNamespace(perf_counter=iter([0, 50, 51, 53, 56]).__next__))

    assert clocks.TokenTime(generate, None, SMALL).sample() == [1e6, 2e6, 3e6]


def test_a_case_without_its_package_is_skipped_with_the_cause(run, monkeypatch, capsys):
    monkeypatch.setattr(cases, "find_spec", lambda name: None)

    status, rows = run("--only lora-wan float8-wan")

    assert status == 0
    assert rows["float8-wan"]["skipped"] == "torchao is not installed"
    assert "skipped models/lora-wan: peft is not installed" in capsys.readouterr().err


def test_the_longest_case_starts_first_and_has_only_the_contenders_that_apply(monkeypatch):
    started = []
    monkeypatch.setattr(schedule, "_measure", lambda team, pool, case, names, options: started.append((case, names)))

    list(SUITE.measure_together(["diffusion-wan", "train-llama-1b", "decode-llama-1b-1"], ["tuned", "always"], SMALL))

    assert started == [("train-llama-1b", []), ("decode-llama-1b-1", ["tuned"]), ("diffusion-wan", ["always"])]


def test_a_failure_costs_only_its_own_contender():
    def worker(*answers):
        return mock.Mock(receive=mock.Mock(side_effect=answers))

    broken, sound = worker({}, {"us": 5}, workers.WorkerError("out of luck")), worker({}, *[{"us": 7}] * 3)
    team = schedule.Team()
    team.enter("a case", {"stock": sound, "fusewright": broken})
    team.in_turns("sample", rounds=3)

    assert team.errors == {"fusewright": "out of luck"}
    assert team.figures == {"stock": {"us": 7}, "fusewright": {"us": 5}}
    assert (sound.receive.call_count, sound.end.called, broken.end.called) == (4, False, True)


def test_a_wrong_or_broken_case_is_reported_and_the_rest_go_on(run, local_workers, monkeypatch, capsys):
    case = CASES["gelu-float8-8960"]

    def wrong(options):
        return dataclasses.replace(case.build(options), compare=lambda _: {"output": (-torch.ones(2), torch.ones(2))})

    monkeypatch.setitem(CASES, "diffusion-wan", dataclasses.replace(case, build=wrong))
    monkeypatch.setitem(CASES, "diffusion-sd3", dataclasses.replace(case, build=lambda options: 1 / 0))
    status, rows = run("--only diffusion-wan diffusion-sd3 gelu-float8-8960 --contenders eager")

    output = capsys.readouterr()
    assert status == 1
    assert not rows["gelu-float8-8960"]["errors"]
    assert "| gelu-float8-8960 (24 × 256) | eager |" in output.out
    assert "FAILED models/diffusion-wan (eager): wrong output" in output.err
    assert "FAILED models/diffusion-sd3 (eager): ZeroDivisionError" in output.err


def test_a_used_worker_is_reused_or_replaced_and_the_others_pause(monkeypatch):
    monkeypatch.setattr(workers, "Worker", lambda options: mock.Mock())
    pool = workers.Pool(SMALL)
    used = pool.hire(fresh=False)
    pool.take_back(used)
    assert pool.hire(fresh=False) is used

    pool.take_back(used)
    fresh, other = pool.hire(fresh=True), pool.hire(fresh=True)
    assert fresh is not used and used.end.called

    with pytest.raises(ZeroDivisionError), pool.paused(but=[fresh]):
        raise ZeroDivisionError
    assert other.signal.call_args_list == [mock.call(signal.SIGSTOP), mock.call(signal.SIGCONT)]
    assert not fresh.signal.called


class PosingAsCuda(str):
    """Sends the suite down its paths for a GPU, while torch reads it as the CPU."""

    def __eq__(self, other):
        return other == "cuda"

    def __ne__(self, other):
        return other != "cuda"

    __hash__ = str.__hash__


@pytest.fixture
def mock_gpu(monkeypatch):
    """Any call takes 2 ms between two events, and a trace holds 30 µs of matmul and 10 of glue for each call."""

    def kernel(name, us):
        span = SimpleNamespace(elapsed_us=lambda: us)
        return SimpleNamespace(name=name, device_type=DeviceType.CUDA, is_user_annotation=False, time_range=span)

    @contextmanager
    def profile(activities):
        yield SimpleNamespace(events=lambda: [kernel("gemm", 30), kernel("triton_poi", 10)] * profiling.CALLS_PER_TRACE)

    monkeypatch.setattr(profiling, "profile", profile)
    monkeypatch.setattr(contestant, "flushing_buffer", lambda: None)
    for module in (timing, clocks):
        monkeypatch.setattr(module, "capture", lambda calls: SimpleNamespace(replay=calls[0]))
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: mock.Mock(elapsed_time=lambda end: 2.0))
    for name in ("synchronize", "reset_peak_memory_stats", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda: 0)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 2**20)
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda: 2**21)
    return Options(PosingAsCuda("cpu"), small=True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it replaces parts of torch.cuda")
def test_each_clock_of_a_gpu_gives_a_time_and_a_breakdown(mock_gpu, local_workers):
    names = ["decode-llama-1b-1", "generate-1", "prefill-llama-1b-padded", "gelu-float8-8960"]

    rows = dict(SUITE.measure_together(names, ["eager"], mock_gpu))

    assert not any(row["errors"] for row in rows.values())
    replayed, generated, prefilled, summed = results = [rows[name]["contenders"]["eager"] for name in names]
    assert (replayed["us"], prefilled["us"], summed["us"]) == (2000, 2000, 40)
    assert (replayed["peak_bytes"], generated["peak_bytes"]) == (2**20, 2**21)
    assert all((result["matmul"]["us"], result["glue"]["us"]) == (30, 10) for result in results)
    assert all(result["error"]["output"] < 0.04 for result in results)
    assert "| in kernels | matmul | attention | glue | launches | peak MiB |" in SUITE.tabulate(rows)


@pytest.mark.slow
def test_contenders_compile_in_processes_of_their_own(run):
    status, rows = run("--only gelu-float8-8960 --jobs 2")

    assert status == 0
    stock, ours = (rows["gelu-float8-8960"]["contenders"][name] for name in ("stock", "fusewright"))
    assert (stock["graphs"], ours["graphs"], stock["sites"]) == (1, 1, {})
    assert set(ours["sites"]) == {"fused", "kept", "declined"}


@pytest.mark.slow
def test_a_worker_that_dies_says_so():
    worker = workers.Worker(SMALL)
    worker.signal(signal.SIGKILL)
    worker.send("leave")

    with pytest.raises(workers.WorkerError, match="died with status -9"):
        worker.receive()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "contender"),
    [
        ("decode-llama-1b-1", "fusewright"),
        ("generate-1", "fusewright"),
        ("train-llama-1b", "fusewright"),
        ("diffusion-cosmos", "always"),
        ("lora-linear-1536-1536", "stock"),
    ],
)
def test_a_case_of_each_kind_compiles_once(name, contender, run, local_workers, monkeypatch):
    needs_its_package(name)
    monkeypatch.setattr(Options, "layers", lambda self, full: 1)

    status, rows = run(f"--only {name} --contenders {contender}")

    assert status == 0
    result = rows[name]["contenders"][contender]
    assert result["graphs"] == 1
    assert result["compile_seconds"] > 0
    assert all(error < 0.04 for error in result["error"].values())
    assert (sum(result["sites"].values()) > 0) == (contender != "stock")
