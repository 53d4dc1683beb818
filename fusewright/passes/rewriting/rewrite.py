"""Edits the graph for the fusions that were chosen: each whole, or if it fails, not at all."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Graph, Node, map_arg

from fusewright.common import failures, private_torch
from fusewright.common.sizes import Size, count, hint, is_data_dependent, pin, same, same_shape
from fusewright.passes.graph import kinds
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import (
    MAX_VIEWS,
    Expr,
    Value,
    aten,
    call,
    evaluate,
    example,
    is_tensor,
    op_of,
    permute,
    prims,
    shape,
    source,
)
from fusewright.passes.rewriting import running_sums
from fusewright.passes.rewriting.fusion import Fusion
from fusewright.passes.rewriting.neighbours import is_computed_inline
from fusewright.passes.rewriting.region import same_layout
from fusewright.passes.rewriting.schedule import early_users

PROVENANCE: tuple[str, ...] = ("stack_trace", "nn_module_stack", "source_fn_stack", "from_node", "custom")
PROVENANCE += ("recompute", "ac_graph_id", "partitioner_tag")  # the partitioner reads these in a joint graph
_NEVER_SAVED = {"partitioner_tag": "must_be_in_backward"}  # or a table that is made for a gradient would be
_TABLE_SHARE = 256  # an operand this many times smaller than the result costs nothing to compute twice
_MANY_INPUTS = 16


class Rewritten(NamedTuple):
    replaced: dict[Value, Node]  # what took whose place
    failed: dict[Fusion, str]  # and why


class _StartOverError(Exception):
    pass


def rewrite(graph: Graph, chosen: Sequence[tuple[Fusion, str]], facts: GraphFacts) -> Rewritten:
    """Replaces each fusion's region with a call to its op, on the named provider."""
    planned: dict[Fusion, tuple[Any, list[Value]]] = {}
    failed: dict[Fusion, str] = {}

    @contextlib.contextmanager
    def attempting(fusion: Fusion) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            failed[fusion] = failures.site_excused(error)

    with facts.examples.planning():
        wider = running_sums.unrounded([fusion for fusion, _ in chosen])
        for fusion, _ in chosen:
            with attempting(fusion):
                for own in filter(None, (fusion, wider.get(fusion))):
                    planned[own] = example(own.call), own.results()
    while True:  # a fusion that fails may be half in, so then the others are applied anew
        editor, left = _Editor(graph, facts), [pair for pair in chosen if pair[0] not in failed]
        with contextlib.suppress(_StartOverError), facts.examples.tracing(), undone_on_error(graph):
            if pinned := frozenset().union(*(fusion.draft.pinned for fusion, _ in left)):
                pin(pinned, facts.examples.fake_mode.shape_env)
            for fusion, provider in sorted(left, key=lambda pair: pair[0].at):
                with attempting(fusion):
                    own = fusion if len(left) < len(chosen) else wider.get(fusion, fusion)  # or a reader may be gone
                    editor.apply(own, provider, *planned[own])
                    editor.replaced[fusion.call] = editor.replaced[own.call]
            if len(left) + len(failed) > len(chosen):
                raise _StartOverError
            editor.rewire_wide_users()
            graph.lint()
            break
    editor.erase_what_died()
    return Rewritten(editor.replaced, failed)


