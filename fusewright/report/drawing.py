"""Draws a few steps of a graph as SVG."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from fusewright.report.layout import Spot, lay_out
from fusewright.report.markup import Markup, tag
from fusewright.report.records import Step

_BOX, _ROW, _MARGIN, _PADDING = 32, 48, 4, 14
_TITLE_CHARACTER, _TYPE_CHARACTER = 7.3, 6.1  # of the monospaced fonts at 12 and 10 pixels
_MAX_TITLE = 24
_SMALLEST_SCALE = 0.7  # below this it scrolls instead


def draw(steps: Sequence[Step]) -> tuple[Markup, int]:
    """Returns the picture, and its width in pixels."""
    boxes, edges = lay_out(list(map(_width, steps)), [step.inputs for step in steps])
    width = round(max(spot.x + spot.width / 2 for spot in itertools.chain(boxes, *edges))) + 2 * _MARGIN
    height = max(box.row for box in boxes) * _ROW + _BOX + 2 * _MARGIN
    picture = tag(
        "svg",
        map(_edge, edges),
        map(_box, steps, boxes),
        viewBox=f"{-_MARGIN} {-_MARGIN} {width} {height}",
        style=f"max-width:{width}px;min-width:{width * _SMALLEST_SCALE:.0f}px",
        role="img",
    )
    return picture, width


def _title(step: Step) -> str:
    full = f"{step.name} {step.constants}".strip()
    return full if len(full) <= _MAX_TITLE and step.kind != "fused" else step.name


def _width(step: Step) -> float:
    return max(len(_title(step)) * _TITLE_CHARACTER, len(str(step.result or "")) * _TYPE_CHARACTER) + _PADDING


def _box(step: Step, spot: Spot) -> Markup:
    x, top = round(spot.x), spot.row * _ROW
    corner = _BOX // 2 if step.kind == "input" else 5
    return tag(
        f"g.{step.kind}",
        tag("title", f"{step.name} {step.constants}".strip()),
        tag("rect", x=round(x - spot.width / 2), y=top, width=round(spot.width), height=_BOX, rx=corner),
        tag("text", _title(step), x=x, y=top + (14 if step.result else 20)),
        tag("text.type", str(step.result), x=x, y=top + 26) if step.result else None,
    )


def _edge(spots: Sequence[Spot]) -> Markup:
    path = [f"M{spots[0].x:.0f} {spots[0].row * _ROW + _BOX}"]
    for upper, lower in itertools.pairwise(spots):
        top = lower.row * _ROW
        middle = top - (_ROW - _BOX) // 2
        path.append(f"C{upper.x:.0f} {middle} {lower.x:.0f} {middle} {lower.x:.0f} {top}")
        if lower is not spots[-1]:
            path.append(f"v{_BOX}")
    return tag("path", d="".join(path))
