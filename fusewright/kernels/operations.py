"""The pointwise operations that a kernel can take in. Each has the name of its torch function.

Values are floating-point. A comparison gives 0 or 1, and a condition holds wherever it is not 0.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Operation(NamedTuple):
    in_torch: Callable[..., Tensor]
    in_triton: str  # with a field for each operand; it may call what `triton/functions.py` defines

    @property
    def arity(self) -> int:
        return sum(f"{{{place}}}" in self.in_triton for place in range(3))


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).to(x.dtype)


_SPELLINGS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "{0} * -1.0",  # Triton's -x is 0 - x, which loses the sign of a zero
    "square": "{0} * {0}",
    "reciprocal": "1.0 / {0}",
    "sqrt": "tl.sqrt_rn({0})",
    # Comparisons, so that NaN stays NaN.
    "relu": "tl.where({0} < 0.0, 0.0, {0})",
    "clamp_min": "tl.where({0} < {1}, {1}, {0})",  # by a number
    "clamp_max": "tl.where({0} > {1}, {1}, {0})",
    "maximum": "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "minimum": "tl.where(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "logical_and": "(({0} != 0) & ({1} != 0)).to(tl.float32)",
    "logical_or": "(({0} != 0) | ({1} != 0)).to(tl.float32)",
    "logical_not": "({0} == 0).to(tl.float32)",
}
_IN_TRITON = ("abs", "ceil", "cos", "erf", "exp", "exp2", "floor", "log", "log2", "rsqrt", "sigmoid", "sin")
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_SPELLINGS |= {name: f"tl.{name}({{0}})" for name in _IN_TRITON}
_SPELLINGS |= {name: f"{name}({{0}})" for name in ("expm1", "log1p", "tanh")}
_SPELLINGS |= {name: f"({{0}} {sign} {{1}}).to(tl.float32)" for name, sign in _COMPARISONS.items()}

ROUNDINGS = {torch.bfloat16: "to_bfloat16", torch.float16: "to_float16", torch.float32: "to_float32"}

OPERATIONS = {name: Operation(getattr(torch, name), spelling) for name, spelling in _SPELLINGS.items()}
OPERATIONS |= {
    name: Operation(partial(_rounded, dtype=dtype), f"{{0}}.to(tl.{name.removeprefix('to_')}).to(tl.float32)")
    for dtype, name in ROUNDINGS.items()
}
OPERATIONS |= {
    "where": Operation(lambda condition, a, b: torch.where(condition != 0, a, b), "tl.where({0} != 0, {1}, {2})"),
    "silu": Operation(functional.silu, "{0} * tl.sigmoid({0})"),
    "gelu": Operation(  # the CPU's own is NaN at infinity
        lambda x: 0.5 * x * (1 + torch.erf(x * 0.5**0.5)), "{0} * normal_cdf({0})"
    ),
    "gelu_tanh": Operation(  # (1 + tanh(u)) / 2 = 1 / (1 + 2 ** (-2u log2(e)))
        partial(functional.gelu, approximate="tanh"),
        "{0} / (1.0 + tl.exp2({0} * (-2.3022081981 - 0.10294323958 * ({0} * {0}))))",
    ),
}
