"""Offers each site in ever wider chains. The policy chooses among them."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch.fx import Node

from fusewright.common import failures
from fusewright.ops.chains.chain import in_order
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import aten, dtype, is_tensor, op_of
from fusewright.passes.merging import (
    caches,
    modulations,
    next_layer,
    placement,
    prologues,
    shared_experts,
    siblings,
    slices,
)
from fusewright.passes.merging.growth import Growth, Precisions, ending_at, with_inside
from fusewright.passes.merging.joins import edge_to
from fusewright.passes.rewriting.fusion import Fusion, planned
from fusewright.passes.rewriting.region import DeclinedError
from fusewright.passes.sites.arbiter import Settled
from fusewright.passes.sites.match import Draft, Match

_STEPS = 3  # from a rotation to a cat and its norms, or from a quantisation to a norm and its sum, and one more


def merged(alone: Mapping[Match, Fusion], settled: Settled, facts: GraphFacts) -> list[Fusion]:
    """Every chain that holds more than one site alone."""
    merge = _Merge(alone, settled, facts)
    seeds = {match.root: draft for match, draft in merge.alone.items() if match.grows}
    bare = list(seeds.values())
    seeds |= merge.of_one_norm(bare)
    plain = (match for match in settled.matches if not match.is_site)
    for match in plain:
        with _excused():
            seeds |= merge.after_a_site(match)

    named, widest = dict(seeds), dict(seeds)
    for root, seed in seeds.items():
        with _excused():
            named[root], widest[root] = merge.with_pieces(seed)
    paired = merge.in_pairs(named.values())
    merge.in_pairs(draft for draft in bare if paired.isdisjoint(draft.matches))
    merge.in_pairs(merge.into_cats(named))
    merge.in_pairs(merge.over_their_norms(named))

    for root in seeds:
        with _excused():
            widest[root] = merge.with_pointwise(widest[root])
    ends = {draft.outputs[-1].roots[0]: draft for draft in widest.values() if _is_open_ended(draft)}
    placed = [*merge.into_cats(ends), *merge.into_slices(ends)]
    if widest != named:
        merge.in_pairs(widest.values())
    if moved := {match for draft in placed for match in draft.matches}:
        merge.in_pairs([*placed, *(draft for draft in widest.values() if moved.isdisjoint(draft.matches))])
    merge.into_caches(ends)
    merge.into_next_layers()

    layers = list(filter(None, (match.layers(draft) for match, draft in merge.alone.items())))
    merge.around_layers(layers, [own for own in widest.values() if own.starts])
    return [fusion for fusion in merge.offered.values() if fusion]


@contextlib.contextmanager
def _excused() -> Iterator[None]:
    """The sites of a merge that fails are still offered alone."""
    try:
        yield
    except Exception as error:
        failures.excused(error, "a site unmerged")


def _root_of(draft: Draft) -> Node:
    return draft.outputs[-1].roots[0] if draft.outputs[-1].roots else draft.matches[-1].root


def _precisions_of(draft: Draft) -> Precisions:
    return functools.cache(lambda: {dtype(node) for node in (_root_of(draft), *draft.inside) if is_tensor(node)})


def _is_open_ended(draft: Draft) -> bool:
    return draft.early is None and draft.outputs[-1].takes_dtype


class _Merge:
    def __init__(self, alone: Mapping[Match, Fusion], settled: Settled, facts: GraphFacts) -> None:
        self.alone = {match: with_inside(fusion.draft, fusion.region.inside) for match, fusion in alone.items()}
        self.offered: dict[Hashable, Fusion | None] = {}
        self._facts, self._roots = facts, {match.root for match in alone}
        endings = (node for fusion in alone.values() for node in fusion.region.endings)
        self._owned = {*settled.owners, *endings}
        sites = {value: own for match, draft in self.alone.items() for value, own in match.offers(draft).items()}
        for draft in [*sites.values()]:
            with _excused():
                sites |= {own.outputs[-1].roots[0]: own} if (own := slices.rejoined(draft)) else {}
        self._growth = Growth(sites, [match for match in settled.matches if not match.is_site], self._owned, facts)

    def after_a_site(self, plain: Match) -> dict[Node, Draft]:
        """A plain norm is no site, but the site before it can take it in."""
        follows_one = any(edge_to(x, self._growth.site) for x in plain.inputs())
        if not follows_one or (seed := self._growth.piece(plain.root)) is None:
            return {}
        grown = self._growth.one_step(seed, self._growth.site)
        return {plain.root: grown} if grown.matches and self._offer(grown) else {}

    def of_one_norm(self, drafts: Iterable[Draft]) -> dict[Node, Draft]:
        """The modulations that share a norm, by the root of the first."""
        found: dict[Node, Draft] = {}
        for group in modulations.sharing_a_norm(drafts, self._facts):
            with _excused(), contextlib.suppress(DeclinedError):
                together = modulations.side_by_side(group, self._facts)
                found |= {group[0].matches[0].root: together} if self._offer(together) else {}
        return found

    def over_their_norms(self, chains: Mapping[Node, Draft]) -> list[Draft]:
        found = []
        for root, draft in chains.items():
            with _excused():
                grown = slices.over_its_norm(root, draft, self._growth)
                found += [grown] if grown and self._offer(grown) else []
        return found

    def with_pieces(self, draft: Draft) -> tuple[Draft, Draft]:
        """Returns the widest that has a name, and the widest of all."""
        named = draft
        for _ in range(_STEPS):
            grown = self._growth.one_step(draft, self._growth.piece)
            if grown is draft or not (fusion := self._offer(grown)):
                break
            draft, named = grown, grown if fusion.op.is_named else named
        return named, draft

    def with_pointwise(self, draft: Draft) -> Draft:
        """Takes in what comes before, and then what comes after."""
        precisions = _precisions_of(draft)
        draft = self._if_planned(self._growth.all_the_way(draft, self._growth.anything(precisions)), draft)
        return self._with_what_follows(draft, precisions) if _is_open_ended(draft) else draft

    def around_layers(self, bare: Sequence[Draft], in_a_site: Sequence[Draft]) -> None:
        """Takes in the pointwise work after a lone layer or a mixture, and then a norm before or a shared expert."""
        lone: dict[Any, Draft] = {_root_of(own): own for own in bare if len(own.outputs) == 1 and own.early}
        gated: dict[Any, Draft] = {_root_of(own): own for own in in_a_site}
        for draft in (*bare, *in_a_site):
            with _excused():
                if (draft.early and len(draft.outputs) == 1) or shared_experts.is_routed(draft):
                    draft = self._with_what_follows(draft, _precisions_of(draft), is_free=True)
                elif draft.early is None:  # a layer with its activation
                    self._offer(draft)
                wider = (
                    prologues.with_norm(draft, self._growth),
                    shared_experts.with_a_shared_expert(draft, lone, gated),
                )
                for own in filter(None, wider):
                    self._offer(own)

    def _with_what_follows(self, draft: Draft, precisions: Precisions, is_free: bool = False) -> Draft:
        if (end := placement.end_of_pointwise(root := _root_of(draft), self._owned, self._facts, is_free)) is None:
            return draft
        producer_of = self._growth.anything(precisions, {root: draft})
        grown = self._growth.all_the_way(ending_at(end, producer_of), producer_of)
        return self._if_planned(grown, draft) if root in grown.absorbed else draft

    def into_next_layers(self) -> None:
        for draft in self.alone.values():
            with _excused():
                if both := next_layer.with_the_next_layer(draft, self._owned):
                    self._offer(both)

    def into_caches(self, chains: Mapping[Node, Draft]) -> None:
        """A key is written to its slots. Its value goes with it, and its query shares the launch."""
        writes, written, others = caches.Writes(self._facts), list[Draft](), list[Draft]()
        for root, draft in chains.items():
            with _excused():
                if key := writes.of_chain(root, draft):
                    key = self._growth.with_parameters(key)
                    written += itertools.islice(filter(self._offer, [writes.with_its_value(key), key]), 1)
                else:
                    others.append(draft)
        if written:
            self.in_pairs([*written, *map(self._growth.with_parameters, others)])

    def into_cats(self, chains: Mapping[Node, Draft]) -> list[Draft]:
        """Each part is written in its place: by its chain, by a plain norm, or else by a copy."""
        ends: dict[Any, Draft] = {root: draft for root, draft in chains.items() if _is_open_ended(draft)}
        found = []
        for seed in filter(None, map(placement.cat_at, dict.fromkeys(map(placement.destination_of, ends)))):
            with _excused():
                grown = self._growth.one_step(seed, lambda value: ends.get(value) or self._growth.plain(value))
                found += [grown] if grown.matches and self._offer(grown) else []
        return found

    def into_slices(self, chains: Mapping[Node, Draft]) -> list[Draft]:
        found = []
        for root, draft in chains.items():
            with _excused():
                node = placement.destination_of(root)
                if node and op_of(node) is not aten.cat and (seed := placement.write_at(node)):
                    grown = self._growth.one_step(seed, dict[Any, Draft]({root: draft}).get, is_exact=True)
                    found += [grown] if grown.matches and self._offer(grown) else []
        return found

    def in_pairs(self, drafts: Iterable[Draft]) -> set[Match]:
        """Returns the sites of the pairs in which no work is done twice."""
        waiting: dict[Hashable, Draft] = {}
        paired: set[Match] = set()
        for draft in sorted(drafts, key=lambda draft: self._facts.position[draft.matches[-1].root]):
            with _excused():
                if (key := siblings.launch_key(draft, self._facts)) is not None:
                    earlier = waiting.pop(key, None)
                    both = earlier and siblings.side_by_side(earlier, draft)
                    if not (fusion := both and self._offer(both)):
                        waiting[key] = draft
                    elif not fusion.region.shared:
                        paired.update(fusion.matches)
        return paired

    def _if_planned(self, grown: Draft, otherwise: Draft) -> Draft:
        return grown if grown is not otherwise and self._offer(grown) else otherwise

    def _offer(self, draft: Draft) -> Fusion | None:
        stages = in_order(output.value for output in draft.outputs)
        key = draft.absorbed, len(stages), tuple((*output.roots, output.into) for output in draft.outputs)
        if key not in self.offered:
            try:
                self.offered[key] = planned(draft, self._facts, self._roots)
            except DeclinedError:
                self.offered[key] = None
        return self.offered[key]
