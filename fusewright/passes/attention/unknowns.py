"""The variables of one proof: indices, symbolic sizes, quotients, and elements of tensors that are not followed."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

import sympy

from fusewright.common.sizes import Size
from fusewright.passes.attention import inequalities
from fusewright.passes.attention.inequalities import ZERO, Linear, Region

_MOST_WORK = 20_000  # in nodes and inequalities that are looked at; the masks of transformers take a tenth


class TooHardError(Exception):
    pass


class Unknowns:
    def __init__(self) -> None:
        self._variables: dict[Hashable, Linear] = {}
        self._always: dict[Linear, None] = {}
        self._work = 0

    def spend(self, work: int) -> None:
        """Each fork may double the work."""
        self._work += work
        if self._work > _MOST_WORK:
            raise TooHardError

    def named(self, name: Hashable) -> Linear:
        return self._variables.setdefault(name, Linear.variable(len(self._variables)))

    def fresh(self) -> Linear:
        return self.named(object())

    def size(self, size: Size) -> Linear:
        """Each product or quotient of symbols is a variable of its own, within the range that guards hold it to."""
        if isinstance(size, int):
            return ZERO + size
        form, shape_env = ZERO, size.node.shape_env
        for part, factor in sympy.expand(size.node.expr).as_coefficients_dict().items():
            if not factor.is_Integer:
                return self.named(size.node.expr)
            form += int(factor) if part == 1 else self.named(part) * int(factor)
            if part.is_Symbol and (bounds := shape_env.var_to_range.get(part)):
                if bounds.lower.is_Integer:  # an exported program may be run at size 1, though it was traced for 2
                    self._always[self.named(part) - (1 if bounds.lower == 2 else int(bounds.lower))] = None
                if bounds.upper.is_Integer:
                    self._always[-self.named(part) + int(bounds.upper)] = None
        return form

    def quotient(self, form: Linear, divisor: int) -> Linear:
        """Rounded down, for a positive divisor."""
        if all(coefficient % divisor == 0 for _, coefficient in form.terms):
            return Linear(tuple((own, factor // divisor) for own, factor in form.terms), form.constant // divisor)
        result = self.named((form, divisor))
        self._always |= dict.fromkeys(inequalities.within(form - result * divisor, ZERO + divisor))
        return result

    def narrowed(self, region: Region, *forms: Linear) -> Iterator[Region]:
        """The part of a region in which none of the forms is negative, unless that is proved empty."""
        if not any(form.terms for form in forms):
            yield from [region] * all(form.constant >= 0 for form in forms)
        elif self.is_possible(region, *forms):
            yield (*region, *forms)

    def is_possible(self, region: Region, *forms: Linear) -> bool:
        self.spend(len(self._always) + len(region))
        return inequalities.is_possible([*self._always, *region, *forms])

    def least(self, form: Linear, region: Region) -> float:
        self.spend(len(self._always) + len(region))
        return inequalities.least(form, [*self._always, *region])

    def by_sign(self, form: Linear, region: Region) -> Iterator[tuple[Region, bool]]:
        """Each part of a region, and whether the form is negative in it."""
        parts = [(part, False) for part in self.narrowed(region, form)]
        parts += [(part, True) for part in self.narrowed(region, -form - 1)]
        return iter(parts if len(parts) != 1 else [(region, parts[0][1])])
