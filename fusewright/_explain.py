"""Compiles and runs a model, and reports what the passes did."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from fusewright import _torch
from fusewright._backend import Backend
from fusewright._pass import FusionPass
from fusewright._settings import Settings
from fusewright.report import GraphPair, Report, Site


class _RecordingPass(FusionPass):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.sites: list[Site] = []
        self.graphs: list[GraphPair] = []

    def uuid(self) -> None:
        return None  # a cache hit would skip the pass, and leave nothing to report

    def _run(self, graph: Graph) -> list[Site]:
        before = _snapshot(graph)
        sites = super()._run(graph)
        self.sites += sites
        self.graphs.append(GraphPair(before, _snapshot(graph)))
        return sites


def _snapshot(graph: Graph) -> GraphModule:
    copy = Graph()
    copy.output(copy.graph_copy(graph, {}))
    return GraphModule(graph.owning_module or torch.nn.Module(), copy)


def explain(model: Callable[..., Any], **settings: Any) -> Callable[..., Report]:
    """Returns a function that compiles `model` with these settings, calls it, and returns the report.

    As `torch._dynamo.explain` does, it resets Dynamo before and after.
    """
    Settings.parse(settings)

    def run(*args: Any, **kwargs: Any) -> Report:
        recorder = _RecordingPass(**settings)
        _torch.dynamo.reset()
        try:
            output = torch.compile(model, backend=Backend(recorder))(*args, **kwargs)
        finally:
            _torch.dynamo.reset()
        return Report(output, tuple(recorder.sites), tuple(recorder.graphs))

    return run
