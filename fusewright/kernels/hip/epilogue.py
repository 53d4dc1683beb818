"""What may follow a sum over the ranks inside its kernel."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

LINE_BYTES = 128  # the kernel adds up a row's statistic a cache line at a time


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """`summed = total + residual`, and then `normed = norm(summed) * (weight + weight_offset) + bias`.

    Either may be left out. The tensors have the total's dtype and count as flat, so their shapes do not matter.
    """

    residual: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    dynamic_eps: Tensor | None = None  # a scalar that is added to eps, and may be on the host
    width: int = 0  # of a row, or 0 for no norm
    centred: bool = False  # LayerNorm, or else RMSNorm
    eps: float = 0.0
    weight_offset: float = 0.0

    def allocate(self, x: Tensor) -> list[Tensor]:
        """The total of `x`, and then `summed` and `normed` where they are asked for."""
        count = 1 + (self.residual is not None) + bool(self.width)
        return [torch.empty_like(x, memory_format=torch.contiguous_format) for _ in range(count)]


def why_not_in_kernel(inputs: Sequence[Tensor], widths: Sequence[int]) -> str | None:
    """Why the kernel that sums these inputs cannot also normalise their rows, if it cannot."""
    itemsize = inputs[0].element_size()
    if any(width * itemsize % LINE_BYTES for width in widths):
        return f"a row is not a multiple of {LINE_BYTES} bytes"
    if any(widths) and not widths[0] and inputs[0].numel() * itemsize % LINE_BYTES != 0:
        return f"the first input is not a multiple of {LINE_BYTES} bytes"
    return None
