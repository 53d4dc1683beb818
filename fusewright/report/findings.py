from __future__ import annotations

import collections
import dataclasses
from typing import Any

from torch.fx import GraphModule

from fusewright.report.records import GraphBreak, GraphKind, Rewrite, Site, is_mismatch


@dataclasses.dataclass(frozen=True)
class GraphPair:
    before: GraphModule
    after: GraphModule
    kind: GraphKind = "inference"


@dataclasses.dataclass(frozen=True, repr=False)
class Findings:
    """A report's content, which each of its forms is written from."""

    output: Any
    sites: tuple[Site, ...]
    graphs: tuple[GraphPair, ...]
    graph_breaks: tuple[GraphBreak, ...] = dataclasses.field(default=(), compare=False)
    _rewrites: tuple[Rewrite, ...] = dataclasses.field(default=(), compare=False)
    failures: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    target: str | None = None  # of a preview

    @property
    def counts(self) -> collections.Counter[str]:
        """The recognised sites of each family, fused or kept."""
        return collections.Counter(site.family for site in self.sites if site.outcome != "declined")

    @property
    def mismatches(self) -> tuple[Site, ...]:
        """The sites whose error under `verify=True` is more than rounding explains."""
        return tuple(filter(is_mismatch, self.sites))
