"""`split(all_reduce(cat([first, second])))`, cut where it was joined."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterator

from torch.fx import Node

from fusewright.common.sizes import Size, hint, is_data_dependent, same
from fusewright.ops.collectives.dual_all_reduce import DUAL_ALL_REDUCE
from fusewright.passes.collectives.collective import Choice, Collective, is_collective, join_before, origin, repeats
from fusewright.passes.collectives.reduction import Reduction
from fusewright.passes.graph import kinds
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import argument, aten, evaluate, example, is_tensor, op_of, shape, source
from fusewright.passes.rewriting.region import DeclinedError
from fusewright.passes.sites.match import NearMiss


@dataclasses.dataclass(eq=False)
class DualAllReduce(Reduction):
    family = "dual_all_reduce"

    join: Node
    axis: int
    joined: list[Node]  # every node that holds the joined tensor, before or after the reduction
    pieces: dict[Node, int] = dataclasses.field(default_factory=dict)  # and which of the two sums each is
    assumed: list[tuple[Size, Size]] = dataclasses.field(default_factory=list)  # equal at least in the examples

    @property
    def inputs(self) -> list[Node]:
        return source(self.join)

    @property
    def op_name(self) -> str:
        return "all_reduce" if self.tails else self.family

    def totals(self) -> list[list[Node]]:
        return [[piece for piece, own in self.pieces.items() if own == which] for which in (0, 1)]

    def rewrite(self, choice: Choice) -> list[Node]:
        for left, right in self.assumed:
            bool(left == right)  # adds the guard
        if self.tails:
            totals, finished = self._insert_with_tails(self.axis, choice)
        else:
            sums = self._insert(DUAL_ALL_REDUCE, *self.inputs, self.axis, self.op, self.group_name, choice.staging)
            totals, finished = [self._insert(operator.getitem, sums, which) for which in (0, 1)], []
        for piece, which in self.pieces.items():
            piece.replace_all_uses_with(result := totals[which])
            for view in _views_of(result):  # their strides were the joined tensor's
                view.meta["val"] = evaluate(view)
                view.meta.pop("tensor_meta", None)
        readers = {user for node in self.joined for user in node.users}
        for query in sorted(reader for reader in readers if op_of(reader) is aten.sym_size):
            query.replace_all_uses_with(self._size(query))
        return list({*self.joined, *readers, *self.pieces, *finished})

    def _size(self, query: Node) -> Node:
        """A size of the joined tensor, from the sizes of its parts."""
        axis = argument(query, 1, "dim") % len(shape(self.join))
        first, second = (self._insert(aten.sym_size.int, x, axis, before=query) for x in self.inputs)
        return self._insert(operator.add, first, second, before=query) if axis == self.axis else first


def recognise(facts: GraphFacts) -> Iterator[Collective | NearMiss]:
    for node in facts.nodes:
        if is_collective(node, "all_reduce") and (join := join_before(node)):
            try:
                yield _match(node, join, facts)
            except DeclinedError as error:
                yield NearMiss(DualAllReduce.family, node, str(error))


def _match(reduce: Node, join: Node, facts: GraphFacts) -> DualAllReduce:
    if len(source(join)) != 2:
        raise DeclinedError(f"it joins {len(source(join))} tensors, not two")
    if any(len(shape(x)) != len(shape(join)) for x in source(join)):
        raise DeclinedError("an input is empty")
    before, after = _repetitions(join), _repetitions(reduce)
    if facts.writes.any_between(join, reduce):
        raise DeclinedError("a tensor is written in place between the join and the all-reduce")
    # The in-place spelling copies the sum over the joined input, which does not read that input.
    if any(user not in before + after and op_of(user) is not aten.sym_size for node in before for user in node.users):
        raise DeclinedError("the joined tensor has another use")

    axis = argument(join, 1, "dim", 0) % len(shape(join))
    match = DualAllReduce(reduce, join, axis, before + after)
    # A piece that this rank ignores is no obstacle: another rank may use it, and both must decide alike.
    for user in (user for node in after for user in node.users):
        if user not in after and op_of(user) is not aten.sym_size:
            for piece, start in _cuts(user, axis):
                match.pieces[piece] = _which(match, start, shape(piece)[axis])
    views = [view for piece in match.pieces for view in (piece, *_views_of(piece))]
    if any(op_of(user) in kinds.ADDRESSED or _writes_to(user, view) for view in views for user in view.users):
        raise DeclinedError("a piece is read by its strides or written in place, so it must stay part of the whole")
    return match


def _repetitions(node: Node) -> list[Node]:
    found = [node]
    for known in found:
        found += [user for user in known.users if is_tensor(user) and repeats(user) and origin(user) is known]
    return found


def _cuts(user: Node, axis: int) -> list[tuple[Node, Size]]:
    """The pieces that one use takes from the reduced tensor, and where each starts."""
    is_split = op_of(user) in kinds.SPLITS - {aten.unbind}
    if not is_split and op_of(user) not in (aten.slice, aten.narrow):
        raise DeclinedError("the joined tensor has another use")
    sizes = shape(source(user))
    if (cut_axis := argument(user, 2 if is_split else 1, "dim", 0) % len(sizes)) != axis:
        raise DeclinedError(f"it is joined along axis {axis} and cut along axis {cut_axis}")
    if is_split:
        lengths = [piece.shape[axis] for piece in example(user)]
        return [(item, sum(lengths[: argument(item, 1, "index")])) for item in user.users]
    if argument(user, 4, "step", 1) != 1:
        raise DeclinedError("it is cut with a step")
    start = example(argument(user, 2, "start"))
    return [(user, 0 if start is None else start + sizes[axis] if hint(start) < 0 else start)]


def _which(match: DualAllReduce, start: Size, length: Size) -> int:
    first, second = (shape(x)[match.axis] for x in match.inputs)
    for which, bounds in enumerate([(0, first), (first, second)]):
        unproven = [pair for pair in zip((start, length), bounds, strict=True) if not same(*pair)]
        if all(hint(a) == hint(b) and not is_data_dependent(a - b) for a, b in unproven):
            match.assumed += unproven
            return which
    raise DeclinedError(f"it is joined at {hint(first)}, and cut from {hint(start)} to {hint(start) + hint(length)}")


def _views_of(node: Node) -> Iterator[Node]:
    pending = [node]
    for viewed in pending:
        views = [user for user in viewed.users if kinds.is_view(user) and source(user) is viewed]
        pending += views
        yield from views


def _writes_to(user: Node, view: Node) -> bool:
    return kinds.mutates(user) and not (op_of(user) is aten.copy_ and source(user) is not view)
