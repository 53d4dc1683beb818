"""The report as a page. It has no script and loads nothing, and its style applies only inside it."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence

from fusewright.report import text
from fusewright.report.drawing import draw
from fusewright.report.findings import Findings
from fusewright.report.markup import Content, Markup, joined, tag
from fusewright.report.records import GraphBreak, Rewrite, Site, Step, is_mismatch
from fusewright.report.rows import Row, counted, fold, folded_paths, phrases, saving, with_kernels
from fusewright.report.style import PAGE_STYLE, STYLE

_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><title>fusewright report</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
"""
_OUTCOMES = {"fused": "fused", "kept": "kept for Inductor", "declined": "declined near misses"}
_MAX_OPEN = 8
_HALF = 640  # the two sides share the page equally, unless a drawing is wider than this


def document(report: Findings) -> str:
    body = tag("body", _report(report, Markup(STYLE + PAGE_STYLE)))
    return f"{_HEAD}</head>{body}</html>\n"


def fragment(report: Findings) -> str:
    """For a notebook, where the drawings start closed."""
    return str(_report(report, Markup(STYLE), opened=0))


def _report(report: Findings, style: Markup, opened: int = _MAX_OPEN) -> Markup:
    verdict = text.verdict(report.sites)
    return tag(
        "div.fusewright",
        tag("style", style),
        tag("h1", text.title(report) if report.target else "fusewright report"),
        tag("p.verdict", text.preview_note(report)) if report.target else None,
        tag("div.tiles", _tiles(report)),
        tag("p.verdict.wrong" if report.mismatches else "p.verdict", verdict) if verdict else None,
        [tag("p.verdict.wrong", failure) for failure in text.failures(report)],
        _sites(fold(report.sites)),
        _breaks(report.graph_breaks) if report.graph_breaks else None,
        _rewrites(report._rewrites, opened) if report._rewrites else None,
    )


def _tiles(report: Findings) -> Iterator[Markup]:
    def tile(kind: str, figure: object, label: str) -> Markup:
        return tag(f"div.tile.{kind}", tag("b", str(figure)), label)

    outcomes: collections.Counter[str] = collections.Counter(site.outcome for site in report.sites)
    for outcome, label in _OUTCOMES.items():
        yield tile(outcome if outcomes[outcome] else "none", outcomes[outcome], label)
    graphs = counted(len(report.graphs), "graph").partition(" ")[2]
    yield tile("plain", len(report.graphs), f"{graphs}, {counted(len(report.graph_breaks), 'break')}")
    for figure, label in saving(with_kernels(report.sites)) or ():
        yield tile("plain", figure, f"{label} (estimate)")


def _sites(rows: Sequence[Row]) -> Content:
    if not rows:
        return tag("p", "The passes found no site, and no near miss.")
    estimated, verified = any(saving(row.sites) is not None for row in rows), any(row.worst for row in rows)
    titles = ["", "Site", "How or why", "Where"]
    titles += ["Estimate"] * estimated + ["Error"] * verified
    note = "Estimates come from a cost model: a kernel against Inductor's code, over all of a row's sites."
    return [
        tag("h2", "Sites"),
        _table(titles, [tag("tr", _cells(row, estimated, verified)) for row in rows]),
        tag("p.note", note) if estimated else None,
    ]


def _cells(row: Row, estimated: bool, verified: bool) -> Iterator[Markup]:
    site = row.first
    yield tag("td.count", f"{len(row.sites)}×")
    yield tag("td", tag("div", tag("b", site.family)), _badge(site))
    operands = (tag("div.note", f"{name} {tensor}") for name, tensor in site.operands)
    results = [tag("div", result) for result in row.results]
    tensors = tag("details", tag("summary", results), operands) if site.operands else results
    yield tag("td.why", row.how_or_why, tag("div.tensors", tensors))
    places = [*row.modules, *filter(None, [row.graphs])]
    yield tag("td.where", (tag("div", place) for place in places), _line(site.source, site.code))
    if estimated:
        saved = saving(row.sites)
        lines = [] if saved is None else phrases(saved) + ["with a kernel"] * (not row.has_kernel)
        yield tag("td.figure" if row.has_kernel else "td.figure.note", (tag("div", line) for line in lines))
    if verified:
        worst = row.worst
        error = worst and [f"{worst.error:.1e}", tag("div.note", f"limit {worst.tolerance:.1e}")]
        yield tag("td.figure", error or None)


def _line(source: str, code: str) -> Markup:
    return tag("div.note", tag("b", source), " ", code)


def _badge(site: Site) -> Markup:
    outcome = "mismatch" if is_mismatch(site) else site.outcome
    return tag(f"span.badge.{outcome}", outcome)


def _breaks(breaks: Sequence[GraphBreak]) -> Content:
    rows = [tag("tr", tag("td.source", each.source), tag("td", each.reason)) for each in breaks]
    note = tag("p.note", "A chain that a break cuts is not found.")
    return [tag("h2", "Graph breaks"), _table(["Where", "Cause"], rows), note]


def _table(titles: Sequence[str], rows: Sequence[Markup]) -> Markup:
    head = tag("thead", tag("tr", (tag("th", title) for title in titles)))
    return tag("div.scrolls", tag("table", head, tag("tbody", rows)))


def _rewrites(rewrites: Sequence[Rewrite], opened: int) -> Content:
    """Draws once each rewrite that layers repeat."""
    alike: dict[tuple[Rewrite, bool], list[Rewrite]] = {}
    for rewrite in sorted(rewrites, key=lambda each: not is_mismatch(each.sites[0])):
        alike.setdefault((rewrite, is_mismatch(rewrite.sites[0])), []).append(rewrite)
    kinds = {"input": "input", "compute": "computes", "view": "view, at no cost", "fused": "fused op"}
    return [
        tag("h2", "Rewrites"),
        tag("p.legend", (tag(f"span.{kind}", label) for kind, label in kinds.items())),
        (_rewrite(repeats, is_open=place < opened) for place, repeats in enumerate(alike.values())),
    ]


def _rewrite(repeats: Sequence[Rewrite], is_open: bool) -> Markup:
    sites, before, after = repeats[0]
    modules = folded_paths(site.module for each in repeats for site in each.sites if site.module)
    summary = [
        tag("span.count", f"{len(repeats)}×"),
        tag("b", f"{sites[0].op} on {sites[0].provider}"),
        _badge(sites[0]) if is_mismatch(sites[0]) else None,
        tag("span.where.note", ", ".join(modules)),
    ]
    lines = (_line(source, code) for source, code in dict.fromkeys((site.source, site.code) for site in sites))
    options = (tag("p.where.note", step.constants) for step in after if step.kind == "fused" and step.constants)
    return tag(
        "details.rewrite",
        tag("summary", summary),
        tag("div.lines", lines),
        tag("div.sides", _side("Before", before), _side("After", after, joined(options))),
        open="" if is_open else None,
    )


def _side(title: str, steps: Sequence[Step], below: Content = None) -> Markup:
    computing = counted(sum(step.kind in ("compute", "fused") for step in steps), "op")
    caption, (picture, width) = tag("figcaption", tag("b", title), f" {computing}"), draw(steps)
    return tag("figure", caption, tag("div.scrolls", picture), below, style=f"flex-grow:{max(width, _HALF)}")
