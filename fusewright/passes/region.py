"""The nodes that an op would stand in for, and the checks that every family shares."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
from torch.fx import Node

from fusewright._sizes import hint
from fusewright.passes import aliases, kinds, memo
from fusewright.passes.arithmetic import holds, is_float
from fusewright.passes.facts import GraphFacts
from fusewright.passes.values import aten, dtype, example, is_tensor, op_of, shape, source

_KEEPS_ALL_ELEMENTS = kinds.RESHAPES | kinds.PERMUTES | {aten.clone}


class DeclinedError(Exception):
    """The op would not compute what the chain does. The message says why."""


@dataclasses.dataclass(frozen=True)
class Region:
    inputs: Sequence[Node]  # the activations
    roots: Sequence[Node]
    inside: set[Node]  # computed from the activations, on the way to a root
    dtypes: list[torch.dtype]  # what each root is stored as
    endings: list[Node]  # the views and casts that lead from a root to its stored form
    shared: list[Node]  # intermediate results that something else uses too
    twins: dict[Node, Node] = dataclasses.field(default_factory=dict)  # repeats of a root that is a view


def between(inputs: Sequence[Node], stops: Sequence[Node], roots: Sequence[Node], facts: GraphFacts) -> set[Node]:
    """The nodes on paths from `inputs` to `roots` that avoid the other `stops`."""
    starts = {facts.canonical(node) for node in inputs}
    barred = starts | {facts.canonical(node) for node in stops}
    first = min(facts.position[node] for node in starts)
    seen, inside, pending = set(roots), set(), list(roots)
    for user in pending:  # backwards from the roots
        for node in user.all_input_nodes:
            if (canonical := facts.canonical(node)) in starts:
                inside.add(user)
            elif canonical not in barred and node not in seen and facts.position[node] > first and _is_passable(node):
                seen.add(node)
                pending.append(node)
    pending = list(inside)
    for node in pending:  # and forwards again from the inputs
        for user in node.users:
            if user in seen and user not in inside:
                inside.add(user)
                pending.append(user)
    return inside


@memo.per_node
def _is_passable(node: Node) -> bool:
    return kinds.is_fusible(node) or op_of(node) is aten.bmm


def region_between(
    inputs: Sequence[Node], operands: Sequence[Node], roots: Sequence[Node], facts: GraphFacts, compares: bool = False
) -> Region:
    """`compares` says that the op makes the chain's comparisons too, so that a mask is no rounding."""
    inside = between(inputs, operands, roots, facts)
    ordered = sorted(inside, key=facts.position.__getitem__)
    check_no_write_between(ordered[0], ordered[-1], facts)
    _check_operands_are_not_written(operands, roots, facts)
    twins = {twin: root for root in roots for twin in aliases.twins(root) if twin > root}
    for root in roots:
        _check_aliases(root, facts)

    dying = set(twins)
    for node in reversed(ordered):
        if node in roots or dying.issuperset(kinds.readers(node)):
            dying.add(node)

    stored = [(dtype(root), []) if twins else _stored_as(root, dying, facts) for root in roots]
    dtypes = [target for target, _ in stored]
    numeric = [node for node in ordered if not (compares and is_tensor(node) and dtype(node) == torch.bool)]
    _check_precision(numeric, [*map(dtype, inputs), *dtypes], operands)
    free = set(roots)  # views and casts of an input or an output, which cost nothing to keep
    shared = []
    for node in (node for node in ordered if node not in dying):
        if _is_view_or_cast(node) and all(item in free or item not in inside for item in node.all_input_nodes):
            free.add(node)
        else:
            shared.append(node)
    return Region(inputs, roots, inside, dtypes, [node for _, ending in stored for node in ending], shared, twins)


def check_no_write_between(first: Node, last: Node, facts: GraphFacts) -> None:
    if facts.has_write_between(first, last):
        raise DeclinedError("a tensor is written in place in the middle of the chain")