class _Editor:
    def __init__(self, graph: Graph, facts: GraphFacts) -> None:
        self._graph, self._facts = graph, facts
        self.replaced: dict[Value, Node] = {}
        self._emitted: dict[Hashable, Node] = {}  # so that layers share an assembled table
        self._queries = collections.defaultdict[Node, list[Node]](list)  # for a node's size
        for query in facts.calls([aten.sym_size]):
            self._queries[source(query)].append(query)
        self._wide = {node: None for node in facts.nodes if len(node.all_input_nodes) > _MANY_INPUTS}
        self._at: Node
        self._tags: dict[str, str] = {}

    def apply(self, fusion: Fusion, provider: str, like: Any, planned: Sequence[Value]) -> None:
        region = fusion.region
        for query in sorted(query for node in region.inside for query in self._queries.pop(node, ())):
            self._answer(query)
        self._at, self._tags = fusion.at, {} if fusion.draft.saved is None else _NEVER_SAVED
        outputs = type(like)(map(_empty_like, like)) if isinstance(like, (list, tuple)) else _empty_like(like)
        fusion.call.kwargs["provider"] = provider
        small = count(shape(region.roots[-1])) // _TABLE_SHARE
        operands = [self._own_table(operand, small) or operand for operand in fusion.call.args]
        if moves_host_scalars():
            operands = _on_device(operands, example(region.roots[-1]).device)
        with self._graph.inserting_before(self._at):
            self.replaced[fusion.call] = self._node(fusion.call, self._emit(operands), outputs)
            results = self._emit(planned)
            if fusion.draft.keeps_strides:
                results = list(map(self._laid_out, results, region.roots))
        for root, result in zip(region.roots, results, strict=True):
            self._replace(root, result)
        for twin, root in region.twins.items():
            self._replace(twin, self.replaced[root])
        for node in sorted(region.endings):  # they now carry the stored dtype
            if op_of(node) in kinds.CASTS:
                self._replace(node, source(node))
            else:
                node.meta["val"] = evaluate(node)
                node.meta.pop("tensor_meta", None)
        for node in sorted(early_users(results, lambda user: user < self._at)):
            self._at.prepend(node)

    def rewire_wide_users(self) -> None:
        """Changing one input goes through all of a node's, so a node with many has them changed at once."""
        for user in self._wide:
            user.args, user.kwargs = map_arg((user.args, user.kwargs), self._emit)

    def erase_what_died(self) -> None:
        pending = [value for value in self.replaced if isinstance(value, Node)]
        while pending:
            node = pending.pop()
            if node.users:
                if all(user.target is operator.getitem and not user.users for user in node.users):
                    pending += node.users  # the other outputs of a norm
            elif node.op == "call_function" and not node._erased and not kinds.has_effect(node):
                pending += node.all_input_nodes
                self._graph.erase_node(node)

    def _own_table(self, value: Any, small: int, views: int = MAX_VIEWS) -> Expr | None:
        """A view of a small table, planned on a repeat of the op that computes it.

        Inductor recomputes such a table wherever it is read. If we made it write the one that its own kernels read
        too, that would stay in memory until the last of them.
        """
        if not hasattr(value, "target") or value in self.replaced:
            return None
        if views and kinds.is_view(value) and (inner := self._own_table(source(value), small, views - 1)):
            return Expr(value.target, (inner, *value.args[1:]), dict(value.kwargs))
        if value not in self._facts.position or not kinds.is_pointwise(value) or count(shape(value)) > small:
            return None
        is_stable = not self._facts.writes.any_between(value, self._at) and not value.kwargs
        return call(value.target, *value.args) if is_stable and is_computed_inline(value) else None

    def _answer(self, query: Node) -> None:
        """Works a size out from the graph's inputs, since asking a node of the chain would keep that node alive."""
        size = example(query)
        if isinstance(size, torch.SymInt) and not is_data_dependent(size) and self._can_build(size.node.expr):
            self._at = query
            with self._graph.inserting_before(query):
                if (answer := self._size(size.node.expr)) is not query:
                    self._replace(query, answer)

    def _can_build(self, size: sympy.Expr) -> bool:
        return bool(size.free_symbols and size.is_polynomial()) and all(s in self._sizes for s in size.free_symbols)

    def _replace(self, old: Node, new: Node) -> None:
        old.replace_all_uses_with(new, lambda user: user not in self._wide or user < self._at)
        self.replaced[old] = new

    def _emit(self, value: Any) -> Any:
        if isinstance(value, (Node, Expr)) and value in self.replaced:
            return self._emit(self.replaced[value])
        if isinstance(value, (list, tuple)):
            return [self._emit(item) for item in value]
        if isinstance(value, torch.SymInt):
            return self._size(value.node.expr)
        if not isinstance(value, Expr):
            return value
        if value.target is aten.reshape.default and (plain := _without_reshaping(*value.args)):
            return self._emit(plain)
        args = self._emit(value.args)
        key = value.target, repr(args), repr(value.kwargs), self._facts.writes.count_before(self._at)
        if key not in self._emitted or self._emitted[key] > self._at:
            self._emitted[key] = self._node(value, args)
        return self._emitted[key]

    def _node(self, value: Expr, args: Sequence[Any], outputs: Any = None) -> Node:
        node = self._graph.call_function(value.target, tuple(args), value.kwargs)
        node.meta = {name: self._at.meta[name] for name in PROVENANCE if name in self._at.meta} | self._tags
        node.meta["val"] = evaluate(node) if outputs is None else outputs
        return node

    def _laid_out(self, result: Node, root: Node) -> Node:
        """Gives a result its root's strides, which later views and the caller may rely on."""
        new, old = example(result), example(root)
        if same_layout(new, old) or not hint(old.numel()):
            return result
        order = sorted(range(old.ndim), key=lambda axis: -hint(old.stride(axis)))
        dense: Value = call(aten.clone.default, permute(result, order), memory_format=torch.contiguous_format)
        return self._emit(permute(dense, [order.index(axis) for axis in range(old.ndim)]))

    def _size(self, size: sympy.Expr) -> Any:
        """A symbolic size as a node, built from those that define its symbols."""
        if size.is_Integer:
            return int(size)
        if size in self._sizes:
            return self._emit(self._sizes[size])
        if (combine := _operator_of(size)) is None:
            raise ValueError(f"no node of the graph computes the size {size}")
        return self._emit(functools.reduce(functools.partial(call, combine), [self._size(arg) for arg in size.args]))

    @functools.cached_property
    def _sizes(self) -> dict[sympy.Expr, Value]:
        """The inputs' sizes, and the first source of each that integer arithmetic cannot give, as `ceil(n / 2)`."""

        def defines(node: Node, size: Any) -> bool:
            return isinstance(size, torch.SymInt) and (node.op == "placeholder" or not _operator_of(size.node.expr))

        found: dict[sympy.Expr, Value] = {}
        for node in self._facts.nodes:
            value = example(node)
            if defines(node, value):
                found.setdefault(value.node.expr, node)
            elif is_tensor(node):
                for axis, size in enumerate(value.shape):
                    if defines(node, size):
                        found.setdefault(size.node.expr, call(aten.sym_size.int, node, axis))
        return found


