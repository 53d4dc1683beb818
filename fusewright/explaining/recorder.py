"""Gathers a report over all the graphs of a run."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch.fx import Graph, GraphModule, Node
from torch.nn import Module

from fusewright.common import private_torch
from fusewright.driver.fusion_pass import FusionPass
from fusewright.driver.observer import Observer
from fusewright.explaining.journal import Journal
from fusewright.passes.attention.flex import INLINED
from fusewright.report import GraphBreak, GraphPair, Report, Site
from fusewright.report.sources import ModuleNames, source_in

_EXPLANATION = re.compile(r"^\s*Explanation: (.+)", re.MULTILINE)


class Recorder:
    def __init__(self, model: Any = None, *, verify: bool = False, target: str | None = None) -> None:
        self._names = ModuleNames(model)
        self._verify, self._target = verify, target
        self._journals: list[Journal] = []
        self._graphs: list[GraphPair] = []
        self._breaks: dict[GraphBreak, None] = {}
        self.latest: Graph | None = None

    @contextlib.contextmanager
    def watching(self, passes: FusionPass | type[FusionPass]) -> Iterator[None]:
        """Records what one pass does in this scope, or all passes, and where Dynamo breaks a graph."""
        log = private_torch.Tracer.log_graph_break

        def note_and_log(tracer: Any, code_options: Any, reason: str, exc: Exception) -> None:
            self._breaks[_graph_break(exc)] = None
            log(tracer, code_options, reason, exc)

        with (
            mock.patch.object(passes, "_recorder", self),
            mock.patch.object(private_torch.Tracer, "log_graph_break", note_and_log),
        ):
            yield

    def record(self, graph: Graph, rewrite: Callable[[Graph, Observer], dict[Node, Site]]) -> dict[Node, Site]:
        if INLINED in next(iter(graph.nodes)).meta:  # a part of a site that is reported already
            return {}
        before, journal = _snapshot(graph), Journal(graph, self._names.in_this_frame())
        sites = rewrite(graph, journal)
        journal.close(sites)
        self._journals.append(journal)
        self._graphs.append(GraphPair(before, _snapshot(graph), journal.kind))
        self.latest = graph
        if self._verify:
            journal.add_checks()
        return sites

    def report(self, output: Any = None) -> Report:
        sites = tuple(site for journal in self._journals for site in journal.sites())
        rewrites = tuple(rewrite for journal in self._journals for rewrite in journal.rewrites())
        failures = tuple(journal.failure for journal in self._journals if journal.failure)
        return Report(output, sites, tuple(self._graphs), tuple(self._breaks), rewrites, failures, self._target)


def _snapshot(graph: Graph) -> GraphModule:
    copy = Graph()
    copy.output(copy.graph_copy(graph, {}))
    return private_torch.LazyGraphModule(graph.owning_module or Module(), copy)  # which writes its code only if asked


def _graph_break(error: Exception) -> GraphBreak:
    """Dynamo's message is a title, an explanation and hints."""
    message = str(error)
    cause = [message.strip().partition("\n")[0], *_EXPLANATION.findall(message)[:1]]
    stack = getattr(error, "real_stack", None) or private_torch.TracingContext.extract_stack()
    return GraphBreak(source_in(stack), ": ".join(part.strip() for part in cause))
