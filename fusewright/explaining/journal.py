"""Follows one graph through the pipeline, for the details that only a report needs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch.fx import Graph, Node

from fusewright.driver.observer import Observer
from fusewright.explaining import verify
from fusewright.explaining.edit import Before, Edit
from fusewright.explaining.sketch import sketches, tensor_type
from fusewright.passes.collectives.collective import Collective
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import Value, example, is_tensor
from fusewright.passes.rewriting.fusion import Fusion
from fusewright.passes.sites.family import Phase
from fusewright.passes.sites.match import Match
from fusewright.policy import estimated
from fusewright.policy.choice import Choice
from fusewright.report import Rewrite, Site, TensorType
from fusewright.report.records import GraphKind
from fusewright.report.sources import code_of


class Journal(Observer):
    def __init__(self, graph: Graph, module_of: Callable[[Node], str]) -> None:
        self._graph, self._module_of = graph, module_of
        self._details: dict[Node, dict[str, Any]] = {}
        self._edits: list[Edit] = []
        self._sites: dict[Node, Site] = {}
        self._drawn: list[tuple[Sequence[Node], Rewrite]] = []
        self._checks: dict[Node, verify.Check] = {}
        self.failure: str | None = None
        self.kind: GraphKind = "inference"

    def began(self, phase: Phase) -> None:
        self.kind = _kind_of(self._graph, phase)

    def replacing_collectives(self, facts: GraphFacts) -> None:
        self._before = Before(facts)

    def replaced_collective(self, site: Collective, old: Sequence[Node]) -> None:
        new, node = [], site.root.prev
        while node not in self._before.calls:  # its op takes its exact place
            new.append(node)
            node = node.prev
        self._edits.append(Edit([site.root], self._before, sorted(old), new[::-1]))

    def rewiring(self, facts: GraphFacts) -> None:
        self._before = Before(facts)

    def rewired(self, root: Node, old: Sequence[Node], new: Sequence[Node]) -> None:
        self._edits.append(Edit([root], self._before, sorted(old, key=self._before.facts.position.__getitem__), new))

    def chose(self, facts: GraphFacts, alone: Mapping[Match, Fusion], choice: Choice) -> None:
        self._chosen = chosen = [verdict.fusion for verdict in choice.taken]
        if chosen:
            self._before = Before(facts)
        for match, fusion in alone.items():
            self._details[match.root] = _tensors(match.root, fusion)
        for fusion in chosen:
            if saving := estimated.saving(fusion.example_call, choice.around(fusion)):
                moved, launches = (total / len(fusion.matches) for total in saving)
                for match in fusion.matches:
                    self._details.setdefault(match.root, {}).update(bytes_saved=round(moved), launches_saved=launches)

    def replaced(self, by: Mapping[Value, Node]) -> None:
        self._before.note(by)
        for fusion in (fusion for fusion in self._chosen if fusion.call in by):
            if used := [root for root in fusion.region.roots if not by[root]._erased]:
                roots = [match.root for match in fusion.matches]
                self._edits.append(Edit(roots, self._before, used, [by[root] for root in used], fusion))

    def failed(self, cause: str) -> None:
        self.failure = cause

    def close(self, sites: Mapping[Node, Site]) -> None:
        """Takes the pipeline's result, which is empty if a pass failed."""
        for root, site in sites.items():
            details = {"result": tensor_type(example(root)), "graph": self.kind, **self._details.get(root, {})}
            self._sites[root] = dataclasses.replace(site, module=self._module_of(root), code=code_of(root), **details)
        by_first_site = {edit.roots[0]: edit for edit in self._edits}
        self._edits = [by_first_site[root] for root in sites if root in by_first_site]
        self._drawn = [(edit.roots, Rewrite((), *sketches(edit))) for edit in self._edits]

    def add_checks(self) -> None:
        """Collectives get none: running one twice would hang unless every rank did."""
        checks = verify.add_checks(self._graph, [edit for edit in self._edits if edit.fusion])
        self._checks = {root: check for edit, check in checks.items() for root in edit.roots}

    def sites(self) -> list[Site]:
        return list(map(self._site, self._sites))

    def rewrites(self) -> list[Rewrite]:
        return [drawn._replace(sites=tuple(map(self._site, roots))) for roots, drawn in self._drawn]

    def _site(self, root: Node) -> Site:
        """With the error seen so far."""
        site, check = self._sites[root], self._checks.get(root)
        return dataclasses.replace(site, error=check.error, tolerance=check.tolerance) if check else site


def _kind_of(graph: Graph, phase: Phase) -> GraphKind:
    """By AOTAutograd's names for the inputs."""
    names = {node.name.partition("_")[0] for node in graph.find_nodes(op="placeholder")}
    if "tangents" not in names:
        return "forward" if "primals" in names else "inference"
    return "joint" if phase is Phase.JOINT else "backward"


def _tensors(root: Node, alone: Fusion) -> dict[str, Any]:
    stored = dict(zip(alone.region.roots, alone.region.dtypes, strict=True)).get(root)
    return {"result": tensor_type(example(root), stored), "operands": tuple(_operands(alone))}


def _operands(fusion: Fusion) -> Iterable[tuple[str, TensorType | None]]:
    for name, value in fusion.operands():
        for item in filter(is_tensor, value if isinstance(value, list) else [value]):
            yield name, tensor_type(example(item))
