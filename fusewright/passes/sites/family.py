"""What a family declares."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from typing import NamedTuple

from fusewright.passes.sites.match import Match, NearMiss


class Phase(enum.Enum):
    """The graph that a family looks at."""

    JOINT = "the forward and backward graph as one, before it is decided what to save"
    SPLIT = "each graph that Inductor compiles"


class Precedence(enum.IntEnum):
    """Of two readings of the same nodes, the earlier here stands."""

    INT8_MATMUL = enum.auto()  # a scale is also a modulation
    QUANTISATION = enum.auto()
    ROTATION = enum.auto()  # half of one is `a + b * c`
    ATTENTION = enum.auto()  # its scores and its products are no one else's
    RULE = enum.auto()  # another package's formula may be part of a rotation, but is more telling than what it holds
    GATED_PRODUCT = enum.auto()
    EXPERTS = enum.auto()
    NORM = enum.auto()  # its tail is `a + b * c` too
    GATED_SUM = enum.auto()
    MATMUL_EPILOGUE = enum.auto()
    MATMUL_SIBLINGS = enum.auto()  # any layers that are left
    GRADIENT = enum.auto()  # alone on the joint graph


class Family(NamedTuple):
    name: str
    recognise: Callable[..., Iterable[Match | NearMiss]]  # from the graph's facts; it changes nothing
    precedence: Precedence
    builds_on: tuple[str, ...] = ()  # earlier families, whose sites it is given too
    phase: Phase = Phase.SPLIT
