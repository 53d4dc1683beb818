"""A chain, and what can be read from its stages."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.kernels.tuning import names
from fusewright.ops.stages.cat import Cat
from fusewright.ops.stages.operands import Described, working_dtype
from fusewright.ops.stages.stage import ROWS, SKELETONS, Operand, Stage, flat, mapped
from fusewright.ops.stages.store import Store


class Chain:
    """Its outputs, each with the stages that it is computed from. Outputs may share stages."""

    def __init__(self, *outputs: Store) -> None:
        self.outputs = outputs

    @functools.cached_property
    def stages(self) -> list[Stage]:
        return in_order(self.outputs)

    @functools.cached_property
    def leaves(self) -> list[Operand]:
        """The tensors that it reads, and any symbolic sizes."""
        return leaves_of(self.stages)

    @functools.cached_property
    def activations(self) -> list[Operand]:
        """The leaves that flow through it, rather than scale or steer it."""
        return activations_of(self.outputs)

    @functools.cached_property
    def skeleton(self) -> str | None:
        return skeleton_of(self.stages)

    @property
    def tuning_table(self) -> str:
        return names.most_specific(stage.tuning_table() for stage in self.stages)

    def with_leaves(self, change: Callable[[Operand], Operand]) -> Chain:
        new: dict[Stage, Any] = {}
        changed = {id(leaf): change(leaf) for leaf in self.leaves}
        for stage in self.stages:
            new[stage] = stage.with_operands(lambda x: new[x] if isinstance(x, Stage) else changed[id(x)])
        return Chain(*(new[output] for output in self.outputs))

    @functools.cached_property
    def described(self) -> dict[Stage, Described]:
        """What each stage's result is like. Raises `ValueError` for a bad operand."""
        found: dict[Stage, Described] = {}
        for stage in self.stages:
            given = {
                name: mapped(x, lambda x: found[x] if isinstance(x, Stage) else x)
                for name, x in stage.operands().items()
            }
            found[stage] = stage.describe(**given)
        return found

    def empty_outputs(self) -> list[Tensor]:
        """For one that mutates, the tensor itself."""
        results = ((output, self.described[output]) for output in self.outputs)
        return [own.into if own.mutates else self.leaves[0].new_empty(x.shape, dtype=x.dtype) for own, x in results]

    def reference(self) -> list[Tensor]:
        """Computes in float32 at least, and rounds each output once."""
        stored = [self.described[output] for output in self.outputs]
        widest = working_dtype(*stored, *(x for x in self.leaves if isinstance(x, Tensor) and x.ndim))
        values = evaluated(self.stages, lambda stage: stage.compute, lambda x: x.to(widest))
        rounded = zip(self.outputs, stored, strict=True)
        return [values[own].to(like.dtype, copy=not isinstance(own.value, Stage)) for own, like in rounded]

    @property
    def uses_float64(self) -> bool:
        """In an operand other than a scalar, or in a result."""
        tensors: list[Any] = [x for x in self.leaves if isinstance(x, Tensor) and x.ndim]
        return any(x.dtype == torch.float64 for x in tensors + [self.described[own] for own in self.outputs])


def evaluated(stages: Iterable[Stage], method: Callable[[Stage], Any], read: Callable[[Any], Any]) -> dict[Stage, Any]:
    """Each stage's result. `read` prepares every operand that is not raw."""
    values: dict[Stage, Any] = {}

    def found(operand: Operand) -> Any:
        return values[operand] if isinstance(operand, Stage) else operand

    for stage in stages:
        given = {
            name: mapped(operand, found if name in stage.raw else lambda x: read(found(x)))
            for name, operand in stage.operands().items()
        }
        values[stage] = method(stage)(**given)
    return values


def in_order(results: Iterable[Operand]) -> list[Stage]:
    """The stages behind some results, each after those that it reads."""
    return list(_visited(results, {}))


def _visited(operands: Iterable[Operand], found: dict[Stage, None]) -> dict[Stage, None]:
    """No closure, since one that calls itself would keep the tensors alive until the collector runs."""
    for operand in operands:
        if isinstance(operand, Stage) and operand not in found:
            _visited(operand.reads, found)[operand] = None
    return found


def leaves_of(stages: Iterable[Stage]) -> list[Operand]:
    return list({id(x): x for stage in stages for x in stage.reads if not isinstance(x, Stage)}.values())


def activations_of(results: Iterable[Operand]) -> list[Operand]:
    own = list(results)
    given = flat(tuple(getattr(stage, name) for stage in in_order(own) for name in stage.activations))
    return list({id(x): x for x in (*own, *given) if not isinstance(x, Stage)}.values())


def skeleton_of(stages: Sequence[Stage]) -> str | None:
    """The simplest that every stage can be part of, apart from those of a prologue."""
    first = in_order(getattr(stage, name) for stage in stages for name in stage.prologue)
    if not all(ROWS in stage.fits() for stage in first):
        return None
    fitting = {stage.fits() for stage in stages if stage not in first}
    return next((name for name in SKELETONS if all(name in own for own in fitting)), None)


def parts_of(output: Store) -> tuple[Operand, ...]:
    """What is written, each in its own place."""
    return output.value.parts if isinstance(output.value, Cat) else (output.value,)
