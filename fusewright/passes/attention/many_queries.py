"""The family's other sites: a back end's call on many query tokens, with its backward, that has a mask or a repeat."""

from __future__ import annotations

import dataclasses
import enum
import math
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fusewright.common.sizes import Size, count
from fusewright.passes.algebra.axis_maps import AxisMap
from fusewright.passes.attention import built_in, few_queries, masks, repeats
from fusewright.passes.attention.masks import Mask
from fusewright.passes.attention.readings import traced
from fusewright.passes.attention.repeats import GroupSum, Repeat
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import Value, aten, example, named_arguments, op_of, source
from fusewright.passes.sites.match import NearMiss, guarded

FAMILY = few_queries.FAMILY.name
SETTLED = "fusewright_settled"  # in the meta of a call that the joint graph has reported, and so of its copies


class BackEnd(NamedTuple):
    name: str
    backward: Any
    takes_groups: bool


# Which back end the undecomposed call gets is still open, and grouped heads could cost it the fast one.
UNCHOSEN = BackEnd("sdpa", None, takes_groups=False)
CUDNN = BackEnd("cudnn", aten._scaled_dot_product_cudnn_attention_backward, takes_groups=True)
EFFICIENT = BackEnd("efficient", aten._scaled_dot_product_efficient_attention_backward, takes_groups=False)
FLASH = BackEnd("flash", aten._scaled_dot_product_flash_attention_backward, takes_groups=True)
CPU = BackEnd("cpu flash", aten._scaled_dot_product_flash_attention_for_cpu_backward, takes_groups=True)
CHOSEN_BACK_ENDS = {
    aten._scaled_dot_product_cudnn_attention: CUDNN,
    aten._scaled_dot_product_efficient_attention: EFFICIENT,
    aten._scaled_dot_product_flash_attention: FLASH,
    aten._scaled_dot_product_flash_attention_for_cpu: CPU,
}
_BACK_ENDS = CHOSEN_BACK_ENDS | {aten.scaled_dot_product_attention: UNCHOSEN}
_KEEPS_SCORES = -(2.0**17)  # added to a bias down to this, a float32 score is still as exact as a bfloat16


class Form(enum.Enum):
    """What becomes of the mask. The values are for the report."""

    AS_IT_IS = ""
    UNMASKED = "no mask"
    CAUSAL = "is_causal"
    CAUSAL_AND_MASKED = "is_causal with the mask"
    FLEX = "flex_attention"


class Plan(NamedTuple):
    form: Form = Form.AS_IT_IS
    groups_heads: bool = False
    provided: tuple[Any, ...] = ()  # conditions on dynamic sizes, which become guards
    objection: str | None = None  # if nothing changes

    @property
    def name(self) -> str:
        return " and ".join(filter(None, [self.form.value, "enable_gqa" * self.groups_heads]))


class BlindRow(enum.Enum):
    """What stock gives for a query that sees nothing."""

    ZEROS = enum.auto()  # or there is no such query
    UNMASKED = enum.auto()  # the same finite bias on every score changes nothing
    OTHER = enum.auto()


class Grouping(NamedTuple):
    key: Repeat
    value: Repeat
    sums: dict[Node, GroupSum]  # for each gradient of the two that is used

    @property
    def nodes(self) -> list[Node]:
        summed = (node for gradient, total in self.sums.items() for node in (gradient, *total.steps))
        return [*self.key.steps, *self.value.steps, *summed]


@dataclasses.dataclass(eq=False)
class LongAttention:
    root: Node
    call: Node
    backwards: Sequence[Node]
    back_end: BackEnd
    given: dict[str, Any]  # the call's arguments
    scores: Sequence[Size]
    bias: AxisMap | None  # of the first node that computes it, since each layer has its own
    mask: Mask | None
    grouping: Grouping | str | None  # or why a repeat must stay

    @property
    def device(self) -> torch.device:
        return example(self.root).device

    @property
    def stored_bias(self) -> Value:
        """With size 1 along each axis where it only repeats, and without the padding that aligns it."""
        assert self.bias is not None
        return self.bias.view()

    @property
    def trains_bias(self) -> bool:
        return any(output(backward, 3) for backward in self.backwards)

    @property
    def blind_row(self) -> BlindRow:
        assert self.mask
        fills = {-math.inf if built_in.overflows(self.call, fill) else fill for fill in self.mask.fills}
        if self.mask.rows_see or fills <= {-math.inf}:
            return BlindRow.ZEROS
        return BlindRow.UNMASKED if len(fills) == 1 and min(fills) >= _KEEPS_SCORES else BlindRow.OTHER


