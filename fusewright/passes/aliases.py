"""Which nodes may share memory, and who could tell."""

from __future__ import annotations

import operator
from collections.abc import Collection

from torch.fx import Node

from fusewright.passes import kinds
from fusewright.passes.values import aten, op_of, source


def aliased_input(node: Node) -> Node | None:
    """The input whose memory a node may share: as a view, a cast with nothing to do, or an in-place op's result."""
    schema = getattr(node.target, "_schema", None)
    declared = schema is not None and any(result.alias_info for result in schema.returns)
    if not declared and op_of(node) not in (operator.getitem, aten._unsafe_view, aten.type_as):
        return None
    inner = node.kwargs.get("out") or source(node)
    return inner if isinstance(inner, Node) else None


def storage(node: Node) -> Node | None:
    """The node that allocated a node's memory. The graph's inputs may overlap, so they all have None."""
    while inner := aliased_input(node):
        node = inner
    return node if node.op == "call_function" else None


def written_by(node: Node) -> set[Node | None]:
    """The storages that an in-place op may write to."""
    schema = getattr(node.target, "_schema", None)
    if schema is None:
        return set(map(storage, node.all_input_nodes))
    given = dict(zip((formal.name for formal in schema.arguments), node.args, strict=False)) | dict(node.kwargs)
    targets = [given.get(formal.name) for formal in schema.arguments if formal.is_write]
    flat = [item for target in targets for item in (target if isinstance(target, list | tuple) else [target])]
    return {storage(item) for item in flat if isinstance(item, Node)}


def is_returned(node: Node, avoiding: Collection[Node] = ()) -> bool:
    """Whether the caller gets a node's memory."""
    views = (user for user in node.users if user not in avoiding and aliased_input(user) is node)
    return any(user.op == "output" for user in node.users) or any(is_returned(view, avoiding) for view in views)


def twins(view: Node) -> list[Node]:
    """Every node that is this same view of the same node, in graph order."""
    if not kinds.is_view(view):
        return [view]
    same_call = (user for user in source(view).users if user.target is view.target)
    return sorted(user for user in same_call if (user.args, user.kwargs) == (view.args, view.kwargs))
