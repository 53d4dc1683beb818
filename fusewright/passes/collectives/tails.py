"""The tail of an all-reduce: the residual sum and the norm that follow it, with only reshapes and copies between."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fusewright.common import private_torch
from fusewright.common.sizes import MARKED_DYNAMIC, hint, is_data_dependent, same, same_shape
from fusewright.passes.algebra.arithmetic import Term, holds, is_float, split_offset, stored, terms
from fusewright.passes.algebra.lanes import symbols
from fusewright.passes.collectives.collective import origin, repeats
from fusewright.passes.graph import kinds
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import aten, dtype, example, op_of, shape, source
from fusewright.passes.norm import modulation
from fusewright.passes.norm.modulation import Normed
from fusewright.passes.rewriting.region import DeclinedError, check_no_write_between, region_between

Views = tuple[Node, ...]  # the reshapes that lead from a sum's own shape to a node's


class Arguments(NamedTuple):
    """What the op is told about one input's tail, in the order of its own arguments."""

    residual: Node | None = None
    weight: Node | None = None
    bias: Node | None = None
    dynamic_eps: Node | None = None
    width: int = 0
    centred: bool = False
    eps: float = 0.0
    weight_offset: float = 0.0


class Result(NamedTuple):
    """The node that one of the op's outputs replaces. A residual sum that is never rounded has none."""

    node: Node | None
    views: Views = ()


@dataclasses.dataclass(frozen=True)
class Tail:
    arguments: Arguments
    results: tuple[Result, ...]
    end: Node
    late: frozenset[Node] = frozenset()  # what its operands need that stands after the all-reduce, and can move up
    pinned: frozenset[Any] = frozenset()


class Found(NamedTuple):
    tail: Tail | None = None
    left_out: tuple[Node, str] | None = None  # a norm that follows but cannot be part of it, and why


class TailFinder:
    def __init__(self, facts: GraphFacts) -> None:
        self._facts = facts

    def after(self, reduce: Node, totals: Sequence[Node]) -> Found:
        """The longest tail of one of `reduce`'s sums, which the nodes `totals` hold."""
        holders = _holders(dict.fromkeys(totals, ()), dtype(reduce))
        starts: list[tuple[Tail | None, dict[Node, Views], str | None]] = [(None, holders, None)]
        for add, holder, residual in _sums(holders):
            after = _holders({add: holders[holder]}, dtype(reduce))
            try:
                starts.append((self._with_residual(reduce, add, stored(residual), after), after, None))
            except DeclinedError as error:
                starts.append((None, after, str(error)))
        left_out = None
        for tail, after, objection in starts:
            if normed := self._norm_of(after, dtype(reduce)):
                try:
                    if objection is None:
                        return Found(self._with_norm(reduce, tail, normed, after))
                except DeclinedError as error:
                    objection = str(error)
                left_out = left_out or (normed.root, objection)
        # Where a norm stays, its kernel adds the residual for nothing.
        alone = (tail for tail, *_ in starts if tail and tail.results[0].node and not left_out)
        return Found(next(alone, None), left_out)

    def _with_residual(self, reduce: Node, add: Node, residual: Node, holders: dict[Node, Views]) -> Tail:
        _check_operand("residual", residual, example(add).numel(), reduce)
        rounded = next((node for node in holders if dtype(node) == dtype(reduce)), None)
        if rounded is not None and not _can_be_output(rounded, reduce):
            raise DeclinedError("the residual sum is not contiguous")
        self._check_span(reduce, rounded or add)
        result = Result(rounded, holders[rounded or add])
        return Tail(Arguments(residual), (result,), rounded or add, self._late([residual], reduce))

    def _with_norm(self, reduce: Node, tail: Tail | None, normed: Normed, holders: dict[Node, Views]) -> Tail:
        norm, root, facts = normed.norm, normed.root, self._facts
        assert isinstance(norm.x, Node)
        if root in self._modulated:
            raise DeclinedError("it is part of an adaptive norm")
        if not _can_be_output(root, reduce):
            raise DeclinedError(f"its result is not a contiguous tensor of {dtype(reduce)}, as the sum is")
        width = shape(root)[-1]
        if is_data_dependent(width) or not hint(width):
            raise DeclinedError("its width is 0, or depends on the data")
        if (pinned := norm.pinned | symbols([width])) and pinned & facts.examples.marked_dynamic:
            raise DeclinedError(MARKED_DYNAMIC)
        offset, weight = _offset_and_weight(norm.weight, dtype(reduce))
        bias = norm.bias and stored(norm.bias)
        for name, operand in (("weight", weight), ("bias", bias)):
            if operand is not None:
                if hint(shape(operand)[-1]) != hint(width):
                    raise DeclinedError(f"its {name} does not run along a row")
                _check_operand(name, operand, shape(operand)[-1], reduce)
                pinned |= symbols([shape(operand)[-1]])
        operands = [operand for operand in (weight, bias, norm.dynamic_eps) if operand is not None]
        self._check_span(reduce, root)
        if region_between([norm.x], operands, [root], facts).shared:
            raise DeclinedError("part of it is needed elsewhere too, as for a backward pass")
        residual, results, late = (
            (tail.arguments.residual, tail.results, tail.late) if tail else (None, (), frozenset())
        )
        arguments = Arguments(
            residual, weight, bias, norm.dynamic_eps, hint(width), norm.kind == "layer", norm.eps, offset
        )
        results += (Result(root, holders[norm.x]),)
        return Tail(arguments, results, root, late | self._late(operands, reduce), pinned)

    def _norm_of(self, holders: dict[Node, Views], kind: torch.dtype) -> Normed | None:
        """The reading that takes in the most, of those that end in the sum's dtype if any does."""
        readings = [normed for node in holders for normed in self._plain.get(node, ())]
        return max(readings, key=lambda normed: (dtype(normed.root) == kind, normed.root), default=None)

    def _check_span(self, reduce: Node, last: Node) -> None:
        if private_torch.inductor_config.emulate_precision_casts:
            raise DeclinedError("emulate_precision_casts asks for eager's bits, and the op rounds only once")
        check_no_write_between(reduce, last, self._facts)

    def _late(self, operands: Sequence[Node], reduce: Node) -> frozenset[Node]:
        """The op stands where the all-reduce did, so its operands must be there by then."""
        late, pending = set(), list(operands)
        for node in pending:
            if not node < reduce and node not in late:
                if not _can_move_up(node):
                    raise DeclinedError("an operand is computed only after the all-reduce has begun")
                late.add(node)
                pending += node.all_input_nodes
        return frozenset(late)

    @functools.cached_property
    def _norms(self) -> list[Normed]:
        return [found for found in modulation.recognise(self._facts, ()) if isinstance(found, Normed)]

    @functools.cached_property
    def _plain(self) -> dict[Any, list[Normed]]:
        """By what they normalise."""
        found: dict[Any, list[Normed]] = {}
        for normed in self._norms:
            if not normed.is_site:
                found.setdefault(normed.norm.x, []).append(normed)
        return found

    @functools.cached_property
    def _modulated(self) -> set[Node]:
        return {node for normed in self._norms if normed.is_site for node in normed.inside(self._facts)}


