"""What the default policy fuses and what it leaves, at full size. The GPU is a stand-in."""

from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code
from torch.utils._pytree import tree_map_only

import fusewright
from benchmarks.options import Options
from benchmarks.workloads.blocks import BLOCKS
from benchmarks.workloads.chains import CHAINS
from benchmarks.workloads.models import diffusion
from benchmarks.workloads.serving import SERVING
from fusewright.kernels.targets import Target, assuming
from fusewright.lowerings.providers import triton
from fusewright.passes.sites.family import Phase
from tests.decoders import decoder, step_arguments
from tests.passes.common import adaln, block, block_inputs, cat, each, rms_norm, rope, swiglu, turn
from tests.passes.quantize.spellings import in_float8, plain
from tests.support import DEVICE, assert_matches

pytestmark = pytest.mark.slow

on_the_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="the inputs are on the GPU")


@pytest.fixture
def verdicts(monkeypatch):
    """Runs the passes as if the tensors were on a GPU, and returns each site's op or reason. Nothing is computed."""
    sites = []

    def decide_and_stop(phase, graph):
        sites[:] = fusewright.FusionPass()._run(graph, phase)
        raise InterruptedError

    def explain(function, *inputs, architecture="sm_90", dynamic=False, trains=False):
        hook, phase = ("joint_custom_post_pass", Phase.JOINT) if trains else ("post_grad_custom_pre_pass", Phase.SPLIT)
        target = Target("nvidia", "cuda", architecture)
        with pytest.raises(Exception, match="InterruptedError"), torch.set_grad_enabled(trains), assuming(target):
            torch.compile(function, dynamic=dynamic, options={hook: partial(decide_and_stop, phase)})(*inputs)
        return [(site.family, site.reason or site.op) for site in sites]

    monkeypatch.setattr(triton.TritonProvider, "prepare", lambda _, call: triton.plan(call, call.chain.empty_outputs()))
    return explain


def empty(*shapes):
    return [torch.empty(shape, dtype=torch.bfloat16) for shape in shapes]


def full_size(builder):
    workload = builder(Options("meta"))
    return on_the_host(workload.function, workload.inputs())


def on_the_host(function, inputs):
    if isinstance(function, torch.nn.Module):
        function.to_empty(device="cpu")
    return function, *tree_map_only(torch.Tensor, partial(torch.empty_like, device="cpu"), inputs)


AT_THE_FLOOR = "Inductor's own kernel is already about as fast as a copy"
SHORT_CACHE = "with no mask and no repeat to drop, the vendor's kernel is as fast at this size"
WITH_A_SUM, GATED = ("projections", "chain"), [("projections", "linear_glu"), ("glu", "linear_glu")]
NORM, BOTH, GATE = ("adaln", "adaln"), ("adaln", "residual_adaln"), ("residual_gate", "residual_adaln")
SIBLINGS, NO_COPY = ("projections", "linears"), ("attention", "no copy")
ROPE, GELU, LAST_GATE = ("rope", "qk_rope"), ("linear_gelu", "linear_gelu"), ("residual_gate", AT_THE_FLOOR)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "minimax-h3",
            [NORM, ROPE, ROPE, GATE, BOTH, ("glu", AT_THE_FLOOR), ("residual_gate", "residual_gate"), SIBLINGS],
        ),
        ("flux", [SIBLINGS, NO_COPY, *[NORM, ROPE, GATE, BOTH, GELU, LAST_GATE] * 2]),
        ("qwen-image", [SIBLINGS, NO_COPY, *[NORM, ROPE, ROPE, GATE, BOTH, GELU, LAST_GATE] * 2]),
        ("wan", [NORM, ROPE, ROPE, GATE, ("adaln", "chain"), GELU, LAST_GATE]),
        ("qwen3-8b-prefill", [ROPE, ROPE, ("glu", AT_THE_FLOOR)]),
        ("qwen3-0.6b-decode", [SIBLINGS, ROPE, ROPE, ("attention", SHORT_CACHE), *[WITH_A_SUM] * 2, *GATED]),
    ],
)
def test_a_block_gets_the_wide_fusions(verdicts, name, expected):
    assert sorted(verdicts(*full_size(BLOCKS[name]))) == sorted(expected)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", ["rope-minimax", "rope-wan", "rope-qwen-image", "rope-llama", "tp4-4", "tp8-64"])
