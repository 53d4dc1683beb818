"""What a policy is asked, and what it answers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from fusewright.common.sizes import Size, can_guard_on, hint, may_be_within
from fusewright.ops.definition.definition import Call
from fusewright.ops.definition.provider import Provider
from fusewright.passes.rewriting.neighbours import Surroundings


class Gain(NamedTuple):
    microseconds: float
    provided: tuple[Any, ...] = ()  # conditions on dynamic sizes, which become guards if the fusion is taken


class Refusal(NamedTuple):
    reason: str


class Bound(NamedTuple):
    """A size past which a kernel for few tokens loses."""

    size: Size
    most: int
    what: str


def provided_at_most(size: Size, most: int, what: str, microseconds: float, may_guard: bool = True) -> Gain | Refusal:
    """A gain that holds up to some size. Past it, a dynamic graph is compiled once more."""
    if hint(size) > most:
        return Refusal(f"with over {most} {what}, the vendor's kernel is faster")
    if not may_be_within(size, most + 1, None):
        return Gain(microseconds)
    if may_guard and can_guard_on(size):
        return Gain(microseconds, (size <= most,))
    return Refusal(f"the number of {what} is dynamic, and past {most} the vendor's kernel is faster; give it a maximum")


class Policy(Protocol):
    def looks_at(self, surroundings: Callable[[], Surroundings]) -> Surroundings | None:
        """What it will be given of a candidate's surroundings. Equal calls in equal surroundings are judged once."""

    def judge(self, call: Call, provider: Provider, around: Surroundings | None) -> Gain | Refusal:
        """What the graph gains if this provider, which can run the call, replaces the nodes."""


class Always:
    def looks_at(self, surroundings: Callable[[], Surroundings]) -> None:
        return None

    def judge(self, call: Call, provider: Provider, around: Surroundings | None) -> Gain:
        return Gain(math.inf)
