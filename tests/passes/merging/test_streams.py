"""What diffusion transformers do around their sites: two modulations, and text and image tokens treated apart."""

import pytest
import torch

import fusewright
from tests.passes.common import B, C, D, H, S, adaln, cat, each, fused_ops, layer_norm, rms_norm, rope, tensors
from tests.passes.merging.checks import assert_one_op, work_left
from tests.support import ALWAYS, assert_matches, executed_ops, rewritten

TEXT = 3


def two_modulations(x, y, m):
    normed, (a, b, c, d) = layer_norm(x), m.chunk(4, -1)
    return normed * (1 + a) + b, normed * c + d


def after_a_gate(x, y, m):
    x = x + m[..., :C] * y
    return x, *two_modulations(x, y, m)


def cut_and_joined(x, y, m):
    x = x + m[..., :C] * y
    x = cat(x[:, :TEXT], x[:, TEXT:], dim=1)
    return x, adaln(x, m[..., C : 2 * C], m[..., -C:])


def streams(length=S):
    return tensors((B, length, C), (B, length, C), (B, 1, 4 * C))


ON_ROWS = {"two modulations": two_modulations, "after a gate": after_a_gate, "cut and joined": cut_and_joined}


@each("fn", ON_ROWS)
def test_it_is_one_kernel(fn):
    assert_one_op(fn, *streams())


def test_a_second_modulation_that_is_used_much_later():
    def fn(x, y, m):
        first, second = two_modulations(x, y, m)
        for _ in range(30):
            first = first.roll(1, 1).sin()
        return first * second

    assert fused_ops(rewritten(fn, *streams(), provider="triton")) == {"chain": 1}


def test_a_modulation_that_needs_the_other_is_a_second_op():
    def fn(x, y, m):
        first = (normed := layer_norm(x)) * (1 + m[..., :C])
        return normed * (1 + first.cumsum(1)[:, :1])

    assert fused_ops(rewritten(fn, *streams())) == {"adaln": 2}


OTHER_CATS = {
    "swapped": lambda x: cat(x[:, TEXT:], x[:, :TEXT], dim=1),
    "overlapping": lambda x: cat(x[:, :TEXT], x[:, TEXT - 1 : -1], dim=1),
    "with a step": lambda x: cat(x[:, ::2], x[:, 1::2], dim=1),
    "along another axis": lambda x: cat(x[:1], x[1:], dim=1).view_as(x),
}


@each("join", OTHER_CATS)
def test_another_cat_is_not_undone(join):
    def fn(x, y, m):
        x = join(x + m[..., :C] * y)
        return x, adaln(x, m[..., :C], m[..., :C])

    assert rewritten(fn, *streams()).counts == {"residual_gate": 1, "adaln": 1}


def heads(length=S):
    return tensors((B, length, H * D), (B, length, H * D), (length - TEXT, D), (D,))


def image_rotated(q, k, table, weight, rows=slice(TEXT, None), read=None):
    q, k = (layer_norm(x.unflatten(-1, (H, D)).transpose(1, 2)) * weight for x in (q, k))
    for x in (q, k):
        x[:, :, rows] = rope(x[:, :, read or rows], table, table)
    return q, k


def with_a_sum_before(q, k, table, weight):
    return image_rotated(q + 0.5 * k, k.cos(), table, weight)


def at_the_front(q, k, table, weight):
    return image_rotated(q, k, table, weight, slice(None, -TEXT))


@each("fn", {"at the end": image_rotated, "at the front": at_the_front})
@each("dtype", {"fp32": torch.float32, "bf16": torch.bfloat16})
def test_rotating_only_the_image_is_one_launch_for_each_stream(fn, dtype):
    assert_one_op(fn, *(x.to(dtype) for x in heads()), launches=2)


def rotated_and_joined(q, k, table, weight, others=slice(-TEXT, None)):
    q, k, table = *(rms_norm(x.unflatten(-1, (H, D))) * weight for x in (q, k)), table[:, None]
    return [cat(rope(x[:, :-TEXT].float(), table, table).to(x.dtype), x[:, others], dim=1) for x in (q, k)]


@each("dtype", {"fp32": torch.float32, "bf16": torch.bfloat16})
def test_the_streams_may_be_joined_by_a_cat(dtype):
    assert_one_op(rotated_and_joined, *(x.to(dtype) for x in heads()), launches=2)


def test_a_cat_with_other_rows_leaves_the_norm_outside():
    report = rewritten(lambda *given: rotated_and_joined(*given, slice(TEXT)), *heads(), provider="triton")
    assert report.counts == {"rope": 2}
    assert work_left(report)


def test_that_takes_in_a_sum_before_the_norm():
    assert_one_op(with_a_sum_before, *heads(), launches=2)


def test_the_rotation_may_read_other_rows_than_it_replaces():
    assert_one_op(lambda *given: image_rotated(*given, read=slice(None, -TEXT)), *heads(), launches=2)


def test_a_rotation_of_rows_in_the_middle_leaves_the_norm_outside():
    report = rewritten(lambda *given: image_rotated(*given, rows=slice(1, 1 - TEXT)), *heads(), provider="triton")
    assert report.counts == {"rope": 2}
    assert work_left(report)


def test_a_norm_that_is_needed_unrotated_too():
    def fn(q, k, table, weight):
        x = rms_norm(q.unflatten(-1, (H, D)).transpose(1, 2))
        return x.sum(2), x.slice_scatter(rope(x[:, :, TEXT:], table, table), 2, TEXT)

    assert rewritten(fn, *heads(), provider="triton").counts == {"rope": 1}


def test_a_repeat_of_one_is_no_copy():
    def fn(q, k, table, weight):
        x = rms_norm(q[:, TEXT:].unflatten(-1, (H, D)).transpose(1, 2))
        return rope(x, table, table).repeat_interleave(1, dim=3)

    assert_one_op(fn, *heads())


@pytest.mark.parametrize(("fn", "inputs"), [(after_a_gate, streams), (cut_and_joined, streams), (image_rotated, heads)])
@torch.no_grad()
@pytest.mark.slow
def test_the_length_stays_dynamic(fn, inputs):
    compiled = torch.compile(fn, backend=fusewright.backend(**ALWAYS), dynamic=True)
    compiled(*inputs(9))
    with torch.compiler.set_stance("fail_on_recompile"), executed_ops() as ran:
        assert_matches(compiled(*(later := inputs(14))), fn(*later))
    assert ran
