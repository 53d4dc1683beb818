"""The backward pass of a chain is one kernel, which computes what autograd wrote."""

import pytest
import torch
import torch.nn.functional as F

import fusewright
from tests.passes.common import B, C, D, H, S, each, interleave, rms_norm, rope, swiglu, tensors
from tests.passes.gradients.common import ON_OUR_KERNELS, backward_chains, checked_report, gradients, trainable
from tests.support import DEVICE, assert_matches, executed_ops, randn

X, PER_SAMPLE, WEIGHT, HEADS = (B, S, C), (B, 1, C), (C,), (B, S, H, D)


def modulated(x, scale, shift):
    return F.layer_norm(x, [C]) * (1 + scale) + shift


def gated_and_modulated(x, gate, branch, scale):
    x = x + gate * branch
    return x, F.rms_norm(x, [C]) * (1 + scale)


# The function, its inputs, its family, and how many sums down the rows its kernel takes.
CHAINS = {
    "a written-out RMSNorm": (lambda x, w: rms_norm(x) * w, [X, WEIGHT], "adaln", 1),
    "a LayerNorm": (lambda x, w, b: F.layer_norm(x, [C], w, b), [X, WEIGHT, WEIGHT], "adaln", 2),
    "a modulated norm": (modulated, [X, PER_SAMPLE, PER_SAMPLE], "adaln", 2),
    "a scale for each token": (modulated, [X, X, WEIGHT], "adaln", 1),
    "sums of both kinds": (modulated, [X, PER_SAMPLE, WEIGHT], "adaln", 2),
    "a gated norm": (gated_and_modulated, [X, PER_SAMPLE, X, PER_SAMPLE], "adaln", 2),
    "a gate": (lambda x, gate, y: x + gate * y, [X, PER_SAMPLE, X], "residual_gate", 1),
    "a GLU": (swiglu, [X, X], "glu", 0),
    "a GELU and a bias": (lambda x, w, b: F.gelu(F.linear(x, w, b)), [X, (C, C), WEIGHT], "linear_gelu", 1),
}


@each(("fn", "shapes", "family", "sums"), CHAINS)
def test_one_kernel(fn, shapes, family, sums):
    report = checked_report(fn, *trainable(*shapes))
    (stages,) = backward_chains(report)
    assert (report.sites[0].family, report.sites[0].outcome, stages.count("ColumnSum")) == (family, "fused", sums)


def by_neighbours(x, cos, sin):
    return x * cos + interleave(-x[..., 1::2], x[..., ::2]) * sin


def into_slices(x, cos, sin):
    a, b, cos, sin, out = x[..., ::2], x[..., 1::2], cos[..., ::2], sin[..., 1::2], torch.empty_like(x)
    out[..., ::2], out[..., 1::2] = a * cos - b * sin, a * sin + b * cos
    return out


def in_two_streams(x, weight, cos, sin):
    return rope(torch.cat([rms_norm(own) * weight for own in (x[:, :2].sin(), x[:, 2:].cos())], 1), cos, sin)


def across_heads(rotate):
    return lambda x, w, *tables: rotate((rms_norm(x.flatten(2)) * w.repeat(H)).view(HEADS), *tables)


ROTATED = {
    "halves": (lambda x, w, *tables: rope(rms_norm(x) * w, *tables), 1),
    "neighbours": (lambda x, w, *tables: by_neighbours(rms_norm(x) * w, *tables), 1),
    "heads first": (lambda x, w, *tables: rope((rms_norm(x) * w).transpose(1, 2), *(t[:, 0] for t in tables)), 1),
    "two streams": (in_two_streams, 2),
    "halves, across heads": (across_heads(rope), 1),
    "slices, across heads": (across_heads(into_slices), 1),
}


@each(("fn", "count"), ROTATED)
def test_a_norm_takes_in_the_rotation_after_it(fn, count):
    report = checked_report(fn, *trainable(HEADS, (D,)), *tensors((S, 1, D), (S, 1, D)))
    assert [{"RotateRuns", "RowSum", "ColumnSum"} <= {*own} for own in backward_chains(report)] == [True] * count


def test_tables_that_need_a_gradient():
    inputs = trainable(HEADS, (D,), (S, 1, D), (S, 1, D))
    assert backward_chains(checked_report(ROTATED["halves"][0], *inputs))


@pytest.mark.parametrize(("trained", "row_sums", "column_sums"), [("x", True, 0), ("x scale", True, 1)])
def test_no_unused_gradient_is_computed(trained, row_sums, column_sums):
    inputs = dict(zip(("x", "scale", "shift"), tensors(X, PER_SAMPLE, PER_SAMPLE), strict=True))
    report = checked_report(modulated, *(x.requires_grad_(name in trained) for name, x in inputs.items()))
    (stages,) = backward_chains(report)
    assert (stages.count("ColumnSum"), stages.count("Store")) == (column_sums, 1 + column_sums)


def test_a_norm_whose_weight_alone_is_trained_is_left_to_inductor():
    assert not backward_chains(checked_report(lambda x, w: rms_norm(x) * w, randn(*X), *trainable(WEIGHT)))


