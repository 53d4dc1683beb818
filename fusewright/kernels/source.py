"""Writes Triton functions: those that fill a skeleton's slots, and the entry point that calls the skeleton."""

from __future__ import annotations

import functools
import hashlib
import linecache
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from fusewright.kernels.launch import Constant, Launch, Written
from fusewright.kernels.terms import Reduction, Term

_INT32_MAX = 2**31 - 1


class Body:
    """The lines of one function. A term is printed once, after its arguments, unless it has a name already."""

    def __init__(self, names: Mapping[Term, str], spell: Callable[..., str] | None = None) -> None:
        self.lines: list[str] = []
        self.computed: dict[Term, str] = {}
        self._names, self._spell = names, spell

    def name_of(self, term: Term | float) -> str:
        if not isinstance(term, Term):
            return _spelled(float(term))
        if name := self._names.get(term) or self.computed.get(term):
            return name
        args = [] if isinstance(term, Reduction) else [self.name_of(arg) for arg in term.args]  # a step has summed it
        value = term.code.format(*args) if term.code or not self._spell else self._spell(term, *args)
        name = self.computed[term] = f"v{len(self.computed)}"
        self.lines.append(f"{name} = {value}")
        return name

    def function(self, parameters: str, result: str) -> Any:
        text = f"({parameters}):\n" + "".join(f"    {line}\n" for line in (*self.lines, f"return {result}"))
        return _defined(f"step_{_digest(text)}", text)


def pure_function(result: Term | float, parameters: Mapping[str, Sequence[Term]]) -> Any:
    """Computes a term from others, which it takes in tuples."""
    body = Body({term: f"{name}[{place}]" for name, terms in parameters.items() for place, term in enumerate(terms)})
    return body.function(", ".join(parameters), body.name_of(result))


def as_tuple(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


class EntryPoint(NamedTuple):
    kernel: Any
    arguments: dict[str, Any]  # tensors, counters and sizes
    writes: list[str]


def entry_point(launch: Launch, literal_sizes: bool, known: Callable[[Any], Any] = lambda size: size) -> EntryPoint:
    """A function that takes only what varies, and no tuple, which Inductor cannot pass.

    Inductor compiles a kernel anew for each set of sizes anyway. With them as literals the index arithmetic folds,
    which shows at decode sizes. The skeleton's upper-case arguments are always literals, and so is any size that
    `known` makes a number of.
    """
    parameters, skeleton = _Parameters(literal_sizes, known), launch.skeleton
    call = ", ".join(parameters.passed(launch.arguments[role], role) for role in skeleton.arg_names)
    _scope().setdefault(skeleton.__name__, skeleton)
    text = f"({', '.join(parameters.values)}):\n    {skeleton.__name__}({call})\n"
    return EntryPoint(_defined(f"{skeleton.__name__}_{launch.label}", text), parameters.values, parameters.written)


class _Parameters:
    def __init__(self, literal_sizes: bool, known: Callable[[Any], Any]) -> None:
        self.values: dict[str, Any] = {}
        self.written: list[str] = []
        self._literal_sizes, self._known = literal_sizes, known

    def passed(self, value: Any, role: str) -> str:
        if type(value) is tuple:
            return as_tuple([self.passed(item, role) for item in value])
        if callable(value):
            return value.__name__
        value = self._known(value)
        # A larger count stays an argument, whose type widens the indices.
        is_small = isinstance(value, int) and value <= _INT32_MAX
        if role.isupper() or (is_small and (self._literal_sizes or isinstance(value, Constant) or value == 1)):
            return _spelled(value)
        name = f"{role}_{len(self.values)}"
        self.values[name] = value.tensor if isinstance(value, Written) else value
        self.written += [name] * isinstance(value, Written)
        return name


def _spelled(value: Any) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    # Triton makes a constant 0.0 of -0.0.
    return "negative_zero()" if repr(value) == "-0.0" else repr(value)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@functools.cache
def _scope() -> dict[str, Any]:
    """The globals of every written function."""
    from fusewright.kernels.triton import addressing, exact, functions, routing

    return vars(addressing) | vars(exact) | vars(functions) | vars(routing) | {"__name__": __name__}


@functools.cache
def _defined(name: str, text: str) -> Any:
    import triton

    source, defined = f"def {name}{text}", dict[str, Any]()
    file = f"<fusewright {_digest(source)}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # Triton reads the source
    exec(compile(source, file, "exec"), _scope(), defined)
    function = triton.jit(defined[name])
    return _scope().setdefault(name, function) if name.startswith("step_") else function