def _operator_of(size: sympy.Expr) -> Callable[[Any, Any], Any] | None:
    functions = private_torch.sympy_functions
    operators = {sympy.Add: operator.add, sympy.Mul: operator.mul, functions.FloorDiv: operator.floordiv}
    operators |= {functions.Mod: operator.mod, functions.PythonMod: operator.mod, sympy.Pow: operator.pow}
    operators |= {functions.Max: torch.sym_max, functions.Min: torch.sym_min}
    return next((function for kind, function in operators.items() if isinstance(size, kind)), None)


def moves_host_scalars() -> bool:
    """For CUDA graphs, Inductor moves a scalar input to the device, but only if ATen ops alone read it."""
    return bool(private_torch.inductor_config.triton.cudagraphs and private_torch.inductor_config.graph_partition)


def _on_device(operand: Any, device: torch.device) -> Any:
    """Inductor drops this copy once it has moved the scalar itself."""
    if isinstance(operand, list):
        return [_on_device(item, device) for item in operand]
    is_elsewhere = is_tensor(operand) and example(operand).device != device
    return call(prims.device_put.default, operand, device) if is_elsewhere else operand


def _empty_like(planned: torch.Tensor) -> torch.Tensor:
    """Layers share their planned examples, but Inductor tells tensors apart by their examples' storage."""
    return torch.empty_strided(planned.shape, planned.stride(), dtype=planned.dtype, device=planned.device)


def _without_reshaping(value: Value, sizes: Sequence[Size]) -> Value | None:
    """A reshape of symbolic sizes as squeezes, if it only moves axes of size 1, now that the lanes are pinned.

    A reshape would ask whether the strides are dense, which for `x[:n:2]` is a guard on the parity of n.
    """
    own = shape(value)
    if all(isinstance(size, int) for size in own):
        return None
    if same_shape(own, sizes):
        return value
    if not same_shape(*([size for size in either if not same(size, 1)] for either in (own, sizes))):
        return None
    if ones := [axis for axis, size in enumerate(own) if same(size, 1)]:
        value = call(aten.squeeze.dims, value, ones)
    for axis in (axis for axis, size in enumerate(sizes) if same(size, 1)):
        value = call(aten.unsqueeze.default, value, axis)
    return value


@contextlib.contextmanager
def undone_on_error(graph: Graph) -> Iterator[None]:
    saved = {node: (node.args, node.kwargs, node.meta.copy()) for node in graph.nodes}
    try:
        yield
    except BaseException:
        for node, state in saved.items():
            node.args, node.kwargs, node.meta = state
        added = [node for node in graph.nodes if node not in saved]
        for node in added:
            node.args, node.kwargs = (), {}
        for node in added:
            graph.erase_node(node)
        for before, after in itertools.pairwise(saved):
            before.append(after)
        raise
