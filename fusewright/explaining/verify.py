"""Puts each replaced chain back beside its op, with a node that compares the two as the graph runs.

Both read the same inputs, so a wrong site does not make the later ones look wrong. And the op still enters Inductor's
output as it does in any other compilation.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from fusewright.explaining.edit import Edit
from fusewright.passes.graph.values import dtype, evaluate, is_tensor, prims

# A chain rounds at every step, and its op once. Sums in float32 and above also differ by their order.
_ROUNDINGS = 4
_AT_LEAST = {torch.float32: 1e-4, torch.float64: 1e-10}

_running: weakref.WeakValueDictionary[int, Check] = weakref.WeakValueDictionary()
_keys = itertools.count()


@dataclasses.dataclass(eq=False)
class Check:
    """The worst of one op's results so far, as a share of the largest expected value."""

    roundoff: float
    error: float | None = None
    tolerance: float | None = None

    def compare(self, actual: torch.Tensor, expected: torch.Tensor) -> None:
        difference, largest = _difference(actual, expected)
        step = 0 if expected.is_floating_point() or expected.is_complex() else 1  # a tie may round either way
        error = difference / largest if largest else math.inf if difference > step else 0.0
        tolerance = self.roundoff + (step / largest if largest else 0)
        if self.error is None or self.tolerance is None or error / tolerance > self.error / self.tolerance:
            self.error, self.tolerance = error, tolerance


def _difference(actual: torch.Tensor, expected: torch.Tensor) -> tuple[float, float]:
    """The largest difference, and the largest finite expected value. Infinities and NaNs must be in the same places."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return math.inf, 1.0
    if not expected.numel():
        return 0.0, 1.0
    if expected.element_size() < 4 or not (expected.is_floating_point() or expected.is_complex()):
        actual, expected = actual.float(), expected.float()
    agrees = (actual == expected) | (actual.isnan() & expected.isnan())
    difference = (actual - expected).abs().nan_to_num_(math.inf, math.inf).masked_fill_(agrees, 0)
    return difference.max().item(), expected.abs().nan_to_num_(0, 0).max().item()


@functools.cache
def _compare_op() -> Any:
    def compare(actual: torch.Tensor, expected: torch.Tensor, key: int) -> torch.Tensor:
        if check := _running.get(key):
            check.compare(actual, expected)
        return actual.clone()  # the graph goes on from here, so no pass can drop the comparison

    tags = [torch.Tag.cudagraph_unsafe]  # it waits for the device
    op = torch.library.custom_op("fusewright_verify::compare", compare, mutates_args=(), tags=tags)
    op.register_fake(lambda actual, expected, key: actual.clone())
    return torch.ops.fusewright_verify.compare.default


def add_checks(graph: Graph, edits: Sequence[Edit]) -> dict[Edit, Check]:
    checks = {}
    for edit in edits:
        with edit.before.facts.examples.tracing(), graph.inserting_before(max(edit.new).next):
            checks[edit] = _add_check(graph, edit)
    graph.lint()
    if checks and graph.owning_module is not None:
        graph.owning_module.recompile()
    return checks


def _add_check(graph: Graph, edit: Edit) -> Check:
    before, last = edit.before, max(edit.new)
    copies: dict[Node, Node] = {}

    def add(target: Callable[..., Any] | str, *args: Any, **kwargs: Any) -> Node:
        node = graph.create_node("call_function", target, args, kwargs)
        node.meta["val"] = evaluate(node)
        return node

    def cast(node: Node, wanted: torch.dtype) -> Node:
        return node if dtype(node) == wanted else add(prims.convert_element_type.default, node, wanted)

    def present(old: Node) -> Node:
        if old in copies:
            return copies[old]
        new = before.successor(old)
        return cast(new, before.calls[old].value.dtype) if is_tensor(new) else new

    users = [list(result.users) for result in edit.new]
    if edit.fusion and edit.fusion.draft.saved is not None:
        copies = _on_the_reference(edit, add)
    else:
        for old in edit.removed(
            also=lambda node: before.successor(node) > last
        ):  # an op may precede its weights' views
            call = before.calls[old]
            copies[old] = add(old.target, *map_arg(call.args, present), **map_arg(call.kwargs, present))

    check, key = Check(_roundoff([*copies.values(), *edit.new])), next(_keys)
    _running[key] = check
    for old, result, readers in zip(edit.old, edit.new, users, strict=True):
        compared = add(_compare_op(), result, cast(copies[old], dtype(result)), key)
        for reader in readers:
            if reader > compared:
                reader.replace_input_with(result, compared)
    return check


def _on_the_reference(edit: Edit, add: Callable[..., Node]) -> dict[Node, Node]:
    """For a backward chain. Its old nodes would have values saved, and so change what the forward graph fuses."""
    assert edit.fusion is not None
    added, again = sorted(edit.added()), dict[Node, Node]()
    op = max(node for node in added if node.target is edit.fusion.op.overload)
    for node in added:
        if node is op or not again.keys().isdisjoint(node.all_input_nodes):
            options = dict(node.kwargs) | ({"provider": "reference"} if node is op else {})
            again[node] = add(node.target, *map_arg(node.args, lambda own: again.get(own, own)), **options)
    return {old: again[new] for old, new in zip(edit.old, edit.new, strict=True)}


def _roundoff(nodes: Iterable[Node]) -> float:
    used = {dtype(node).to_real() for node in nodes if is_tensor(node)}
    bounds = (_AT_LEAST.get(each, _ROUNDINGS * torch.finfo(each).eps) for each in used if each.is_floating_point)
    return max(bounds, default=_AT_LEAST[torch.float64])
