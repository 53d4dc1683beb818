"""Cuts a fusion's nodes out of their graph, with the neighbours that Inductor would fuse them with."""

from __future__ import annotations

import dataclasses
import heapq
import operator
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from fusewright.common.errors import UnsupportedError
from fusewright.common.sizes import hint, is_data_dependent
from fusewright.passes.graph import kinds, lifetimes
from fusewright.passes.graph.values import Expr, Value, aten, dtype, example, is_tensor, op_of, prims, source
from fusewright.passes.matmul.products import PRODUCTS
from fusewright.passes.rewriting.fusion import Fusion

_REACH = 64  # neighbours on either side
_HEAVY = PRODUCTS - {aten.sum} | kinds.ATTENTIONS | {aten.addmm, aten._int_mm, aten._scaled_mm, aten.convolution}
_IN_RANGE = {operator.getitem, prims.iota, aten.empty, aten.index_put, aten.div, aten.clamp_min, aten.clamp_max}
_IN_RANGE |= kinds.FILLS | {aten.histc, aten.scatter_add, aten.searchsorted}


class Input(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


@dataclasses.dataclass(frozen=True)
class Trial:
    """Two graphs that compute the same from the same inputs, at the sizes of the examples."""

    stock: GraphModule
    ours: GraphModule
    inputs: list[Input]

    @property
    def text(self) -> str:
        """Equal for the same site in every layer, and in every process."""
        return f"{self.stock.graph}\n{self.ours.graph}\n{self.inputs}"


def cut_out(fusion: Fusion, provider: str, written: Collection[Node]) -> Trial:
    """What is `written` is in memory anyway. Raises `UnsupportedError`."""
    region = fusion.region
    own = {*region.inside, *region.endings, *fusion.draft.starts}
    nodes = _with_producers(_with_consumers(own, region.roots), written)
    is_used_outside = (node for node in sorted(nodes) if not nodes.issuperset(kinds.readers(node)) or not node.users)
    outputs = [node for node in is_used_outside if is_tensor(node) and not _is_a_view_of_an_input(node, nodes)]

    inputs: dict[Node, int] = {}
    replaced: dict[Value, Value] = dict(zip(region.roots, fusion.results(), strict=True))
    copies = _Copy(nodes, inputs, {}), _Copy(nodes, inputs, replaced, {fusion.call: {"provider": provider}})
    results = [list(map(copy.of, outputs)) for copy in copies]
    stock, ours = (copy.finished(own) for copy, own in zip(copies, results, strict=True))
    return Trial(stock, ours, [_described(example(node)) for node in inputs])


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


def _with_producers(own: set[Node], written: Collection[Node]) -> set[Node]:
    """Views, the light work that nothing else needs, and what spreads an index over its range."""
    found, pending = set(own), {x for node in own for x in node.all_input_nodes} - own
    while pending:
        pending.remove(node := max(pending))
        if node.op != "call_function" or kinds.has_effect(node) or op_of(node) in _HEAVY or kinds.is_size(node):
            continue
        kind = dtype(node) if is_tensor(node) else None  # None for a call with several results
        is_private = found.issuperset(kinds.readers(node)) and node not in written and len(found) < len(own) + _REACH
        is_light = kinds.is_fusible(node) or kind is None or not _comes_from_a_heavy_call(node)
        is_wanted = _stays_in_range(node) if kind in (torch.int32, torch.int64) else is_private and kind != torch.bool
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


def _is_a_view_of_an_input(node: Node, nodes: Collection[Node]) -> bool:
    return lifetimes.base_of(node) not in nodes


class _Copy:
    """A new graph that holds what some results need. Both copies of a trial number their `inputs` alike."""

    def __init__(
        self,
        nodes: Collection[Node],
        inputs: dict[Node, int],
        replaced: Mapping[Value, Value],
        options: Mapping[Any, dict[str, Any]] | None = None,
    ) -> None:
        self._nodes, self._inputs, self._replaced, self._options = nodes, inputs, replaced, options or {}
        self._graph, self._copies = Graph(), dict[Value, Node]()

    def of(self, value: Any) -> Any:
        number = example(value) if isinstance(value, Node) else value
        if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
            if number.node.hint is None:
                raise UnsupportedError("a size depends on the data")
            return number.node.hint
        if not isinstance(value, Node | Expr):
            return value
        if value not in self._copies:
            self._copies[value] = self.of(self._replaced[value]) if value in self._replaced else self._new(value)
        return self._copies[value]

    def _new(self, value: Any) -> Any:
        if isinstance(value, Node) and value not in self._nodes:
            if not is_tensor(value):
                raise UnsupportedError(f"{value.name} is no tensor")
            place = self._inputs.setdefault(value, len(self._inputs))
            return self._graph.placeholder(f"input_{place}")
        args, kwargs = map_aggregate((value.args, value.kwargs | self._options.get(value, {})), self.of)  # type: ignore[misc]
        return self._graph.call_function(value.target, args, kwargs)  # type: ignore[arg-type]

    def finished(self, results: list[Node]) -> GraphModule:
        graph = Graph()
        given = [graph.placeholder(f"input_{place}") for place in self._inputs.values()]
        known = {self._copies[old]: new for old, new in zip(self._inputs, given, strict=True) if old in self._copies}
        graph.graph_copy(self._graph, known)
        graph.output([known[node] for node in results])
        return GraphModule(torch.nn.Module(), graph)


def _described(tensor: torch.Tensor) -> Input:
    if any(map(is_data_dependent, tensor.shape)):
        raise UnsupportedError("a size depends on the data")
    return Input(tuple(map(hint, tensor.shape)), tuple(map(hint, tensor.stride())), tensor.dtype, tensor.device)
