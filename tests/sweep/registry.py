"""The sweep's own registry, so that tests parametrised over the zoo do not grow with it."""

import dataclasses
from collections.abc import Callable
from typing import Any

from tests.zoo import Entry, Sites


@dataclasses.dataclass(frozen=True)
class SweepEntry(Entry):
    miss: str = ""  # why sites go unfound, where the passes decline nothing and so cannot say
    tolerance: float = 0.0  # where stock torch.compile is itself further from eager than the dtype's bound


SWEEP: dict[str, SweepEntry] = {}


def register(library: str, name: str, sites: Sites, note: str, **facts: Any) -> Callable:
    def add(build: Callable) -> Callable:
        SWEEP[name] = SweepEntry(name, library, build, sites, note, **facts)
        return build

    return add
