from __future__ import annotations

import collections
import dataclasses
from typing import Any, Literal

from torch.fx import GraphModule

from fusewright.report.text import table


@dataclasses.dataclass(frozen=True)
class Site:
    """One chain in the model.

    It was `"fused"`; or `"kept"`, which is recognised but left to Inductor; or `"declined"`, a near miss. The last
    two have a `reason`. For a kept site, `op` and `provider` are what was considered.
    """

    family: str
    outcome: Literal["fused", "kept", "declined"]
    source: str
    reason: str | None = None
    op: str | None = None
    provider: str | None = None


@dataclasses.dataclass(frozen=True)
class GraphPair:
    before: GraphModule
    after: GraphModule


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    output: Any
    sites: tuple[Site, ...]
    graphs: tuple[GraphPair, ...]

    @property
    def counts(self) -> collections.Counter[str]:
        """The recognised sites of each family, fused or kept."""
        return collections.Counter(site.family for site in self.sites if site.outcome != "declined")

    def __repr__(self) -> str:
        outcomes = collections.Counter(site.outcome for site in self.sites)
        totals = ", ".join(f"{outcomes[outcome]} {outcome}" for outcome in ("fused", "kept", "declined"))
        summary = f"fusewright: {totals} in {len(self.graphs)} graph{'s' * (len(self.graphs) != 1)}"
        rows = [
            (f"{n}×", site.family, site.outcome, site.source, site.reason or f"{site.op} on {site.provider}")
            for site, n in collections.Counter(self.sites).items()
        ]
        return "\n\n".join([summary, table(("", "family", "outcome", "source", "how or why"), rows)][: 1 + bool(rows)])
