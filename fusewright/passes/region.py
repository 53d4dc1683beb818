"""The nodes that an op would stand in for, and the checks that every family shares."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
from torch.fx import Node

from fusewright.passes import kinds
from fusewright.passes.arithmetic import holds, is_float
from fusewright.passes.facts import GraphFacts
from fusewright.passes.values import aten, dtype, example, is_tensor, op_of


class DeclinedError(Exception):
    """The op would not compute what the chain does. The message says why."""


@dataclasses.dataclass(frozen=True)
class Region:
    roots: Sequence[Node]
    inside: set[Node]  # computed from the activations, on the way to a root
    dtypes: list[torch.dtype]  # what each root is stored as
    endings: list[Node]  # the views and casts that lead from a root to its stored form
    shared: list[Node]  # intermediate results that something else uses too


def between(inputs: Sequence[Node], stops: Sequence[Node], roots: Sequence[Node], facts: GraphFacts) -> set[Node]:
    """The nodes on paths from `inputs` to `roots` that avoid the other `stops`."""
    starts = {facts.canonical(node) for node in inputs}
    barred = starts | {facts.canonical(node) for node in stops}
    first = min(facts.position[node] for node in starts)
    seen, pending = set(roots), list(roots)
    while pending:
        for node in pending.pop().all_input_nodes:
            passable = kinds.is_fusible(node) or op_of(node) is aten.bmm
            if passable and node not in seen and facts.position[node] > first and facts.canonical(node) not in barred:
                seen.add(node)
                pending.append(node)
    inside: set[Node] = set()
    for node in sorted(seen, key=facts.position.__getitem__):
        if any(item in inside or facts.canonical(item) in starts for item in node.all_input_nodes):
            inside.add(node)
    return inside


def region_between(
    inputs: Sequence[Node], operands: Sequence[Node], roots: Sequence[Node], facts: GraphFacts
) -> Region:
    inside = between(inputs, operands, roots, facts)
    ordered = sorted(inside, key=facts.position.__getitem__)
    if any(facts.position[ordered[0]] < write < facts.position[ordered[-1]] for write in facts.writes):
        raise DeclinedError("a tensor is written in place in the middle of the chain")

    free = set(roots)  # views and casts of an input or an output, which cost nothing to keep
    for node in ordered:
        if _is_view_or_cast(node) and all(item in free or item not in inside for item in node.all_input_nodes):
            free.add(node)
    dying: set[Node] = set()
    for node in reversed(ordered):
        if node in roots or dying.issuperset(node.users):
            dying.add(node)

    stored = [_stored_as(root, dying) for root in roots]
    dtypes = [target for target, _ in stored]
    _check_precision(ordered, [*map(dtype, inputs), *dtypes], operands)
    shared = [node for node in ordered if node not in dying and node not in free]
    return Region(roots, inside, dtypes, [node for _, ending in stored for node in ending], shared)


def _is_view_or_cast(node: Node) -> bool:
    return kinds.is_view(node) or op_of(node) in kinds.CASTS or op_of(node) in kinds.COPIES


def _stored_as(root: Node, dying: set[Node]) -> tuple[torch.dtype, list[Node]]:
    """If a root is only ever rounded to one narrower dtype, that dtype and the nodes up to the roundings."""
    ending, targets, pending = [], set(), [root]
    while pending:
        for user in pending.pop().users:
            if user in dying:
                continue
            ending.append(user)
            if op_of(user) in kinds.RESHAPES | kinds.PERMUTES | {aten.clone} and dtype(user) == dtype(root):
                pending.append(user)
            elif op_of(user) in kinds.CASTS and _only_narrows(user, root):
                targets.add(dtype(user))
            else:
                return dtype(root), []
    return (targets.pop(), ending) if len(targets) == 1 else (dtype(root), [])


def _only_narrows(cast: Node, root: Node) -> bool:
    if not is_float(cast) or op_of(cast) is aten.type_as or example(cast).device != example(root).device:
        return False
    return dtype(cast).itemsize < dtype(root).itemsize


def _check_precision(inside: Sequence[Node], own: Sequence[torch.dtype], operands: Sequence[Node]) -> None:
    """An op computes in float32 or its widest operand's dtype, and rounds once.

    So it may skip a rounding to the precision of its own inputs or outputs. Any coarser one is part of the
    mathematics.
    """
    has_float64 = any(is_tensor(node) and example(node).ndim and dtype(node) == torch.float64 for node in operands)
    for used in dict.fromkeys(dtype(node) for node in inside if is_tensor(node)):
        if used == torch.complex128:
            raise DeclinedError("it is computed in complex128, and the fused op would compute in lower precision")
        if used == torch.float64 and not has_float64:
            raise DeclinedError("part of it is computed in float64, and the fused op would compute in float32")
        if not any(holds(used.to_real(), narrow) for narrow in own):
            raise DeclinedError(f"it rounds to {used} on the way, below the precision of its inputs and its result")
