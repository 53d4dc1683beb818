"""Under ``dynamic=True`` the fusions still fire, and batch and length stay symbolic."""

import math
from collections import Counter

import pytest
import torch
from torch._dynamo.utils import counters

import fusewright
from benchmarks.options import Options
from benchmarks.workloads.blocks import BLOCKS
from tests.passes.common import (
    BLOCK_OPS,
    B,
    C,
    D,
    H,
    S,
    adaln,
    block,
    block_inputs,
    cat,
    chain,
    each,
    each_family,
    fused_ops,
    halves,
    interleave,
    pairs,
    rms_norm,
    rope,
    rotate_pairs,
    swiglu,
    targets,
    tensors,
    turn,
)
from tests.support import ALWAYS, DEVICE, assert_matches, executed_ops, randn, rewritten
from tests.zoo import HEAD_DIM, VOCAB, WIDTH, ZOO

pytestmark = pytest.mark.slow

LENGTHS = 5, 17, 300

ROTATIONS = {
    "slices": lambda x, c, s: x * c + cat(-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]) * s,
    "interleaved": lambda x, c, s: x * c + rotate_pairs(x) * s,
    "four products": lambda x, c, s: interleave(*turn(*pairs(x), c[:, ::2], s[:, ::2])),
    "unbound pairs": lambda x, c, s: interleave(*turn(*x.unflatten(-1, (-1, 2)).unbind(-1), c[:, ::2], s[:, 1::2])),
    "partial": lambda x, c, s: cat(rope(x[..., :8], c[:, :8], s[:, :8]), x[..., 8:]),
}


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def compilations(fn, calls, backend):
    """Make each call under ``dynamic=True``, and return the compiled function and how many graphs it took."""
    torch._dynamo.reset()
    before = counters["stats"]["unique_graphs"]
    compiled = torch.compile(fn, backend=backend, dynamic=True)
    for args in calls:
        compiled(*args)
    return compiled, counters["stats"]["unique_graphs"] - before


def assert_dynamic(fn, calls, ops, extra_compilations=0):
    """Check that every call runs these fused ops and gives eager's values, with no guard of ours in the way."""
    _, stock = compilations(fn, calls, "aot_eager_decomp_partition")
    compiled, ours = compilations(fn, calls, fusewright.backend(**ALWAYS))
    assert ours <= stock + extra_compilations
    for args in calls:
        with executed_ops() as executed:
            output = compiled(*args)
        assert executed >= Counter(ops)
        assert_matches(output, fn(*args))


@each_family
def test_a_bare_function(family):
    fn, _ = chain(family)
    assert_dynamic(fn, [chain(family, n)[1] for n in LENGTHS], {family: 1})


@each("fn", ROTATIONS)
def test_rotation_with_a_changing_batch(fn):
    calls = [tensors((batch, H, n, D), (n, D), (n, D)) for batch, n in zip((2, 4, 9), LENGTHS, strict=True)]
    assert_dynamic(fn, calls, {"rope": 1})


def test_a_new_head_size_adds_at_most_one_compilation():
    calls = [tensors((B, H, n, d), (n, d), (n, d)) for n, d in zip(LENGTHS, (D, 24, D), strict=True)]
    assert_dynamic(rope, calls, {"rope": 1}, extra_compilations=1)


def test_packed_halves():
    assert_dynamic(lambda x: swiglu(*halves(x)), [[randn(B, n, 2 * C)] for n in LENGTHS], {"glu": 1})


def test_token_streams_of_changing_lengths():
    def fn(text, image, cos, sin):
        return [rope(cat(rms_norm(text[i]), rms_norm(image[i]), dim=2), cos, sin) for i in (0, 1)]

    lengths = zip((4, 11, 9), LENGTHS, strict=True)
    calls = [tensors((2, B, H, m, D), (2, B, H, n, D), (m + n, D), (m + n, D)) for m, n in lengths]
    assert_dynamic(fn, calls, {"qk_rope": 1})


def scaled_rms_norm(x, scale, shift, eps):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * (1 + scale) + shift


@each("fn", {"built in": adaln, "by hand": scaled_rms_norm})
def test_a_changed_eps_is_followed(fn):
    assert_dynamic(fn, [[*chain("adaln")[1], eps] for eps in (1e-6, 0.5, 2.0)], {"adaln": 1})


def test_a_block_with_every_family():
    assert_dynamic(block, [block_inputs(n) for n in LENGTHS], Counter(BLOCK_OPS) - Counter(linears=2))


@pytest.mark.exhaustive
def test_a_real_block():
    model, _ = ZOO["flux"](device=DEVICE)
    calls = []
    for n in LENGTHS:
        tables = tuple(tensors((S + n, HEAD_DIM), (S + n, HEAD_DIM)))
        calls.append([*tensors((B, n, WIDTH), (B, S, WIDTH), (B, WIDTH)), tables])
    ops = {"adaln": 2, "qk_rope": 1, "residual_adaln": 2, "residual_gate": 2}
    assert_dynamic(model.transformer_blocks[0], calls, ops)


