"""What the quantisations of all formats share: their match, and their quotient."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fusewright.common.sizes import count, same_shape
from fusewright.ops.stages.stage import Stage
from fusewright.passes.algebra.arithmetic import Term, holds, is_float, stored, terms
from fusewright.passes.graph import aliases, kinds
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import Value, dtype, op_of, shape
from fusewright.passes.quantize.row_scales import as_power, identity
from fusewright.passes.rewriting.region import DeclinedError, between
from fusewright.passes.sites.match import Draft, Match, Output

OTHER_SCALE = "its scale is not a multiple of the row's largest magnitude"


@dataclasses.dataclass(eq=False)
class Quantized(Match):
    family = "quantize"

    x: Node
    stage: Stage
    inside: set[Node]
    scales: dict[Node, Any]  # what is used elsewhere, each with how it follows from the row
    precision: torch.dtype  # of its quotient: a rounding to that adds no error of a new size
    repeats: list[Node] = dataclasses.field(default_factory=list)  # each linear layer of x quantises it again

    @property
    def kind(self) -> Hashable:
        """Equal nodes are repeats only if this is equal too."""
        return None

    def scale_outputs(self, facts: GraphFacts) -> list[Output]:
        raise NotImplementedError

    def claims(self, facts: GraphFacts) -> Collection[Node]:
        return self.inside

    def offers(self, alone: Draft) -> Mapping[Value, Draft]:
        return {}

    def draft(self, facts: GraphFacts) -> Draft:
        results, rows = [self.root, *self.repeats], count(shape(self.x)[:-1])
        check_can_be_one_tensor(results, facts)
        # The formats have checked the roundings of the nodes with one value for each row.
        checked = {*results, *(node for node in filter(is_float, self.inside) if count(shape(stored(node))) == rows)}
        return Draft(
            [Output(self.stage, results, takes_dtype=False), *self.scale_outputs(facts)],
            shape(self.x),
            [self],
            early=min([*results, *self.scales]),
            checked=lambda node: node in checked or dtype(node) == self.precision,
        )


def check_can_be_one_tensor(equal: Sequence[Node], facts: GraphFacts) -> None:
    if len(equal) > 1 and (sum(map(aliases.is_returned, equal)) > 1 or any(map(facts.writes.touch, equal))):
        raise DeclinedError("equal results are returned or written apart, and would then share their memory")


class Quotient(NamedTuple):
    """`gain * values * per_row ** power`"""

    gain: float
    values: Node
    per_row: Node
    power: float
    precision: torch.dtype

    def of_rows(self, x: Node, root: Node, facts: GraphFacts) -> tuple[float, Node] | None:
        """If its values are a multiple of the rows of x: its whole gain, and the node at which they are those rows."""
        rows = identity(x, facts)
        values = as_power(self.values, until=lambda node: facts.canonical(node) is rows)
        if values.power != 1 or identity(values.base, facts) is not rows or count(shape(x)) != count(shape(root)):
            return None
        on_the_way = between([values.base], [], [self.values], facts) | {values.base}
        if not any(holds(dtype(x), dtype(node)) for node in filter(is_float, on_the_way)):
            raise DeclinedError("its scale is taken from a rounded copy of its input")
        return self.gain * values.gain, values.base


def quotient_at(node: Node, root: Node) -> Quotient | None:
    outer = as_power(node)
    full = shape(outer.base)
    match terms(outer.base):
        case [Term(gain, (first, second))] if outer.power == 1 and same_shape(full[-1:], shape(root)[-1:]):
            for (values, power), (per_row, row_power) in itertools.permutations((first, second)):
                if power == 1 and _has_shape(values, full) and _has_shape(per_row, [*full[:-1], 1]):
                    return Quotient(gain * outer.gain, values, per_row, row_power, dtype(outer.base))
    return None


def _has_shape(operand: Node, sizes: Sequence[Any]) -> bool:
    return is_float(operand) and same_shape(shape(stored(operand)), sizes)


def is_used_outside(node: Node, inside: Collection[Node]) -> bool:
    if not all(reader in inside for reader in kinds.readers(node)):
        return True
    broadcasts = (u for u in node.users if op_of(u) in kinds.EXPANDS and not same_shape(shape(u), shape(node)))
    return any(is_used_outside(user, inside) for user in broadcasts)
