"""What each form of attention is read as, and how its operands are traced back to where they lie."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fusewright.common import private_torch
from fusewright.common.sizes import Size, same
from fusewright.passes.algebra.arithmetic import Term, holds, is_float, terms
from fusewright.passes.algebra.axis_maps import AxisMap, moved_from
from fusewright.passes.algebra.lanes import UntraceableError
from fusewright.passes.graph import kinds
from fusewright.passes.graph.values import MAX_VIEWS, Value, argument, aten, dtype, example, op_of, shape, source


@dataclasses.dataclass
class Reading:
    """Attention as the graph has it."""

    result: Node
    starts: Sequence[Node]  # the nodes that multiply matrices
    scores: Sequence[Size]  # their shape, which ends in the queries and the keys
    rows: Sequence[Size]  # the same places without the keys, in the shape that the first product has them
    query: Node
    key: Node
    value: Node
    is_key_transposed: bool = False
    mask: Value | None = None
    scale: float = 1.0
    options: dict[str, Any] = dataclasses.field(default_factory=dict)  # any others of the stage
    pinned: frozenset[Any] = frozenset()
    inside: Collection[Node] = ()  # between the starts
    objection: str | None = None


class Traced(NamedTuple):
    map: AxisMap
    factor: float
    passed: Sequence[Node]


def traced(node: Value, barred: Collection[Node], skips_copies: bool = True, may_scale: bool = False) -> Traced:
    """Goes back past every step that Inductor would have to compute, and no further: a view may end another site."""
    path: list[Any] = [node]
    while len(path) <= MAX_VIEWS and path[-1] not in barred and (inner := _before(path[-1], may_scale)):
        path.append(inner)
    while len(path) > 1 and not _is_worth_skipping(path[-2], skips_copies):
        path.pop()
    found = Traced(AxisMap.of(path.pop()), 1.0, [])
    for step in reversed(path):
        later = Traced(AxisMap.of(step), 1.0, [])
        with contextlib.suppress(UntraceableError):
            later = Traced(_moved(found.map, step), found.factor * (factor_of(step) or 1.0), [*found.passed, step])
        found = later
    return found


def factor_of(node: Any) -> float | None:
    """If the node is a constant multiple of one tensor."""
    match terms(node) if isinstance(node, Node) and is_float(node) else None:
        case [Term(factor, ((inner, 1.0),))] if factor and is_float(inner) and dtype(inner) == dtype(node):
            return factor if example(inner).device == example(node).device else None
    return None


def scaled(node: Node) -> Node:
    """The tensor that `factor_of` is about."""
    return (terms(node) or [])[0].factors[0][0]


def constant_in(value: Any, kind: torch.dtype = torch.float32) -> float | None:
    """A number or a filled tensor, as that dtype holds it. Unlike `arithmetic.number`, it may be infinite."""
    if op_of(value) in kinds.FILLS:
        position = {aten.full: 1, aten.full_like: 1, aten.scalar_tensor: 0}.get(op_of(value))
        return 0.0 if position is None else constant_in(argument(value, position, "fill_value"), dtype(value))
    if not isinstance(value, int | float):
        return None
    with private_torch.disable_dispatch_modes():
        return torch.tensor(float(value), dtype=torch.float64, device="cpu").to(kind).item()


def is_cast(node: Any) -> bool:
    """From one floating-point dtype to another, on one device."""
    if op_of(node) not in kinds.CASTS or not (is_float(node) and is_float(source(node))):
        return False
    return bool(example(node).device == example(source(node)).device)


def _before(node: Any, may_scale: bool) -> Node | None:
    if not isinstance(node, Node):
        return None
    if is_cast(node):
        return source(node) if holds(dtype(node), dtype(source(node))) else None
    if may_scale and factor_of(node):
        return scaled(node)
    return _unpadded(node) or moved_from(node)


def _unpadded(node: Node) -> Node | None:
    """One of SDPA's back ends pads its mask to whole vectors, and slices the padding off again."""
    if op_of(node) is not aten.slice or op_of(padded := source(node)) is not aten.constant_pad_nd:
        return None
    (before, _, *others), inner = padded.args[1], source(padded)
    starts_alike = before == 0 and not others and not argument(node, 2, "start") and argument(node, 4, "step", 1) == 1
    is_last_axis = argument(node, 1, "dim", 0) in (-1, len(shape(node)) - 1)
    return inner if starts_alike and is_last_axis and same(shape(node)[-1], shape(inner)[-1]) else None


def _is_worth_skipping(node: Node, skips_copies: bool) -> bool:
    if op_of(node) in kinds.RESHAPES | kinds.PERMUTES:
        return False
    return skips_copies or is_cast(node) or factor_of(node) is not None


def _moved(before: AxisMap, node: Node) -> AxisMap:
    return before.moved(node) if moved_from(node) else before.broadcast(shape(node))
