"""What Inductor would have fused into a chain, and can no longer once the chain is an op."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any

from torch.fx import Node

from fusewright.common.sizes import count, hint, same, same_shape
from fusewright.ops.chains.chain import in_order
from fusewright.ops.stages.attention import MOST_TOKENS
from fusewright.ops.stages.stage import EXPERTS
from fusewright.passes.graph import kinds, lifetimes, memo
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import Expr, aten, dtype, is_tensor, op_of, shape, source
from fusewright.passes.rewriting.fusion import Fusion
from fusewright.passes.sites.match import Match

_REPEATS = {aten.clone, aten.repeat, aten.index, aten.cat}
_MUCH_SMALLER, _MOST_STEPS = 16, 32


@dataclasses.dataclass(frozen=True)
class Surroundings:
    fusion: Fusion = dataclasses.field(compare=False)  # one of those that have these
    written: Collection[Node] = dataclasses.field(compare=False)
    extra_bytes: float  # to write and read back what Inductor would have kept in registers
    extra_launches: float
    shares_work: bool  # part of the chain has another user, so it would be computed twice
    is_complex: bool
    scatters: bool
    copied_bytes: int = 0  # that stock writes only to repeat or rearrange an operand
    is_one_call: bool = False  # whether stock does it all in one call to a vendor's attention
    is_a_prompt: bool = False  # whether its rows are tokens of a dynamic length, rather than a batch of a few each
    is_a_gradient: bool = False
    copies_weights: bool = False  # whether stock gathers the weights of each token's experts, and has no grouped matmul
    holds_a_repeat: bool = False  # whether a full-size tensor that stock never writes would stay in memory


class Neighbours:
    def __init__(self, alone: Sequence[Fusion], facts: GraphFacts) -> None:
        self._facts = facts
        self._readers = collections.defaultdict[Hashable, set[Match]](set)
        for fusion in alone:
            for base in _bases(fusion):
                self._readers[facts.key(base)].update(fusion.matches)

    def reads(self, fusion: Fusion) -> list[Node]:
        """The nodes whose being in memory changes its surroundings."""
        return [base for base in _bases(fusion) if isinstance(base, Node)]

    def around(self, fusion: Fusion, written: set[Node]) -> Surroundings:
        """`written` holds the operands and results of the fusions chosen so far, which are in memory anyway."""
        region = fusion.region
        extra_bytes, extra_launches, holds_a_repeat = 0.0, 0.0, False
        saved = set(map(lifetimes.base_of, fusion.draft.saved or ()))  # stock saves as much
        for key, base in {self._facts.key(base): base for base in _bases(fusion)}.items():
            if is_computed_inline(base) and base not in written and base not in saved:
                steps = _from_small_tensors(base) if count(shape(base)) == count(fusion.draft.shape) else []
                if any(op_of(step) in (aten.cos, aten.sin) for step in steps):
                    continue  # Inductor too stores a table that costs so much to compute
                share = self._share(fusion, key)
                extra_bytes += 2 * _bytes(base) * share
                extra_launches += share
                holds_a_repeat |= bool(steps)
        partly_written = _writes_into(fusion) if fusion.draft.saved is None else []
        for target in (target for target in partly_written if not _is_written_in_place(target, fusion)):
            extra_bytes += 2 * _bytes(target)
            extra_launches += 1
        endings = set(region.endings)
        for root, stored in zip(region.roots, region.dtypes, strict=True):
            users = [user for user in _consumers(root, endings) if user not in region.inside]
            if _would_be_fused_onwards(fusion, root, users):
                extra_bytes += 2 * count(shape(root)) * stored.itemsize
                extra_launches += 1 / len(region.roots)
        is_routed = fusion.chain.skeleton == EXPERTS
        begun = [*fusion.draft.starts, *(endings if is_routed else ())]
        return Surroundings(
            fusion=fusion,
            written=written,
            extra_bytes=extra_bytes,
            extra_launches=extra_launches,
            shares_work=bool(region.shared) and fusion.draft.saved is None,
            is_complex=any(is_tensor(node) and dtype(node).is_complex for node in region.inside),
            scatters=not _writes_into(fusion) and any(op_of(node) in kinds.SCATTERS for node in region.inside),
            copied_bytes=sum(_bytes(node) for node in region.inside if op_of(node) in _REPEATS),
            holds_a_repeat=holds_a_repeat,
            is_a_gradient=fusion.draft.saved is not None,
            is_one_call=any(op_of(node) in kinds.ATTENTIONS for node in fusion.draft.starts),
            is_a_prompt=any(map(_has_a_length, (user for node in begun for user in node.users))),
            copies_weights=is_routed and not any(map(kinds.is_grouped_matmul, fusion.draft.starts)),
        )

    def _share(self, fusion: Fusion, key: Hashable) -> float:
        """What several sites read, such as a table or the residual stream, is written once for them all."""
        readers = self._readers[key]
        return max(len(readers.intersection(fusion.matches)), 1) / len(readers) if readers else 1.0


def _has_a_length(node: Node) -> bool:
    tokens = shape(node)[-2] if is_tensor(node) and len(shape(node)) > 2 else 1
    return hint(tokens) > MOST_TOKENS and not same(tokens, hint(tokens))


def _would_be_fused_onwards(fusion: Fusion, root: Node, users: Sequence[Node]) -> bool:
    if same_shape(shape(root)[-1:], [1]):
        return False  # a row's scale is the result of a reduction, which Inductor writes too
    if fusion.draft.saved is not None:  # a gradient is in memory until its next reader, unless that only sums it
        return bool(users) and all(op_of(user) in kinds.REDUCTIONS for user in users)
    output = next(output for output in fusion.draft.outputs if root in output.roots)
    if output.into or output.value in in_order(other.value for other in fusion.draft.outputs if other is not output):
        return False  # it is in memory anyway, or is a sum whose later users would read its two inputs instead
    fusible = [kinds.is_fusible(user) or op_of(user) is aten.copy_ for user in users]
    if not any(stage.axes() for stage in fusion.chain.stages):
        return any(fusible)  # the norm after a pointwise chain reads it for free, whoever else needs it
    return bool(fusible) and all(fusible)


def _writes_into(fusion: Fusion) -> list[Node]:
    return [output.into for output in fusion.draft.outputs if output.into]


def _is_written_in_place(target: Node, fusion: Fusion) -> bool:
    """Or else all of it may have to be copied first."""
    whole = lifetimes.base_of(target)
    if write := lifetimes.final_write(whole, fusion.at):
        is_last = lifetimes.copied_by(write) in fusion.region.roots
    else:
        is_last = op_of(whole) is not aten.cat
    others = (lifetimes.base_of(base) for base in _bases(fusion) if isinstance(base, Node))
    return is_last and lifetimes.may_be_overwritten(target, fusion.at) and whole not in others


def _bases(fusion: Fusion) -> Iterator[Any]:
    """The tensors whose memory the operands are views of."""
    for value in fusion.chain.leaves:
        if is_tensor(value) and shape(value) and value not in _writes_into(fusion):
            while kinds.is_view(value):
                value = source(value)
            yield value


@memo.per_node
def is_computed_inline(base: Any) -> bool:
    if isinstance(base, Expr):
        return True
    if base.op != "call_function" or not kinds.is_fusible(base) or dtype(base).is_complex:
        return False
    return all(kinds.is_fusible(user) for user in _consumers(base))


@memo.per_node
def _from_small_tensors(base: Any) -> list[Node]:
    """The large steps to a tensor that several ops read, if it comes from small ones alone, as a position's does."""
    if not isinstance(base, Node) or len(set(_consumers(base))) < 2:
        return []
    large, seen = [base], {base}
    for node in large:
        if node.op != "call_function" or not kinds.is_fusible(node) or len(large) > _MOST_STEPS:
            return []
        new = [own for own in filter(is_tensor, node.all_input_nodes) if own not in seen]
        large += [own for own in new if count(shape(own)) * _MUCH_SMALLER > count(shape(base))]
        seen.update(new)
    return large


def _consumers(node: Node, also_through: Collection[Node] = ()) -> Iterator[Node]:
    pending = [node]
    while pending:
        for user in kinds.readers(pending.pop()):
            if kinds.is_view(user) or user in also_through:
                pending.append(user)
            else:
                yield user


def _bytes(value: Any) -> int:
    return count(shape(value)) * dtype(value).itemsize
