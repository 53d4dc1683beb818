"""The layers of a mixture. A *pair* is a token with one of its choices, and tensors are `[tokens, choices, lanes]`.

`chosen[tokens, choices]` holds the experts' numbers. A negative one wraps, and any other outside is an error.
"""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar

import torch
from torch import Tensor

from fusewright.common.sizes import broadcasts_to, hint
from fusewright.kernels.terms import OfExpert, OverChoices, Product, RoutedProduct, Term
from fusewright.ops.stages.linear import check_weight
from fusewright.ops.stages.operands import Described, Shaped, check_activation, listed, without_autocast
from fusewright.ops.stages.stage import EXPERTS, Operand, Stage


@dataclasses.dataclass(frozen=True, eq=False)
class ExpertStage(Stage):
    activations = ()
    skeletons = (EXPERTS,)

    def axes(self) -> tuple[int, ...]:
        return (-1,)

    def over(self, axes: tuple[int, ...]) -> None:
        """Its operands do not broadcast against its result, so no view can be handed on to them."""


@dataclasses.dataclass(frozen=True, eq=False)
class Routed(ExpertStage):
    """`weight[chosen, columns] @ x`, for `weight[experts, N, K]`. An x that earlier stages compute is rounded first."""

    raw: ClassVar[tuple[str, ...]] = ("x", "weight", "chosen")

    x: Operand
    weight: Operand
    chosen: Operand
    columns: tuple[int, int, int]  # a start, a stop and a step
    may_be_absent: bool = False  # whether a number outside is another rank's expert, whose product is 0 here

    def compute(self, x: Tensor, weight: Tensor, chosen: Tensor) -> Tensor:
        here = chosen.clamp(0, weight.shape[0] - 1) if self.may_be_absent else chosen
        with without_autocast(x.device.type):
            product = (weight[:, slice(*self.columns)][here] @ x.to(weight.dtype).unsqueeze(-1)).squeeze(-1)
        return product.where((here == chosen).unsqueeze(-1), 0) if self.may_be_absent else product

    def on_device(self, x: Tensor | Term, weight: Tensor, chosen: Tensor) -> Term:
        how = {"chosen": chosen, "columns": range(*self.columns), "may_be_absent": self.may_be_absent}
        return RoutedProduct("", (), True, x=x, weight=weight, **how)  # type: ignore[arg-type]

    def describe(self, x: Shaped, weight: Tensor, chosen: Tensor) -> Described:
        result = _of_pairs("weight", weight, 3, chosen, self.columns)
        pairs = [*chosen.shape, weight.shape[2]]
        if not broadcasts_to(x.shape, pairs) or listed(x.shape[-1:]) != listed(pairs[-1:]):
            raise ValueError(f"x has shape {listed(x.shape)}, but the weight and the choices need {listed(pairs)}")
        if x.device != weight.device or (isinstance(x, Tensor) and x.dtype != weight.dtype):
            raise ValueError(f"x must be {weight.dtype} on {weight.device}, like the weight")
        return result


@dataclasses.dataclass(frozen=True, eq=False)
class Shared(ExpertStage):
    """`x @ weight.T`, in an expert that every token meets. Its tensors have no axis for the choices."""

    raw = ("x", "weight")

    x: Operand
    weight: Operand

    def compute(self, x: Tensor, weight: Tensor) -> Tensor:
        with without_autocast(x.device.type):
            return x.to(weight.dtype) @ weight.T

    def on_device(self, x: Tensor | Term, weight: Tensor) -> Term:
        return Product("", (), True, x=x, weight=weight)

    def describe(self, x: Shaped, weight: Tensor) -> Described:
        check_weight("weight", weight, x._replace(dtype=weight.dtype) if isinstance(x, Described) else x)
        return Described([*x.shape[:-1], weight.shape[0]], weight.dtype, weight.device)


@dataclasses.dataclass(frozen=True, eq=False)
class ExpertVector(ExpertStage):
    """`table[chosen, columns]`, such as a bias."""

    raw = ("table", "chosen")

    table: Operand
    chosen: Operand
    columns: tuple[int, int, int]

    def compute(self, table: Tensor, chosen: Tensor) -> Tensor:
        return table[:, slice(*self.columns)][chosen]

    def on_device(self, table: Tensor, chosen: Tensor) -> Term:
        return OfExpert("", (), True, table=table[:, slice(*self.columns)], chosen=chosen)

    def describe(self, table: Tensor, chosen: Tensor) -> Described:
        return _of_pairs("table", table, 2, chosen, self.columns)


@dataclasses.dataclass(frozen=True, eq=False)
class Combined(ExpertStage):
    """The sum over each token's choices."""

    x: Operand

    def compute(self, x: Tensor) -> Tensor:
        return x.sum(1)

    def on_device(self, x: Term) -> Term:
        return OverChoices("", (), True, summand=x)

    def describe(self, x: Any) -> Described:
        if x.ndim != 3:
            raise ValueError(f"x must be [tokens, choices, lanes], not {listed(x.shape)}")
        return Described([x.shape[0], x.shape[2]], x.dtype, x.device)


def _of_pairs(name: str, stacked: Tensor, rank: int, chosen: Tensor, columns: tuple[int, int, int]) -> Described:
    check_activation(name, stacked)
    if stacked.ndim != rank or not hint(stacked.shape[0]):
        raise ValueError(f"{name} must have {rank} axes and at least one expert, not {listed(stacked.shape)}")
    if chosen.ndim != 2 or chosen.dtype not in (torch.int32, torch.int64) or chosen.device != stacked.device:
        raise ValueError(f"chosen must be [tokens, choices] of int32 or int64 on {stacked.device}")
    if not 0 <= columns[0] < columns[1] <= hint(stacked.shape[1]) or columns[2] < 1:
        raise ValueError(f"{name} has {hint(stacked.shape[1])} columns, which do not hold range{columns}")
    return Described([*chosen.shape, len(range(*columns))], stacked.dtype, stacked.device)
