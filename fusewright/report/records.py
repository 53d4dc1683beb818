"""The plain data in a report."""

from __future__ import annotations

import dataclasses
from typing import Literal, NamedTuple

# A training step has a joint graph, which is then split into a forward and a backward one.
GraphKind = Literal["inference", "joint", "forward", "backward"]

_SHORT = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}


class TensorType(NamedTuple):
    dtype: str
    shape: tuple[int | str, ...]  # a dynamic size is its expression

    def __str__(self) -> str:
        kind = next((kind for kind in _SHORT if self.dtype.startswith(kind)), "")
        return f"{_SHORT.get(kind, '')}{self.dtype.removeprefix(kind)}[{', '.join(map(str, self.shape))}]"


@dataclasses.dataclass(frozen=True)
class Site:
    """One chain in the model.

    It was `"fused"`; or `"kept"`, which is recognised but left to Inductor; or `"declined"`, a near miss. The last
    two have a `reason`. For a kept site, `op` and `provider` are what was considered.

    The fields from `module` on take no part in equality, so the same site in every layer is equal.
    """

    family: str
    outcome: Literal["fused", "kept", "declined"]
    source: str
    reason: str | None = None
    op: str | None = None
    provider: str | None = None

    module: str = dataclasses.field(default="", compare=False, repr=False)
    code: str = dataclasses.field(default="", compare=False, repr=False)
    result: TensorType | None = dataclasses.field(default=None, compare=False, repr=False)
    operands: tuple[tuple[str, TensorType], ...] = dataclasses.field(default=(), compare=False, repr=False)
    bytes_saved: int | None = dataclasses.field(default=None, compare=False, repr=False)
    launches_saved: float | None = dataclasses.field(default=None, compare=False, repr=False)
    error: float | None = dataclasses.field(default=None, compare=False, repr=False)
    tolerance: float | None = dataclasses.field(default=None, compare=False, repr=False)
    graph: GraphKind = dataclasses.field(default="inference", compare=False, repr=False)


def is_mismatch(site: Site) -> bool:
    return site.error is not None and site.tolerance is not None and site.error > site.tolerance


class GraphBreak(NamedTuple):
    source: str
    reason: str


class Step(NamedTuple):
    """A node, as it is drawn."""

    kind: str  # input, view, compute or fused
    name: str
    constants: str
    result: TensorType | None
    inputs: tuple[int, ...]  # earlier steps


class Rewrite(NamedTuple):
    """One op, and the chains of its sites that it replaced."""

    sites: tuple[Site, ...]
    before: tuple[Step, ...]
    after: tuple[Step, ...]
