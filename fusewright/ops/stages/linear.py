"""Linear layers. Each takes `x[..., K]`, and `weight[N, K]` as it lies in memory."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from fusewright.kernels.terms import Product, Term, load
from fusewright.kernels.tuning.names import GEMM
from fusewright.ops.stages.cat import Cat
from fusewright.ops.stages.operands import Described, Shaped, check_activation, check_operand, listed, without_autocast
from fusewright.ops.stages.stage import MATMUL, Operand, Stage


@dataclasses.dataclass(frozen=True, eq=False)
class Matmul(Stage):
    activations = ()
    raw: ClassVar[tuple[str, ...]] = ("x", "weight", "bias")
    skeletons: ClassVar[tuple[str, ...]] = (MATMUL,)
    is_bare: ClassVar[bool] = False  # whether a vendor's matmul does all of it

    x: Operand
    weight: Operand
    bias: Operand | None

    def axes(self) -> tuple[int, ...]:
        return (-1,)

    def over(self, axes: tuple[int, ...]) -> None:
        """Its operands do not broadcast against its result, so no view can be handed on to them."""


@dataclasses.dataclass(frozen=True, eq=False)
class Linear(Matmul):
    """`x @ weight.T + bias`. An x that earlier stages compute is rounded to the weight's dtype."""

    prologue = ("x",)
    is_bare = True
    is_wide: ClassVar[bool] = False

    def compute(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        rows = x.to(weight.dtype).unsqueeze(0).flatten(0, -2)  # torch 2.11 cannot trace the gradient of `linear` here
        with without_autocast(x.device.type):
            product = rows @ weight.T if bias is None else bias.addmm(rows, weight.T)
        return product.view(*x.shape[:-1], weight.shape[0])

    def on_device(self, x: Tensor | Term, weight: Tensor, bias: Tensor | None) -> Term:
        product = Product("", (), True, x=x, weight=weight, is_wide=self.is_wide)
        return product if bias is None else product + load(bias)

    def describe(self, x: Shaped, weight: Tensor, bias: Tensor | None) -> Described:
        check_activation("x", x)
        x = x._replace(dtype=weight.dtype) if isinstance(x, Described) else x
        check_weight("weight", weight, x, bias)
        return Described([*x.shape[:-1], weight.shape[0]], x.dtype, x.device)

    def tuning_table(self) -> str:
        return "linears"


@dataclasses.dataclass(frozen=True, eq=False)
class WideLinear(Linear):
    """The same for one row, in float32 whatever the weight's dtype: neither x nor the result is rounded to it."""

    is_wide = True

    def compute(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return super().compute(x, weight.float(), None if bias is None else bias.float())

    def describe(self, x: Shaped, weight: Tensor, bias: Tensor | None) -> Described:
        return super().describe(Described.like(x), weight, bias)._replace(dtype=torch.float32)


@dataclasses.dataclass(frozen=True, eq=False)
class LinearGelu(Linear):
    """`gelu(x @ weight.T + bias)` with the tanh approximation, as vendors' matmuls have it. It is in no skeleton."""

    skeletons = ()
    is_bare = False

    def compute(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functional.gelu(super().compute(x, weight, bias), approximate="tanh")


@dataclasses.dataclass(frozen=True, eq=False)
class LinearOfParts(Matmul):
    """`cat(x, -1) @ weight.T + bias`, as a vendor's matmul for each part, so that nothing is joined."""

    skeletons = ()

    def compute(self, x: tuple[Tensor, ...], weight: Tensor, bias: Tensor | None) -> Tensor:
        with without_autocast(weight.device.type):
            return torch.cat(x, -1) @ weight.T if bias is None else bias.addmm(torch.cat(x, -1), weight.T)

    def describe(self, x: tuple[Shaped, ...], weight: Tensor, bias: Tensor | None) -> Described:
        check_weight("weight", weight, joined := Cat(x, -1).describe(x), bias)
        return joined._replace(shape=[*joined.shape[:-1], weight.shape[0]])


@dataclasses.dataclass(frozen=True, eq=False)
class Int8Linear(Matmul):
    """`(x @ weight.T) * x_scale * weight_scale + bias`, with the products summed exactly."""

    raw = ("x", "weight")

    x_scale: Operand | None
    weight_scale: Operand | None

    def compute(self, x: Tensor, weight: Tensor, bias: Any, x_scale: Any, weight_scale: Any) -> Tensor:
        # Float64 holds the sums exactly too, and takes any shape on any device, which `_int_mm` does not.
        return _scaled((x.double() @ weight.double().T).long().int(), x_scale, weight_scale, bias)

    def on_device(self, x: Tensor, weight: Tensor, bias: Any, x_scale: Any, weight_scale: Any) -> Term:
        return _scaled(Product("", (), True, x=x, weight=weight), x_scale, weight_scale, bias)

    def describe(self, x: Tensor, weight: Tensor, bias: Any, x_scale: Any, weight_scale: Any) -> Described:
        if x.dtype != torch.int8 or x.ndim == 0:
            raise ValueError(f"x must be an int8 tensor with at least one axis, not {x.dtype} {list(x.shape)}")
        check_weight("weight", weight, x)
        result = Described([*x.shape[:-1], weight.shape[0]], torch.bfloat16, x.device)
        check_operand("x_scale", x_scale, result, width=1)
        for name, vector in (("weight_scale", weight_scale), ("bias", bias)):
            if vector is not None and vector.ndim > 1:
                raise ValueError(f"{name} must be [N] or a scalar, not {list(vector.shape)}")
            check_operand(name, vector, result)
        return result

    def tuning_table(self) -> str:
        return GEMM


@dataclasses.dataclass(frozen=True, eq=False)
class Adapter(Stage):
    """A product of a low-rank adapter, with many rows. A vendor's matmul runs it, so it is in no skeleton."""

    activations: ClassVar[tuple[str, ...]] = ()
    skeletons = ()

    x: Operand
    weight: Operand

    def axes(self) -> tuple[int, ...]:
        return (-2, -1)


@dataclasses.dataclass(frozen=True, eq=False)
class Stacked(Adapter):
    """`x @ weight.T`, where the weight is those of several adapters, of these `ranks`."""

    raw = ("x", "weight")

    ranks: tuple[int, ...]

    def compute(self, x: Tensor, weight: Tensor) -> Tensor:
        with without_autocast(x.device.type):
            return x @ weight.T

    def describe(self, x: Tensor, weight: Tensor) -> Described:
        check_weight("weight", weight, x)
        return Described([*x.shape[:-1], weight.shape[0]], x.dtype, x.device)


@dataclasses.dataclass(frozen=True, eq=False)
class Accumulated(Adapter):
    """`total + gain * x @ weight.T`, rounded once."""

    raw = ("x", "weight", "total")

    total: Operand
    gain: float

    def compute(self, x: Tensor, weight: Tensor, total: Tensor) -> Tensor:
        with without_autocast(x.device.type):
            return total.addmm(x, weight.T, alpha=self.gain)

    def describe(self, x: Tensor, weight: Tensor, total: Tensor) -> Described:
        check_weight("weight", weight, x)
        check_operand("total", total, result := Described([*x.shape[:-1], weight.shape[0]], x.dtype, x.device))
        return result


def check_weight(name: str, weight: Shaped, x: Shaped, bias: Shaped | None = None) -> None:
    shapes = [listed(tensor.shape) for tensor in (x, weight, bias) if tensor is not None]
    if len(shapes[1]) != 2 or shapes[1][1:] != shapes[0][-1:] or shapes[2:] not in ([], [shapes[1][:1]]):
        expected = f"x and {name} must be [..., K] and [N, K]"
        expected = expected if bias is None else f"x, {name} and bias must be [..., K], [N, K] and [N]"
        raise ValueError(f"{expected}, not {', '.join(map(str, shapes))}")
    if any(t is not None and (t.dtype, t.device) != (x.dtype, x.device) for t in (weight, bias)):
        raise ValueError(f"{name}{'' if bias is None else ' and bias'} must be {x.dtype} on {x.device}, like x")


def _scaled(total: Any, x_scale: Any, weight_scale: Any, bias: Any) -> Any:
    for scale in (x_scale, weight_scale):
        total = total if scale is None else total * scale
    return total if bias is None else total + bias
