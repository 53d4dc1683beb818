"""Launch plans for the experts skeleton: one launch for each layer. Several tokens also take a sort and a sum."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.common.errors import UnsupportedError
from fusewright.common.sizes import Size, hint, same
from fusewright.kernels import strides, targets, terms, tuning
from fusewright.kernels.launch import Constant, Launch, Written, blocks, power_of_two_above
from fusewright.kernels.plans import rows as row_plans
from fusewright.kernels.plans.precision import precision_for
from fusewright.kernels.source import pure_function
from fusewright.kernels.targets import Family
from fusewright.kernels.terms import Load, OfExpert, OverChoices, Product, RoutedProduct, Term, Write
from fusewright.kernels.triton.experts import (
    fusewright_experts,
    fusewright_experts_of_one_token,
    fusewright_pairs_by_expert,
)
from fusewright.kernels.tuning import experts as tiles
from fusewright.kernels.tuning.matmul import Problem

_DEEPEST, _MOST_HELD = 32768, 16  # for one token, whose loop is unrolled
_PAIRS, _SORTING_WARPS = 512, 4  # that a program looks through at a time


def plan(writes: Sequence[Write], table: str) -> Iterator[Launch]:
    for write in writes:
        sums = terms.of_kind(OverChoices, [write.value])
        if not sums:
            yield from _Layer(write.value).launches(write.out)
            continue
        _check_is_pointwise(write.value, (Load, OverChoices, Product), is_possible=len(sums) == 1)
        layer, shared = _Layer(sums[0].summand), terms.of_kind(Product, [write.value])
        if layer.is_one_token or shared:
            yield from layer.launches(write.out.unsqueeze(1), write.value, _Shared(shared) if shared else None)
            continue
        each = layer.scratch(torch.bfloat16 if layer.weight.dtype == torch.bfloat16 else torch.float32)
        yield from layer.launches(each)
        total = functools.reduce(operator.add, map(terms.load, each.unbind(1)))
        summed = write._replace(value=terms.substituted(write.value, {sums[0]: total}))
        yield from row_plans.plan([summed], tuning.POINTWISE)


def _check_is_pointwise(value: Term, kinds: tuple[type, ...], is_possible: bool = True) -> None:
    if not is_possible or not all(term.code or type(term) in kinds for term in terms.in_order([value])):
        raise UnsupportedError("only pointwise work can follow the experts' products")


class _Shared:
    """A layer of a shared expert: products of one row, and the `value` that is written of them, if any."""

    def __init__(self, products: Sequence[Product], value: Term | None = None) -> None:
        self.products, self._value = products, value
        self.columns, self._depth = map(strides.constant, products[0].weight.shape)
        self.x = products[0].x
        self.out: Tensor
        are_alike = all(own.x is self.x and own.weight.shape == products[0].weight.shape for own in products)
        if not are_alike or not 0 < self._depth <= _DEEPEST:
            raise UnsupportedError("the shared expert's products differ in their input or their size, or are too deep")

    def earlier(self) -> _Shared:
        """The layer that computes x, which from here on is read from where that one writes it."""
        if not isinstance(value := self.x, Term):
            raise UnsupportedError("the shared expert has one layer, and the routed ones two")
        products = terms.of_kind(Product, [value])
        _check_is_pointwise(value, (Load, Product), bool(products))
        layer = _Shared(products, value)
        self.x = layer.out = self.products[0].weight.new_empty((1, self._depth))
        return layer

    def arguments(self, family: Family) -> dict[str, Any]:
        if not isinstance(self.x, Tensor):
            raise UnsupportedError("the shared expert has more layers than the routed ones")
        weights = tuple((own.weight, *own.weight.stride()) for own in self.products)
        given: tuple[Any, ...] = (self.x, 0, self.x.stride(-1)), weights, Constant(self.columns)
        constants: tuple[Any, ...] = self._depth, tiles.streamed_block(self._depth, family)
        if self._value:
            loads = terms.of_kind(Load, [self._value])
            given += (
                tuple(_in_memory(load, [1, 1, self.columns], self.x) for load in loads),
                (Written(self.out), 0, 0, 1),
            )
            constants += (pure_function(self._value, {"sums": self.products, "values": loads}),)
        return {"shared": given, "SHARED": constants}


class _Layer:
    """Products of one x, and the work on them for each pair."""

    def __init__(self, value: Term, sorts: dict[Any, dict[str, Tensor]] | None = None) -> None:
        self._sorts = {} if sorts is None else sorts  # that the layers before it have launched
        self._value, self._products = value, terms.of_kind(RoutedProduct, [value])
        self._operands: list[Any] = [term for term in terms.in_order([value]) if isinstance(term, Load | OfExpert)]
        _check_is_pointwise(value, (Load, OfExpert, RoutedProduct), bool(self._products))
        first = self._first = self._products[0]
        self.weight, self._columns = first.weight, len(first.columns)
        self._tokens, self._choices = first.chosen.shape[0], strides.constant(first.chosen.shape[1])
        self._experts, _, self._depth = map(strides.constant, first.weight.shape)
        if not all(map(self._is_alike, [*self._products, *self._operands])):
            raise UnsupportedError("the products that meet differ in their input, their experts or their size")
        self._slots = self._experts + first.may_be_absent
        self._is_transposed = not same(self.weight.stride(2), 1)
        is_small = 0 < self._depth <= _DEEPEST and self._choices <= _MOST_HELD
        self.is_one_token = same(self._tokens, 1) and is_small and not self._is_transposed

    def _is_alike(self, term: Term) -> bool:
        first = self._first
        if isinstance(term, OfExpert):
            return term.chosen is first.chosen and hint(term.table.shape[0]) == self._experts
        if not isinstance(term, RoutedProduct):
            return True
        sizes = hint(term.weight.shape[0]), len(term.columns), term.may_be_absent, term.weight.dtype
        is_of_one_input = term.x is first.x and term.chosen is first.chosen
        return is_of_one_input and sizes == (self._experts, self._columns, first.may_be_absent, self.weight.dtype)

    def scratch(self, dtype: torch.dtype) -> Tensor:
        return self.weight.new_empty((self._tokens, self._choices, self._columns), dtype=dtype)

    def launches(
        self, out: Tensor, after_the_sum: Term | None = None, shared: _Shared | None = None
    ) -> Iterator[Launch]:
        if isinstance(x := self._first.x, Term):
            earlier = _Layer(x, self._sorts)
            yield from earlier.launches(x := earlier.scratch(self.weight.dtype), None, shared and shared.earlier())
        chosen, pairs = self._first.chosen, [self._tokens, self._choices]
        routing = {"chosen": (chosen, *chosen.stride()), "EXPERTS": self._experts, "CHOICES": self._choices}
        routing["MAY_BE_ABSENT"] = self._first.may_be_absent
        arguments = routing | {
            "x": (x, *strides.strides_over([*pairs, self._depth], x)),
            "operands": tuple(self._operand(term, [*pairs, self._columns]) for term in self._operands),
            "out": (Written(out), *out.stride()),
            "columns": Constant(self._columns),
            "DEPTH": self._depth,
        }
        if self.is_one_token:
            yield self._of_one_token(arguments, after_the_sum, shared)
            return
        if shared:
            raise UnsupportedError("a shared expert joins the launches of one token alone")
        if (key := (id(chosen), self._experts, self._first.may_be_absent)) not in self._sorts:
            sizes = {"order": self._tokens * self._choices, "spans": 2 * self._slots}
            self._sorts[key] = {name: chosen.new_empty(size, dtype=torch.int32) for name, size in sizes.items()}
            routing |= {name: Written(own) for name, own in self._sorts[key].items()}
            routing |= {"tokens": self._tokens, "BLOCK": _PAIRS}
            yield Launch(fusewright_pairs_by_expert, self._slots, _SORTING_WARPS, routing)
        yield self._by_expert(arguments | self._sorts[key])

    def _of_one_token(self, arguments: dict[str, Any], after_the_sum: Term | None, shared: _Shared | None) -> Launch:
        held = power_of_two_above(self._choices) if after_the_sum else 1
        tile = tiles.for_one_token(self._problem(1), held, family := targets.target_of(self.weight.device).family)
        arguments |= shared.arguments(family) if shared else {"shared": (), "SHARED": ()}
        arguments |= self._weights(self._products) | {"later": (), "AFTER_THE_SUM": None}
        if after_the_sum:
            loads, sums = terms.of_kind(Load, [after_the_sum]), terms.of_kind(OverChoices, [after_the_sum])
            arguments["later"] = tuple(self._operand(load, [1, 1, self._columns]) for load in loads)
            given: dict[str, Any] = {"sums": sums, "beside": shared.products if shared else (), "values": loads}
            arguments["AFTER_THE_SUM"] = pure_function(after_the_sum, given)
        arguments |= {"HELD": held, "BLOCK_N": tile.block_size_n, "BLOCK_K": tile.block_size_k}
        programs = blocks(self._choices, held) * blocks(self._columns, tile.block_size_n)
        programs += blocks(shared.columns, tile.block_size_n) if shared and not after_the_sum else 0
        return Launch(fusewright_experts_of_one_token, programs, tile.num_warps, arguments)

    def _by_expert(self, arguments: dict[str, Any]) -> Launch:
        device, pairs = self.weight.device, self._tokens * self._choices
        targets.check_matmul(device)
        problem = self._problem(blocks(hint(pairs), self._experts))
        tile = tiles.for_each_expert(problem, targets.compute_units(device), targets.target_of(device).family)
        by_pair, in_order = hint(pairs) < self._experts, sorted(self._products, key=lambda own: own.columns.start)
        arguments |= self._weights(in_order) | {"IS_INTERLEAVED": False}
        if _alternate(in_order):
            whole = range(in_order[0].columns.start, in_order[1].columns[-1] + 1)
            arguments |= {"weights": (_matrices(dataclasses.replace(in_order[0], columns=whole)),)}
            arguments |= {"IS_INTERLEAVED": True}
        arguments |= {"tokens": self._tokens, "BY_PAIR": by_pair, "PRECISION": precision_for(self.weight.dtype, device)}
        arguments |= {"BLOCK_M": tile.block_size_m, "BLOCK_N": tile.block_size_n, "BLOCK_K": tile.block_size_k}
        programs = (pairs if by_pair else self._slots) * blocks(self._columns, tile.block_size_n)
        return Launch(fusewright_experts, programs, tile.num_warps, arguments, options={"num_stages": tile.num_stages})

    def _problem(self, rows: int) -> Problem:
        sizes = rows, self._columns, self._depth, self.weight.element_size(), 4
        return Problem(*sizes, len(self._products), self._is_transposed)

    def _weights(self, products: Sequence[RoutedProduct]) -> dict[str, Any]:
        epilogue = pure_function(self._value, {"sums": products, "values": self._operands})
        return {"weights": tuple(map(_matrices, products)), "EPILOGUE": epilogue}

    def _operand(self, term: Load | OfExpert, shape: Sequence[Size]) -> tuple[Any, ...]:
        if isinstance(term, OfExpert):
            return term.table, 0, 0, strides.strides_over(shape[-1:], term.table[0])[0], term.table.stride(0)
        return _in_memory(term, shape, self.weight)


def _in_memory(load: Load, shape: Sequence[Size], like: Tensor) -> tuple[Any, ...]:
    if load.tensor.device != like.device:
        raise UnsupportedError("an operand is on the host")
    return load.tensor, *strides.strides_over(shape, load.tensor), 0


def _matrices(product: RoutedProduct) -> tuple[Any, ...]:
    weight = product.weight[:, product.columns.start : product.columns.stop : product.columns.step]
    return weight, *weight.stride()


def _alternate(products: Sequence[RoutedProduct]) -> bool:
    if len(products) != 2 or products[0].weight is not products[1].weight:
        return False
    even, odd = (product.columns for product in products)
    return even.step == odd.step == 2 and odd.start == even.start + 1