def test_a_query_and_a_key_share_a_launch(verdicts, name, dynamic):
    assert verdicts(*full_size((CHAINS | SERVING)[name]), dynamic=dynamic) == [ROPE, ROPE]


@pytest.mark.parametrize(("architecture", "verdict"), [("sm_90", "chain"), ("sm_80", "have not been timed")])
def test_a_blocks_backward_chains_are_fused_where_they_were_timed(verdicts, architecture, verdict):
    block, *inputs = full_size(BLOCKS["wan"])
    found = verdicts(
        block.requires_grad_(), inputs[0].requires_grad_(), *inputs[1:], architecture=architecture, trains=True
    )
    assert Counter(family for family, _ in found) == {"adaln": 5, "rope": 2, "residual_gate": 1, "linear_gelu": 1}
    assert all(verdict in own for _, own in found)


def test_a_backward_chain_with_no_sum_to_take_in_is_kept(verdicts):
    gate, up = (x.requires_grad_() for x in empty((4096, 1024), (4096, 1024)))
    assert verdicts(swiglu, gate, up, trains=True) == [("glu", AT_THE_FLOOR)]
    assert verdicts(rms_norm, gate, trains=True) == [("adaln", AT_THE_FLOOR)]


def test_a_rotation_writes_its_heads_where_a_copy_would(verdicts):
    def function(x, cos, weight):
        out = x.clone()
        out[..., :64], out[..., 64:] = turn(*x.chunk(2, -1), cos, cos)
        return out.transpose(1, 2).flatten(2) @ weight

    assert verdicts(function, *empty((4, 32, 2048, 128), (2048, 64), (4096, 8))) == [("rope", "rope")]


def test_asking_for_a_size_is_not_another_use(verdicts):
    assert verdicts(*full_size(BLOCKS["flux"]), dynamic=True).count(ROPE) == 2


def gelu(x, weight, bias):
    return F.gelu(F.linear(x, weight, bias), approximate="tanh")


def siblings(x, first, second):
    return F.linear(x, first), F.linear(x, second)


def normed_pair(q, k, cos):
    return rope(rms_norm(q), cos, cos), rope(rms_norm(k), cos, cos)


attend = F.scaled_dot_product_attention
WIDE, ROW = (2, 4096, 3072), (2, 1, 3072)
KEPT = {
    "swiglu": (swiglu, [WIDE, WIDE], "as fast as a copy"),
    "narrow norm": (adaln, [(2, 4096, 768), (2, 1, 768), (2, 1, 768)], "as fast as a copy"),
    "few rows": (adaln, [(2, 32, 3072), ROW, ROW], "as fast as a copy"),
    "one plain rotation": (rope, [(4096, 32, 128), (4096, 1, 128), (4096, 1, 128)], "as fast as a copy"),
    "between ops that no stage has": (lambda x, a: adaln(x.atan(), a, a).atan(), [WIDE, ROW], "its neighbours"),
    "odd width": (adaln, [(2, 4096, 3001), (2, 1, 3001), (2, 1, 3001)], "unaligned"),
    "few channels": (normed_pair, [(65536, 2, 64), (65536, 2, 64), (65536, 1, 64)], "too few channels"),
    "gelu before a cat": (lambda x, w, b: cat(x, gelu(x, w, b)), [WIDE, (512, 3072), (512,)], "its neighbours"),
    "a lone layer of 33 rows": (F.linear, [(33, 4096), (4096, 4096)], "with over 32 rows"),
    "siblings, large, of 65 rows": (siblings, [(65, 4096), (4096, 4096), (4096, 4096)], "with over 64 rows"),
    "siblings of an odd depth": (siblings, [(1, 515), (512, 515), (512, 515)], "strided"),
    "attention to a large cache with no mask": (attend, [(16, 8, 1, 128), *[(16, 8, 2048, 128)] * 2], "as fast"),
    "attention with one head": (attend, [(1, 1, 1, 128), *[(1, 1, 65536, 128)] * 2, (1, 65536)], "so few heads"),
    "attention with wide heads": (attend, [(1, 8, 1, 512), *[(1, 8, 512, 512)] * 2, (1, 512)], "1 to 256 channels"),
    "quantising narrow rows": (plain, [(4096, 1024)], "as fast as a copy"),
    "gelu of deep rows": (gelu, [(256, 8192), (512, 8192), (512,)], "not known to be faster"),
}