def recognise(facts: GraphFacts) -> Iterator[LongAttention | NearMiss]:
    proofs: dict[Hashable, Mask] = {}
    calls = filter(is_open, facts.calls(_BACK_ENDS))
    return filter(None, (guarded(FAMILY, node, _at, node, facts, proofs) for node in calls))


def is_open(node: Node) -> bool:
    return op_of(node) in _BACK_ENDS and SETTLED not in node.meta


def output(call: Node, place: int) -> Node | None:
    """One of a call's results, if it is used."""
    return next(
        (own for own in call.users if own.target is operator.getitem and own.args[1] == place and own.users), None
    )


def _at(call: Node, facts: GraphFacts, proofs: dict[Hashable, Mask]) -> LongAttention | NearMiss | None:
    reading, given, back_end = built_in.read(call), named_arguments(call), _BACK_ENDS[op_of(call)]
    if reading is None or few_queries.is_for_few_queries(reading) or not count(reading.scores):
        return None
    bias = given.get("attn_mask") or given.get("attn_bias")
    found = [repeats.repeat_before(given[name]) if len(reading.scores) == 4 else None for name in ("key", "value")]
    if bias is None and not any(found):
        return None
    others = [] if back_end is UNCHOSEN else [own for own in call.users if own is not reading.result]
    backwards = sorted({reader for own in others for reader in _readers(own)})
    if not all(op_of(own) is back_end.backward and _has_operands_of(call, own, facts) for own in backwards):
        is_split = any(own.op == "output" for own in backwards)
        reason = "its backward is in another graph, and only the joint graph's hook sees both"
        return NearMiss(FAMILY, reading.result, reason if is_split else "its softmax's statistics are used too")
    key = facts.key([bias, reading.scores])
    if bias is not None and key not in proofs:
        proofs[key] = masks.proved(bias, reading.scores, facts)
    grouping = _grouping(found[0], found[1], call, backwards, facts) if any(found) else None
    places, mask = bias and _places_of(bias, reading.scores, facts), proofs.get(key)
    return LongAttention(reading.result, call, backwards, back_end, given, reading.scores, places, mask, grouping)


def _places_of(bias: Node, scores: Sequence[Size], facts: GraphFacts) -> AxisMap:
    own = traced(bias, ()).map
    assert isinstance(own.base, Node)
    return AxisMap(facts.canonical(own.base), own.broadcast(scores).axes)


def _readers(node: Node) -> Iterator[Node]:
    for user in node.users:
        yield from _readers(user) if op_of(user) in (aten.alias, aten.detach) else [user]


def _has_operands_of(call: Node, backward: Node, facts: GraphFacts) -> bool:
    def key(value: Any) -> Hashable:
        return key(source(value)) if op_of(value) in (aten.alias, aten.detach) else facts.key(value)

    ours, theirs = named_arguments(call), named_arguments(backward)
    return all(key(ours[name]) == key(theirs[name]) for name in ours.keys() & theirs.keys())


def _grouping(
    key: Repeat | None, value: Repeat | None, call: Node, backwards: Sequence[Node], facts: GraphFacts
) -> Grouping | str:
    if not (key and value and repeats.are_alike(key, value)):
        return "its key and its value are not repeated alike"
    if not (key.is_grouped and value.is_grouped):
        return "its heads are not repeated in the order that enable_gqa has"
    last = max([call, *backwards])
    if any(facts.writes.touch_between(node, own.steps[0], last) for own in (key, value) for node in _tensors(own)):
        return "its key or its value is written in place after it is repeated"
    gradients = [(output(own, place), repeat) for own in backwards for place, repeat in ((1, key), (2, value))]
    sums = {node: total for node, repeat in gradients if node and (total := repeats.sum_after(node, repeat))}
    if any(node and node not in sums for node, _ in gradients):
        return "the gradient of its repeated key or value is not just summed over each group"
    return Grouping(key, value, sums)


def _tensors(repeat: Repeat) -> list[Node]:
    assert isinstance(repeat.heads.base, Node)
    return [repeat.heads.base, *repeat.steps]
