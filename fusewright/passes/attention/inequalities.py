"""Linear inequalities over integers, decided by eliminating one variable after another.

"Impossible" is a proof. "Possible" may be wrong, since only some of the fractional solutions are ruled out.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable

_MOST_PAIRS = 400  # that one elimination combines; past this it only forgets the variable's inequalities
_ASKED = -1  # the variable that `least` keeps


@dataclasses.dataclass(frozen=True)
class Linear:
    terms: tuple[tuple[int, int], ...] = ()  # a variable's number and its coefficient, in order
    constant: int = 0

    @staticmethod
    def variable(number: int) -> Linear:
        return Linear(((number, 1),))

    def __add__(self, other: Linear | int) -> Linear:
        if isinstance(other, int):
            return Linear(self.terms, self.constant + other)
        terms = dict(self.terms)
        for variable, coefficient in other.terms:
            terms[variable] = terms.get(variable, 0) + coefficient
        return Linear(tuple(sorted(term for term in terms.items() if term[1])), self.constant + other.constant)

    def __mul__(self, factor: int) -> Linear:
        terms = tuple((variable, coefficient * factor) for variable, coefficient in self.terms if factor)
        return Linear(terms, self.constant * factor)

    def __neg__(self) -> Linear:
        return self * -1

    def __sub__(self, other: Linear | int) -> Linear:
        return self + -other


ZERO = Linear()

Region = tuple[Linear, ...]  # the points at which none of them is negative


def within(place: Linear, size: Linear) -> Region:
    return place, size - place - 1


def is_possible(region: Iterable[Linear]) -> bool:
    return _projected(region) is not None


def least(form: Linear, region: Iterable[Linear]) -> float:
    """A lower bound, which is infinite for an empty region."""
    left = _projected([*region, Linear.variable(_ASKED) - form])
    return math.inf if left is None else max((-bound.constant for bound in left), default=-math.inf)


def _projected(region: Iterable[Linear]) -> list[Linear] | None:
    """What follows for `_ASKED` alone, or None on a contradiction."""
    while (forms := _tightened(region)) is not None:
        above, below = (collections.defaultdict[int, list[tuple[int, Linear]]](list) for _ in range(2))
        for form in forms:
            for variable, coefficient in form.terms:
                (above if coefficient > 0 else below)[variable].append((abs(coefficient), form))
        costs = [
            # With coefficients of 1 the step is exact for integers.
            (max(factor for factor, _ in above[each] + below[each]), len(above[each]) * len(below[each]), each)
            for each in {*above, *below} - {_ASKED}
        ]
        if not costs:
            return forms
        _, pairs, gone = min(costs)
        combined = itertools.product(above[gone], below[gone]) if pairs <= _MOST_PAIRS else ()
        region = [form for form in forms if all(variable != gone for variable, _ in form.terms)]
        region += [first * down + second * up for (up, first), (down, second) in combined]
    return None


def _tightened(region: Iterable[Linear]) -> list[Linear] | None:
    """`2x >= 1` is `x >= 1`. Of parallel inequalities only the strictest stays."""
    strictest: dict[tuple[tuple[int, int], ...], int] = {}
    for form in region:
        if divisor := math.gcd(*(coefficient for _, coefficient in form.terms)):
            terms = tuple((variable, coefficient // divisor) for variable, coefficient in form.terms)
            constant = form.constant // divisor
            strictest[terms] = min(constant, strictest.get(terms, constant))
        elif form.constant < 0:
            return None
    return [Linear(*item) for item in strictest.items()]
