"""The figures of a comparison, and the statistics behind them. docs/compare.md describes each field."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from statistics import median

CONFIDENCE = 0.99
# Two compilations of one graph differ this much for good, by where their tensors lie. No number of rounds shows that.
SMALLEST_DIFFERENCE = 0.01


@dataclasses.dataclass(frozen=True)
class Ratio:
    """Stock's time over ours."""

    speedup: float
    interval: tuple[float, float]
    within_noise: bool
    rounds: int
    clock: str


@dataclasses.dataclass(frozen=True)
class Side:
    us: float
    spread: float
    device_us: float | None
    matmul_us: float | None
    attention_us: float | None
    rest_us: float | None
    launches: int | None
    peak_bytes: int | None
    compile_seconds: float
    graphs: int
    errors: dict[str, float]


@dataclasses.dataclass(frozen=True)
class Figures(Ratio):
    model: str
    device: str
    backward: bool
    sites_fused: int
    on_device: Ratio | None
    stock: Side
    fusewright: Side
    notes: tuple[str, ...]


def ratio(stock: Sequence[float], ours: Sequence[float], clock: str) -> Ratio:
    """The median of the rounds' own ratios, in which drift cancels, with the sign test's interval for it."""
    ratios = sorted(theirs / own for theirs, own in zip(stock, ours, strict=True))
    rounds, speedup = len(ratios), median(ratios)
    # The chance that at most so many rounds fall below the true median.
    chances = itertools.accumulate(math.comb(rounds, below) / 2**rounds for below in range(rounds))
    left_out = max(0, sum(2 * chance <= 1 - CONFIDENCE for chance in chances) - 1)
    low, high = ratios[left_out], ratios[-1 - left_out]
    return Ratio(speedup, (low, high), low <= 1 <= high or abs(speedup - 1) < SMALLEST_DIFFERENCE, rounds, clock)
