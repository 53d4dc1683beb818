"""Places the boxes of a small graph in rows, from its inputs down to its results."""

from __future__ import annotations

import dataclasses
import itertools
import statistics
from collections.abc import Sequence

_GAP = 12
_SWEEPS = 24
_MAX_ABREAST = 4  # more inputs than this take two rows


@dataclasses.dataclass(eq=False)
class Spot:
    """A box, or with no width the place where an edge passes through a row."""

    row: int
    width: float = 0
    x: float = 0  # of its centre
    above: list[Spot] = dataclasses.field(default_factory=list)
    below: list[Spot] = dataclasses.field(default_factory=list)
    in_line: list[Spot] = dataclasses.field(default_factory=list)  # where its edge passes through rows


def lay_out(widths: Sequence[float], inputs: Sequence[Sequence[int]]) -> tuple[list[Spot], list[list[Spot]]]:
    """Takes boxes that come after their inputs. Returns a spot for each, and the spots along each edge."""
    heights = [0] * len(widths)  # each box lies as low as it can, so an input is next to its first use
    for box in reversed(range(len(widths))):
        for place, item in enumerate(inputs[box]):
            is_staggered = len(inputs[box]) > _MAX_ABREAST and place % 2
            heights[item] = max(heights[item], heights[box] + 1 + is_staggered)
    boxes = [Spot(max(heights) - height, width) for height, width in zip(heights, widths, strict=True)]
    edges = [_edge(boxes[item], box) for box, items in zip(boxes, inputs, strict=True) for item in items]

    rows: list[list[Spot]] = [[] for _ in range(max(heights) + 1)]
    rows[-1] = [box for box in boxes if not box.below]
    for lower, upper in itertools.pairwise(reversed(rows)):
        upper += dict.fromkeys(item for spot in lower for item in spot.above)
    for row in rows:
        _spread(row, [0] * len(row))
    for sweep in range(_SWEEPS):
        for row in rows if sweep % 2 else reversed(rows):
            _settle(row, downwards=bool(sweep % 2), reorder=sweep < _SWEEPS // 4)

    spots = list(itertools.chain(*rows))
    left = min(spot.x - spot.width / 2 for spot in spots)
    for spot in spots:
        spot.x -= left
    return boxes, edges


def _edge(start: Spot, end: Spot) -> list[Spot]:
    passing = list(map(Spot, range(start.row + 1, end.row)))
    for spot in passing:
        spot.in_line = passing * (len(passing) > 1)
    spots = [start, *passing, end]
    for upper, lower in itertools.pairwise(spots):
        upper.below.append(lower)
        lower.above.append(upper)
    return spots


def _settle(row: list[Spot], downwards: bool, reorder: bool) -> None:
    """Draws each spot towards its neighbours: at first those in the row just settled, which untangles the edges."""

    def wanted(spot: Spot) -> float:
        near = (spot.above if downwards else spot.below) if reorder else spot.in_line or spot.above + spot.below
        return statistics.fmean(other.x for other in near or [spot])

    if reorder:
        row.sort(key=wanted)
    _spread(row, list(map(wanted, row)))


def _spread(row: Sequence[Spot], wanted: Sequence[float]) -> None:
    """Puts each spot as near to where it wants to be as it can get, in order: those that collide move as one."""
    steps = ((left.width + right.width) / 2 + _GAP for left, right in itertools.pairwise(row))
    packed = list(itertools.accumulate(steps, initial=0.0))
    groups: list[list[float]] = []
    for place, offset in zip(wanted, packed, strict=True):
        groups.append([place - offset])
        while len(groups) > 1 and statistics.fmean(groups[-2]) > statistics.fmean(groups[-1]):
            groups[-2:] = [groups[-2] + groups[-1]]
    shifts = (statistics.fmean(group) for group in groups for _ in group)
    for spot, offset, shift in zip(row, packed, shifts, strict=True):
        spot.x = offset + shift
