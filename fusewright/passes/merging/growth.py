"""Says which producers a chain may take in, and takes them in."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch.fx import Node

from fusewright.common.sizes import count
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import Value, dtype, is_tensor, shape, source
from fusewright.passes.merging import activations, placement, pointwise
from fusewright.passes.merging.joins import Edge, Opening, edge_to, joined, openings
from fusewright.passes.norm.residual_gate import plain_sum
from fusewright.passes.sites.match import Draft, Match, Output

ProducerOf: TypeAlias = Callable[[Value], Draft | None]
Precisions: TypeAlias = Callable[[], Collection[torch.dtype]]
IsWanted: TypeAlias = Callable[[Opening, Draft], bool]


class Growth:
    def __init__(
        self, sites: Mapping[Value, Draft], plain: Collection[Match], owned: Collection[Node], facts: GraphFacts
    ) -> None:
        self._sites, self._plain = sites, {match.root: match for match in plain}
        self._owned, self._facts = owned, facts
        self.piece = functools.cache(self._piece)

    def site(self, value: Value) -> Draft | None:
        return self._sites.get(value)

    def plain(self, value: Value) -> Draft | None:
        return self.piece(value) if value in self._plain else None

    def _piece(self, value: Value) -> Draft | None:
        """A site, or what is no site but has a stage of its own: a plain norm, a plain sum or a cat."""
        if value in self._sites or not isinstance(value, Node):
            return self._sites.get(value)
        match = self._plain.get(value) or (None if value in self._owned else plain_sum(value))
        return match.draft(self._facts) if match else None if value in self._owned else placement.cat_at(value)

    def anything(self, precisions: Precisions, known: Mapping[Node, Draft] | None = None) -> ProducerOf:
        """Pieces and pointwise nodes, and before those the chains that are `known`."""

        def producer_of(value: Value) -> Draft | None:
            if not isinstance(value, Node):
                product = pointwise.planned_product(value)
                return Draft([Output(product, [])], shape(value)) if product else self.piece(value)
            if found := (known or {}).get(value):
                return found
            if value in self._owned or not pointwise.is_readable(value):
                return self.piece(value)
            if gelu := activations.gelu_at(value, self._owned, self._facts):
                return gelu
            stage = pointwise.stage_at(value, precisions())
            nodes = frozenset({value, *pointwise.masks_of(value)})
            return Draft([Output(stage, [value])], shape(value), inside=nodes, exact=nodes)

        return producer_of

    def one_step(self, draft: Draft, producer_of: ProducerOf, is_exact: bool = False) -> Draft:
        """Takes in the producer of each activation, but not yet theirs."""
        for start in [edge.start for _, edge in _edges(draft, producer_of)]:
            found = (pair for pair in _edges(draft, producer_of) if pair[1].start is start)  # a join may view the rest
            for opening, edge in itertools.islice(found, 1):
                draft = joined(draft, edge, opening.reader, is_exact) or draft
        return draft

    def with_parameters(self, draft: Draft) -> Draft:
        """Takes in what computes its small operands, such as `1 + weight`, which would cost a launch."""
        return self.with_pointwise_operands(draft, lambda opening, _: not opening.is_activation)

    def with_pointwise_operands(self, draft: Draft, is_wanted: IsWanted | None = None) -> Draft:
        own = {dtype(node) for node in draft.inside if is_tensor(node)}
        return self.all_the_way(draft, self.anything(lambda: own), is_wanted)

    def all_the_way(self, draft: Draft, producer_of: ProducerOf, is_wanted: IsWanted | None = None) -> Draft:
        """The latest producer goes first, so that all the readers of an earlier one are inside by its turn."""
        tried: set[Value] = set()
        while found := self._latest(draft, producer_of, is_wanted or _is_worth_it, tried):
            opening, edge = found
            grown = joined(draft, edge, opening.reader, is_exact=True)
            tried.update([] if grown else [opening.operand])
            draft = grown or draft
        return draft

    def _latest(
        self, draft: Draft, producer_of: ProducerOf, is_wanted: IsWanted, tried: set[Value]
    ) -> tuple[Opening, Edge] | None:
        found = []
        for opening in openings(draft):
            is_open = is_wanted(opening, draft) and opening.operand not in tried
            if is_open and (edge := edge_to(opening.operand, producer_of)):
                found.append((opening, edge))
        position: Mapping[Any, int] = self._facts.position
        return max(found, key=lambda pair: position.get(pair[1].start, 0), default=None)


def _is_worth_it(opening: Opening, draft: Draft) -> bool:
    """A small operand is worth computing for each row only once the chain has no name to lose."""
    return bool(opening.is_activation or draft.exact or count(shape(opening.operand)) == count(draft.shape))


def _edges(draft: Draft, producer_of: ProducerOf) -> Iterator[tuple[Opening, Edge]]:
    flowing = (opening for opening in openings(draft) if opening.is_activation)
    return ((opening, edge) for opening in flowing if (edge := edge_to(opening.operand, producer_of)))


def ending_at(node: Node, producer_of: ProducerOf) -> Draft:
    """The chain of one pointwise node, or of a cast that only widens."""
    return producer_of(node) or Draft([Output(source(node), [node])], shape(node), inside=frozenset({node}))


def with_inside(draft: Draft, inside: Collection[Node]) -> Draft:
    return dataclasses.replace(draft, inside=frozenset(inside))