@pytest.mark.exhaustive
def test_a_whole_model():
    model, _ = ZOO["qwen3"](device=DEVICE)
    calls = [[torch.randint(VOCAB, (B, n), device=DEVICE)] for n in LENGTHS]
    assert_dynamic(lambda ids: model(ids).last_hidden_state, calls, {"qk_rope": 1, "chain": 4})


SPLIT_INTO_HEADS = {
    "view": lambda x: x.view(*x.shape[:2], -1, D),
    "first head": lambda x: x.view(*x.shape[:2], -1, D)[:, :, 0, None],
    "first channels": lambda x: x[..., : 2 * D].view(*x.shape[:2], -1, D),
}


@each("heads", SPLIT_INTO_HEADS)
def test_the_number_of_heads_stays_dynamic(heads):
    calls = [tensors((B, S, n * D), (S, 1, D), (S, 1, D)) for n in (3, 5, 6)]
    assert_dynamic(lambda x, cos, sin: rope(heads(x), cos, sin), calls, {"rope": 1})


@each_family
def test_every_other_token_adds_no_guard_on_parity(family):
    fn, _ = chain(family)

    def strided(*args):
        return fn(*(x[..., ::2, :] for x in args))

    assert_dynamic(strided, [chain(family, n)[1] for n in (10, 11, 300)], {family: 1})


def test_every_other_token_of_a_flat_input():
    def fn(x, cos, sin):
        return rope(x[:, ::2], cos, sin), rope(rms_norm(x[:, ::2]), sin, cos)

    assert_dynamic(fn, [tensors((B, n, H, D), (D,), (D,)) for n in (10, 11, 300)], {"rope": 1})


COMPUTED_LENGTHS = {
    "ceiling": lambda n: math.ceil(n / 2) + 1,
    "whole patches": lambda n: math.ceil(n / 4) * 2,
    "a share": lambda n: int(n * 0.5) + 1,
    "a root": lambda n: int(math.sqrt(n)) + 1,
    "rounded": lambda n: round(n / 3) + 2,
    "a power": lambda n: 2 ** (n // 8) + 1,
}


@each("length", COMPUTED_LENGTHS)
@pytest.mark.exhaustive
def test_a_length_that_is_computed_from_another(length):
    def fn(text, image, cos, sin):
        joined = cat(rms_norm(text[:, : length(text.shape[1])]), rms_norm(image), dim=1)
        return rope(joined, cos[: joined.shape[1]], sin[: joined.shape[1]])

    assert_dynamic(fn, [tensors((B, n, D), (B, 5, D), (40, D), (40, D)) for n in (11, 26)], {"qk_rope": 1})


def test_tokens_viewed_as_a_square():
    def fn(x, scale):
        side = int(math.sqrt(x.shape[1]))
        return (rms_norm(x).view(B, side, side, C) * (1 + scale)).flatten(1, 2)

    assert_dynamic(fn, [tensors((B, n, C), (B, 1, 1, C)) for n in (9, 25)], {"adaln": 1})


DATA_DEPENDENT = {
    "rope": rope,
    "rope of joined streams": lambda x, a, b: rope(cat(rms_norm(x), rms_norm(x * 2), dim=1), a.sum(0), b.sum(0)),
    "rope after a cat": lambda x, a, b: rope(cat(x, x.new_ones(B, 3, D), dim=1), a.sum(0), b.sum(0)),
    "adaln": adaln,
}


@each("fn", DATA_DEPENDENT)
@pytest.mark.parametrize("extra", [0, 1])
def test_a_length_that_is_a_difference_of_data(fn, extra):
    def windowed(bounds, x, a, b):
        start, stop = bounds.tolist()
        torch._check(stop - start >= 2)
        rows = torch.arange(stop - start + extra, device=x.device)
        return fn(x[:, rows], a[rows], b[rows])

    inputs = tensors((B, 20, D), (20, D), (20, D))
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        report = rewritten(windowed, torch.tensor([2, 9]), *inputs)
    assert len(report.graphs) == 1
    assert [site.outcome for site in report.sites] == ["fused"]


@each("fn", {"up first": lambda x: x[..., 1::2] * x[..., ::2].sigmoid(), "gate first": lambda x: swiglu(*pairs(x))})
def test_an_interleaved_glu_of_symbolic_width(fn):
    assert_dynamic(fn, [tensors((B, length, C)) for length in LENGTHS], {"glu": 1})


def test_a_question_about_a_size_does_not_keep_the_chain_alive():
    workload = BLOCKS["flux"](Options(DEVICE, small=True))
    states, text, *rest, tables = workload.inputs()
    inputs = states, text[:, :9], *rest, tuple(table[15:] for table in tables)

    with torch._dynamo.config.patch(assume_static_by_default=False):  # as dynamic=True does
        report = fusewright.explain(workload.function, **ALWAYS)(*inputs)

    assert_matches(report.output, workload.function(*inputs))
    assert fused_ops(report)["qk_rope"] == 1
    assert torch.ops.aten.rsqrt.default not in targets(report)