class Doubled(torch.autograd.Function):
    """Its gradient is not its derivative."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


OTHER_GRADIENTS = {
    "a detached mean": lambda x, w: rms_norm(x - x.mean(-1, keepdim=True).detach()) * w,
    "half a square": lambda x, w: x * ((x * x.detach()).mean(-1, keepdim=True).abs() + 1e-6).rsqrt() * w,
    "a function of its own": lambda x, w: Doubled.apply(rms_norm(x)) * w,
    "two readers": lambda x, w: (rms_norm(x) * w + x).sin(),
}


@each("fn", OTHER_GRADIENTS)
def test_a_forward_chain_says_nothing_of_its_gradient(fn):
    assert backward_chains(checked_report(fn, *trainable(X, WEIGHT)))


def test_a_gradient_with_two_readers_is_not_overwritten():
    def fn(x, w, other):
        return rms_norm(x) * w + (other @ other.mT @ other)

    assert backward_chains(checked_report(fn, *trainable(X, WEIGHT, X)))


def test_a_clamped_glu_has_no_gradient_past_its_limits():
    gate, up = trainable(X, X)
    report = checked_report(fn := lambda gate, up: F.silu(gate.clamp(max=0.5)) * (up.clamp(-1, 1) + 1), gate, up)
    compiled = torch.compile(fn, backend=fusewright.backend(**ON_OUR_KERNELS))
    for_gate, for_up = gradients(compiled(gate, up), [gate, up])
    assert backward_chains(report) and not for_gate[gate > 0.5].any() and not for_up[up.abs() > 1].any()


def test_a_dropout_s_mask_is_not_saved_in_floats():
    def fn(x, w):
        return F.dropout(rms_norm(x) * w, 0.5)

    report = fusewright.explain(fn, **ON_OUR_KERNELS)(*(inputs := trainable(X, WEIGHT)))
    saved = [node.meta["val"] for node in report.graphs[1].after.graph.output_node().all_input_nodes[1:]]
    assert sum(x.nbytes for x in saved) < 1.5 * inputs[0].nbytes
    kept = report.output != 0
    assert_matches(gradients(report.output, inputs), gradients(rms_norm(inputs[0]) * inputs[1] * kept * 2, inputs))


@pytest.mark.slow
def test_sums_over_many_tokens_are_in_float32_and_give_equal_bits():
    inputs = trainable((100_000, 8), (8,), dtype=torch.bfloat16)
    compiled = torch.compile(fn := lambda x, w: F.rms_norm(x, [8]) * w, backend=fusewright.backend(**ON_OUR_KERNELS))
    output, exact = compiled(*inputs), [x.detach().double().requires_grad_() for x in inputs]
    given = output.detach().sign()  # so that the terms do not cancel, and a sum in 16 bits would stall
    with executed_ops() as ran:
        first, second = (torch.autograd.grad(output, inputs, given, retain_graph=True)[1] for _ in range(2))
    assert ran["chain"] and torch.equal(first, second)
    torch.testing.assert_close(first.double(), torch.autograd.grad(fn(*exact), exact, given)[1], rtol=2**-8, atol=0)


@pytest.mark.parametrize("width", [40, 1536, 3000])
@pytest.mark.slow
def test_any_number_of_samples_and_tokens(width):
    def fn(x, scale, w):
        return F.layer_norm(x, w.shape, w) * scale

    compiled = torch.compile(fn, backend=fusewright.backend(**ON_OUR_KERNELS), dynamic=True)
    for batch, tokens, stance in ((2, 5, "default"), (3, 2, "fail_on_recompile")):
        inputs = trainable((batch, tokens, width), (batch, 1, width), (width,))
        torch._dynamo.mark_static(inputs[-1])
        with torch.compiler.set_stance(stance):
            output = compiled(*inputs)
        with executed_ops() as ran:
            assert_matches(gradients(output, inputs), gradients(fn(*inputs), inputs))
        assert ran["chain"]


@pytest.mark.parametrize("name", ["a written-out RMSNorm", "a gated norm"])
def test_in_bfloat16_it_is_as_close_to_float64_as_eager(name):
    fn, shapes, *_ = CHAINS[name]
    inputs = trainable(*shapes, dtype=torch.bfloat16)
    exact = [x.detach().double().requires_grad_() for x in inputs]
    report, wanted = fusewright.explain(fn, **ON_OUR_KERNELS)(*inputs), gradients(fn(*exact), exact)
    ours, eagers = (
        sum((own - right).norm() / right.norm() for own, right in zip(gradients(out, inputs), wanted, strict=True))
        for out in (report.output, fn(*inputs))
    )
    assert backward_chains(report) and ours <= eagers


def test_under_autocast():
    def fn(x, w, weight):
        with torch.autocast(DEVICE, torch.bfloat16):
            return x + F.linear(rms_norm(x) * w, weight)

    assert backward_chains(checked_report(fn, *trainable(X, WEIGHT, (C, C)), precision=torch.bfloat16))


def test_a_softmax_and_a_skipped_family_are_left():
    inputs = trainable(X, WEIGHT)
    assert not backward_chains(checked_report(lambda x, w: (x * w).softmax(-1), *inputs))
    assert not backward_chains(checked_report(lambda x, w: rms_norm(x) * w, *inputs, skip="adaln"))
