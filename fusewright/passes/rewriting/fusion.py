"""Plans a draft as one call to an op, and checks that the call would compute what the nodes do."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from fusewright.common import private_torch
from fusewright.common.sizes import MARKED_DYNAMIC
from fusewright.ops.chains.chain import Chain, activations_of, in_order, leaves_of
from fusewright.ops.chains.naming import named
from fusewright.ops.definition.definition import Call, Definition
from fusewright.ops.stages.scatter import Scatter
from fusewright.ops.stages.stage import Operand, Stage, flat
from fusewright.ops.stages.store import Store
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import Expr, Value, call, cast, example, is_tensor, nodes_in, reshape, shape
from fusewright.passes.rewriting.frame import Frame
from fusewright.passes.rewriting.operands import operands_for_the_op
from fusewright.passes.rewriting.region import DeclinedError, Region, check_no_write_between, region_between
from fusewright.passes.rewriting.schedule import delayed_by
from fusewright.passes.sites.match import Draft, Match, Output


@dataclasses.dataclass(eq=False)
class Fusion:
    """One op that could replace one or more sites."""

    draft: Draft
    chain: Chain
    op: Definition
    call: Expr
    region: Region
    frame: Frame
    at: Node  # the op goes before this node
    delayed: Collection[Node] = ()  # users of an early output, which move after the op

    @property
    def matches(self) -> Sequence[Match]:
        return self.draft.matches

    @functools.cached_property
    def covers(self) -> frozenset[Node]:
        """The nodes that no other fusion can replace too."""
        region = self.region
        return self.draft.absorbed | {*region.roots, *region.endings, *(match.root for match in self.matches)}

    @property
    def example_call(self) -> Call:
        return self.op.bind(*example(self.call.args))

    def operands(self) -> Iterator[tuple[str, Any]]:
        """Each with its name in the op, or else in the stage that reads it."""
        if self.op.is_named:
            return iter(self.op.bind(*self.call.args).arguments.items())
        found = ((name, flat(operand)) for stage in self.chain.stages for name, operand in stage.operands().items())
        return ((name, x) for name, own in found for x in own if not isinstance(x, Stage))

    def results(self) -> list[Value]:
        """A value for each root."""
        outputs, stored, found = self.draft.outputs, iter(self.region.dtypes), []
        first = 0 if self.op.returns_one else len(example(self.call)) - len(outputs)
        for place, output in enumerate(outputs, first):
            value: Value = self.call if self.op.returns_one else call(operator.getitem, self.call, place)
            value = value if output.into else self.frame.result(value)
            for root in output.roots:
                own = output.derived[root](value) if output.derived else value
                found.append(cast(reshape(own, shape(root)), next(stored)))
        return found


def planned(draft: Draft, facts: GraphFacts, other_roots: Collection[Node] = ()) -> Fusion:
    """Raises `DeclinedError` with the reason if the op would not compute the same."""
    if private_torch.inductor_config.emulate_precision_casts:
        raise DeclinedError("emulate_precision_casts asks for eager's bits, and the op rounds only once")
    if draft.pinned and draft.pinned & facts.examples.marked_dynamic:
        raise DeclinedError(MARKED_DYNAMIC)
    frame, results = operands_for_the_op(draft, facts)
    roots = [root for output in draft.outputs for root in output.roots]
    places = flat(tuple([(output.into, output.cuts, *(output.in_slots or ())[:1]) for output in draft.outputs]))
    operands = list(nodes_in([*leaves_of(in_order(results)), *places]))
    if not draft.absorbed.isdisjoint(operands):
        raise DeclinedError("it reads a value that it computes")
    if draft.starts:
        check_no_write_between(min(draft.starts), max(roots), facts)
    inputs = [*filter(is_tensor, nodes_in(activations_of(results))), *draft.starts]
    region = region_between(inputs, operands, roots, facts, lambda node: _is_checked(node, draft), draft.starts)

    if not draft.absorbed.isdisjoint(region.shared):
        raise DeclinedError("a value that it takes in is needed elsewhere too")

    stored = dict(zip(roots, region.dtypes, strict=True))
    dtypes = (stored[output.roots[0]] if output.takes_dtype else None for output in draft.outputs)
    stores = (_store(*each, frame) for each in zip(draft.outputs, results, dtypes, strict=True))
    op, arguments = named(chain := Chain(*stores), is_tensor)
    at = draft.early or max(roots)
    delayed = delayed_by(region, at, operands, other_roots, facts) if draft.has_early_output else ()
    return Fusion(
        draft, chain, op, call(op.overload, *op.bind(**arguments).arguments.values()), region, frame, at, delayed
    )


def _store(output: Output, value: Operand, kind: torch.dtype | None, frame: Frame) -> Store:
    if output.in_slots is None:
        return Store(value, kind, output.into, output.cuts)
    return Scatter(value, kind, output.into, **output.in_slots.turned(frame.order)._asdict())


def _is_checked(node: Node, draft: Draft) -> bool:
    return (draft.checked is not None and draft.checked(node)) or (node in draft.exact and not _is_root(node, draft))


def _is_root(node: Node, draft: Draft) -> bool:
    return any(node in output.roots for output in draft.outputs)
