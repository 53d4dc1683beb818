"""Seeded pointwise expressions around a norm and a GLU, written as source so that a failure shows its expression."""

import random

import pytest
import torch
import torch.nn.functional as F

from tests.passes.common import layer_norm, rms_norm
from tests.passes.merging.checks import assert_one_op
from tests.support import randn

# Each keeps values near 1 and is continuous, so that eager's roundings stay small.
UNARY = "-{}", "{}.abs()", "{}.sin()", "{}.cos()", "{}.tanh()", "{}.sigmoid()", "{}.erf()", "{}.relu()", "F.silu({})"
UNARY += "F.gelu({})", "F.gelu({}, approximate='tanh')", "F.leaky_relu({})", "F.softplus({})", "F.hardswish({})"
UNARY += "F.elu({})", "{}.clamp(-1, 0.5)", "({} * 0.5)", "({} + 1)", "(2 - {})", "({} / 3)", "{}.tanh().exp()"
UNARY += "({}.abs() + 1).sqrt()", "({}.abs() + 1).log()", "({}.abs() + 1).rsqrt()", "{}.cos().pow(2)", "{}.sin() ** 3"
BINARY = "({} + {})", "({} - {})", "({} * {})", "torch.maximum({}, {})", "torch.minimum({}, {})"
BINARY += "({} / (1 + {}.abs()))", "torch.add({}, {}, alpha=0.5)", "torch.where(y > 0, {}, {})"

CORES = {
    "norm": "{norm}({first}) * (1 + m) + t",
    "glu": "F.silu({first}) * {second}",
}


def expression(draw, full, depth):
    """Of a full-size value, and of any others."""
    if not depth:
        return full
    inner = expression(draw, full, depth - 1)
    if draw.random() < 0.5:
        return f"({draw.choice(UNARY).format(inner)})"
    other = expression(draw, draw.choice(["x", "y", "t", "bias", "m", "per_row"]), draw.randint(0, depth - 1))
    return draw.choice(BINARY).format(*draw.sample([inner, other], 2))


def source(core, seed):
    draw = random.Random(seed)
    first, second = (expression(draw, full, draw.randint(1, 3)) for full in "xy")
    middle = CORES[core].format(norm=draw.choice(["layer_norm", "rms_norm"]), first=first, second=second)
    return draw, expression(draw, f"({middle})", draw.randint(1, 3))


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("core", CORES)
def test_it_is_one_kernel_that_writes_into_a_slice(core, seed, request):
    if torch.__version__ < "2.12" and (core, seed) == ("glu", 10):
        request.applymarker(pytest.mark.xfail(reason="a GLU before this torch's ELU stays outside", strict=True))
    draw, text = source(core, seed)
    batch, length, width = draw.randint(2, 3), draw.randint(4, 9), draw.choice([10, 24, 48, 200])
    stored, start = draw.choice([torch.float32, torch.float16, torch.bfloat16]), draw.randint(0, 3)
    place = draw.choice([f":, {start}:{start + length}, :{width}", f":, :{length}, {start}:{start + width}"])
    scope = {"torch": torch, "F": F, "layer_norm": layer_norm, "rms_norm": rms_norm}
    exec(f"def fn(x, y, t, bias, m, per_row, out):\n    out[{place}] = {text}.to(out.dtype)", scope)
    print(text)

    shapes = [(batch, length, width)] * 3 + [(width,), (batch, 1, width), (batch, length, 1)]
    out = randn(batch, length + 3, width + 3, dtype=stored)
    assert_one_op(scope["fn"], *(randn(*shape) for shape in shapes), out)
