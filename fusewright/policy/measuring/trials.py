"""A trial, and the copying of a graph's nodes into one."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from fusewright.common.errors import UnsupportedError
from fusewright.common.sizes import hint, is_data_dependent
from fusewright.passes.graph.values import Expr, Value, example, is_tensor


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


class Copy:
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
        """From then on, `of` answers with this module's nodes."""
        graph = Graph()
        given = [graph.placeholder(f"input_{place}") for place in self._inputs.values()]
        known = {self._copies[old]: new for old, new in zip(self._inputs, given, strict=True) if old in self._copies}
        graph.graph_copy(self._graph, known)
        graph.output([known[node] for node in results])
        self._copies = {old: known[new] for old, new in self._copies.items()}
        return GraphModule(torch.nn.Module(), graph)


def described(tensor: torch.Tensor) -> Input:
    if any(map(is_data_dependent, tensor.shape)):
        raise UnsupportedError("a size depends on the data")
    return Input(tuple(map(hint, tensor.shape)), tuple(map(hint, tensor.stride())), tensor.dtype, tensor.device)
