"""The report for a terminal."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence

from torch.fx import Graph

from fusewright.report.findings import Findings
from fusewright.report.records import GraphBreak, Site, is_mismatch
from fusewright.report.rows import Row, counted, fold, phrases, printable, saving, with_kernels

_MAX_LISTED = 4


def document(report: Findings) -> str:
    summary = f"{title(report)}: {totals(report.sites)} in {counted(len(report.graphs), 'graph')}"
    notes = "\n".join(filter(None, [_estimate(report.sites), verdict(report.sites), preview_note(report)]))
    return _paragraphs(summary, *failures(report), site_table(report.sites), _breaks(report.graph_breaks), notes)


def shortfall(report: Findings, wanted: Mapping[str, int]) -> str:
    """Why `require` fails: what is missing, and what is left of those families."""
    lacks = (f"{counted(n, f'{family} site')}, and found {report.counts[family]}" for family, n in wanted.items())
    misses = [site for site in report.sites if site.family in wanted and site.outcome == "declined"]
    found = [site for site in report.sites if site.family in wanted and site.outcome != "declined"]
    return _paragraphs(
        "\n".join(f"{title(report)}: required {lack}" for lack in lacks),
        *failures(report),
        f"Near misses:\n{site_table(misses)}" if misses else "There is no near miss.",
        f"Found:\n{site_table(found)}" if found else "",
        _breaks(report.graph_breaks),
    )


def title(report: Findings) -> str:
    return f"fusewright preview for {report.target}" if report.target else "fusewright"


def preview_note(report: Findings) -> str:
    return f"This is a preview: it was traced as for {report.target}, and no kernel ran." if report.target else ""


def totals(sites: Sequence[Site]) -> str:
    outcomes = collections.Counter(site.outcome for site in sites)
    return ", ".join(f"{outcomes[outcome]} {outcome}" for outcome in ("fused", "kept", "declined"))


def failures(report: Findings) -> list[str]:
    return [
        f"A pass failed, so the sites of {counted(graphs, 'graph')} are neither fused nor listed: {printable(cause)}"
        for cause, graphs in collections.Counter(report.failures).items()
    ]


def site_table(sites: Sequence[Site]) -> str:
    if not (rows := fold(sites)):
        return ""
    cells = [(f"{len(r.sites)}×", r.first.family, r.first.outcome, r.first.source, r.how_or_why) for r in rows]
    header, *lines = _aligned([("", "family", "outcome", "source", "how or why"), *cells])
    indent = " " * (header.index("family") + 2)
    table = [header]
    for row, line in zip(rows, lines, strict=True):
        details = printable("; ".join(_details(row)))
        table += [line, indent + details] if details else [line]
    return "\n".join(table)


def verdict(sites: Sequence[Site]) -> str:
    """What `verify=True` found, if anything was verified."""
    errors = [site.error for site in sites if site.error is not None]
    if not errors:
        return ""
    wrong, unchecked = sum(map(is_mismatch, sites)), sum(site.outcome == "fused" for site in sites) - len(errors)
    found = f"{counted(wrong, 'differs', 'differ')} by more than rounding" if wrong else "none differs beyond rounding"
    rest = f" {counted(unchecked, 'fused site')} did not run, or cannot be verified." if unchecked else ""
    return f"Verified {counted(len(errors), 'site')}: {found}. The largest error is {max(errors):.1e}.{rest}"


def listing(graph: Graph) -> str:
    """A graph as Python, with each value's type and source."""
    code = graph.python_code("self", verbose=True, include_stride=True, include_device=True).src
    return "\n".join(map(printable, code.strip().split("\n"))) + "\n"


def _details(row: Row) -> Iterator[str]:
    if (worst := row.worst) and is_mismatch(worst):
        yield f"MISMATCH: error {worst.error:.1e}, where rounding explains {worst.tolerance:.1e}"
    if row.modules:
        yield f"in {_some(row.modules)}"
    if row.graphs:
        yield row.graphs
    if row.results:
        yield _some(row.results)
    if (saved := saving(row.sites)) is not None:
        yield f"estimate{'' if row.has_kernel else ' for a kernel'}: {', '.join(phrases(saved))}"
    if worst and not is_mismatch(worst):
        yield f"error {worst.error:.1e}"


def _estimate(sites: Sequence[Site]) -> str:
    saved = saving(with_kernels(sites))
    return "" if saved is None else f"Estimate for all kernels, against Inductor's code: {', '.join(phrases(saved))}."


def _breaks(breaks: Sequence[GraphBreak]) -> str:
    heading = f"{counted(len(breaks), 'graph break')}. A chain that a break cuts is not found."
    return "\n".join([heading, *_aligned([("", *each) for each in breaks])]) if breaks else ""


def _some(items: Sequence[str]) -> str:
    more = len(items) - _MAX_LISTED
    return ", ".join(items[:_MAX_LISTED]) + (f" and {more} more" if more > 0 else "")


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))
