"""The op that the passes make of an all-reduce of one or two tensors, with the residual sum and the norm after each.

It returns a flat list: for each input its total, then `summed` if it has a residual, then `normed` if it has a width.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.distributed.staging import staging_named
from fusewright.kernels.hip.epilogue import Epilogue, why_not_in_kernel
from fusewright.ops.collectives.collective_op import collective_op
from fusewright.ops.collectives.dual_all_reduce import through_the_group
from fusewright.ops.stages.norm import Norm


def columns_of(epilogues: Sequence[Epilogue]) -> list[list[Any]]:
    """The op's last arguments: a list for each field of `Epilogue`, with an item for each input."""
    return [[getattr(own, field.name) for own in epilogues] for field in dataclasses.fields(Epilogue)]


def _run(
    inputs: list[Tensor],
    dim: int | None,
    group_name: str,
    staging: str | None,
    residuals: list[Tensor | None],
    weights: list[Tensor | None],
    biases: list[Tensor | None],
    dynamic_eps: list[Tensor | None],
    widths: list[int],
    centred: list[bool],
    eps: list[float],
    weight_offsets: list[float],
) -> list[Tensor]:
    epilogues = _checked(inputs, residuals, weights, biases, dynamic_eps, widths, centred, eps, weight_offsets)
    # Only the inputs decide how the ranks meet. What follows the sum is each rank's own affair.
    communicator = staging_named(staging)._communicator_for(inputs, "sum") if staging else None
    if communicator is None:
        return _finished(_through_the_group(inputs, dim, group_name), epilogues)
    if all(own.residual is None and not own.width for own in epilogues) or why_not_in_kernel(inputs, widths):
        return _finished(communicator.reduce(*inputs), epilogues)
    return [output for own in communicator.reduce_and_finish(inputs, epilogues) for output in own]


def _through_the_group(inputs: Sequence[Tensor], dim: int | None, group_name: str) -> list[Tensor]:
    if len(inputs) == 2:
        return through_the_group(inputs[0], inputs[1], dim, "sum", group_name)
    total = inputs[0].clone(memory_format=torch.contiguous_format)
    return [torch.ops._c10d_functional.wait_tensor(torch.ops._c10d_functional.all_reduce_(total, "sum", group_name))]


def _finished(totals: Sequence[Tensor], epilogues: Sequence[Epilogue]) -> list[Tensor]:
    """The reference. Like the kernel, it computes in at least float32 from the rounded total."""
    outputs = []
    for total, own in zip(totals, epilogues, strict=True):
        outputs.append(total)
        wide = torch.promote_types(total.dtype, torch.float32)
        x = total.to(wide) if own.residual is not None or own.width else total
        if own.residual is not None:
            x = x + own.residual.reshape(total.shape).contiguous()
            outputs.append(x.to(total.dtype))
        if own.width:
            weight, bias = (y if y is None else y.flatten().to(wide) for y in (own.weight, own.bias))
            weight = weight + own.weight_offset if weight is not None and own.weight_offset else weight
            norm = Norm(x, "layer" if own.centred else "rms", own.eps)
            normed = norm.compute(x.reshape(-1, own.width), own.dynamic_eps, weight, bias, None, None)
            outputs.append(normed.to(total.dtype).view(total.shape))
    return outputs


def _checked(inputs: Sequence[Tensor], *columns: Sequence[Any]) -> list[Epilogue]:
    """The kernel would read past the end of an operand that is too small."""
    if len(inputs) not in (1, 2) or any(len(column) != len(inputs) for column in columns):
        raise ValueError("all_reduce takes one or two inputs, and in each other list an item for each of them")
    epilogues = [Epilogue(*row) for row in zip(*columns, strict=True)]
    for x, own in zip(inputs, epilogues, strict=True):
        if own.width < 0 or (own.width and x.numel() % own.width != 0):
            raise ValueError(f"shape {list(x.shape)} cannot be cut into rows of {own.width}")
        if own.dynamic_eps is not None and own.dynamic_eps.ndim:
            raise ValueError(f"dynamic_eps must have no axes, not shape {list(own.dynamic_eps.shape)}")
        for name, count in (("residual", x.numel()), ("weight", own.width), ("bias", own.width)):
            operand = getattr(own, name)
            if operand is not None and (operand.numel(), operand.dtype, operand.device) != (count, x.dtype, x.device):
                raise ValueError(f"the {name} must have {count} elements of {x.dtype} on {x.device}")
    if (inputs[0].dtype, inputs[0].device) != (inputs[-1].dtype, inputs[-1].device):
        raise ValueError("the inputs must have one dtype and one device")
    return epilogues


def _allocate(inputs: list[Tensor], dim: int | None, group: str, staging: str | None, *columns: Any) -> list[Tensor]:
    return [y for x, own in zip(inputs, _checked(inputs, *columns), strict=True) for y in own.allocate(x)]


class _Totals(torch.autograd.Function):
    """A sum over the ranks is its own gradient."""

    @staticmethod
    def forward(ctx: Any, route: tuple[Any, ...], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.route = route
        return tuple(ALL_REDUCE(list(inputs), *route, *columns_of([Epilogue()] * len(inputs))))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        return None, *_Totals.apply(ctx.route, *grads)


def _differentiable(inputs: list[Tensor], dim: int | None, group: str, staging: str | None, *columns: Any) -> Any:
    epilogues = _checked(inputs, *columns)
    return _finished(_Totals.apply((dim, group, staging), *inputs), epilogues)


ALL_REDUCE = collective_op("all_reduce", _run, _allocate, differentiable=_differentiable)
