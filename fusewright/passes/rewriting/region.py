"""The nodes that an op would stand in for, and the checks that every family shares."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence

import torch
from torch.fx import Node

from fusewright.common.sizes import hint
from fusewright.passes.algebra.arithmetic import holds, is_float
from fusewright.passes.graph import aliases, kinds, memo
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import aten, dtype, example, is_tensor, op_of, shape, source

_KEEPS_ALL_ELEMENTS = kinds.RESHAPES | kinds.PERMUTES | {aten.clone}
_ALSO_PASSABLE = {aten.bmm, aten.any, aten.all, aten.isneginf, *kinds.SOFTMAXES}
_WHOLE_NUMBERS = (torch.int8, torch.int32)  # an int8 matmul's sums, and a quantisation's result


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
    for node in sorted(seen - inside, key=facts.position.__getitem__):  # and forwards again from the inputs
        if not inside.isdisjoint(node.all_input_nodes):
            inside.add(node)
    return inside


@memo.per_node
def _is_passable(node: Node) -> bool:
    is_attended = node.target is operator.getitem and op_of(source(node)) in kinds.ATTENTIONS
    return is_attended or kinds.is_fusible(node) or op_of(node) in _ALSO_PASSABLE


def region_between(
    inputs: Sequence[Node],
    operands: Sequence[Node],
    roots: Sequence[Node],
    facts: GraphFacts,
    is_checked: Callable[[Node], bool] = lambda node: False,
    starts: Sequence[Node] = (),
) -> Region:
    """`is_checked` names the nodes whose rounding the family has answered for itself. `starts` are its matmuls."""
    inside = between(inputs, operands, [*roots, *starts], facts) | set(roots)
    ordered = sorted(inside, key=facts.position.__getitem__)
    check_no_write_between(ordered[0], ordered[-1], facts)
    _check_operands_are_not_written(operands, roots, facts)
    twins = {twin: root for root in roots for twin in aliases.twins(root) if twin > root}
    for root in roots:
        _check_aliases(root, facts)
        _check_layout(root)

    dying = {*twins, *roots}
    for node in reversed(ordered):
        if all(reader in dying for reader in kinds.readers(node)):
            dying.add(node)

    stored = [(dtype(root), []) if twins else _stored_as(root, dying, facts) for root in roots]
    dtypes = [target for target, _ in stored]
    results = [target for root, target in zip(roots, dtypes, strict=True) if not is_checked(root)]
    skipped = [node for node in filter(is_tensor, ordered) if not is_checked(node)]
    _check_precision(skipped, [*map(dtype, filter(is_tensor, inputs)), *results], operands)
    free = set(roots)  # views and casts of an input or an output, which cost nothing to keep
    shared = []
    for node in (node for node in ordered if node not in dying):
        if _is_view_or_cast(node) and all(item in free or item not in inside for item in node.all_input_nodes):
            free.add(node)
        else:
            shared.append(node)
    return Region(inputs, roots, inside, dtypes, [node for _, ending in stored for node in ending], shared, twins)


def check_no_write_between(first: Node, last: Node, facts: GraphFacts) -> None:
    if facts.writes.any_between(first, last):
        raise DeclinedError("a tensor is written in place in the middle of the chain")


def _check_operands_are_not_written(operands: Sequence[Node], roots: Sequence[Node], facts: GraphFacts) -> None:
    """The op reads its operands last of all, and skips the copies, casts and constants that the chain went through."""
    last = max(roots)
    if not facts.writes.count_before(last):
        return
    stops = {facts.canonical(node) for node in operands}
    skipped, pending = set(roots), list(roots)
    while pending:
        node = pending.pop()
        touched = [] if kinds.is_view(node) else [node, *node.all_input_nodes]
        if any(facts.writes.touch_between(tensor, node, last) for tensor in touched):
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
    if facts.writes.touch(root) or (any(map(aliases.is_returned, own)) and aliases.is_returned(base, set(own))):
        raise DeclinedError("its result shares memory with a tensor that is returned too, or written in place")


@memo.per_node
def _check_layout(root: Node) -> None:
    """The op's result is dense and fills its storage, so nobody may be able to tell if the root's did not."""
    tensor = example(root)
    axes = sorted((hint(stride), hint(size)) for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    strides, sizes = ([axis[part] for axis in axes if axis[1] != 1] for part in (0, 1))
    is_dense = 0 in sizes or all(stride == math.prod(sizes[:place]) for place, stride in enumerate(strides))
    if is_dense and hint(tensor.untyped_storage().nbytes()) == math.prod(sizes) * tensor.element_size():
        return
    readers = (user for twin in aliases.twins(root) for user in aliases.viewers(twin))
    if any(op_of(user) in kinds.ADDRESSED or (user.op == "output" and not is_dense) for user in readers):
        raise DeclinedError("its result is part of a larger buffer, which is returned or read by its strides")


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
        sum(map(aliases.is_returned, casts)) > 1 or any(map(facts.writes.touch, casts))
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
    own = [precision for precision in own if precision.is_floating_point or precision.is_complex]
    for used in dict.fromkeys([used for used in map(dtype, inside) if used not in _WHOLE_NUMBERS]):
        if used == torch.complex128:
            raise DeclinedError("it is computed in complex128, and the fused op would compute in lower precision")
        if used == torch.float64 and not any(map(_is_float64_operand, operands)):
            raise DeclinedError("part of it is computed in float64, and the fused op would compute in float32")
        if not any(holds(used.to_real(), narrow) for narrow in own):
            raise DeclinedError(f"it rounds to {used} on the way, below the precision of its inputs and its result")
