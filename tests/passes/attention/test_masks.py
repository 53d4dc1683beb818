"""Every element of the mask counts, and what it hides is not read."""

import contextlib

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusewright
from tests.passes.attention.common import (
    BATCH,
    GROUP,
    KEY_HEADS,
    as_bias,
    assert_fused,
    filled,
    operands,
    sdpa,
    verdicts,
)
from tests.passes.common import each
from tests.support import ALWAYS, DEVICE, assert_matches, randn

LENGTH, TOKENS = 150, 3  # several blocks of keys, the last of them partly
PLACES = torch.arange(LENGTH, device=DEVICE)


def causal(count=100):
    return filled(count, TOKENS, LENGTH)


def with_one_changed(mask, *place):
    mask[place] = ~mask[place]
    return mask


MASKS = {
    "left padding": lambda: causal() & (torch.tensor([0, 70], device=DEVICE)[:, None, None, None] <= PLACES),
    "holes": lambda: (randn(BATCH, 1, TOKENS, LENGTH) > 1.2) & (PLACES // 32 != 2),
    "a window that has wrapped": lambda: ((PLACES < 5) | (PLACES > 140))[None, None, None],
    "a bias for each head": lambda: randn(1, KEY_HEADS * GROUP, TOKENS, LENGTH) + as_bias(causal()),
    "a key for each head": lambda: as_bias(torch.arange(6, device=DEVICE)[None, :, None, None] * 29 == PLACES),
    "a bias that is the same for each key": lambda: randn(BATCH, 1, TOKENS, 1),
    "the diagonal moved by one": lambda: causal(1),
    "a prefix": lambda: causal(0) | (PLACES < 2),
    "one element shown": lambda: with_one_changed(causal(3), 0, 0, 1, 149),
    "one element hidden": lambda: with_one_changed(causal(3), 0, 0, 2, 0),
    "a mask too weak to hide": lambda: as_bias(causal(3), -4.0),
}


@each("mask", MASKS)
def test_every_element_counts(mask):
    given = mask()
    refused_by_a_gpu = given.shape[-1] == 1  # in eager, whose fused back ends want a value for each key
    with sdpa_kernel(SDPBackend.MATH) if refused_by_a_gpu else contextlib.nullcontext():
        assert_fused(sdpa, *operands(TOKENS, length=LENGTH), given)


BLIND = {
    "all False": lambda mask, dtype: mask,
    "all -inf": lambda mask, dtype: as_bias(mask, dtype=dtype),
    "all finfo.min": lambda mask, dtype: as_bias(mask, torch.finfo(dtype).min, dtype),
}
BACK_ENDS = [SDPBackend.MATH, *[SDPBackend.FLASH_ATTENTION] * (DEVICE == "cpu")]
BACK_ENDS += [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION] * (DEVICE == "cuda")


@pytest.mark.parametrize("back_end", BACK_ENDS, ids=str)
@each("spelled", BLIND)
@pytest.mark.slow
def test_a_row_with_nothing_to_see_is_as_in_stock(spelled, back_end):
    mask = causal().repeat(BATCH, 1, 1, 1)
    mask[1, 0, 1] = False
    with sdpa_kernel(back_end):
        assert_fused(
            sdpa, *operands(TOKENS, length=LENGTH, width=64, dtype=torch.bfloat16), spelled(mask, torch.bfloat16)
        )


@pytest.mark.parametrize("fill", [-torch.inf, -1e9, -1e5])
@pytest.mark.slow
def test_a_row_with_nothing_to_see_in_a_plain_softmax(fill):
    def fn(query, key, value, mask):
        return (query @ key.mT).masked_fill(~mask, fill).softmax(-1) @ value

    mask = causal()
    mask[0, 0, 1] = False
    assert_fused(fn, *operands(TOKENS, group=1, length=LENGTH), mask)


@pytest.mark.parametrize("fill", [-torch.inf, -65536.0, -1e30])
@pytest.mark.slow
def test_scores_far_below_zero(fill):
    query, key, value = operands(TOKENS, length=LENGTH)
    query[..., 0], key[:, :, :103, 0], key[:, :, 103:, 0] = 400, -1000, 0  # the scores that are shown are near -1e5
    assert_fused(sdpa, query, key, value, as_bias(causal(), fill), precision=torch.bfloat16)


def test_nan_in_the_mask_spreads():
    bias = as_bias(causal(3))
    bias[0, 0, 1, 140] = torch.nan
    with sdpa_kernel(SDPBackend.MATH):
        assert assert_fused(sdpa, *operands(TOKENS, length=LENGTH), bias).output.isnan().any()


@each("spelled", BLIND)
@torch.no_grad()
def test_a_hidden_block_is_not_read(spelled):
    """So NaN in its slots does not reach the result, as it would in stock."""
    query, key, value = operands(length=512)
    places = torch.arange(512, device=DEVICE)
    mask = spelled(((places < 100) | (places >= 400))[None, None, None], torch.float32)
    expected = sdpa(query, key, value, mask)
    key[:, :, 128:384] = value[:, :, 128:384] = torch.nan

    report = fusewright.explain(sdpa, **ALWAYS, provider="triton")(query, key, value, mask)

    assert verdicts(report) == ["fused"]
    assert_matches(report.output, expected)


@torch.no_grad()
def test_a_window_holds_past_the_traced_length():
    def fn(query, key, value):
        places = torch.arange(key.shape[2], device=key.device)
        return sdpa(query, key, value, (places >= len(places) - 50)[None])

    compiled = torch.compile(fn, backend=fusewright.backend(**ALWAYS, provider="triton"), dynamic=True)
    for given in ([x.clone() for x in operands(length=length)] for length in (30, 90)):
        assert_matches(compiled(*given), fn(*given))
    assert verdicts(fusewright.explain(fn, **ALWAYS)(*given)) == ["fused"]
