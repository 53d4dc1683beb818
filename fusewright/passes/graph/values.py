"""Values in a graph, and values that are only planned.

Recognisers change nothing, so they describe an operand that is not yet a node as an `Expr`. It becomes a node only
if its site is rewritten.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch.fx import Node

from fusewright.common.sizes import Size, hint, same, same_shape
from fusewright.passes.graph import memo

aten = torch.ops.aten
prims = torch.ops.prims

_REINTERPRET = aten.view.dtype

MAX_VIEWS = 32  # in a row, that are planned anew; a model has a few, and each is a level of recursion


@dataclasses.dataclass(eq=False)
class Expr:
    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def example(self) -> Any:
        """Shared by the same op on operands of the same layout, as in every layer: a fake op is slow."""
        known, key = memo.table(Expr), (self.target, layout(self.args), *self.kwargs, layout([*self.kwargs.values()]))
        if key not in known:
            known[key] = evaluate(self)
        return known[key]


Value: TypeAlias = Node | Expr

_VALUES = (Node, Expr)
_SEQUENCES = (list, tuple)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def call(target: Callable[..., Any], *args: Any, **kwargs: Any) -> Expr:
    return Expr(target, args, kwargs)


def example(value: Any) -> Any:
    """The fake tensor or symbolic number behind a value; a list of them for a list; anything else as it is."""
    if isinstance(value, Node):
        return value.meta.get("val")
    if isinstance(value, Expr):
        return value.example
    return [example(item) for item in value] if isinstance(value, _SEQUENCES) else value


def layout(value: Any) -> Hashable:
    """Equal for values that a fake op cannot tell apart."""
    if value is None or type(value) is int:
        return value
    if isinstance(value, _VALUES):
        return _example_layout(value)
    if isinstance(value, _SEQUENCES):
        return tuple([layout(item) for item in value])
    if isinstance(value, torch.Tensor):
        sizes: tuple[Size, ...] = (*value.shape, *value.stride(), value.storage_offset())
        return value.dtype, value.device, value.is_conj(), *[n if type(n) is int else n.node.expr for n in sizes]
    if isinstance(value, _SYMBOLIC):
        return value.node.expr
    return type(value).__name__, value  # 1, 1.0 and True are equal


@memo.per_node
def _example_layout(value: Value) -> Hashable:
    return layout(example(value))


def evaluate(value: Value) -> Any:
    """Runs a value's op on the examples of its arguments."""
    assert callable(value.target)
    return value.target(*example(value.args), **{name: example(item) for name, item in value.kwargs.items()})


def shape(value: Value) -> Sequence[Size]:
    return (value.meta["val"] if type(value) is Node else example(value)).shape


def dtype(value: Value) -> torch.dtype:
    return (value.meta["val"] if type(value) is Node else example(value)).dtype


def is_tensor(value: Any) -> bool:
    return isinstance(value, _VALUES) and isinstance(example(value), torch.Tensor)


def op_of(value: Any) -> Any:
    """The op that makes a value, without its overload. `view.dtype` is an op of its own: it reinterprets bits."""
    target = getattr(value, "target", None)
    # The attribute behind the `overloadpacket` property: no function is called more often than this one.
    return target if target is _REINTERPRET else getattr(target, "_overloadpacket", target)


def argument(value: Value, position: int, name: str, default: Any = None) -> Any:
    return value.args[position] if position < len(value.args) else value.kwargs.get(name, default)


def named_arguments(node: Node) -> dict[str, Any]:
    """Those of a call to an op, by their names in its schema, with the defaults filled in."""
    formals = node.target._schema.arguments  # type: ignore[union-attr]
    return {own.name: argument(node, place, own.name, own.default_value) for place, own in enumerate(formals)}


def with_arguments(node: Node, **changes: Any) -> Expr:
    """The same call to an op, with some of its arguments changed by name. It ignores names that the op lacks."""
    formals, given = node.target._schema.arguments, named_arguments(node) | changes  # type: ignore[union-attr]
    args = tuple(given[own.name] for own in formals if not own.kwarg_only)
    kwargs = {own.name: given[own.name] for own in formals if own.kwarg_only and given[own.name] is not None}
    return Expr(node.target, args, kwargs)  # type: ignore[arg-type]


def source(value: Value) -> Any:
    """The first argument."""
    return value.args[0]


def nodes_in(value: Any) -> Iterator[Node]:
    """The existing nodes that a planned value is made from."""
    for item in value if isinstance(value, _SEQUENCES) else [value]:
        if isinstance(item, Node):
            yield item
        elif isinstance(item, Expr):
            yield from nodes_in([*item.args, *item.kwargs.values()])
        elif isinstance(item, _SEQUENCES):
            yield from nodes_in(item)


# Planned views. Each returns its input where it would change nothing.


def reshape(value: Value, sizes: Sequence[Size]) -> Value:
    return value if same_shape(shape(value), sizes) else call(aten.reshape.default, value, list(sizes))


def broadcast(value: Value, sizes: Sequence[Size]) -> Value:
    return value if same_shape(shape(value), sizes) else call(aten.expand.default, value, list(sizes))


def permute(value: Value, order: Sequence[int]) -> Value:
    if isinstance(value, Expr) and value.target is aten.permute.default:
        value, order = source(value), [value.args[1][axis] % len(order) for axis in order]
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
