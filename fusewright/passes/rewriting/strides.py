"""Lays a transposed residual stream out by rows, and follows the new strides through the graph.

A patch embedding leaves its tokens transposed, and eager's sums keep that layout through every block.
"""

from __future__ import annotations

import heapq
import operator
from collections.abc import Collection, Iterable

import torch
from torch.fx import Node

from fusewright.common import private_torch
from fusewright.common.sizes import hint, same_shape
from fusewright.passes.graph import kinds
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import aten, evaluate, example, is_tensor, layout, op_of, shape
from fusewright.passes.rewriting.fusion import Fusion
from fusewright.passes.rewriting.rewrite import PROVENANCE

_MATMULS = {aten.mm, aten.addmm, aten.bmm}


class StridesMatterError(Exception):
    """Something could tell the new strides from the old."""


def transposed_origins(fusions: Iterable[Fusion]) -> list[Node]:
    """The views from which these chains' sums have inherited rows that are not contiguous."""
    read = (node for own in fusions if own.draft.saved is None for node in own.region.inside)
    found = list(dict.fromkeys(node for node in read if _is_transposed(node) and _inherits_strides(node)))
    seen = set(found)
    for node in found:
        for operand in node.all_input_nodes if _inherits_strides(node) else ():
            if operand not in seen and _is_transposed(operand) and same_shape(shape(operand), shape(node)):
                seen.add(operand)
                found.append(operand)
    return sorted(node for node in found if op_of(node) in kinds.PERMUTES)


def lay_out_by_rows(origins: Collection[Node], facts: GraphFacts) -> None:
    """Raises `StridesMatterError` with the graph half changed."""
    changed: list[Node] = []
    for origin in origins:
        if facts.writes.touch(origin):
            raise StridesMatterError
        heirs = list(filter(_inherits_strides, origin.users))
        with origin.graph.inserting_after(origin):
            copy = origin.graph.call_function(aten.clone.default, (origin,), {"memory_format": torch.contiguous_format})
        copy.meta = {name: origin.meta[name] for name in PROVENANCE if name in origin.meta} | {"val": evaluate(copy)}
        for heir in heirs:
            heir.replace_input_with(origin, copy)
        changed += heirs
    _evaluate_onwards(changed)


def _evaluate_onwards(nodes: Collection[Node]) -> None:
    pending, seen = sorted(set(nodes)), set(nodes)
    while pending:
        node = heapq.heappop(pending)
        with private_torch.without_autocast():
            before, node.meta["val"] = example(node), evaluate(node)
        node.meta.pop("tensor_meta", None)
        if layout(example(node)) != layout(before):
            readers = set(kinds.readers(node)) - seen
            if not all(map(_takes_any_strides, readers)):
                raise StridesMatterError
            seen |= readers
            for reader in readers:
                heapq.heappush(pending, reader)


def _takes_any_strides(node: Node) -> bool:
    """A `view` may fail where a `reshape` copies. What is returned or written keeps its strides."""
    if op_of(node) in (aten.view, aten._unsafe_view, aten.view_as, aten.copy, *kinds.COMPLEX_VIEWS):
        return False
    return node.target is operator.getitem or op_of(node) in _MATMULS or kinds.is_fusible(node)


def _inherits_strides(node: Node) -> bool:
    return node.op == "call_function" and (op_of(node) in kinds.CASTS or kinds.is_pointwise(node))


def _is_transposed(node: Node) -> bool:
    return is_tensor(node) and len(shape(node)) > 1 and hint(shape(node)[-1]) > 1 and hint(example(node).stride(-1)) > 1
