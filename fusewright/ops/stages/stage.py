"""What every stage has."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeAlias

from fusewright.ops.stages.operands import Described, check_activation, check_operand

# An earlier stage, or a tensor. In a pass, a node of the graph stands in for the tensor.
Operand: TypeAlias = Any

SKELETONS = "rows", "rotary", "matmul", "attention", "experts", "router"
ROWS, ROTARY, MATMUL, ATTENTION, EXPERTS, ROUTER = SKELETONS

_NUMBERS = (int, float)

STAGES: dict[str, type[Stage]] = {}


class Stock(NamedTuple):
    """How Inductor's own code for a stage compares with one kernel at the memory floor."""

    slowdown: float = 1.0
    launches: int = 1
    slows_small_launches: bool = False  # whether the slowdown is in a launch's latency too


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """One step of a kernel. The fields that `compute` takes are its operands, and the others its options."""

    operand_names: ClassVar[tuple[str, ...]]
    activations: ClassVar[tuple[str, ...]] = ("x",)  # the full-size operands; the result is like the first
    raw: ClassVar[tuple[str, ...]] = ()  # operands that it takes as they lie in memory; the others are widened
    in_memory: ClassVar[tuple[str, ...]] = ()  # operands that are widened, but that no earlier stage can compute
    prologue: ClassVar[tuple[str, ...]] = ()  # raw operands that stages of the row skeleton may compute first
    tables: ClassVar[tuple[str, ...]] = ()  # operands that one index may gather
    skeletons: ClassVar[tuple[str, ...]] = (ROWS,)  # those that it can be part of, its own first
    reduces: ClassVar[bool] = False  # whether it must see a whole row before it has a result
    shares_a_launch: ClassVar[bool] = False  # with another chain's stage that differs only in its activations

    def __init_subclass__(cls) -> None:
        cls.operand_names = tuple(inspect.signature(cls.compute).parameters)[1:]
        STAGES[cls.__name__] = cls

    def compute(self, *operands: Any, **by_name: Any) -> Any:
        """The reference, in PyTorch."""
        raise NotImplementedError

    def on_device(self, *operands: Any, **by_name: Any) -> Any:
        """The device code, as arithmetic on terms. Most references serve as they are."""
        return self.compute(*operands, **by_name)

    def describe(self, *operands: Any, **by_name: Any) -> Described:
        """Checks the operands, and says what the result is like."""
        like = by_name.pop(self.activations[0])
        check_activation(self.activations[0], like)
        for name, operand in by_name.items():
            check_operand(name, operand, like)
        return Described.like(like)

    def fits(self) -> tuple[str, ...]:
        """Its skeletons, given its options."""
        return self.skeletons

    def axes(self) -> tuple[int, ...]:
        """The axes that it needs whole. A view that keeps them can be taken before the stage as well as after."""
        return (-1,) if self.reduces else ()

    def over(self, axes: tuple[int, ...]) -> Stage | None:
        """The same stage once a view has moved or split its axes, or None if it cannot follow."""
        return self if axes == self.axes() else None

    def tuning_table(self) -> str | None:
        return None

    def stock(self, result: Described) -> Stock | None:
        """None for a stage that costs Inductor nothing beside the others."""
        return None

    def operands(self) -> dict[str, Operand]:
        return {name: getattr(self, name) for name in self.operand_names}

    @functools.cached_property
    def reads(self) -> list[Operand]:
        """Every tensor, earlier stage and symbolic size among its operands."""
        return flat(tuple([getattr(self, name) for name in self.operand_names]))

    @classmethod
    @functools.cache
    def field_names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.field_names() if name not in self.operand_names}

    def with_operands(self, change: Callable[[Operand], Operand]) -> Stage:
        """Changes each of its `reads`."""
        changed = {name: mapped(getattr(self, name), change) for name in self.operand_names}
        return type(self)(**self.options(), **changed)

    def follows(self, is_wanted: Callable[[Stage], bool]) -> bool:
        """Whether its activations have come through such a stage."""
        earlier = (x for name in self.activations for x in flat(getattr(self, name)) if isinstance(x, Stage))
        return any(is_wanted(stage) or stage.follows(is_wanted) for stage in earlier)


def mapped(operand: Operand, change: Callable[[Operand], Any]) -> Any:
    if type(operand) is tuple:
        return tuple([mapped(item, change) for item in operand])
    return operand if operand is None or isinstance(operand, _NUMBERS) else change(operand)


def flat(operand: Operand) -> list[Operand]:
    """The tensors, stages and symbolic sizes in an operand."""
    if type(operand) is not tuple:
        return [] if operand is None or isinstance(operand, _NUMBERS) else [operand]
    return [x for item in operand if item is not None for x in flat(item)]
