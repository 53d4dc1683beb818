"""The backward kernels in Inductor's wrapper, with the default policy, at sizes that fill a GPU."""

import pytest
import torch
import torch.nn.functional as F

import fusewright
from tests.passes.common import each, rms_norm, rope
from tests.passes.gradients.common import gradients

pytestmark = pytest.mark.gpu


def gated_norm(x, gate, branch, scale):
    x = x + gate * branch
    return x, F.layer_norm(x, [1536]) * (1 + scale)


def norm_and_rotation(x, weight, cos, sin):
    return rope(rms_norm(x) * weight, cos, sin)


# The function, its inputs' shapes, and how many of those are trained.
CHAINS = {
    "a gated norm": (gated_norm, lambda b, n: [(b, n, 1536), (b, 1, 1536)] * 2, 4),
    "a norm and a rotation": (norm_and_rotation, lambda b, n: [(b, n, 12, 128), (128,), *[(n, 1, 128)] * 2], 2),
}


@each(("fn", "shapes", "trained"), CHAINS)
def test_gradients_are_as_close_to_float64_as_stocks_and_repeat(fn, shapes, trained):
    def step(run, inputs):
        return gradients(run(*inputs), [x for x in inputs if x.requires_grad])

    ours, stock = (torch.compile(fn, backend=name) for name in (fusewright.backend(), "inductor"))
    for sizes in ((3, 2001), (2, 2777)):  # the second makes them symbolic
        values = [torch.randn(shape, device="cuda").bfloat16() for shape in shapes(*sizes)]
        inputs, exact = (
            [x.to(kind, copy=True).requires_grad_(place < trained) for place, x in enumerate(values)]
            for kind in (torch.bfloat16, torch.float64)
        )
        found = step(ours, inputs)
        with torch.profiler.profile() as profile:
            assert all(map(torch.equal, found, step(ours, inputs)))
        assert any("fusewright_columns" in event.name for event in profile.events())
        for own, theirs, right in zip(found, step(stock, inputs), step(fn, exact), strict=True):
            assert (own - right).norm() <= 1.1 * (theirs - right).norm()
