"""Folds repeated layers, and words a row's figures, for the text and the page alike."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Iterable, Sequence

from fusewright.ops.definition.registry import has_kernels
from fusewright.report.records import Site, is_mismatch

_INDEX = re.compile(r"(?<![^.])([0-9]{1,9})(?![^.])")


@dataclasses.dataclass(frozen=True)
class Row:
    """Equal sites, as one."""

    sites: Sequence[Site]

    @property
    def first(self) -> Site:
        return self.sites[0]

    @property
    def how_or_why(self) -> str:
        return self.first.reason or f"{self.first.op} on {self.first.provider}"

    @property
    def modules(self) -> list[str]:
        return folded_paths(site.module for site in self.sites if site.module)

    @property
    def graphs(self) -> str:
        """Which of a training step's graphs hold the sites."""
        kinds = list(dict.fromkeys(site.graph for site in self.sites))
        return "" if kinds == ["inference"] else f"{' and '.join(kinds)} graph{'s' * (len(kinds) > 1)}"

    @property
    def results(self) -> list[str]:
        return list(dict.fromkeys(str(site.result) for site in self.sites if site.result))

    @property
    def has_kernel(self) -> bool:
        return has_kernels(self.first.provider)

    @property
    def worst(self) -> Site | None:
        verified = [site for site in self.sites if site.error is not None]
        return max(verified, key=lambda site: site.error or 0, default=None)


def fold(sites: Iterable[Site]) -> list[Row]:
    """Mismatches come first, and are never folded with sites that passed."""
    rows: dict[tuple[Site, bool], list[Site]] = {}
    for site in sorted(sites, key=lambda site: not is_mismatch(site)):
        rows.setdefault((site, is_mismatch(site)), []).append(site)
    return list(map(Row, rows.values()))


def folded_paths(paths: Iterable[str]) -> list[str]:
    """`layers.0.mlp`, `layers.1.mlp` and `layers.2.mlp` are `layers.{0-2}.mlp`."""
    split = [tuple(_INDEX.split(path)) for path in dict.fromkeys(paths)]  # indices are at the odd places
    for place in reversed(range(1, max(map(len, split), default=0), 2)):
        alike: dict[tuple[tuple[str, ...], tuple[str, ...]], list[str]] = {}
        for parts in split:
            alike.setdefault((parts[:place], parts[place + 1 :]), []).extend(parts[place : place + 1])
        split = [(*head, _ranges(indices), *tail) for (head, tail), indices in alike.items()]
    return ["".join(parts) for parts in split]


def _ranges(indices: Sequence[str]) -> str:
    if len(indices) < 2:
        return "".join(indices)
    by_run = itertools.groupby(enumerate(sorted(map(int, indices))), lambda pair: pair[1] - pair[0])
    runs = ([index for _, index in run] for _, run in by_run)
    return "{" + ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs) + "}"


def saving(sites: Iterable[Site]) -> list[tuple[str, str]] | None:
    """What these sites change together, as figures and what they count. None if there is no estimate."""
    estimated = [site for site in sites if site.bytes_saved is not None]
    changes = []
    if moved := sum(site.bytes_saved or 0 for site in estimated):
        changes.append((_size(abs(moved)), f"{'less' if moved > 0 else 'more'} traffic"))
    if launches := round(sum(site.launches_saved or 0 for site in estimated)):
        noun = "launch" if abs(launches) == 1 else "launches"
        changes.append((str(abs(launches)), f"{'fewer' if launches > 0 else 'more'} {noun}"))
    return changes if estimated else None


def phrases(changes: Sequence[tuple[str, str]]) -> list[str]:
    return [" ".join(change) for change in changes] or ["no saving"]


def with_kernels(sites: Iterable[Site]) -> list[Site]:
    return [site for site in sites if site.outcome == "fused" and has_kernels(site.provider)]


def _size(count: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.{int(count < 10 * scale)}f} {unit}"
    return f"{count} B"


def counted(count: int, one: str, many: str | None = None) -> str:
    return f"{count} {one if count == 1 else many or one + 's'}"


def printable(text: str) -> str:
    """Spells out the characters that would steer a terminal, start a line or reverse the text's direction."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)
