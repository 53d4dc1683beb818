"""Questions about sizes that may be symbolic. Only `pin` adds a guard."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

Size = Any  # an int or a torch.SymInt

_UNKNOWN_SIZE = 8191  # stands in for a data-dependent size; a prime, so that it factors into nothing else


def hint(size: Size) -> int:
    """The size in the example inputs."""
    if isinstance(size, int):
        return size
    if size.node.hint is not None:
        return int(size.node.hint)
    expr = size.node.expr
    known = expr.xreplace(size.node.shape_env.backed_var_to_val)
    return int(known.xreplace(dict.fromkeys(known.free_symbols, _UNKNOWN_SIZE)))


def is_data_dependent(size: Size) -> bool:
    return isinstance(size, torch.SymInt) and size.node.hint is None


def pin(symbols: Iterable[Any], shape_env: Any) -> None:
    """Guards on each symbol's hinted value, which makes every size that is written in them a constant."""
    for symbol in sorted(symbols, key=str):
        shape_env.evaluate_expr(sympy.Eq(symbol, shape_env.backed_var_to_val[symbol]))


def same(left: Size, right: Size) -> bool:
    """Whether two sizes are equal for every input."""
    if isinstance(left, int) and isinstance(right, int):
        return left == right
    return hint(left) == hint(right) and statically_known_true(left == right)


def same_shape(left: Sequence[Size], right: Sequence[Size]) -> bool:
    return len(left) == len(right) and all(map(same, left, right))


def count(shape: Iterable[Size]) -> int:
    """The number of elements in the example inputs."""
    return math.prod(map(hint, shape))


def broadcasts_to(shape: Sequence[Size], target: Sequence[Size]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(hint(size) in (1, hint(wanted)) for size, wanted in pairs)
