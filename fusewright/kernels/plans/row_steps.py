"""Divides a row kernel's terms into the skeleton's steps, and prints each step's two functions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from fusewright.common.sizes import count, same
from fusewright.kernels import terms
from fusewright.kernels.source import Body, as_tuple, pure_function
from fusewright.kernels.terms import InRuns, LanesBefore, Largest, Load, Mean, Picked, Reduction, Sum, Term, Write

_LEAST_INT32 = -(2**31)


class Steps:
    """`places` says where each term's operand is in the skeleton's tuple. The outputs come first there."""

    def __init__(
        self,
        writes: Sequence[Write],
        places: Mapping[Term, int],
        align: int,
        holds: bool,
        summands: Sequence[Term] = (),
    ) -> None:
        self._per_row: list[Any] = []
        self._per_block: list[Any] = []
        self._summands = summands  # of sums down the rows, which the last step leaves in registers
        self._writes, self._places, self._align, self._holds = writes, places, align, holds
        self._known: list[Term] = []  # the skeleton's two tuples
        self._held: list[Term] = []
        self._unwritten = list(range(len(writes)))

        everything = terms.in_order([*(write.value for write in writes), *summands])
        reductions = [term for term in everything if isinstance(term, Reduction)]
        if holds:  # checking an index waits for it, so the row's own loads go first
            is_a_gradient = summands or Sum in map(type, reductions)  # each of its sums would wait for a load
            first = terms.of_kind(Load, everything if is_a_gradient else reductions[:1] or everything)
            self._add(values=[load for load in first if _is_streamed(load, writes[0].out)])
        for place, reduction in enumerate(reductions):
            self._add(_row_values(everything, waiting=reductions[place:]), reduction=reduction)
            ready = [at for at in self._unwritten if writes[at].value in self._held and not writes[at].is_in_place]
            if ready:  # in a step of its own, since no load may pass a store
                self._add(values=self._lone_weight(everything) if reductions[place + 1 :] else ())
                self._add(stores=ready)
        if holds and reductions:  # a row's own result fills only part of a cache line, which is slow, so it goes first
            self._add(stores=[at for at in self._unwritten if _is_per_row(writes[at]) and not writes[at].is_in_place])
        self._add(_row_values(everything, waiting=()), summands, stores=self._unwritten)

    def slots(self) -> dict[str, Any]:
        at_the_end = {"known": self._known, "held": self._held}
        summands = tuple(pure_function(term, at_the_end) for term in self._summands)
        return {"PER_ROW": tuple(self._per_row), "PER_BLOCK": tuple(self._per_block), "SUMMANDS": summands}

    def _lone_weight(self, everything: Sequence[Term]) -> list[Load]:
        """Left until it is needed, its blocks would be waited for one by one. Several would take too many registers."""
        later = [term for term in everything if isinstance(term, Load) and term.is_per_lane and term not in self._held]
        return later if len(later) == 1 and not later[0].args else []

    def _add(
        self,
        row_values: Sequence[Term] = (),
        values: Sequence[Term] = (),
        reduction: Reduction | None = None,
        stores: Sequence[int] = (),
    ) -> None:
        whole = [at for at in stores if not _is_per_row(self._writes[at])]
        start = f"zeros.to(tl.int32) + {_LEAST_INT32}" if isinstance(reduction, Largest) else "zeros"

        row = self._body(row_values, [at for at in stores if at not in whole], "store_per_row({}, at, valid, {})")
        found = as_tuple([*row.computed.values()])
        self._per_row.append(row.function("operands, at, valid, width, known, zeros", f"{found}, {start}"))
        self._known += row.computed

        block = self._body(values, whole, f"store_block({{}}, at, lanes, valid & inside, {{}}, {self._align})")
        partial = "partial"
        if isinstance(reduction, Largest):
            partial = f"tl.maximum(partial, tl.where(inside, {block.name_of(reduction.args[0])}, {_LEAST_INT32}))"
        elif reduction:
            partial = f"partial + tl.where(inside, {block.name_of(reduction.args[0])}, 0.0)"
        kept = block.computed if self._holds else {}
        parameters = "operands, at, valid, lanes, inside, known, held, partial"
        self._per_block.append(block.function(parameters, f"{as_tuple([*kept.values()])}, {partial}"))
        self._held += kept
        self._known.append(_Partial("", (reduction,) if reduction else ()))
        self._unwritten = [at for at in self._unwritten if at not in stores]

    def _body(self, values: Sequence[Term], stores: Sequence[int], store: str) -> Body:
        names = {term: f"known[{place}]" for place, term in enumerate(self._known)}
        body = Body(names | {term: f"held[{place}]" for place, term in enumerate(self._held)}, self._spell)
        for value in values:
            body.name_of(value)
        lines = [store.format(f"operands[{at}]", body.name_of(self._writes[at].value)) for at in stores]
        # A small tile is loaded by several threads, but stored by one.
        body.lines += ["tl.debug_barrier()"] * any(self._writes[at].is_in_place for at in stores) + lines
        return body

    def _spell(self, term: Term, *args: str) -> str:
        operand = f"operands[{self._places.get(term)}]"
        match term:
            case Reduction():
                place = next(at for at, own in enumerate(self._known) if type(own) is _Partial and term in own.args)
                total = f"tl.{'max' if isinstance(term, Largest) else 'sum'}(known[{place}], 1, keep_dims=True)"
                return f"{total} / width" if isinstance(term, Mean) else total
            case Picked():
                return f"picked({operand}, at, valid, {term.clamps})"
            case LanesBefore():
                return f"lanes < {operand}[0]"
            case InRuns():
                lanes = f"{'in_other_half' if term.swaps_halves else 'in_run'}(lanes, {term.run})"
                return f"load_block({operand}, at, {lanes}, valid & inside, {self._align})"
        assert isinstance(term, Load)
        at = args[0] if args else "at"
        if term.tensor.device != self._writes[0].out.device:
            return f"tl.cast({operand}[0], tl.float32)"
        if not term.is_per_lane:
            return f"load_per_row({operand}, {at}, valid)"
        return f"load_{'part' if term.window else 'block'}({operand}, {at}, lanes, valid & inside, {self._align})"


class _Partial(Term):
    """What a step leaves of its reduction: a tile, which is still to be reduced along its lanes."""


def _is_per_row(write: Write) -> bool:
    return same(write.out.shape[-1], 1)


def _is_streamed(load: Load, out: Tensor) -> bool:
    """Whether it is read once, from far away. An operand that rows share is in the cache."""
    return load.is_per_lane and not load.args and count(load.tensor.shape[:-1]) == count(out.shape[:-1])


def _row_values(everything: Sequence[Term], waiting: Sequence[Reduction]) -> list[Term]:
    """The terms with one value for each row that need no reduction which is still to come."""
    blocked: set[Term | float] = set(waiting)
    for term in everything:
        if not blocked.isdisjoint(term.args):
            blocked.add(term)
    return [term for term in everything if not term.is_per_lane and term not in blocked]
