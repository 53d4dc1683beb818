"""Traces a backward pass without autograd's engine, which asks the driver for the streams of a tensor's GPU."""

from __future__ import annotations

import collections
import contextlib
import heapq
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.fx import traceback

from fusewright.common import private_torch

_TASK = 1 << 30  # checkpointing recomputes once for each id of a backward pass


@contextlib.contextmanager
def without_the_engine() -> Iterator[None]:
    engine = private_torch.run_backward

    def run(outputs: Sequence[Any], seeds: Sequence[Any], *options: Any, accumulate_grad: bool, **named: Any) -> Any:
        if not any(private_torch.is_fake(own) and own.is_cuda for own in seeds):
            return engine(outputs, seeds, *options, accumulate_grad=accumulate_grad, **named)
        if accumulate_grad:  # the model's own `backward()`. Its graphs' backward graphs are in the report already.
            return ()
        _, creates_graph, inputs, *_ = options
        with torch.set_grad_enabled(creates_graph), private_torch.as_backward_pass(_TASK):
            return gradients(outputs, seeds, inputs)

    with mock.patch.object(torch.autograd, "_engine_run_backward", torch.compiler.disable(run)):
        yield


def gradients(outputs: Sequence[Any], seeds: Sequence[Any], inputs: Sequence[Any]) -> tuple[Tensor | None, ...]:
    """Runs autograd's own nodes in the engine's order, the latest first, so that they trace to the same graph."""
    arrived: dict[Any, dict[int, Tensor]] = collections.defaultdict(dict)
    waiting: list[tuple[int, int, Any]] = []

    def send(node: Any, place: int, gradient: Tensor | None) -> None:
        if node not in arrived and node.next_functions:
            heapq.heappush(waiting, (-node._sequence_nr(), id(node), node))
        sums = arrived[node]
        if gradient is not None:
            sums[place] = sums[place] + gradient if place in sums else gradient

    for edge, seed in zip(map(_edge, outputs), seeds, strict=True):
        send(edge.node, edge.output_nr, _fitted(seed, edge.node, edge.output_nr))
    while waiting:
        node = heapq.heappop(waiting)[-1]
        with _traced_to_its_forward(node):
            results = [(*to, _fitted(result, *to)) for to, result in _results(node, arrived[node])]
        for receiver, place, result in results:
            send(receiver, place, result)
    return tuple(arrived[edge.node].get(edge.output_nr) for edge in map(_edge, inputs))


def _edge(value: Tensor | GradientEdge) -> GradientEdge:
    return value if isinstance(value, GradientEdge) else get_gradient_edge(value)


def _results(node: Any, given: dict[int, Tensor]) -> list[tuple[tuple[Any, int], Tensor | None]]:
    """Each of the node's gradients, with where it goes."""
    edges, metadata = node.next_functions, node._input_metadata
    arguments = [given.get(place) for place in range(len(metadata))]
    if isinstance(node, BackwardCFunction):  # which gets zeros for None, and has a result for every argument
        described = zip(arguments, metadata, strict=True)
        device = next((own.device for own in given.values()), None)
        arguments = [torch.zeros(to.shape, dtype=to.dtype, device=device) if x is None else x for x, to in described]
        results = _as_tuple(node.apply(*arguments)) if given else ()
        needed = (result for result, is_needed in zip(results, node.needs_input_grad, strict=False) if is_needed)
        return [(edge, next(needed, None)) for edge in edges if edge[0] is not None]
    return [pair for pair in zip(edges, _as_tuple(node(*arguments)), strict=True) if pair[0][0] is not None]


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def _fitted(gradient: Tensor | None, node: Any, place: int) -> Tensor | None:
    """Undoes the broadcast and the promotion that the forward op gave its operand."""
    if gradient is None:
        return None
    operand = node._input_metadata[place]
    if tuple(gradient.shape) != tuple(operand.shape):
        gradient = gradient.sum_to_size(operand.shape)
    return gradient if gradient.dtype == operand.dtype else gradient.to(operand.dtype)


@contextlib.contextmanager
def _traced_to_its_forward(node: Any) -> Iterator[None]:
    """As the hooks do that AOTAutograd gives the engine. A site's source and module come from this."""
    traceback.set_stack_trace(node.metadata.get("traceback_", []))
    traceback.set_grad_fn_seq_nr(node._sequence_nr())
    try:
        yield
    finally:
        traceback.reset_grad_fn_seq_nr()
