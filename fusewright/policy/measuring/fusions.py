"""Cuts a fusion's nodes out of their graph, with the neighbours that Inductor would fuse them with."""

from __future__ import annotations

import heapq
import math
import operator
from collections.abc import Collection

import torch
from torch.fx import Node

from fusewright.common.sizes import count
from fusewright.passes.graph import kinds, lifetimes
from fusewright.passes.graph.values import Value, aten, dtype, example, is_tensor, op_of, prims, shape, source
from fusewright.passes.matmul.products import PRODUCTS
from fusewright.passes.rewriting.fusion import Fusion
from fusewright.passes.rewriting.strides import inherits_strides
from fusewright.policy.measuring.trials import Copy, Trial, described

_REACH = 64  # neighbours on either side
_HEAVY = PRODUCTS - {aten.sum} | kinds.ATTENTIONS | {aten.addmm, aten._int_mm, aten._scaled_mm, aten.convolution}
_IN_RANGE = {operator.getitem, prims.iota, aten.empty, aten.index_put, aten.div, aten.clamp_min, aten.clamp_max}
_IN_RANGE |= kinds.FILLS | {aten.histc, aten.scatter_add, aten.searchsorted}


def cut_out(fusion: Fusion, provider: str, written: Collection[Node]) -> Trial:
    """What is `written` is in memory anyway. Raises `UnsupportedError`."""
    region = fusion.region
    own = {*region.inside, *region.endings, *fusion.draft.starts}
    full_size = max((count(x.shape) for x in fusion.example_call.chain.activations), default=math.inf)
    nodes = with_producers(_with_consumers(own, region.roots), written, full_size)
    is_used_outside = (node for node in sorted(nodes) if not nodes.issuperset(kinds.readers(node)) or not node.users)
    stored = dict.fromkeys(node if node in own else _as_stored(node) for node in is_used_outside if is_tensor(node))
    outputs = [node for node in stored if not _is_a_view_of_an_input(node, nodes)]

    inputs: dict[Node, int] = {}
    replaced: dict[Value, Value] = dict(zip(region.roots, fusion.results(), strict=True))
    copies = Copy(nodes, inputs, {}), Copy(nodes, inputs, replaced, {fusion.call: {"provider": provider}})
    results = [list(map(copy.of, outputs)) for copy in copies]
    stock, ours = (copy.finished(own) for copy, own in zip(copies, results, strict=True))
    return Trial(stock, ours, [described(example(node)) for node in inputs])


def _with_consumers(own: set[Node], roots: Collection[Node]) -> set[Node]:
    """Those that need nothing which is computed later, and the write that ends a graph which updates its input."""
    found, last = set(own), max(roots)
    pending = sorted({user for node in own for user in node.users} - own)
    while pending and len(found) < len(own) + _REACH:
        node = heapq.heappop(pending)
        is_a_write = op_of(node) is aten.copy_ and source(node).op == "placeholder"
        is_ready = all(x in found or lifetimes.base_of(x) < last or kinds.is_size(x) for x in node.all_input_nodes)
        if node not in found and is_ready and (is_a_write or kinds.is_fusible(node)):
            found.add(node)
            for user in node.users:
                heapq.heappush(pending, user)
    return found


def with_producers(own: set[Node], written: Collection[Node] = (), full_size: float = math.inf) -> set[Node]:
    """Views, the light work that Inductor would do in their kernels, and what spreads an index over its range."""
    found, pending = set(own), {x for node in own for x in node.all_input_nodes} - own
    while pending:
        pending.remove(node := max(pending))
        if node.op != "call_function" or kinds.has_effect(node) or op_of(node) in _HEAVY or kinds.is_size(node):
            continue
        kind = dtype(node) if is_tensor(node) else None  # None for a call with several results
        # A residual sum has later readers too, and is still computed by its first.
        is_a_stream = kind is not None and inherits_strides(node) and count(shape(node)) >= full_size
        readers = sorted(kinds.readers(node))[: 1 if is_a_stream else None]
        is_inline = found.issuperset(readers) and node not in written and len(found) < len(own) + _REACH
        is_light = kinds.is_fusible(node) or kind is None or not _comes_from_a_heavy_call(node)
        is_wanted = _stays_in_range(node) if kind in (torch.int32, torch.int64) else is_inline and kind != torch.bool
        if kind is None or kinds.is_view(node) or (is_wanted and is_light):
            found.add(node)
            pending.update(x for x in node.all_input_nodes if x not in found)
    return found


def _stays_in_range(index: Node) -> bool:
    """Whatever the made-up inputs are. A wild index would end the GPU's context, so any other is an input of zeros."""
    if op_of(index) in kinds.CASTS or op_of(index) is aten.cumsum:
        is_narrowed = op_of(index) in kinds.CASTS and dtype(source(index)) in (torch.int32, torch.int64)
        return is_narrowed or _is_a_count(source(index))
    return op_of(index) in _IN_RANGE or kinds.is_move(index)


def _is_a_count(node: Node) -> bool:
    """Of each expert's pairs, which the offsets of a grouped matmul are made of."""
    is_summed = op_of(node) in kinds.CASTS or op_of(node) is aten.cumsum
    return _is_a_count(source(node)) if is_summed else op_of(node) in (aten.histc, aten.scatter_add)


def _comes_from_a_heavy_call(node: Node) -> bool:
    calls = (x for x in node.all_input_nodes if isinstance(example(x), list | tuple))
    return kinds.is_grouped_matmul(node) or any(op_of(call) in _HEAVY or kinds.has_effect(call) for call in calls)


def _as_stored(node: Node) -> Node:
    """Inductor widens a value in each kernel that reads it, and never writes the wider one."""
    is_widened = op_of(node) in kinds.CASTS and dtype(node).itemsize > dtype(source(node)).itemsize
    return source(node) if is_widened and all(map(kinds.is_fusible, kinds.readers(node))) else node


def _is_a_view_of_an_input(node: Node, nodes: Collection[Node]) -> bool:
    """Without its final write, Inductor would copy a cache where it now updates it in place."""
    return lifetimes.base_of(node) not in nodes and op_of(node) is not aten.copy_
