"""Chooses among fusions that overlap. Gains of neighbours do not add, so it takes the best and judges them again."""

from __future__ import annotations

import collections
import contextlib
import heapq
import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from fusewright.common import failures
from fusewright.common.errors import UnsupportedError
from fusewright.ops.definition import registry
from fusewright.ops.definition.definition import Call
from fusewright.ops.definition.provider import Provider
from fusewright.passes.graph.values import layout
from fusewright.passes.rewriting.fusion import Fusion
from fusewright.passes.rewriting.neighbours import Neighbours, Surroundings
from fusewright.passes.sites.match import Match
from fusewright.policy.interface import Gain, Policy, Refusal

_CROWDED_OUT = Refusal("another fusion has moved one of its results")


class Verdict(NamedTuple):
    fusion: Fusion
    provider: Provider | None
    outcome: Gain | Refusal


class Choice:
    def __init__(self, offers: Sequence[Fusion], neighbours: Neighbours, policy: Policy, forced: str | None) -> None:
        self._neighbours, self._policy, self._forced = neighbours, policy, forced
        self._answers: dict[Hashable, tuple[Provider | None, Gain | Refusal]] = {}
        self._covered: set[Node] = set()
        self._in_memory: set[Node] = set()
        self._moved: set[Node] = set()
        self._early: set[Node] = set()
        self._verdicts = {fusion: self._judged(fusion) for fusion in offers}
        self._of_match = collections.defaultdict[Match, list[Fusion]](list)
        for fusion in offers:
            for match in fusion.matches:
                self._of_match[match].append(fusion)
        self._taken: list[Verdict] = []
        self._exchanged: dict[Fusion, Verdict] = {}
        self._take_the_best_first()

    def verdicts(self) -> dict[Match, Verdict]:
        """A site that was not taken has the refusal of the widest op with a name."""
        taken = {match: verdict for verdict in self.taken for match in verdict.fusion.matches}
        return {match: taken.get(match) or self._refusal(offers) for match, offers in self._of_match.items()}

    def around(self, fusion: Fusion) -> Surroundings:
        return self._neighbours.around(fusion, self._in_memory)

    def exchange(self, others: Mapping[Fusion, Fusion]) -> None:
        """Takes fusions that gain as much in place of some that were taken, if their providers can run them all."""
        verdicts = {old: self._verdicts[old]._replace(fusion=new) for old, new in others.items()}
        with contextlib.suppress(UnsupportedError):
            for fusion, provider, _ in verdicts.values():
                assert provider
                provider.prepare(fusion.example_call)
            self._exchanged |= verdicts

    @property
    def taken(self) -> list[Verdict]:
        return [self._exchanged.get(verdict.fusion, verdict) for verdict in self._taken]

    def _take_the_best_first(self) -> None:
        queue: list[tuple[Any, int, Verdict]] = []
        serial, readers = itertools.count(), collections.defaultdict[Node, list[Fusion]](list)

        def enqueue(verdict: Verdict) -> None:
            if isinstance(verdict.outcome, Gain) and not self._is_outranked(verdict):
                rank = [-value for value in (verdict.outcome.microseconds, *_width(verdict.fusion))]
                heapq.heappush(queue, (rank, next(serial), verdict))

        for verdict in self._verdicts.values():
            enqueue(verdict)
        for fusion in self._verdicts if queue else ():
            for node in self._neighbours.reads(fusion):
                readers[node].append(fusion)

        def note_in_memory(nodes: Iterable[Node]) -> None:
            new = sorted(set(nodes) - self._in_memory)
            self._in_memory.update(new)
            for fusion in filter(self._is_free, dict.fromkeys(own for node in new for own in readers[node])):
                self._verdicts[fusion] = self._judged(fusion)
                enqueue(self._verdicts[fusion])

        operands: list[Node] = []
        while queue:
            *_, best = heapq.heappop(queue)
            if best is self._verdicts[best.fusion] and self._is_free(best.fusion):
                self._take(best)
                note_in_memory(best.fusion.covers)
                operands += self._neighbours.reads(best.fusion)
            if not queue:  # no sooner, or a norm would be taken alone where it could have had its gate
                note_in_memory(operands)
                operands = []

    def _is_free(self, fusion: Fusion) -> bool:
        """Two ops that each move the other's result after themselves could form a cycle."""
        is_crossed = not self._early.isdisjoint(fusion.delayed) or not self._moved.isdisjoint(_early_roots(fusion))
        return self._covered.isdisjoint(fusion.covers) and not is_crossed

    def _take(self, verdict: Verdict) -> None:
        self._taken.append(verdict)
        self._covered |= verdict.fusion.covers
        self._moved.update(verdict.fusion.delayed)
        self._early.update(_early_roots(verdict.fusion))

    def _is_outranked(self, verdict: Verdict) -> bool:
        """A chain with no name must not take a site from another package's provider, or from a kernel."""
        if verdict.fusion.op.is_named or verdict.provider is None:
            return False
        rivals = (self._verdicts[own] for match in verdict.fusion.matches for own in self._of_match[match])
        providers = (rival.provider for rival in rivals if rival.provider and isinstance(rival.outcome, Gain))
        return any(own.is_foreign or own.has_kernels > verdict.provider.has_kernels for own in providers)

    def _refusal(self, offers: Sequence[Fusion]) -> Verdict:
        refused = [own for own in offers if isinstance(self._verdicts[own].outcome, Refusal)]
        widest = max(refused, key=lambda own: (own.op.is_named, *_width(own)), default=None)
        return self._verdicts[widest] if widest else Verdict(offers[0], None, _CROWDED_OUT)

    def _judged(self, fusion: Fusion) -> Verdict:
        """Layers repeat, so the providers are asked once about each kind of call."""
        try:
            around = self._policy.looks_at(lambda: self.around(fusion))
            if (kind := (fusion.op, layout(fusion.call.args), around)) not in self._answers:
                self._answers[kind] = self._ask_providers(fusion.example_call, around)
        except Exception as error:
            return Verdict(fusion, None, Refusal(failures.site_excused(error)))
        return Verdict(fusion, *self._answers[kind])

    def _ask_providers(self, call: Call, around: Surroundings | None) -> tuple[Provider | None, Gain | Refusal]:
        """The first provider that gains, or else the first refusal and whom it concerns."""
        refused: list[tuple[Provider | None, Refusal]] = []
        for provider in registry.candidates(call, self._forced):
            try:
                provider.prepare(call)
            except UnsupportedError as error:
                refused.append((None, Refusal(str(error))))
                continue
            outcome = self._policy.judge(call, provider, around)
            if isinstance(outcome, Gain):
                return provider, outcome
            if provider.name != "reference" or self._forced:
                refused.append((provider, outcome))
        return refused[0] if refused else (None, Refusal(f"no kernel runs on {call.device.type}"))


def _width(fusion: Fusion) -> tuple[int, ...]:
    placed = sum(output.into is not None for output in fusion.chain.outputs)
    return len(fusion.matches), len(fusion.region.inside), placed, fusion.op.is_named, len(fusion.chain.stages)


def _early_roots(fusion: Fusion) -> Sequence[Node]:
    return fusion.region.roots if len(fusion.region.roots) > 1 else ()
