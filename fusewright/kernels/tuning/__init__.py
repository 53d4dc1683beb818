"""Tuning tables: for each kernel and architecture, a tile for each band of the row count M."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fusewright.kernels.launch import blocks, power_of_two_above, power_of_two_below
from fusewright.kernels.targets import target_of

VERSION = 1
FOLDER_VARIABLE = "FUSEWRIGHT_TUNING_DIR"
KERNELS = ("rope", "norm_rope", "adaln", "residual_adaln", "glu", "residual_gate")
WARP = 32

_MAX_WARPS = 16  # 1024 threads where a warp has 64
_LIMITS = {"num_warps": _MAX_WARPS, "elements_per_thread": 128}
_NOTES = ("version", "measured_on")
_BAND = re.compile(r"M_(LEQ|GEQ)_([0-9]+)")


class TuningTableError(ValueError):
    """A table cannot be used. The message names the file and the key."""


@dataclasses.dataclass(frozen=True)
class Tile:
    """How much work a program takes. It is free of the width, so one table serves every model."""

    num_warps: int = 4
    elements_per_thread: int = 16

    @property
    def elements(self) -> int:
        return self.num_warps * WARP * self.elements_per_thread

    def warps_for(self, elements: int) -> int:
        return min(power_of_two_above(blocks(elements, WARP * self.elements_per_thread)), _MAX_WARPS)

    def fit(self, width: int) -> tuple[int, int]:
        """Rows and warps for a program that holds whole rows.

        Warps wait for each other at each reduction. So a row takes as few as hold it, and past `num_warps` its
        threads take twice their share before more are added.
        """
        warps = self.warps_for(width)
        if warps > self.num_warps:
            warps = max(self.num_warps, self.warps_for(blocks(width, 2)))
        return power_of_two_below(warps * WARP * self.elements_per_thread // width), warps


@dataclasses.dataclass(frozen=True)
class Table:
    at_most: Mapping[int, Tile]
    at_least: Mapping[int, Tile]
    otherwise: Tile | None

    def lookup(self, rows: int) -> Tile | None:
        """`M_LEQ_x` ascending, then `M_GEQ_y` descending, then `any`."""
        if bounds := [bound for bound in self.at_most if rows <= bound]:
            return self.at_most[min(bounds)]
        if bounds := [bound for bound in self.at_least if rows >= bound]:
            return self.at_least[max(bounds)]
        return self.otherwise


FORCED: contextvars.ContextVar[Tile | None] = contextvars.ContextVar("tile", default=None)  # while tuning


def tile(kernel: str, device: torch.device, rows: int) -> Tile:
    """The tile from the user's table, or else the packaged one, or else a cautious default."""
    if forced := FORCED.get():
        return forced
    name = file_name(target_of(device).architecture, kernel)
    found = (tables[name].lookup(rows) for tables in loaded_tables() if name in tables)
    return next(filter(None, found), Tile())


def file_name(architecture: str, kernel: str) -> str:
    return f"{architecture}-{kernel}.json"


def loaded_tables() -> list[dict[str, Table]]:
    """Each folder's tables by file name, the user's first. A folder is read once in a process."""
    folders = filter(None, (os.environ.get(FOLDER_VARIABLE), str(Path(__file__).parent)))
    return [read_folder(folder) for folder in folders]


@functools.cache
def read_folder(folder: str) -> dict[str, Table]:
    path = Path(folder).expanduser()
    if not path.is_dir():
        raise TuningTableError(f"{FOLDER_VARIABLE} names {folder}, which is not a folder")
    return {file.name: read_table(file) for file in sorted(path.glob("[!.]*.json"))}


def read_table(path: Path) -> Table:
    try:
        if path.stem.partition("-")[2] not in KERNELS:
            raise ValueError(f"the name must be <architecture>-<kernel>.json, for a kernel in {', '.join(KERNELS)}")
        # Given bytes, json detects UTF-16 and byte order marks, as editors on Windows write them.
        return _parse_table(json.loads(path.read_bytes(), object_pairs_hook=_without_repeats))
    except (OSError, ValueError) as error:
        raise TuningTableError(f"{path}: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise ValueError(f"the key {repeated[0]!r} appears twice")
    return dict(pairs)


def _parse_table(content: Any) -> Table:
    if not isinstance(content, dict):
        raise ValueError("a table must be a JSON object")
    if content.get("version", VERSION) != VERSION:
        raise ValueError(f"'version' is {content['version']!r}, and this release reads version {VERSION}")
    bands: dict[str, dict[int, Tile]] = {"LEQ": {}, "GEQ": {}}
    for key, entry in content.items():
        if band := _BAND.fullmatch(key):
            bands[band[1]][int(band[2])] = _parse_tile(key, entry)
        elif key not in (*_NOTES, "any"):
            raise ValueError(f"unknown key {key!r}; expected M_LEQ_<rows>, M_GEQ_<rows>, any, {' or '.join(_NOTES)}")
    return Table(bands["LEQ"], bands["GEQ"], _parse_tile("any", content["any"]) if "any" in content else None)


def _parse_tile(band: str, entry: Any) -> Tile:
    if not isinstance(entry, dict):
        raise ValueError(f"{band!r} must be an object with {' and '.join(_LIMITS)}")
    if odd := sorted(entry.keys() ^ _LIMITS.keys()):
        raise ValueError(f"{band!r} must have exactly {' and '.join(_LIMITS)}; check {', '.join(map(repr, odd))}")
    for key, value in entry.items():
        if type(value) is not int or not 0 < value <= _LIMITS[key] or value & (value - 1):
            raise ValueError(f"{key!r} in {band!r} must be a power of two up to {_LIMITS[key]}, not {value!r}")
    return Tile(**entry)
