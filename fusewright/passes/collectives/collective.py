"""What the collective passes share.

A collective must stay where it stands among the others, so its op takes its exact place in the graph.
"""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar

from torch.fx import Node

from fusewright.common.sizes import same_shape
from fusewright.passes.graph import kinds
from fusewright.passes.graph.values import aten, evaluate, example, op_of, source
from fusewright.passes.rewriting.rewrite import PROVENANCE


@dataclasses.dataclass(frozen=True)
class Choice:
    """Who would run a site, and why it is kept if it is."""

    provider: str | None
    objection: str | None = None
    staging: str | None = None
    leaves_tails: str | None = None  # why what follows the sums stays out of the op, if it does


@dataclasses.dataclass(eq=False)
class Collective:
    """One of torch's collectives, at `root`, that one of our ops can replace."""

    family: ClassVar[str]
    root: Node

    @property
    def op_name(self) -> str:
        return self.family

    def rewrite(self, choice: Choice) -> list[Node]:
        """Puts the op in, and returns the nodes that are left to erase."""
        raise NotImplementedError

    def _insert(self, target: Any, *args: Any, before: Node | None = None) -> Node:
        with self.root.graph.inserting_before(before or self.root):
            node = self.root.graph.call_function(target, args)
        node.meta = {name: self.root.meta[name] for name in PROVENANCE if name in self.root.meta}
        node.meta["val"] = evaluate(node)
        return node


def is_collective(node: Node, name: str | None = None) -> bool:
    """Goes by name, since a torch without torch.distributed has no such ops to compare with."""
    return getattr(node.target, "namespace", None) == "_c10d_functional" and name in (None, op_of(node).__name__)


def repeats(node: Node) -> bool:
    """Whether a node holds just what its `origin` does."""
    passes_on = kinds.COPIES | kinds.RESHAPES | {aten.slice, aten.copy}
    if op_of(node) not in passes_on and not is_collective(node, "wait_tensor"):
        return False
    new, old = example(node), example(origin(node))
    return (new.dtype, new.device) == (old.dtype, old.device) and same_shape(new.shape, old.shape)


def origin(node: Node) -> Any:
    return node.args[1] if op_of(node) is aten.copy else source(node)


def join_before(reduce: Node) -> Node | None:
    """The `cat` whose result an all-reduce takes, if it takes one."""
    node = source(reduce)
    while repeats(node):
        node = origin(node)
    return node if op_of(node) is aten.cat else None
