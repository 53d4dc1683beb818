"""What becomes of the GPU's back ends, on graphs of fake tensors."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.passes.attention.back_ends import cudnn, efficient, flash, outcome
from tests.passes.attention.long import GROUPED


@pytest.mark.parametrize(
    ("back_end", "mask", "sizes", "expected"),
    [
        (cudnn, "causal", {}, "is_causal" + GROUPED),
        (efficient, "causal", {"target": "sm_80"}, "is_causal"),
        (flash, "causal", {}, "enable_gqa"),
        (flash, "causal", {"target": "gfx942"}, "its back end is not known to take grouped heads"),
        (cudnn, "padded", {}, "flex_attention" + GROUPED),
        (efficient, "window", {}, "flex_attention" + GROUPED),
        (cudnn, "causal", {"trains": False}, "is_causal" + GROUPED),
        (cudnn, "padded", {"trains": False}, "flex_attention" + GROUPED),
        (efficient, "causal", {"trains": False}, "is_causal"),
        (efficient, "padded", {"trains": False}, "flex_attention" + GROUPED),
        (cudnn, "padded", {"batch": 1, "heads": (28, 4)}, "flex_attention"),
        (cudnn, "padded", {"tokens": 2000}, "enable_gqa"),
        (cudnn, "packed", {"tokens": 2000}, "is_causal with the mask" + GROUPED),
        (cudnn, "window", {"tokens": 10_000}, "flex_attention" + GROUPED),
        (cudnn, "packed", {"is_dynamic": True, "trains": False}, "is_causal with the mask" + GROUPED),
        (cudnn, "padded", {"target": "sm_100"}, "enable_gqa"),
        (cudnn, "padded", {"tokens": 128}, "enable_gqa"),
        (cudnn, "packed", {"width": 256}, "is_causal with the mask" + GROUPED),
        (efficient, "padded", {"dtype": torch.float32}, "is_causal with the mask"),
        (lambda *x: cudnn(*x, dropout=0.1), "padded", {}, "enable_gqa"),
        (cudnn, "encoder", {"heads": (8, 8)}, "its mask may hide too little for skipping blocks to pay"),
        (efficient, "learnt", {"heads": (8, 8)}, "its mask needs a gradient"),
    ],
)
def test_the_default(back_end, mask, sizes, expected):
    assert outcome(back_end, mask, **sizes) == expected


def test_a_back_end_that_is_chosen_around_the_compilation_holds():
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        assert outcome(cudnn, "window") == "enable_gqa"