def _holders(starts: dict[Node, Views], kind: torch.dtype) -> dict[Node, Views]:
    """Every node with the same numbers in the same order, which it may have widened, or rounded to `kind`."""
    found, pending = dict(starts), list(starts)
    for node in pending:
        for user in (user for user in node.users if is_float(user) and user not in found):
            if user.args and (repeats(user) or _is_harmless_cast(user, kind)) and origin(user) is node:
                found[user] = found[node]
            elif op_of(user) in kinds.RESHAPES and source(user) is node:
                found[user] = (*found[node], user)
            else:
                continue
            pending.append(user)
    return found


def _is_harmless_cast(node: Node, kind: torch.dtype) -> bool:
    is_cast = op_of(node) in kinds.CASTS and example(node).device == example(source(node)).device
    return is_cast and dtype(node) in (kind, torch.promote_types(kind, torch.float32))


def _sums(holders: dict[Node, Views]) -> Iterator[tuple[Node, Node, Node]]:
    """Each `holder + other` that has the holder's shape, with those two."""
    for holder in holders:
        for add in (user for user in holder.users if op_of(user) is aten.add and is_float(user)):
            match terms(add):
                case [Term(1.0, ((left, 1.0),)), Term(1.0, ((right, 1.0),))] if same_shape(shape(add), shape(holder)):
                    if is_float(other := right if left is holder else left):
                        yield add, holder, other


def _offset_and_weight(weight: Node | None, kind: torch.dtype) -> tuple[float, Node | None]:
    """Takes in the constant of `1 + weight`, unless that sum is rounded more coarsely than the op's result."""
    if weight is None:
        return 0.0, None
    found = split_offset(stored(weight)) if holds(dtype(stored(weight)), kind) else None
    return (found[0], stored(found[1])) if found and shape(stored(found[1])) else (0.0, stored(weight))


def _check_operand(name: str, operand: Node, elements: Any, reduce: Node) -> None:
    if not same(example(operand).numel(), elements):
        raise DeclinedError(f"its {name} has shape {list(shape(operand))}, which the kernel cannot broadcast")
    if (dtype(operand), example(operand).device) != (dtype(reduce), example(reduce).device):
        raise DeclinedError(f"its {name} is {dtype(operand)}, and the sum {dtype(reduce)}")


def _can_move_up(node: Node) -> bool:
    """A matmul stays: it may stand after the all-reduce so as to run beside it."""
    if node.op == "get_attr" or (kinds.is_size(node) and not is_data_dependent(example(node))):
        return True
    return node.op == "call_function" and kinds.is_fusible(node) and not kinds.has_effect(node)


def _can_be_output(node: Node, reduce: Node) -> bool:
    """The op's outputs are contiguous, and later views and the caller may rely on a node's strides."""
    tensor, like = example(node), example(reduce)
    return (tensor.dtype, tensor.device) == (like.dtype, like.device) and tensor.is_contiguous()
