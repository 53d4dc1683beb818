"""The report for programs. docs/report.md describes the format."""

from __future__ import annotations

import json
import math
from typing import Any

import torch

from fusewright.report.findings import Findings
from fusewright.report.records import Site, is_mismatch

VERSION = 1  # rises when a key is removed or changes its meaning, but not for a new key


def document(report: Findings) -> str:
    content = {
        "format_version": VERSION,
        "torch": torch.__version__,
        "target": report.target,
        "graphs": len(report.graphs),
        "counts": report.counts,
        "sites": list(map(_site, report.sites)),
        "graph_breaks": [each._asdict() for each in report.graph_breaks],
        "failures": report.failures,
    }
    return json.dumps(content, indent=2, allow_nan=False) + "\n"


def _site(site: Site) -> dict[str, Any]:
    plain = ("family", "outcome", "reason", "op", "provider", "module", "source", "code", "graph")
    saving = {"bytes": site.bytes_saved, "launches": site.launches_saved}
    return {name: getattr(site, name) for name in plain} | {
        "result": site.result and site.result._asdict(),
        "operands": [{"name": name, **tensor._asdict()} for name, tensor in site.operands],
        "estimated_saving": None if site.bytes_saved is None else saving,
        "verification": _verification(site),
    }


def _verification(site: Site) -> dict[str, Any] | None:
    if site.error is None:
        return None
    error = site.error if math.isfinite(site.error) else None
    return {"passed": not is_mismatch(site), "error": error, "tolerance": site.tolerance}
