"""Where a graph writes in place."""

from __future__ import annotations

import bisect
from collections.abc import Mapping

from torch.fx import Node

from fusewright.passes.graph import aliases, kinds


class Writes:
    def __init__(self, position: Mapping[Node, int]) -> None:
        in_place = [node for node in position if node.op == "call_function" and kinds.mutates(node)]
        self._position, self._all = position, [position[node] for node in in_place]
        self.is_one = set(in_place).__contains__
        self._by_storage: dict[Node | None, list[int]] = {}
        for node in in_place:
            for storage in aliases.written_by(node):
                self._by_storage.setdefault(storage, []).append(position[node])

    def any_between(self, first: Node, last: Node) -> bool:
        return self._lies_between(self._all, first, last)

    def touch_between(self, tensor: Node, first: Node, last: Node) -> bool:
        return self._lies_between(self._by_storage.get(aliases.storage(tensor), []), first, last)

    def touch(self, tensor: Node) -> bool:
        return bool(self._by_storage) and aliases.storage(tensor) in self._by_storage

    def count_before(self, node: Node) -> int:
        return bisect.bisect(self._all, self._position[node])

    def _lies_between(self, ascending: list[int], first: Node, last: Node) -> bool:
        low, high = self._position[first], self._position[last]
        return bisect.bisect_right(ascending, low) < bisect.bisect_left(ascending, high)
