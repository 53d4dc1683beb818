"""Gives a draft's operands the form in which its op takes them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from fusewright.ops.chains.chain import in_order, skeleton_of
from fusewright.ops.stages.cat import Cat
from fusewright.ops.stages.gather import gathered
from fusewright.ops.stages.stage import Operand, Stage
from fusewright.passes.algebra.gathers import ungathered
from fusewright.passes.graph import memo
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.rewriting.frame import Frame, framed
from fusewright.passes.sites.match import Draft


def operands_for_the_op(draft: Draft, facts: GraphFacts) -> tuple[Frame, Sequence[Operand]]:
    """Returns the frame, and the value of each output in it."""
    results: Sequence[Operand] = [output.value for output in draft.outputs]
    if len(results) > 1:
        results = _with_equal_operands_shared(results, facts)
    frame, results = framed(draft, results)
    skeleton = None if any(isinstance(result, Cat) for result in results) else skeleton_of(in_order(results))

    def finished(stage: Stage) -> Stage:
        is_at_home = stage.tables and stage.skeletons[0] == skeleton
        return _counted_from_the_first(_reading_tables(stage, facts) if is_at_home else stage, len(draft.shape))

    return frame, rebuilt(results, finished)


def rebuilt(results: Sequence[Operand], change: Callable[[Stage], Stage]) -> list[Operand]:
    new: dict[Any, Operand] = {}
    for old in in_order(results):
        stage = old if new.keys().isdisjoint(old.reads) else old.with_operands(lambda x: new.get(x, x))
        if (stage := change(stage)) is not old:
            new[old] = stage
    return [new.get(result, result) for result in results]


def _with_equal_operands_shared(results: Sequence[Operand], facts: GraphFacts) -> list[Operand]:
    """A kernel then loads them once."""
    firsts: dict[Hashable, Operand] = {}

    def shared(stage: Stage) -> Stage:
        first = {x: firsts.setdefault(facts.key(x), x) for x in stage.reads if not isinstance(x, Stage)}
        return stage if all(x is own for x, own in first.items()) else stage.with_operands(lambda x: first.get(x, x))

    return rebuilt(results, shared)


def _reading_tables(stage: Stage, facts: GraphFacts) -> Stage:
    """Reads operands that one index has gathered from their tables instead."""
    known, given = memo.table(_reading_tables), tuple([getattr(stage, name) for name in stage.tables])
    if given not in known:
        tables, index = (given, None) if any(isinstance(x, Stage) for x in given) else ungathered(given, facts)
        known[given] = index and dict(zip(stage.tables, (gathered(table, index) for table in tables), strict=True))
    return dataclasses.replace(stage, **known[given]) if known[given] else stage


def _counted_from_the_first(stage: Stage, rank: int) -> Stage:
    """Which is how other packages' providers have always been given an outer axis."""
    if stage.axes() in ((), (-1,)):
        return stage
    return stage.over(tuple(axis if axis == -1 else axis % rank for axis in stage.axes())) or stage
