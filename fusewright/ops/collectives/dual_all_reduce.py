from typing import Any

import torch
from torch import Tensor

from fusewright.distributed.groups import group_or_world
from fusewright.distributed.staging import Staging, staging_named
from fusewright.ops.collectives.collective_op import collective_op

_REDUCTIONS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor")


def dual_all_reduce(
    first: Tensor,
    second: Tensor,
    group: Any = None,
    *,
    op: str = "sum",
    dim: int | None = None,
    staging: Staging | None = None,
) -> tuple[Tensor, Tensor]:
    """All-reduces two tensors in one collective, into two new ones. The inputs are not written.

    With a `staging` whose kernel applies, that is one launch. Otherwise the inputs are joined, along `dim` or else
    flattened, and go through the process group. `group` defaults to the staging's, or else to all ranks.
    """
    if op not in _REDUCTIONS:
        raise ValueError(f"unknown op {op!r}; choose from {', '.join(_REDUCTIONS)}")
    if staging is None:
        outputs = DUAL_ALL_REDUCE(first, second, dim, op, group_or_world(group).group_name, None)
    elif not isinstance(staging, Staging):
        raise TypeError(f"staging must be a fusewright.ops.Staging, not {type(staging).__name__}")
    elif group is not None and group_or_world(group).group_name != staging._group_name:
        raise ValueError("the staging was made for another process group")
    else:
        outputs = DUAL_ALL_REDUCE(first, second, dim, op, staging._group_name, staging._name)
    return outputs[0], outputs[1]


def _run(first: Tensor, second: Tensor, dim: int | None, op: str, group_name: str, staging: str | None) -> list[Tensor]:
    _check(first, second, dim)
    kernel = staging_named(staging).kernel_for(first, second, op) if staging else None
    return kernel() if kernel else through_the_group(first, second, dim, op, group_name)


def through_the_group(first: Tensor, second: Tensor, dim: int | None, op: str, group_name: str) -> list[Tensor]:
    """Sends the very bytes that the model's own spelling does, so the sums have its bits."""
    parts, axis = ([first.flatten(), second.flatten()], 0) if dim is None else ([first, second], dim)
    joined = torch.cat(parts, axis).contiguous()
    torch.ops._c10d_functional.wait_tensor(torch.ops._c10d_functional.all_reduce_(joined, op, group_name))
    pieces = joined.split([part.shape[axis] for part in parts], axis)
    return [
        piece.view(like.shape).clone(memory_format=torch.contiguous_format)
        for piece, like in zip(pieces, (first, second), strict=True)
    ]


def _allocate(first: Tensor, second: Tensor, dim: int | None, *_: Any) -> list[Tensor]:
    _check(first, second, dim)
    return [x.new_empty(x.shape, dtype=torch.promote_types(first.dtype, second.dtype)) for x in (first, second)]


def _check(first: Tensor, second: Tensor, dim: int | None) -> None:
    if first.device != second.device:
        raise ValueError(f"the inputs must be on one device, not {first.device} and {second.device}")
    if dim is None:
        return
    left, right = list(first.shape), list(second.shape)
    if fits := len(left) == len(right) and -len(left) <= dim < len(left):
        right[dim] = left[dim]
    if not fits or left != right:
        raise ValueError(f"shapes {list(first.shape)} and {list(second.shape)} cannot be joined along axis {dim}")


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    if (op := ctx.constants[1]) not in ("sum", "avg"):
        raise RuntimeError(f"dual_all_reduce has a gradient only for 'sum' and 'avg', not {op!r}")
    return *DUAL_ALL_REDUCE(*grads, *ctx.constants), None, None, None, None


DUAL_ALL_REDUCE = collective_op("dual_all_reduce", _run, _allocate, _backward)
