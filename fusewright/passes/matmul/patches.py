"""Finds the convolutions that embed an image's patches as tokens. Each is a linear layer on those patches.

A convolution leaves its channels outermost, so the model or the next kernel must transpose all that it wrote.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fusewright.common.sizes import hint, same
from fusewright.passes.graph import kinds
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import Value, aten, call, example, named_arguments, op_of, permute, shape
from fusewright.passes.matmul.projections import Projections

FAMILY = Projections.family


class Embedding(NamedTuple):
    root: Node
    image: Node
    weight: Node  # [width, channels, *patch]
    bias: Node | None

    @property
    def width(self) -> int:
        return hint(shape(self.weight)[0])

    @property
    def depth(self) -> int:
        return hint(example(self.weight).numel()) // self.width

    def tokens(self) -> Value:
        """The root's values as `[batch, *grid, width]`."""
        patch = list(map(hint, shape(self.weight)[2:]))
        grid = range(2, 2 + len(patch))
        cut: Value = self.image
        for axis, length in zip(grid, patch, strict=True):
            cut = call(aten.unfold.default, cut, axis, length, length)
        cut = permute(cut, [0, *grid, 1, *(axis + len(patch) for axis in grid)])
        rows = call(aten.clone.default, cut, memory_format=torch.contiguous_format)
        operands = _as_a_matrix(rows, self.depth), permute(_as_a_matrix(self.weight, self.depth), [1, 0])
        product = call(aten.addmm.default, self.bias, *operands) if self.bias else call(aten.mm.default, *operands)
        batch_and_grid = [_size(cut, axis) for axis in range(1 + len(patch))]
        return call(aten.reshape.default, product, [*batch_and_grid, self.width])

    def replacement(self) -> Value:
        last = len(shape(self.root)) - 1
        return permute(self.tokens(), [0, last, *range(1, last)])


def recognise(facts: GraphFacts) -> Iterator[Embedding]:
    for node in facts.calls([aten.convolution]):
        given = named_arguments(node)
        site = Embedding(node, given["input"], given["weight"], given["bias"])
        if _tiles_its_input(given) and _is_read_as_tokens(node) and not facts.writes.touch(node):
            yield site


def _tiles_its_input(given: dict[str, Any]) -> bool:
    sizes = shape(given["weight"])
    if given["transposed"] or given["groups"] != 1 or not all(isinstance(size, int) and size for size in sizes):
        return False
    steps = list(given["stride"]) * (len(sizes[2:]) // len(given["stride"]))  # a single stride holds for every axis
    return steps == list(sizes[2:]) and set(given["padding"]) == {0} and set(given["dilation"]) == {1}


def _is_read_as_tokens(result: Node) -> bool:
    """Its only use is a view that has the channels last, though they lie far apart."""
    width, step, node = shape(result)[1], example(result).stride(1), result
    while len(readers := kinds.readers(node)) == 1 and op_of(node := readers[0]) in kinds.RESHAPES | kinds.PERMUTES:
        if same(shape(node)[-1], width) and same(example(node).stride(-1), step):
            return hint(step) > 1
    return False


def _as_a_matrix(value: Value, columns: int) -> Value:
    return call(aten.reshape.default, value, [-1, columns])


def _size(value: Value, axis: int) -> Value | int:
    size = shape(value)[axis]
    return size if isinstance(size, int) else call(aten.sym_size.int, value, axis)
