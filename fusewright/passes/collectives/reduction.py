"""What the all-reduces of one and of two tensors share: the op that also computes what follows each sum."""

from __future__ import annotations

import dataclasses
import operator

from torch.fx import Node

from fusewright.common.sizes import pin
from fusewright.ops.collectives.all_reduce import ALL_REDUCE
from fusewright.passes.algebra.arithmetic import is_float
from fusewright.passes.collectives.collective import Choice, Collective
from fusewright.passes.collectives.tails import Arguments, Result, Tail
from fusewright.passes.graph.values import argument, dtype, example, prims
from fusewright.passes.rewriting.rewrite import moves_host_scalars


@dataclasses.dataclass(eq=False)
class Reduction(Collective):
    tails: dict[int, Tail] = dataclasses.field(default_factory=dict, kw_only=True)  # by the input that each follows

    @property
    def inputs(self) -> list[Node]:
        raise NotImplementedError

    def totals(self) -> list[list[Node]]:
        """For each input, the nodes that first hold its sum."""
        raise NotImplementedError

    @property
    def op(self) -> str:
        return argument(self.root, 1, "reduce_op")

    @property
    def group_name(self) -> str:
        return argument(self.root, 2, "group_name")

    @property
    def can_have_tails(self) -> bool:
        return self.op == "sum" and is_float(self.root) and all(dtype(x) == dtype(self.root) for x in self.inputs)

    @property
    def widths(self) -> list[int]:
        return [self.tails[which].arguments.width if which in self.tails else 0 for which in range(len(self.inputs))]

    def _insert_with_tails(self, axis: int | None, choice: Choice) -> tuple[list[Node], list[Node]]:
        """Puts the op in. Returns the total of each input, and the nodes of the tails that it has replaced."""
        if pinned := frozenset().union(*(tail.pinned for tail in self.tails.values())):
            pin(pinned, example(self.root).fake_mode.shape_env)
        for node in sorted({node for tail in self.tails.values() for node in tail.late if node > self.root}):
            self.root.prepend(node)
        tails = [self.tails.get(which) for which in range(len(self.inputs))]
        columns = map(
            list, zip(*(self._placed(tail.arguments) if tail else Arguments() for tail in tails), strict=True)
        )
        call = self._insert(ALL_REDUCE, self.inputs, axis, self.group_name, choice.staging, *columns)
        outputs = iter([self._insert(operator.getitem, call, place) for place in range(len(example(call)))])
        totals, replaced = [], []
        for tail in tails:
            totals.append(next(outputs))
            for result in tail.results if tail else ():
                replaced += self._replace(result, next(outputs))
        return totals, replaced

    def _placed(self, arguments: Arguments) -> Arguments:
        """A scalar on the host would keep the op out of a CUDA graph."""
        eps, device = arguments.dynamic_eps, example(self.root).device
        if eps is None or example(eps).device == device or not moves_host_scalars():
            return arguments
        return arguments._replace(dynamic_eps=self._insert(prims.device_put.default, eps, device))

    def _replace(self, result: Result, output: Node) -> list[Node]:
        if result.node is None:
            return []
        for view in result.views:  # here, because a view's sizes may be computed after the all-reduce
            output = self._insert(view.target, output, *view.args[1:], before=result.node)
        result.node.replace_all_uses_with(output)
        return [result.node]
