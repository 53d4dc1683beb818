"""What a backward chain may read of the forward pass: nothing that is overwritten, and no more than stock saves."""

import pytest
import torch
import torch.nn.functional as F

import fusewright
from tests.passes.common import B, C, D, H, S, each, rms_norm, rope, tensors
from tests.passes.gradients.common import (
    ON_OUR_KERNELS,
    backward_chains,
    checked_report,
    gradients,
    saved_bytes,
    trainable,
)
from tests.support import ALWAYS, DEVICE, assert_matches, executed_ops, randn

X, PER_SAMPLE, WEIGHT = (B, S, C), (B, 1, C), (C,)


def counting_scale(x, w, buffer):
    y = rms_norm(x) * w * (1 + buffer[0, 0])
    buffer.add_(1)
    return y


def moving_residual(x, w, buffer):
    h = buffer + x * w
    buffer.add_(1)
    return h, rms_norm(h) * w


def running_mean(x, w, buffer):
    y = rms_norm(x) * w
    buffer.lerp_(y.detach(), 0.1)
    return y


BUFFERS = {"a scale": (counting_scale, False), "a residual": (moving_residual, False), "unread": (running_mean, True)}


@each(("fn", "is_fused"), BUFFERS)
def test_a_buffer_that_the_forward_pass_updates_is_not_read_again(fn, is_fused):
    inputs, buffer = trainable(X, WEIGHT), randn(*X)
    report = fusewright.explain(fn, **ON_OUR_KERNELS)(*inputs, buffer.clone())
    assert_matches(gradients(report.output, inputs), gradients(fn(*inputs, buffer), inputs))
    assert bool(backward_chains(report)) == is_fused
    assert is_fused or "overwrites" in report.sites[0].reason


def added_in_place(x, gate, branch, w):
    x += gate * branch
    return rms_norm(x) * w


def scaled_in_place(x, gate, branch, w):
    x *= 3
    return rms_norm(x) * w * gate + branch


def added(x, gate, branch, w):
    h = x + gate * branch
    return h, rms_norm(h) * w


@each("fn", {fn.__name__: fn for fn in (added_in_place, scaled_in_place, added)})
def test_an_input_that_stock_does_not_save_may_be_overwritten(fn):
    inputs = trainable(X, PER_SAMPLE, X, WEIGHT)

    def step(run):
        output = run(x := inputs[0] * 2, *inputs[1:])
        if fn is added:
            x += 1
        with executed_ops() as ran:
            return gradients(output, inputs), ran

    found, ran = step(torch.compile(fn, backend=fusewright.backend(**ON_OUR_KERNELS)))
    assert_matches(found, step(fn)[0])
    assert ran["chain"]


def between_layers(activation):
    return lambda x, w, b: activation(F.linear(x, w, b)) @ w


def gated_attention(q, gate):
    return F.scaled_dot_product_attention(q, q, q).transpose(1, 2).flatten(2) * gate.sigmoid()


LAYER = [X, (C, C), WEIGHT]
# The function, its inputs, and the family of its backward chain, if it has one.
SAVING = {
    "a ReLU": (between_layers(F.relu), LAYER, "linear_gelu"),
    "a tanh": (between_layers(torch.tanh), LAYER, "linear_gelu"),
    "a leaky ReLU": (between_layers(F.leaky_relu), LAYER, None),
    "every pair": (lambda x, y, w: rms_norm(x + y) * w, [(S, 1, C), (1, S, C), WEIGHT], None),
    "a repeated scale": (lambda x, s: rms_norm(x) * s.repeat_interleave(3, 1), [(B, 6, C), (B, 2, C)], None),
    "a gate after attention": (gated_attention, [(B, H, S, D), (B, S, H * D)], None),
    "heads of a sum": (lambda x, y, w: rms_norm((x + y).unflatten(-1, (-1, 4))) * w, [X, X, (4,)], "adaln"),
}


@each(("fn", "shapes", "family"), SAVING)
def test_no_more_is_saved_than_by_stock(fn, shapes, family):
    if fn is gated_attention and DEVICE != "cpu":
        pytest.skip("a GPU's attention writes its heads side by side, so nothing is copied")
    report = checked_report(fn, *(inputs := trainable(*shapes)))
    assert bool(backward_chains(report)) == bool(family)
    assert report.sites[0].family == family if family else "would have to save" in report.sites[0].reason
    backends = fusewright.backend(**ON_OUR_KERNELS), fusewright.backend(**ALWAYS, only=())
    ours, stocks = (saved_bytes(torch.compile(fn, backend=backend), inputs) for backend in backends)
    assert ours <= stocks


def test_a_rotation_whose_gradient_has_one_value_for_all_lanes():
    def fn(x, w, cos, sin):
        return rope(rms_norm(x) * w, cos, sin).sum(-1)

    inputs = *trainable((B, S, H, D), (D,)), *tensors((S, 1, D), (S, 1, D))
    assert backward_chains(checked_report(fn, *inputs))


def test_a_weights_gradient_comes_before_the_one_that_a_chain_reads():
    """So the activation is freed before a tensor of its size is allocated."""

    def fn(x, up, bias, down):
        return F.gelu(F.linear(x, up, bias)) @ down

    report = checked_report(fn, *trainable(X, (96, C), (96,), (96, 8)))
    assert backward_chains(report)
    products = report.graphs[0].after.graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)
    assert [tuple(node.meta["val"].shape) for node in sorted(products)[1:3]] == [(96, 8), (B * S, 96)]
