"""A comparison for a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator
from typing import Any

from fusewright.comparing.figures import Figures, Ratio, Side
from fusewright.report.rows import counted, printable

WIDTH = 110
DEVICE_GAP = 0.05  # the share of a call's time from which the device's own is shown beside it

_CLOCKS = {
    "wall": "by the wall clock",
    "events": "between events on the GPU",
    "replay": "as a CUDA graph",
    "kernels": "in kernels alone",
}
_ERRORS = {"output": "error of the output", "gradients": "error of the gradients", "state": "error of what it writes"}


def document(result: Figures) -> str:
    work = "Forward and backward" if result.backward else "One call"
    timed = (
        f"{work} of {printable(result.model)} on {printable(result.device)}, {_CLOCKS[result.clock]}, "
        f"in {result.rounds} rounds. {counted(result.sites_fused, 'site')} fused."
    )
    rows = [("", "stock", "fusewright"), *_rows(result)]
    first, second, third = (max(map(len, column)) for column in zip(*rows, strict=True))
    table = "\n".join(f"{label:<{first}}  {stock:>{second}}  {ours:>{third}}" for label, stock, ours in rows)
    heading = _wrapped(f"fusewright: {_verdict(result)}", *_device_verdict(result), timed)
    return "\n\n".join(filter(None, (heading, table, _wrapped(*result.notes))))


def _verdict(ratio: Ratio) -> str:
    figure = "{:.3f}×, between {:.3f} and {:.3f}".format(ratio.speedup, *ratio.interval)
    if ratio.within_noise:
        return f"no difference from stock beyond the noise ({figure})"
    return f"{'faster' if ratio.speedup > 1 else 'slower'} than stock ({figure})"


def _device_verdict(result: Figures) -> Iterator[str]:
    if (ratio := result.on_device) and _device_waits(result):
        advice = ' mode="reduce-overhead" launches it so.' * (ratio.clock == "replay")
        yield f"The GPU idles during this call. Timed {_CLOCKS[ratio.clock]}: {_verdict(ratio)}.{advice}"


def _device_waits(result: Figures) -> bool:
    return any(side.device_us and side.device_us < (1 - DEVICE_GAP) * side.us for side in _sides(result))


def _rows(result: Figures) -> Iterator[tuple[str, ...]]:
    def row(label: str, field: str, spelled: Callable[[Any], str]) -> Iterator[tuple[str, ...]]:
        if None not in (values := [getattr(side, field) for side in _sides(result)]):
            yield label, *map(spelled, values)

    yield "time", *(f"{_duration(side.us)} ±{side.spread:.0%}" for side in _sides(result))
    if result.on_device and result.on_device.clock == "replay" and _device_waits(result):
        yield from row("as a CUDA graph", "device_us", _duration)
    yield from row("  in matmuls", "matmul_us", _duration)
    yield from row("  in attention", "attention_us", _duration)
    yield from row("  in the rest", "rest_us", _duration)
    yield from row("launches", "launches", str)
    yield from row("peak memory", "peak_bytes", lambda size: f"{size / 2**20:,.2f} MiB")
    yield from row("compile time", "compile_seconds", "{:.1f} s".format)
    yield from row("graphs", "graphs", str)
    for what in result.stock.errors:
        yield _ERRORS[what], *(f"{side.errors[what]:.1e}" for side in _sides(result))


def _sides(result: Figures) -> tuple[Side, Side]:
    return result.stock, result.fusewright


def _duration(microseconds: float) -> str:
    return f"{microseconds:.1f} µs" if microseconds < 1000 else f"{microseconds / 1000:,.2f} ms"


def _wrapped(*paragraphs: str) -> str:
    return "\n".join(textwrap.fill(each, WIDTH, break_on_hyphens=False) for each in paragraphs)
