"""The launch plan for the router skeleton."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from fusewright.common.errors import UnsupportedError
from fusewright.kernels import strides, terms
from fusewright.kernels.launch import Launch, Written, power_of_two_above
from fusewright.kernels.plans.matmul_inputs import as_matrix
from fusewright.kernels.source import Body
from fusewright.kernels.terms import Largest, Load, Resized, Sum, Term, Write
from fusewright.kernels.triton.routing import fusewright_router

_WIDEST, _MOST_CHOSEN = 2048, 32  # one warp holds the row, and the choices are unrolled


def plan(writes: Sequence[Write], table: str) -> list[Launch]:
    """With one warp, no reduction needs a barrier."""
    rows, results = writes[0].out.shape[:-1], [write.value for write in writes]
    widths, loads = _widths(terms.in_order(results)), terms.of_kind(Load, results)
    if max(widths.values()) > _WIDEST or any(own.width > _MOST_CHOSEN for own in terms.of_kind(Resized, results)):
        raise UnsupportedError(f"the kernel chooses up to {_MOST_CHOSEN} of up to {_WIDEST} experts")
    if any(load.tensor.device != writes[0].out.device for load in loads):
        raise UnsupportedError("an operand is on the host")

    def spell(term: Term, *args: str) -> str:
        if type(term) is Load:
            width = widths[term]
            return f"load_row(operands[{len(writes) + loads.index(term)}], token, {width}, {power_of_two_above(width)})"
        if type(term) not in (Sum, Largest):
            raise UnsupportedError("the router's kernel has no such step")
        (row,) = term.args
        return f"row_{'sum' if type(term) is Sum else 'largest'}({body.name_of(row)}, {widths[row]})"

    body = Body({}, spell)
    for load in loads:  # all wait for memory at once
        body.name_of(load)
    stores = [f"store_row(operands[{at}], token, {body.name_of(own)}, {widths[own]})" for at, own in enumerate(results)]
    body.lines += stores
    outputs = [(Written(write.out), *as_matrix(write.out, write.out.shape)[1:]) for write in writes]
    inputs = [as_matrix(load.tensor, [*rows, widths[load]]) for load in loads]
    arguments = {"operands": (*outputs, *inputs), "ROUTE": body.function("operands, token", "")}
    return [Launch(fusewright_router, math.prod(rows), 1, arguments, is_vectorised=False)]


def _widths(everything: Sequence[Term]) -> dict[Any, int]:
    widths: dict[Any, int] = {}
    for term in everything:
        if not term.is_per_lane:
            widths[term] = 1
        elif isinstance(term, Load):
            widths[term] = strides.constant(term.tensor.shape[-1])
        else:
            widths[term] = term.width if isinstance(term, Resized) else max(widths.get(arg, 1) for arg in term.args)
    return widths