@each(("function", "shapes", "reason"), KEPT)
def test_a_site_that_would_not_gain_is_kept(verdicts, function, shapes, reason):
    found = verdicts(function, *empty(*shapes))
    assert found
    assert all(reason in verdict for _, verdict in found), found


def test_a_norm_takes_in_the_pointwise_ops_around_it(verdicts):
    assert verdicts(lambda x, a: adaln(x.sin(), a, a).cos(), *empty(WIDE, ROW)) == [("adaln", "chain")]


def test_one_scale_for_each_token_leaves_the_loads_whole(verdicts):
    assert verdicts(adaln, *empty(WIDE, (2, 4096, 1), ROW)) == [NORM]


@pytest.mark.parametrize(("rows", "op"), [(256, None), (2048, None), (4096, "residual_adaln")])
def test_a_gathered_gate_stays_with_its_norm(verdicts, rows, op):
    def function(x, branch, table, index):
        gate, scale = (part[index] for part in table.chunk(2, -1))
        x = x + gate * branch
        return x, rms_norm(x) * (1 + scale)

    found = verdicts(function, *empty((rows, 5376), (rows, 5376), (3, 2 * 5376)), torch.zeros(rows).long())

    assert [verdict if " " not in verdict else None for _, verdict in found] == [op, op]


@pytest.mark.parametrize(
    ("shape", "most", "verdict"),
    [((16, 1), None, "linears"), ((2, 16), None, "is dynamic"), ((16, 1), 99, "linears"), ((16, 1), 200, "is dynamic")],
)
def test_dynamic_rows_get_a_guard_unless_they_are_a_prompt_or_have_a_wider_range(verdicts, shape, most, verdict):
    x, *weights = empty((*shape, 1024), (2048, 1024), (2048, 1024))
    if most:
        torch._dynamo.mark_dynamic(x, 0, min=2, max=most)
    ((_, found),) = verdicts(siblings, x, *weights, dynamic=not most)
    assert verdict in found


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("name", "batch", "tokens"), [("qwen3", 1, 1), ("gpt2", 2, 3), ("t5", 4, 1)])
def test_every_site_of_a_decode_step_is_fused(verdicts, name, batch, tokens):
    model = decoder(name, torch.bfloat16, "cpu")
    found = verdicts(partial(model, **step_arguments(model, batch, tokens)))
    assert ("attention", "attention") in found or ("attention", "chain") in found
    assert not [verdict for _, verdict in found if " " in verdict and verdict != SHORT_CACHE]


@pytest.mark.parametrize("rows", [32, 4096])
def test_an_int8_layer_takes_in_its_norm(verdicts, rows):
    def layer(x, branch, weight, weight_scale):
        steps, scale = plain(rms_norm(x := x + branch))
        return x, (torch._int_mm(steps, weight.T) * scale * weight_scale).bfloat16()

    *states, weight, weight_scale = empty((rows, 4096), (rows, 4096), (512, 4096), (512,))

    found = verdicts(layer, *states, weight.char(), weight_scale)

    assert found == [("quantize", "residual_adaln_int8"), ("a8w8", "a8w8")]


