"""Writes a kernel's constant arguments into an entry point of its own.

Inductor compiles a kernel anew for each set of sizes anyway. With them as literals the index arithmetic folds, which
shows at decode sizes, and a launch passes a few arguments instead of seventy.
"""

from __future__ import annotations

import functools
import hashlib
import linecache
import math
from collections.abc import Mapping
from typing import Any

_INT32_MAX = 2**31 - 1


def specialised(kernel: Any, arguments: Mapping[str, Any], literal_sizes: bool = True) -> tuple[Any, dict[str, Any]]:
    """A Triton function that calls `kernel`, and the arguments that are left for it to take."""
    kept = () if literal_sizes else [p.name for p in kernel.params if not p.is_constexpr]
    variable = {
        name: value
        for name, value in arguments.items()
        if not _is_literal(value) or (name in kept and isinstance(value, int))
    }
    passed = ", ".join(name if name in variable else _spelled(arguments[name]) for name in kernel.arg_names)
    parameters = ", ".join(name for name in kernel.arg_names if name in variable)
    return _defined(kernel, f"({parameters}):\n    {kernel.__name__}({passed})\n"), variable


def _is_literal(value: Any) -> bool:
    if isinstance(value, int):
        return value <= _INT32_MAX  # a larger count stays an argument, whose type widens the indices
    return value is None or isinstance(value, str | float)


def _spelled(value: Any) -> str:
    return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else repr(value)


@functools.cache
def _defined(kernel: Any, rest: str) -> Any:
    import triton

    name = f"{kernel.__name__}_site"
    source = f"def {name}{rest}"
    file = f"<fusewright {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # Triton reads the source
    scope = {"__name__": __name__, kernel.__name__: kernel}
    exec(compile(source, file, "exec"), scope)
    return triton.jit(scope[name])
