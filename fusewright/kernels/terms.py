"""What a kernel computes, as an expression that can be printed as Triton.

A *lane* is a place along the last axis, and a *row* is a place along all the others. A `Term` stands for a float32
value at each lane of each row, or at each row alone. Terms take the arithmetic that tensors do, so one PyTorch function
is both a stage's reference and, when it is given terms, its device code.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fusewright.common.errors import UnsupportedError
from fusewright.common.sizes import Size, same
from fusewright.kernels.operations import OPERATIONS

T = TypeVar("T", bound="Term")


@dataclasses.dataclass(eq=False)
class Term:
    code: str  # with a field for each argument; empty where the skeleton provides the value
    args: tuple[Term | float, ...] = ()
    is_per_lane: bool = False

    def mean(self, dim: int | tuple[int, ...], keepdim: bool) -> Term:
        *heads, last = (dim,) if isinstance(dim, int) else dim
        assert (last, keepdim) == (-1, True)
        return Mean("", (self,), heads_axis=next(iter(heads), None)) if self.is_per_lane or heads else self

    def sum(self, dim: int, keepdim: bool) -> Term:
        assert (dim, keepdim) == (-1, True)
        return Sum("", (self,)) if self.is_per_lane else self

    def amax(self, dim: int, keepdim: bool) -> Term:
        """Compares integers that order as the values do. A NaN then wins, as it does in torch."""
        assert (dim, keepdim) == (-1, True)
        if not self.is_per_lane:
            return self
        if self.code == OPERATIONS["abs"].in_triton:
            bits = code("{0}.to(tl.int32, bitcast=True) & 0x7FFFFFFF", *self.args)
            return code("{0}.to(tl.float32, bitcast=True)", Largest("", (bits,)))
        return code("from_ordinal({0})", Largest("", (code("to_ordinal({0})", self),)))

    def __getattr__(self, name: str) -> Callable[..., Term]:
        """`x.abs()`, and the like."""
        if name not in OPERATIONS:
            raise AttributeError(f"a kernel has no operation {name!r}")
        return lambda *others: apply(name, self, *others)

    def __add__(self, other: Any) -> Term:
        return self.add(other)

    def __sub__(self, other: Any) -> Term:
        return self.sub(other)

    def __mul__(self, other: Any) -> Term:
        return self.mul(other)

    def __truediv__(self, other: Any) -> Term:
        return self.div(other)

    __radd__, __rmul__ = __add__, __mul__


def code(spelling: str, *args: Term | float) -> Term:
    """A term from Triton code, with a field for each argument."""
    return Term(spelling, args, any(isinstance(arg, Term) and arg.is_per_lane for arg in args))


def clamped(x: Term, low: float, high: float) -> Term:
    """NaN stays NaN."""
    return code("tl.clamp({0}, {1}, {2}, propagate_nan=tl.PropagateNan.ALL)", x, low, high)


def apply(name: str, *operands: Any) -> Any:
    """An operation on tensors or on terms, and on numbers."""
    if any(isinstance(operand, Term) for operand in operands):
        return code(OPERATIONS[name].in_triton, *operands)
    like = next(operand for operand in operands if isinstance(operand, Tensor))
    result = OPERATIONS[name].in_torch(*(x if isinstance(x, Tensor) else like.new_full((), x) for x in operands))
    return result.to(like.dtype)


@dataclasses.dataclass(eq=False, kw_only=True)
class Load(Term):
    """A tensor's elements, broadcast against the result. With a `Picked` argument, the rows of a table."""

    tensor: Tensor
    window: tuple[Size, Size] | None = None  # the only lanes that it fills, as a part of a cat

    def __eq__(self, other: object) -> bool:
        """So that stages which read one tensor load it once."""
        return isinstance(other, Load) and (self._source, self.args) == (other._source, other.args)

    def __hash__(self) -> int:
        return hash(self._source)

    @property
    def _source(self) -> tuple[int, ...]:
        return id(self.tensor), id(self.window)


@dataclasses.dataclass(eq=False, kw_only=True)
class InRuns(Load):
    """A table that repeats in each run of lanes, or else a row with the halves of each run swapped."""

    run: int
    swaps_halves: bool = False

    @property
    def _source(self) -> tuple[int, ...]:
        return id(self.tensor), self.run, self.swaps_halves


def load(tensor: Tensor, window: tuple[Size, Size] | None = None) -> Load:
    is_per_lane = tensor.ndim > 0 and not same(tensor.shape[-1], 1)
    return Load("", (), is_per_lane, tensor=tensor, window=window if is_per_lane else None)


