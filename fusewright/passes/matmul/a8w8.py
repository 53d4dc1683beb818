"""Int8 matmuls: `_int_mm(x, weight) * x_scale * weight_scale + bias`, with the factors in any order."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from fusewright.common.sizes import is_data_dependent, same, same_shape
from fusewright.ops.stages.linear import Int8Linear
from fusewright.ops.stages.operands import working_dtype
from fusewright.passes.algebra.arithmetic import Term, computed, is_float, stored, terms
from fusewright.passes.graph import kinds
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import (
    Value,
    argument,
    aten,
    broadcast,
    call,
    cast,
    dtype,
    example,
    op_of,
    permute,
    reshape,
    shape,
    source,
)
from fusewright.passes.matmul.linear_layers import check_has_no_length
from fusewright.passes.rewriting.fusion import planned
from fusewright.passes.rewriting.region import DeclinedError, between
from fusewright.passes.sites.family import Family, Precedence
from fusewright.passes.sites.match import Draft, Match, NearMiss, Output, guarded

Factor = tuple[Value, float]  # a value and its power


@dataclasses.dataclass(eq=False)
class Int8Matmul(Match):
    family = "a8w8"
    grows = False

    matmul: Node
    x: Value
    weight: Value  # `[columns, depth]`
    per_row: Factor | None = None
    per_column: Factor | None = None
    scalars: Sequence[Factor] = ()
    gain: float = 1.0
    bias: Value | None = None

    def claims(self, facts: GraphFacts) -> Collection[Node]:
        return between([self.matmul], [], [self.root], facts)

    def draft(self, facts: GraphFacts) -> Draft:
        check_has_no_length(self.weight, self.x)
        stage = Int8Linear(self.x, self.weight, self.bias, *self._scales())
        sizes = shape(self.x)[0], shape(self.weight)[0]
        return Draft([Output(stage, [self.root])], sizes, [self], starts=[self.matmul])

    def _scales(self) -> list[Value | None]:
        """A scalar takes the place of a scale that is missing. Any others are multiplied into the first scale."""
        working = working_dtype(example(self.root))

        def raised(factor: Factor) -> Value:
            value, power = factor
            return value if power == 1 else call(aten.pow.Tensor_Scalar, cast(value, working), power)

        scalars = list(map(raised, self.scalars))
        scales = [
            raised(factor) if factor else scalars.pop(0) if scalars else None
            for factor in (self.per_row, self.per_column)
        ]
        if rest := [*scalars, *([] if self.gain == 1 else [self.gain])]:
            place = 0 if scales[0] else 1
            first = scales[place] or call(aten.full.default, [], 1.0, dtype=working, device=example(self.x).device)
            scales[place] = functools.reduce(functools.partial(call, aten.mul.Tensor), rest, cast(first, working))
        return scales


def recognise(facts: GraphFacts) -> list[Match | NearMiss]:
    matmuls = [node for node in facts.calls([aten._int_mm]) if node.target is aten._int_mm.default]
    return list(filter(None, (guarded(Int8Matmul.family, node, _longest, node, facts) for node in matmuls)))


FAMILY = Family(Int8Matmul.family, recognise, Precedence.INT8_MATMUL)


def _longest(matmul: Node, facts: GraphFacts) -> Int8Matmul | NearMiss:
    """The chain ends early if going on would skip a rounding that counts. Inductor then does the rest."""
    reason = "its sums have several uses" if len(kinds.readers(matmul)) > 1 else "no scale follows it directly"
    if dtype(matmul.all_input_nodes[0]) != torch.int8:
        return NearMiss(Int8Matmul.family, matmul, "its input is unsigned")
    for stage in reversed(list(_stages(matmul))):
        try:
            planned(stage.draft(facts), facts)
        except DeclinedError as error:
            reason = str(error)
        else:
            return stage
    return NearMiss(Int8Matmul.family, matmul, reason)


def _stages(matmul: Node) -> Iterator[Int8Matmul]:
    """Each step of arithmetic that the op could end with."""
    x: Any = matmul.args[0]
    weight: Any = matmul.args[1]
    stage: Int8Matmul | None = Int8Matmul(matmul, matmul, x, permute(weight, [1, 0]))
    while stage and stage.bias is None and len(readers := kinds.readers(stage.root)) == 1:
        (user,) = readers
        if op_of(user) in kinds.RESHAPES | kinds.CASTS | kinds.COPIES:
            stage = dataclasses.replace(stage, root=user) if _keeps_the_sums(stage, user) else None
        elif user.target is aten.slice.Tensor:
            stage = _cropped(stage, user)
        elif stage := _extended(stage, user):
            yield stage


def _keeps_the_sums(stage: Int8Matmul, move: Node) -> bool:
    is_same = example(move).device == example(stage.x).device and same_shape(shape(move)[-1:], shape(stage.weight)[:1])
    return is_same and (is_float(move) or dtype(move) == dtype(stage.root))


def _cropped(stage: Int8Matmul, crop: Node) -> Int8Matmul | None:
    """`_int_mm` takes only some sizes, so callers pad its operands and drop the extra sums. The op takes any size."""
    is_start = argument(crop, 2, "start") in (None, 0) and argument(crop, 4, "step", 1) == 1
    is_bare = not is_float(crop) and same_shape(shape(stage.root), [shape(stage.x)[0], shape(stage.weight)[0]])
    if not is_start or not is_bare or any(map(is_data_dependent, shape(crop))):
        return None
    if argument(crop, 1, "dim", 0) % 2:
        return dataclasses.replace(stage, root=crop, weight=_rows_before(argument(crop, 3, "end"), stage.weight))
    return dataclasses.replace(stage, root=crop, x=_rows_before(argument(crop, 3, "end"), stage.x))


def _rows_before(end: Any, matrix: Value) -> Value:
    kept = call(aten.slice.Tensor, matrix, 0, 0, end)
    is_padded = op_of(matrix) is aten.constant_pad_nd and list(argument(matrix, 1, "pad")[:3]) == [0, 0, 0]
    return source(matrix) if is_padded and same_shape(shape(source(matrix)), shape(kept)) else kept


def _extended(stage: Int8Matmul, user: Node) -> Int8Matmul | None:
    """Reads `factors * so_far + bias`."""
    so_far, found = (stage.root, 1.0), terms(user) or []
    products = [term for term in found if so_far in term.factors]
    uses = sum(factor is stage.root for term in found for factor, _ in term.factors)
    if len(products) != 1 or uses != 1 or not is_float(user) or not same_shape(shape(user), shape(stage.root)):
        return None
    others = [factor for factor in products[0].factors if factor != so_far]
    scaled = _scaled(dataclasses.replace(stage, root=user), Term(products[0].coefficient, tuple(others)))
    match [term for term in found if term is not products[0]]:
        case []:
            return scaled
        case [Term(1.0, ((bias, 1.0),))] if scaled and _varies_along(stored(bias), user) in ("columns", "nothing"):
            return dataclasses.replace(scaled, bias=reshape(stored(bias), shape(stored(bias))[-1:]))
    return None


def _scaled(stage: Int8Matmul, term: Term) -> Int8Matmul | None:
    """Takes in one scale for the rows and one for the columns. A second would be a gate, which is not ours."""
    root, scaled = stage.root, dataclasses.replace(stage, gain=stage.gain * term.coefficient)
    for used, power in term.factors:
        factor = stored(used)
        match _varies_along(factor, root), terms(computed(factor)):
            case "nothing", _:
                scaled.scalars = [*scaled.scalars, (reshape(factor, []), power)]
            case "rows", _ if scaled.per_row is None:
                rows = broadcast(factor, [*shape(root)[:-1], 1])
                scaled.per_row = reshape(rows, [shape(stage.x)[0], 1]), power
            case "columns", _ if scaled.per_column is None:
                scaled.per_column = reshape(factor, shape(factor)[-1:]), power
            case "both", [Term(gain, factors)] if gain and dtype(factor) == dtype(computed(factor)) and abs(power) == 1:
                # The scales were multiplied first.
                inner = Term(gain**power, tuple((node, own * power) for node, own in factors))
                if (opened := _scaled(scaled, inner)) is None:
                    return None
                scaled = opened
            case _:
                return None
    return scaled


def _varies_along(operand: Node, root: Node) -> str | None:
    if not is_float(operand) or example(operand).device != example(root).device:
        return None
    *outer, width = shape(operand) or [1]
    by_row, by_column = not all(same(size, 1) for size in outer), not same(width, 1)
    return ("nothing", "columns", "rows", "both")[2 * by_row + by_column]
