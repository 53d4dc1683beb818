"""Gives a tensor another layout, and follows the new strides through the graph."""

from __future__ import annotations

import heapq
import operator
from collections.abc import Collection, Iterable

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from fusewright.common import private_torch
from fusewright.common.sizes import hint, same_shape
from fusewright.passes.graph import aliases, kinds
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import aten, dtype, evaluate, example, is_tensor, layout, op_of, shape
from fusewright.passes.rewriting.fusion import Fusion
from fusewright.passes.rewriting.rewrite import PROVENANCE

_VENDORS_CALLS = {aten.mm, aten.addmm, aten.bmm, *kinds.ATTENTIONS}


class StridesMatterError(Exception):
    """Something could tell the new strides from the old. The graph is left half changed."""


def transposed_origins(fusions: Iterable[Fusion]) -> list[Node]:
    """The views from which these chains have inherited strided rows, as every block does from a patch embedding."""
    read = (node for own in fusions if own.draft.saved is None for node in own.region.inside)
    found = list(dict.fromkeys(node for node in read if _is_transposed(node) and inherits_strides(node)))
    seen = set(found)
    for node in found:
        for operand in node.all_input_nodes if inherits_strides(node) else ():
            if operand not in seen and _is_transposed(operand) and same_shape(shape(operand), shape(node)):
                seen.add(operand)
                found.append(operand)
    return sorted(node for node in found if op_of(node) in kinds.PERMUTES)


def lay_out_by_rows(origin: Node, facts: GraphFacts) -> None:
    if facts.writes.touch(origin):
        raise StridesMatterError
    heirs = list(filter(inherits_strides, origin.users))
    with origin.graph.inserting_after(origin):
        copy = origin.graph.call_function(aten.clone.default, (origin,), {"memory_format": torch.contiguous_format})
    copy.meta = {name: origin.meta[name] for name in PROVENANCE if name in origin.meta} | {"val": evaluate(copy)}
    for heir in heirs:
        heir.replace_input_with(origin, copy)
    _evaluate_onwards(heirs)


def replace(old: Node, new: Node) -> None:
    """By a node of the same values."""
    readers = kinds.readers(old)
    old.replace_all_uses_with(new)
    _evaluate_onwards(readers)


def _evaluate_onwards(nodes: Collection[Node]) -> None:
    """Through every view too, since examples show Inductor what shares memory, and a reshape may now copy."""
    pending, seen = sorted(set(nodes)), set(nodes)
    while pending:
        if not _takes_any_strides(node := heapq.heappop(pending)):
            raise StridesMatterError("the caller" if node.op == "output" else node.target)
        with private_torch.without_autocast():
            new = evaluate(node)
        if aliases.aliased_input(node) or layout(new) != layout(node):
            node.meta["val"] = new
            node.meta.pop("tensor_meta", None)
            for reader in set(kinds.readers(node)) - seen:
                seen.add(reader)
                heapq.heappush(pending, reader)


def _takes_any_strides(node: Node) -> bool:
    """What is returned or written keeps its strides, and a `view` may fail where a `reshape` copies."""
    if not (node.target is operator.getitem or op_of(node) in _VENDORS_CALLS or kinds.is_fusible(node)):
        return False
    if _may_be_idle(node) and aliases.is_returned(node):  # Inductor would drop it, and results would share memory
        return False
    is_repeatable = not free_unbacked_symbols(example(node))  # each evaluation makes such a size anew
    return is_repeatable and op_of(node) not in (aten.view, aten._unsafe_view, aten.view_as, *kinds.COMPLEX_VIEWS)


def _may_be_idle(node: Node) -> bool:
    """A copy, or a repeat, a write or a cat that amounts to one."""
    if not kinds.is_move(node) or kinds.is_view(node):
        return False
    operands = filter(is_tensor, node.all_input_nodes)
    return any(dtype(own) == dtype(node) and same_shape(shape(own), shape(node)) for own in operands)


def inherits_strides(node: Node) -> bool:
    return node.op == "call_function" and (op_of(node) in kinds.CASTS or kinds.is_pointwise(node))


def _is_transposed(node: Node) -> bool:
    return is_tensor(node) and len(shape(node)) > 1 and hint(shape(node)[-1]) > 1 and hint(example(node).stride(-1)) > 1
