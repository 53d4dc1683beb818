"""The times of past trials, on disk. Each is one file that appears whole, so processes can share the folder."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
import re
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import filelock

VERSION = 1
FOLDER_VARIABLE = "FUSEWRIGHT_MEASUREMENTS_DIR"
_LONGEST_WAIT_S = 300  # for another process's trial


class Times(NamedTuple):
    """In microseconds."""

    stock: float
    ours: float


def root() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get(FOLDER_VARIABLE) or cache / "fusewright" / "measurements").expanduser()


class Store:
    """The entries of one card. `software` is whatever else a time depends on."""

    def __init__(self, card: str, software: str) -> None:
        self._about = f"{card}\n{software}"
        self._folder = root() / f"{re.sub(r'[^a-z0-9]+', '-', card.lower())}-{_digest(self._about)[:16]}"

    def times(self, trial: str, measure: Callable[[], Times]) -> Times:
        """Processes measure one at a time, so that they neither disturb nor repeat each other. Raises `OSError`."""
        key = _digest(f"{self._about}\n{trial}")
        if found := self._read(key):
            return found
        self._folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self._folder / "measuring.lock", timeout=_LONGEST_WAIT_S):
            return self._read(key) or self._write(key, measure())

    def fingerprint(self) -> str:
        """An empty store's equals no other, so that deleting the folder has everything measured again."""
        entries = [(file.stem, self._read(file.stem)) for file in sorted(self._folder.glob("*.json"))]
        return _digest(repr(entries)) if entries else uuid.uuid4().hex

    def _read(self, key: str) -> Times | None:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            entry = json.loads((self._folder / f"{key}.json").read_bytes())
            times = Times(float(entry["stock_us"]), float(entry["fusewright_us"]))
            if (entry["version"], entry["key"]) == (VERSION, key) and all(0 < own < math.inf for own in times):
                return times
        return None

    def _write(self, key: str, times: Times) -> Times:
        unfinished = self._folder / f"{key}.unfinished"
        entry = {"version": VERSION, "key": key, "stock_us": times.stock, "fusewright_us": times.ours}
        unfinished.write_text(json.dumps(entry), encoding="utf-8")
        unfinished.replace(unfinished.with_suffix(".json"))
        return times


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