def _check_operands_are_not_written(operands: Sequence[Node], roots: Sequence[Node], facts: GraphFacts) -> None:
    """The op reads its operands last of all, and skips the copies, casts and constants that the chain went through."""
    last = max(map(facts.position.__getitem__, roots))
    writes = [write for write in facts.writes if write < last]
    if not writes:
        return
    stops = {facts.canonical(node) for node in operands}
    skipped, pending = set(roots), list(roots)
    while pending:
        node = pending.pop()
        touched = set() if kinds.is_view(node) else set(map(aliases.storage, [node, *node.all_input_nodes]))
        if any(write > facts.position[node] and touched & facts.written[write] for write in writes):
            raise DeclinedError("an operand is written in place before the chain ends")
        for item in filter(is_tensor, node.all_input_nodes):
            is_known = item.op == "call_function" and not kinds.has_effect(item)
            if is_known and item not in skipped and facts.canonical(item) not in stops:
                skipped.add(item)
                pending.append(item)


def _check_aliases(root: Node, facts: GraphFacts) -> None:
    """The op's result is a new tensor, so nobody may be able to tell that the root was a view of another."""
    if not kinds.is_view(root) or (base := aliases.storage(root)) is None:
        return
    own = aliases.twins(root)
    if facts.is_ever_written(root) or (any(map(aliases.is_returned, own)) and aliases.is_returned(base, own)):
        raise DeclinedError("its result shares memory with a tensor that is returned too, or written in place")


def _is_view_or_cast(node: Node) -> bool:
    return kinds.is_view(node) or op_of(node) in kinds.CASTS or op_of(node) in kinds.COPIES


def _stored_as(root: Node, dying: set[Node], facts: GraphFacts) -> tuple[torch.dtype, list[Node]]:
    """If a root is only ever rounded to one narrower dtype, that dtype and the nodes up to the roundings."""
    ending, casts, pending = [], [], [root]
    while pending:
        for user in kinds.readers(pending.pop()):
            if user in dying:
                continue
            ending.append(user)
            if op_of(user) in _KEEPS_ALL_ELEMENTS and dtype(user) == dtype(root):
                pending.append(user)
            elif op_of(user) in kinds.CASTS and _only_narrows(user):
                casts.append(user)
            else:
                return dtype(root), []
    # The casts become one tensor.
    must_stay_apart = len(casts) > 1 and (
        sum(map(aliases.is_returned, casts)) > 1 or any(map(facts.is_ever_written, casts))
    )
    return (dtype(casts[0]), ending) if len(set(map(dtype, casts))) == 1 and not must_stay_apart else (dtype(root), [])


def _only_narrows(cast: Node) -> bool:
    new, old = example(cast), example(source(cast))
    if not is_float(cast) or op_of(cast) is aten.type_as or new.device != old.device:
        return False
    return new.dtype.itemsize < old.dtype.itemsize and same_layout(new, old)


def same_layout(left: torch.Tensor, right: torch.Tensor) -> bool:
    """Whether two tensors of one shape have the same strides, where strides matter."""
    axes = zip(left.shape, left.stride(), right.stride(), strict=True)
    return all(hint(size) == 1 or hint(own) == hint(other) for size, own, other in axes)


def _is_float64_operand(node: Node) -> bool:
    return is_float(node) and bool(shape(node)) and dtype(node) == torch.float64


def _check_precision(inside: Sequence[Node], own: Sequence[torch.dtype], operands: Sequence[Node]) -> None:
    """An op computes in float32 or its widest operand's dtype, and rounds once.

    So it may skip a rounding to the precision of its own inputs or outputs. Any coarser one is part of the
    mathematics.
    """
    for used in dict.fromkeys([value.dtype for value in map(example, inside) if isinstance(value, torch.Tensor)]):
        if used == torch.complex128:
            raise DeclinedError("it is computed in complex128, and the fused op would compute in lower precision")
        if used == torch.float64 and not any(map(_is_float64_operand, operands)):
            raise DeclinedError("part of it is computed in float64, and the fused op would compute in float32")
        if not any(holds(used.to_real(), narrow) for narrow in own):
            raise DeclinedError(f"it rounds to {used} on the way, below the precision of its inputs and its result")
