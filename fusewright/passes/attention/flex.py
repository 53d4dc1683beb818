"""Calls of flex attention and of its backward, on a dense mask whose blocks are sorted once for all its layers."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.nn.attention.flex_attention import BlockMask

from fusewright.common import private_torch
from fusewright.common.sizes import hint, same
from fusewright.passes.attention.many_queries import BlindRow, LongAttention
from fusewright.passes.graph import kinds
from fusewright.passes.graph.values import aten, evaluate, example, layout, named_arguments, nodes_in, shape
from fusewright.passes.rewriting.building import Builder

BLOCK = 128
INLINED = "fusewright_inlined"  # in the meta of a subgraph's nodes, which become part of the kernel

_INDEX = [torch.int32] * 4  # a sample, a head, a query and a key


class Flex:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._blocks: dict[Hashable, Sequence[Node]] = {}
        self._subgraphs: dict[Hashable, str] = {}

    def replace(self, site: LongAttention, key: Node, value: Node) -> list[Node]:
        """Returns the new call, and then the backward of each old one."""
        builder, ops = self._builder, torch.ops.higher_order
        query = builder.planned(site.given["query"])
        # Under a checkpoint, each is saved or not as its origin is.
        with builder.before(site.call, like=next(nodes_in(site.stored_bias))):
            visible, *lists = self._blocks_of(site, query, key)
        with builder.before(site.call, like=query):
            operands = self._with_fixed_layout(query), key, value
        with builder.before(site.call):
            score = self._subgraph(_score, key)
            forward = self._call(ops.flex_attention, *operands, score, *self._rest(site, operands, visible, lists))
        with builder.before(site.call, like=site.root):
            results = [builder.call(operator.getitem, forward, place) for place in range(1 + bool(site.backwards))]
            builder.replace(site.root, results[0])
        calls = [forward]
        for old in site.backwards:
            with builder.before(old):
                gradient = next(iter(named_arguments(old).values()))
                graphs = self._subgraph(_score, key), self._subgraph(_score_gradient, key)
                rest = *graphs, *self._rest(site, operands, visible, lists)
                calls.append(self._call(ops.flex_attention_backward, *operands, *results, gradient, None, *rest))
        return calls

    def _call(self, target: Any, *args: Any) -> Node:
        def value_of(node: Node) -> Any:
            return getattr(node.graph.owning_module, str(node.target)) if INLINED in node.meta else example(node)

        with private_torch.without_autocast():
            node = self._builder.call_giving(target(*torch.fx.map_arg(args, value_of)), target, *args)
        node.meta["original_aten"] = target  # Inductor names the kernel after it
        return node

    def _rest(self, site: LongAttention, operands: Sequence[Node], visible: Node, lists: Sequence[Node]) -> list[Any]:
        """The arguments that both calls end with, in the forms that this torch gives them."""
        query, key, value = example(operands)
        lengths = [self._builder.size(shape(own)[2], own) for own in operands[:2]]
        mask = self._subgraph(_mask, visible)
        nodes = {id(example(node)): node for node in lists}
        parts: list[Any] = [tuple(lengths), *example(lists), (BLOCK, BLOCK), mask]
        blocks = BlockMask(*parts).as_tuple()
        # The kernel for decoding, which short lengths would get, splits the keys and has more limits.
        options = private_torch.flex_options(query, key, value, bool(site.backwards), {"BACKEND": "TRITON"})
        scale = hint(query.shape[-1]) ** -0.5 if site.given["scale"] is None else site.given["scale"]
        return [tuple(nodes.get(id(item), item) for item in blocks), scale, options, (), (visible,)]

    def _blocks_of(self, site: LongAttention, query: Node, key: Node) -> Sequence[Node]:
        builder, view, opens_blind_rows = self._builder, site.stored_bias, site.blind_row is BlindRow.UNMASKED
        if (name := (builder.facts.key([view, site.scores[2:]]), opens_blind_rows)) not in self._blocks:
            lengths = [builder.size(shape(own)[2], own) for own in (query, key)]
            whole = builder.call(aten.expand.default, builder.planned(view), [-1, -1, *lengths])
            self._blocks[name] = builder.traced(functools.partial(sorted_blocks, opens_blind_rows), whole)
        return self._blocks[name]

    def _with_fixed_layout(self, query: Node) -> Node:
        """The result lies as the query does, and Inductor would put one that it computes head by head."""
        strides = example(query).stride()
        if not kinds.is_fusible(query) or kinds.is_view(query) or not all(type(step) is int for step in strides):
            return query
        return self._builder.call(private_torch.force_stride_order, query, list(strides))

    def _subgraph(self, write: Callable[[Node], GraphModule], operand: Node) -> Node:
        graph, name = self._builder.graph, (write, layout(operand))
        if name not in self._subgraphs:
            free = (f"fusewright{write.__name__}_{number}" for number in itertools.count())
            self._subgraphs[name] = next(own for own in free if not hasattr(graph.owning_module, own))
            setattr(graph.owning_module, self._subgraphs[name], write(operand))
        node = graph.get_attr(self._subgraphs[name])
        node.meta[INLINED] = True
        return node


def sorted_blocks(opens_blind_rows: bool, bias: torch.Tensor) -> list[torch.Tensor]:
    """What is visible, and `BlockMask`'s counts and indices of the blocks that are partly so and wholly so."""
    visible = bias == 0
    if opens_blind_rows:
        visible = visible | ~visible.any(-1, keepdim=True)
    *outer, queries, keys = visible.shape
    rows, columns = (queries + BLOCK - 1) // BLOCK, (keys + BLOCK - 1) // BLOCK
    padded = aten.constant_pad_nd(visible, [0, columns * BLOCK - keys, 0, rows * BLOCK - queries])
    counts = padded.view(*outer, rows, BLOCK, columns, BLOCK).sum((3, 5), dtype=torch.int32)
    is_full = counts == BLOCK * BLOCK
    partly_and_wholly = ((counts > 0) & ~is_full).int(), is_full.int()
    found = [visible]
    for blocks in (*partly_and_wholly, *(own.mT.contiguous() for own in partly_and_wholly)):
        found += blocks.sum(-1, dtype=torch.int32), blocks.sort(descending=True, stable=True).indices.int()
    return list(map(_held_contiguous, found))


