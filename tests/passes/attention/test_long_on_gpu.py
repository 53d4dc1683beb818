"""Attention on many query tokens through Inductor, on the GPU's back ends and flex attention's kernels."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.passes.attention.common import sdpa
from tests.passes.attention.long import GROUPED, became, causal, checked, padding, prompt

pytestmark = pytest.mark.gpu
SIZES = {"tokens": 300, "width": 64, "dtype": torch.bfloat16}
COMPILED = {"codegen": "inductor", "precision": torch.bfloat16}


@pytest.mark.parametrize(
    ("back_end", "outcome"),
    [(SDPBackend.CUDNN_ATTENTION, "is_causal" + GROUPED), (SDPBackend.EFFICIENT_ATTENTION, "is_causal")],
)
def test_a_causal_mask_goes_and_the_back_end_stays(back_end, outcome):
    with sdpa_kernel(back_end):
        report = checked(lambda *x: sdpa(*x, causal(x[0])), *prompt(**SIZES), **COMPILED)
    assert became(report) == [outcome]
    assert report.sites[0].provider in back_end.name.lower()


@pytest.mark.parametrize(("trains", "sides"), [(True, {"right": 170}), (False, {"left": 170})])
def test_flex_attention_skips_padding_as_stock_hides_it(trains, sides):
    def attend(query, key, value, kept):
        return sdpa(query, key, value, causal(query) & kept)

    report = checked(attend, *prompt(trains=trains, **SIZES), padding(300, **sides), **COMPILED)
    assert became(report) == ["flex_attention" + GROUPED]
