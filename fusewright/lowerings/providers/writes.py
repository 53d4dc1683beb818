"""Turns a chain's stages into the terms that a skeleton computes, and says where each is written."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from fusewright.kernels.terms import Term, Write, load
from fusewright.ops.chains.chain import Chain, evaluated, in_order, parts_of
from fusewright.ops.stages.cat import Cat
from fusewright.ops.stages.stage import Stage
from fusewright.ops.stages.store import Store


def writes_of(chain: Chain, outputs: Sequence[Tensor | None], reads_them: bool) -> list[Write]:
    """An output that is None is not wanted."""
    wanted = [(store, out) for store, out in zip(chain.outputs, outputs, strict=True) if out is not None]
    stages = in_order(part for store, _ in wanted for part in parts_of(store))
    values = evaluated(stages, lambda stage: stage.on_device, _as_term)
    writes = []
    for store, out in wanted:
        whole, slots = store.place(out, chain.described.get(store.value) or store.value)
        for part, place in zip(parts_of(store), _places(chain, store, whole), strict=True):
            value = values[part] if isinstance(part, Stage) else load(part)
            writes.append(Write(value, place, reads_them or store.mutates, slots))
    return writes


def _as_term(operand: Any) -> Term:
    return operand if isinstance(operand, Term) else load(operand)


def _places(chain: Chain, store: Store, out: Tensor) -> Iterator[Tensor]:
    """Goes by strides, since a slice of symbolic sizes would guard on them."""
    if not isinstance(store.value, Cat):
        yield out
        return
    offset, axis = out.storage_offset(), store.value.axis
    for part in store.value.parts:
        sizes = list(out.shape)
        sizes[axis] = (chain.described[part] if isinstance(part, Stage) else part).shape[axis]
        yield out.as_strided(sizes, out.stride(), offset)
        offset += sizes[axis] * out.stride(axis)
