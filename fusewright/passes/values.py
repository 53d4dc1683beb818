"""Values in a graph, and values that are only planned.

Recognisers change nothing, so they describe an operand that is not yet a node as an `Expr`. It becomes a node only
if its site is rewritten.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch.fx import Node

from fusewright._sizes import Size, hint, same, same_shape

aten = torch.ops.aten
prims = torch.ops.prims


@dataclasses.dataclass(eq=False)
class Expr:
    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def example(self) -> Any:
        return evaluate(self)


Value: TypeAlias = Node | Expr


def call(target: Callable[..., Any], *args: Any, **kwargs: Any) -> Expr:
    return Expr(target, args, kwargs)


def example(value: Any) -> Any:
    """The fake tensor or symbolic number behind a value; a list of them for a list; anything else as it is."""
    if isinstance(value, Node):
        return value.meta.get("val")
    if isinstance(value, Expr):
        return value.example
    return [example(item) for item in value] if isinstance(value, list | tuple) else value


def evaluate(value: Value) -> Any:
    """Runs a value's op on the examples of its arguments."""
    assert callable(value.target)
    return value.target(*example(value.args), **{name: example(item) for name, item in value.kwargs.items()})


def shape(value: Value) -> Sequence[Size]:
    return example(value).shape


def dtype(value: Value) -> torch.dtype:
    return example(value).dtype


def is_tensor(value: Any) -> bool:
    return isinstance(value, Node | Expr) and isinstance(example(value), torch.Tensor)


def op_of(value: Any) -> Any:
    """The op that makes a value, without its overload. `view.dtype` is an op of its own: it reinterprets bits."""
    target = getattr(value, "target", None)
    return target if target is aten.view.dtype else getattr(target, "overloadpacket", target)


def argument(value: Value, position: int, name: str, default: Any = None) -> Any:
    return value.args[position] if position < len(value.args) else value.kwargs.get(name, default)


def source(value: Value) -> Any:
    """The first argument."""
    return value.args[0]


def nodes_in(value: Any) -> Iterator[Node]:
    """The existing nodes that a planned value is made from."""
    if isinstance(value, Node):
        yield value
    elif isinstance(value, Expr):
        yield from nodes_in([*value.args, *value.kwargs.values()])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from nodes_in(item)


# Planned views. Each returns its input where it would change nothing.


def reshape(value: Value, sizes: Sequence[Size]) -> Value:
    return value if same_shape(shape(value), sizes) else call(aten.reshape.default, value, list(sizes))


def broadcast(value: Value, sizes: Sequence[Size]) -> Value:
    return value if same_shape(shape(value), sizes) else call(aten.expand.default, value, list(sizes))


def permute(value: Value, order: Sequence[int]) -> Value:
    return value if list(order) == sorted(order) else call(aten.permute.default, value, list(order))


def with_rank(value: Value, rank: int) -> Value:
    return reshape(value, [1] * (rank - len(shape(value))) + list(shape(value)))


def take(value: Value, lanes: range) -> Value:
    """`value[..., lanes]`"""
    if lanes == range(hint(shape(value)[-1])):
        return value
    return call(aten.slice.Tensor, value, -1, lanes.start, lanes[-1] + 1, lanes.step)


def narrow(value: Value, axis: int, start: Size, length: Size) -> Value:
    """A part of an axis, unless the value is broadcast along it."""
    return value if same(shape(value)[axis], 1) else call(aten.slice.Tensor, value, axis, start, start + length)


def cast(value: Value, target: torch.dtype) -> Value:
    return value if dtype(value) == target else call(prims.convert_element_type.default, value, target)


def widened(value: Value) -> Value:
    """In float32 at least, so that arithmetic on it adds no rounding that the chain did not have."""
    return cast(value, torch.promote_types(dtype(value), torch.float32))