def loaded(term: Term) -> Load:
    if not isinstance(term, Load):
        raise UnsupportedError("the kernel reads this operand from memory, and cannot compute it")
    return term


@dataclasses.dataclass(eq=False, kw_only=True)
class Picked(Term):
    """For each row, the row of a table that an index names."""

    index: Tensor
    limit: Size
    clamps: bool  # an index outside the table; or else a negative one wraps, and any other is an error

    def __eq__(self, other: object) -> bool:
        is_alike = isinstance(other, Picked) and self.index is other.index and self.clamps == other.clamps
        return is_alike and same(self.limit, other.limit)  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return id(self.index)


@dataclasses.dataclass(eq=False, kw_only=True)
class LanesBefore(Term):
    stop: Size


class Reduction(Term):
    """Of its argument, over the lanes of each row."""


class Sum(Reduction):
    pass


class Largest(Reduction):
    """Of 32-bit integers."""


@dataclasses.dataclass(eq=False, kw_only=True)
class Mean(Sum):
    heads_axis: int | None  # another axis that it is taken over


class DownRows(Term):
    """The sum of its argument over the rows that its write has no place for."""


class Pairing(NamedTuple):
    """Which lanes rotate, and with which partner."""

    rotary_dim: Size  # None for all from the offset on
    offset: int
    interleaved: bool
    interleaved_out: bool
    inverse: bool


@dataclasses.dataclass(eq=False, kw_only=True)
class Rotated(Term):
    cos: Load
    sin: Load
    pairing: Pairing


@dataclasses.dataclass(eq=False, kw_only=True)
class Product(Term):
    """`x @ weight.T`"""

    x: Tensor | Term  # a term runs along the depth, and so is no argument of this one
    weight: Tensor
    is_wide: bool = False  # whether x stays in float32, whatever the weight's dtype


@dataclasses.dataclass(eq=False, kw_only=True)
class RoutedProduct(Term):
    """`weight[chosen, columns] @ x`, for each token and each of its choices."""

    x: Tensor | Term
    weight: Tensor
    chosen: Tensor
    columns: range
    may_be_absent: bool


@dataclasses.dataclass(eq=False, kw_only=True)
class OfExpert(Term):
    """`table[chosen]`"""

    table: Tensor
    chosen: Tensor


@dataclasses.dataclass(eq=False, kw_only=True)
class OverChoices(Term):
    summand: Term  # it has a value for each choice, and so is no argument of this one


@dataclasses.dataclass(eq=False, kw_only=True)
class Resized(Term):
    """It has another number of lanes than its arguments."""

    width: int


class Scores(NamedTuple):
    """How attention turns products into weights. The fields are those of its stage."""

    scale: float
    soft_cap: float | None
    replacing: float | None
    overflows: bool
    if_blind: float


@dataclasses.dataclass(eq=False, kw_only=True)
class Attended(Term):
    """Its tensors are `[..., tokens, lanes]`, and broadcast along the axes before those."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    factors: tuple[Tensor, ...]  # scalars that multiply the scale
    scores: Scores
    arrange: Callable[[Tensor], Tensor]  # views the result as the query is viewed


@dataclasses.dataclass(frozen=True, eq=False)
class Slots:
    """For each row, the slot of a cache that it goes to. A negative one wraps, and any other outside is an error."""

    index: Tensor  # broadcast against the result
    counts_along: int | None  # an axis whose coordinate is added to the index
    limit: Size
    stride: Size


class Write(NamedTuple):
    value: Term
    out: Tensor  # with `slots`, the first slot, repeated for each token
    is_in_place: bool = False  # whether the kernel may read these very elements too
    slots: Slots | None = None


def in_order(results: Iterable[Term]) -> list[Term]:
    """The results and all that they are computed from, each after its arguments."""
    return list(_visited(results, {}))


def _visited(terms: Iterable[Term | float], found: dict[Term, None]) -> dict[Term, None]:
    for term in terms:
        if isinstance(term, Term) and term not in found:
            _visited(term.args, found)[term] = None
    return found


def of_kind(kind: type[T], results: Iterable[Term]) -> list[T]:
    return [term for term in in_order(results) if isinstance(term, kind)]


def device_of(result: Term) -> torch.device:
    return next(load.tensor.device for load in of_kind(Load, [result]) if load.tensor.ndim)


def substituted(result: Term, by: Mapping[Term, Term]) -> Term:
    new: dict[Any, Any] = dict(by)
    for term in in_order([result]):
        if term not in new and any(arg in new for arg in term.args):
            new[term] = dataclasses.replace(term, args=tuple(new.get(arg, arg) for arg in term.args))
    return new.get(result, result)
