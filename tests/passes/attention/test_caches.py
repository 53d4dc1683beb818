"""The rotation writes the new keys and values into the cache."""

import pytest
import torch

import fusewright
from tests.passes.attention.common import BATCH, GROUP, KEY_HEADS, LENGTH, WIDTH, assert_fused, sdpa
from tests.passes.common import cat, each, fused_ops, interleave, pairs, rms_norm, rope, targets, turn
from tests.support import ALWAYS, DEVICE, randn

INDEX_PUT = torch.ops.aten.index_put.default


def inputs(slots, tokens=2):
    new = [randn(BATCH, tokens, heads, WIDTH) for heads in (KEY_HEADS * GROUP, KEY_HEADS, KEY_HEADS)]
    caches = [randn(BATCH, KEY_HEADS, LENGTH, WIDTH) for _ in range(2)]
    return *new, randn(tokens, 1, WIDTH), randn(tokens, 1, WIDTH), *caches, torch.tensor(slots, device=DEVICE)


def layer(rotate=rope, write=lambda cache, slots, new: cache.index_copy_(2, slots, new)):
    def step(query, key, value, cos, sin, keys, values, slots):
        slots = slots if slots.ndim else slots + torch.arange(query.shape[1], device=slots.device)
        query, key = (rotate(x, cos, sin).transpose(1, 2) for x in (query, key))
        write(keys, slots, key)
        write(values, slots, value.transpose(1, 2))
        return sdpa(query, keys, values, (torch.arange(LENGTH, device=slots.device) <= slots.max())[None])

    return step


def assert_written_by_the_rotation(fn, *args, **options):
    report = assert_fused(fn, *args, **options)
    assert INDEX_PUT not in targets(report)
    assert fused_ops(report).total() == 1 + options.get("count", 1)
    return report


ROTATIONS = {
    "plain": rope,
    "after a norm": lambda x, cos, sin: rope(rms_norm(x), cos, sin),
    "interleaved": lambda x, cos, sin: interleave(*turn(*pairs(x), cos[..., ::2], sin[..., ::2])),
    "of part of the head": lambda x, cos, sin: cat(rope(x[..., :8], cos[..., :8], sin[..., :8]), x[..., 8:]),
}


@each("rotate", ROTATIONS)
def test_one_op_rotates_and_writes(rotate):
    assert_written_by_the_rotation(layer(rotate), *inputs([7, 8]))


def assign(cache, slots, new):
    cache[:, :, slots] = new


@pytest.mark.parametrize("slots", [5, [9, 3], [-1, 20], [0, LENGTH - 1]], ids=str)
def test_any_slots(slots):
    assert_written_by_the_rotation(layer(write=assign), *inputs(slots))


def test_an_assignment_at_batch_one():
    *given, slots = inputs([7, 8])
    assert_written_by_the_rotation(layer(write=assign), *(x[:1].clone() if x.ndim == 4 else x for x in given), slots)


def test_a_slot_that_is_named_twice():
    """On a GPU, torch does not say which of two different tokens it keeps."""
    *new, keys, values, slots = inputs([4, 4])
    same = [x.narrow(-3, 0, 1).expand_as(x).clone() for x in new]
    assert_written_by_the_rotation(layer(), *same, keys, values, slots)


@pytest.mark.skipif(DEVICE != "cpu", reason="a failed assertion on a GPU ends the process")
@pytest.mark.parametrize("provider", ["triton", "reference"])
@pytest.mark.parametrize("slots", [LENGTH - 1, [0, LENGTH], [0, -LENGTH - 1]], ids=str)
@torch.no_grad()
def test_a_wild_slot_is_an_error(slots, provider):
    compiled = torch.compile(layer(write=assign), backend=fusewright.backend(**ALWAYS, provider=provider))
    with pytest.raises(IndexError, match="out of"):
        compiled(*inputs(slots))


def test_slots_for_each_sample():
    def write(cache, slots, new):
        cache[torch.arange(BATCH, device=slots.device)[:, None], :, slots] = new.transpose(1, 2)

    assert_fused(layer(write=write), *inputs([[3, 4], [11, 12]]))


def test_a_write_that_accumulates_is_left_to_inductor():
    def write(cache, slots, new):
        cache.copy_(torch.ops.aten.index_put(cache, [None, None, slots], new, True))

    assert INDEX_PUT in targets(assert_fused(layer(write=write), *inputs([3, 3])))


def test_a_cache_with_its_tokens_first():
    def step(query, key, value, cos, sin, keys, values, slots):
        query = rope(query, cos, sin)
        keys[:, slots], values[:, slots] = rope(key, cos, sin), value
        return sdpa(*(x.transpose(1, 2) for x in (query, keys, values)))

    *new, keys, values, slots = inputs([7, 8])
    assert_written_by_the_rotation(step, *new, *(x.transpose(1, 2).contiguous() for x in (keys, values)), slots)


def with_old_values(*args):
    old = args[5][:, :, 6:10].clone()
    return layer()(*args), old, args[5][:, :, 6:10] * 2


def shared_by_two(*args):
    first = layer()(*args)
    return first, sdpa(first, *args[5:7])


@pytest.mark.parametrize("codegen", ["none", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("fn", "count"), [(with_old_values, 1), (shared_by_two, 2)])
def test_each_read_is_on_its_side_of_the_write(fn, count, codegen):
    assert_written_by_the_rotation(fn, *inputs([7, 8]), count=count, codegen=codegen)


def test_the_counters_of_all_layers_advance_together():
    def fn(*args):
        *given, first, second, third = args
        out = layer()(*given, first)
        first.add_(2), second.add_(2), third.add_(1)
        return out

    *given, counter = inputs(5)
    report = assert_written_by_the_rotation(fn, *given, counter, counter + 3, counter + 4)
    assert targets(report).count(torch.ops.aten._foreach_add.Scalar) == 1