@pytest.mark.parametrize(
    ("architecture", "verdict"),
    [("sm_90", "chain"), ("sm_86", "has no float8_e4m3fn"), ("sm_80", "has no float8_e4m3fn")],
)
def test_float8_is_fused_where_the_gpu_has_it(verdicts, architecture, verdict):
    ((_, found),) = verdicts(lambda x: in_float8(F.gelu(x)), *empty(WIDE), architecture=architecture)
    assert verdict in found


@pytest.mark.parametrize(("rank", "downs"), [(16, "chain"), (4, "would be unaligned")])
def test_a_lora_before_attention(verdicts, rank, downs):
    def function(x, weight, *adapters):
        parts = zip(adapters[::2], adapters[1::2], strict=True)
        return attend(*((F.linear(x, weight) + F.linear(F.linear(x, a), b))[None] for a, b in parts))

    found = verdicts(function, *empty(WIDE, (3072, 3072), *[(rank, 3072), (3072, rank)] * 3))
    assert downs in found[0][1]
    assert found[1:] == [("projections", "chain")] * 3


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_size_of_a_layers_result_is_no_use_of_it(verdicts, dynamic):
    def function(x, weight, bias):
        return gelu(cat(x[:, :7], x[:, ::2], dim=1), weight, bias) @ weight

    assert verdicts(function, *empty(WIDE, (512, 3072), (512,)), dynamic=dynamic) == [GELU]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("build", [diffusion.sd3, diffusion.cosmos, diffusion.cogvideox], ids=lambda own: own.__name__)
def test_every_norm_and_rotation_of_a_diffusion_model_is_fused(verdicts, build):
    call = build(Options("meta")).bind(None)
    found = verdicts(*on_the_host(call.func, call.args))
    assert len(found) > 25
    assert NO_COPY in found
    assert {own for own in found if " " in own[1]} <= {NO_COPY, LAST_GATE}


def test_a_position_embedding_that_every_layer_adds_is_never_written(verdicts):
    def function(x, m, rows, columns, weight):
        embedding = (rows + columns).flatten(0, 1)
        for _ in range(2):
            x = x + embedding
            x = x + m * (adaln(x, m, m) @ weight)
        return x

    found = verdicts(function, *empty((4096, 3072), (1, 3072), (64, 1, 3072), (64, 3072), (3072, 3072)))
    assert ["keep a tensor in memory" in verdict for family, verdict in found if family == "adaln"] == [True] * 2


def test_an_unmeasured_gpu_gets_only_the_large_gains(verdicts):
    assert verdicts(*full_size(CHAINS["rope-llama"]), architecture="sm_80") == [("rope", AT_THE_FLOOR)] * 2
    assert verdicts(*full_size(CHAINS["rope-qwen-image"]), architecture="sm_80") == [ROPE, ROPE]


@on_the_cpu
@torch.no_grad()
def test_kept_sites_give_the_bits_of_stock_inductor():
    inputs = [x.bfloat16() for x in block_inputs()]

    report = fusewright.explain(block)(*inputs)

    assert {site.outcome for site in report.sites} == {"kept"}
    assert torch.equal(report.output, torch.compile(block)(*inputs))


@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_on_the_cpu_a_complex_rotation_is_compiled_in_real_arithmetic(dynamic):
    workload = CHAINS["rope-qwen-image"](Options("cpu", small=True))
    query, key, turns = workload.inputs()
    inputs = query[:, :5].clone(), key[:, :5].clone(), turns[:5].clone()

    out, (code,) = run_and_get_code(torch.compile(workload.function, backend="fusewright", dynamic=dynamic), *inputs)

    assert_matches(out, workload.function(*inputs))
    assert "aten.mul.Tensor(" not in code
    assert "torch.ops.fusewright.qk_rope.default(" not in code


@torch.no_grad()
def test_on_the_cpu_a_complex_rotation_of_middling_size_is_kept():
    workload = CHAINS["rope-qwen-image"](Options("cpu"))
    report = fusewright.explain(workload.function, codegen="none")(*workload.inputs())
    assert [site.reason for site in report.sites] == ["at this size and dtype, the CPU's complex product is faster"] * 2
