"""Gradients through the backend. Every input needs one, the tables, scales and gates too."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fusewright
from tests.passes.common import B, C, S, adaln, block, block_inputs, chain, each, each_family, tensors
from tests.passes.gradients.common import gradients, saved_bytes, saved_tensors
from tests.support import ALWAYS, DEVICE, assert_matches, executed_ops, randn
from tests.zoo import ZOO

pytestmark = pytest.mark.slow

WRAPPERS = {"saved": lambda fn: fn, "checkpointed": lambda fn: partial(checkpoint, fn, use_reentrant=False)}
with_and_without_checkpointing = each("wrap", WRAPPERS)


def compiled(fn):
    return torch.compile(lambda *args: fn(*args), backend=fusewright.backend(**ALWAYS), fullgraph=True)


def trainable(inputs):
    return [x.requires_grad_() for x in inputs]


def assert_trains(fn, inputs, leaves=None):
    """Check the output and the gradients against eager, and return the fused ops of the forward and the backward."""
    leaves = leaves or [x for x in inputs if x.requires_grad]
    ours = compiled(fn)
    gradients(ours(*inputs), leaves)
    with executed_ops() as forward:
        output = ours(*inputs)
    with executed_ops() as backward:
        actual = gradients(output, leaves)
    expected = fn(*inputs)
    assert_matches((output, actual), (expected, gradients(expected, leaves)))
    return forward, backward


@each_family
@with_and_without_checkpointing
def test_gradients(family, wrap):
    fn, inputs = chain(family)
    forward, _ = assert_trains(wrap(fn), trainable(inputs))
    assert forward == {family: 1}


@each_family
def test_gradients_in_bf16(family):
    fn, inputs = chain(family, dtype=torch.bfloat16)
    forward, _ = assert_trains(fn, trainable(inputs))
    assert forward == {family: 1}


def test_gradient_of_a_gathered_table():
    inputs = [*trainable(tensors((B, S, C), (4, 2 * C))), torch.randint(4, (S,), device=DEVICE)]
    forward, _ = assert_trains(lambda x, table, rows: adaln(x, *table[rows].chunk(2, -1)), inputs)
    assert forward == {"adaln": 1}


@with_and_without_checkpointing
def test_gradients_of_a_block(wrap):
    forward, _ = assert_trains(wrap(block), trainable(block_inputs()))
    assert forward["glu"] + forward["linear_glu"]
    assert forward["rope"] + forward["qk_rope"] and forward["adaln"] + forward["residual_adaln"]


def test_gradients_of_a_real_model():
    model, kwargs = ZOO["qwen3"](device=DEVICE)
    forward, _ = assert_trains(lambda ids: model(ids).last_hidden_state, [kwargs["input_ids"]], [*model.parameters()])
    assert forward["glu"] and forward["rope"] + forward["qk_rope"]


def test_the_gradient_of_a_rotation_is_fused_as_a_rotation():
    fn, (x, cos, sin) = chain("rope")
    assert assert_trains(fn, [x.requires_grad_(), cos, sin]) == ({"rope": 1}, {"rope": 1})


@each_family
def test_a_recomputed_site_is_fused_in_the_backward(family):
    fn, inputs = chain(family)
    inputs = trainable([randn(inputs[0].shape[-1], 5), *inputs])
    _, backward = assert_trains(partial(checkpoint, lambda w, *args: fn(*args) @ w, use_reentrant=False), inputs)
    assert backward[family]


def test_backward_twice_leaves_the_saved_tensors_untouched():
    ours, inputs = compiled(block), trainable(block_inputs())
    gradients(ours(*inputs), inputs, retain_graph=True)
    with executed_ops() as executed:
        output, saved = saved_tensors(ours, inputs)
        snapshot = [x.clone() for x in saved]
        first, second = (gradients(output, inputs, retain_graph=True) for _ in range(2))
    assert executed and saved
    assert all(map(torch.equal, saved, snapshot))
    assert_matches((first, second), [gradients(block(*inputs), inputs)] * 2)


def selectively(fn):
    saves_matmuls = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    return partial(checkpoint, fn, use_reentrant=False, context_fn=saves_matmuls)


@each("wrap", WRAPPERS | {"selectively checkpointed": selectively})
def test_no_more_bytes_are_saved_than_by_stock(wrap):
    inputs, ours = trainable(block_inputs()), compiled(wrap(block))
    stock = torch.compile(lambda *args: wrap(block)(*args), backend=fusewright.backend(**ALWAYS, only=()))
    assert 0 < saved_bytes(ours, inputs) <= saved_bytes(stock, inputs)
    with executed_ops() as executed:
        ours(*inputs)
    assert executed


def test_a_saved_maximum_is_found_again_in_the_backward_pass():
    def fn(gate, up):
        gated = torch.nn.functional.silu(gate) * up
        scale = gated.abs().amax(-1, keepdim=True).clamp(min=1e-5) / 127
        return (gated / scale).round().clamp(-128, 127).to(torch.int8), scale

    inputs = [x.requires_grad_() for x in tensors((64, 32), (64, 32))]
    compiled = torch.compile(fn, backend=fusewright.backend(**ALWAYS))
    with executed_ops() as ran:
        ours, eagers = (torch.autograd.grad(run(*inputs)[1].sum(), inputs) for run in (compiled, fn))
    assert ran["quantize"]
    assert_matches(ours, eagers)
