"""Questions about sizes that may be symbolic. Only `pin` and `guard_on` add guards."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusewright.common import private_torch

Size = Any  # an int or a torch.SymInt

MARKED_DYNAMIC = "its width is marked dynamic, and the op is compiled for one width"


def hint(size: Size) -> int:
    """The size in the example inputs. One that depends on the data gets a stand-in, which is never 0 or 1."""
    if isinstance(size, int):
        return size
    if size.node.hint is not None:
        return int(size.node.hint)
    known = sympy.sympify(size.node.expr.xreplace(size.node.shape_env.backed_var_to_val))
    if not known.free_symbols:
        return int(known)
    return max(abs(int(known.xreplace({symbol: _stand_in(symbol.name) for symbol in known.free_symbols}))), 2)


@functools.cache
def _stand_in(name: str) -> int:
    """A prime, so that it factors into nothing else, and far from the next symbol's, so that they do not cancel."""
    serial = int("".join(filter(str.isdigit, name)) or 0)
    return int(sympy.nextprime(8000 + 500 * (serial % 32)))


def is_data_dependent(size: Size) -> bool:
    return isinstance(size, torch.SymInt) and size.node.hint is None


def unknowns(size: torch.SymInt) -> frozenset[Any]:
    """What to pin to make a size a constant: its symbols, and each quotient by a symbolic size as a whole.

    `x.view(-1, 16)` has the last size `n // (n // 16)`, which is 16 for many an n.
    """
    expr = size.node.expr
    quotients = {part for part in expr.atoms(private_torch.sympy_functions.FloorDiv) if part.args[1].free_symbols}
    return frozenset(quotients | expr.xreplace(hints(quotients, size.node.shape_env)).free_symbols)


def hints(symbols: Iterable[Any], shape_env: Any) -> dict[Any, Any]:
    return {symbol: symbol.xreplace(shape_env.backed_var_to_val) for symbol in symbols}


def pin(symbols: Iterable[Any], shape_env: Any) -> None:
    """Guards on each symbol's hinted value, which makes every size that is written in them a constant."""
    for symbol, value in hints(sorted(symbols, key=str), shape_env).items():
        shape_env.evaluate_expr(sympy.Eq(symbol, value))


def guard_on(conditions: Iterable[Any]) -> None:
    """They hold for the example inputs."""
    for condition in conditions:
        condition.node.shape_env.evaluate_expr(condition.node.expr)


def marked_dynamic(shape_env: Any) -> frozenset[Any]:
    """The symbols that the user marked, which must not be pinned."""
    return _marked(shape_env, lambda constraint: not constraint.warn_only)


def unguardable(shape_env: Any) -> frozenset[Any]:
    """The symbols that were marked with a range, all of which the graph must serve."""
    return _marked(shape_env, lambda constraint: not constraint.warn_only and hasattr(constraint, "vr"))


def _marked(shape_env: Any, is_binding: Callable[[Any], bool]) -> frozenset[Any]:
    """A guard against a mark fails the whole compilation. In an exported program, nothing would check any guard."""
    if _is_exported(shape_env):
        return frozenset(shape_env.backed_var_to_val)
    return frozenset(
        symbol
        for tracked in shape_env.tracked_fakes or ()
        for axis, constraint in enumerate(getattr(tracked.symbolic_context, "constraint_sizes", None) or ())
        if constraint and is_binding(constraint) and isinstance(size := tracked.fake.shape[axis], torch.SymInt)
        for symbol in size.node.expr.free_symbols
    )


def _is_exported(shape_env: Any) -> bool:
    """make_fx differs: it makes every size symbolic unasked, and its graph holds only under its guards anyway."""
    if shape_env.tracked_fakes is None:
        return shape_env.settings.assume_static_by_default  # as after torch.export.load
    return private_torch.V.aot_compilation or private_torch.CompileContext.current_compile_id() is None


def can_guard_on(size: torch.SymInt) -> bool:
    return not is_data_dependent(size) and unguardable(size.node.shape_env).isdisjoint(size.node.expr.free_symbols)


def same(left: Size, right: Size) -> bool:
    """Whether two sizes are equal for every input."""
    if isinstance(left, int) and isinstance(right, int):
        return left == right
    return hint(left) == hint(right) and statically_known_true(left == right)


def may_be_within(size: Size, low: int, high: int | None) -> bool:
    """Whether a size lies between two bounds, inclusive, for some input."""
    return not (statically_known_true(size < low) or (high is not None and statically_known_true(size > high)))


def same_shape(left: Sequence[Size], right: Sequence[Size]) -> bool:
    return len(left) == len(right) and all(map(same, left, right))


def count(shape: Iterable[Size]) -> int:
    """The number of elements in the example inputs."""
    return math.prod(map(hint, shape))


def broadcasts_to(shape: Sequence[Size], target: Sequence[Size]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    known = ((size, wanted) for size, wanted in pairs if not (is_data_dependent(size) or is_data_dependent(wanted)))
    return len(shape) <= len(target) and all(hint(size) in (1, hint(wanted)) for size, wanted in known)