def _held_contiguous(x: torch.Tensor) -> torch.Tensor:
    """The kernel steps from sample to sample by the heads' stride, even if there is one head."""
    return x.contiguous().as_strided(x.shape, [math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)])


def _score(key: Node) -> GraphModule:
    graph, (score, *_) = _taking(key, None, *_INDEX)
    return _giving(graph, score)


def _score_gradient(key: Node) -> GraphModule:
    graph, (*_, gradient) = _taking(key, None, *_INDEX, None)
    return _giving(graph, [gradient, *[None] * len(_INDEX)])


def _mask(visible: Node) -> GraphModule:
    graph, (*index, table) = _taking(visible, *_INDEX, None)
    table.meta["val"] = example(visible)

    def call(target: Any, *args: Any) -> Node:
        node = graph.call_function(target, args)
        node.meta["val"] = evaluate(node)
        return node

    for axis in (1, 0):
        if same(shape(visible)[axis], 1):
            table = call(aten.select.int, table, axis, 0)
            del index[axis]
    return _giving(graph, call(aten.index.Tensor, table, index))


def _taking(like: Node, *dtypes: torch.dtype | None) -> tuple[Graph, list[Node]]:
    graph = Graph()
    scalars = [graph.placeholder(f"arg{number}") for number in range(len(dtypes))]
    for scalar, kind in zip(scalars, dtypes, strict=True):
        scalar.meta |= {"val": example(like).new_empty((), dtype=kind), INLINED: True}
    return graph, scalars


def _giving(graph: Graph, result: Any) -> GraphModule:
    graph.output(result)
    return GraphModule(torch.nn.Module(), graph)
