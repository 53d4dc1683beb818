from __future__ import annotations

import dataclasses
from typing import Any

from fusewright.ops.stages.stage import ROUTER, ROWS, Operand, Stage


@dataclasses.dataclass(frozen=True, eq=False)
class Softmax(Stage):
    """Over the last axis, as a router takes it of its experts' logits."""

    reduces = True
    skeletons = (ROWS, ROUTER)

    x: Operand

    def compute(self, x: Any) -> Any:
        weights = (x - x.amax(-1, keepdim=True)).exp()
        return weights / weights.sum(-1, keepdim=True)
