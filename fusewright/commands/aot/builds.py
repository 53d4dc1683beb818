"""Every compilation that a target needs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

from fusewright.commands.aot import hip, triton
from fusewright.commands.aot.launches import launches_for
from fusewright.commands.aot.usage import Usage
from fusewright.common.errors import UnsupportedError
from fusewright.kernels import tuning
from fusewright.kernels.hip import communicator, runtime
from fusewright.kernels.targets import Target
from fusewright.ops.stages.stage import EXPERTS

_ALL_REDUCE = "dual_all_reduce"
KERNELS = (*tuning.KERNELS, EXPERTS, _ALL_REDUCE)


@dataclasses.dataclass(frozen=True)
class Build:
    kernel: str
    variant: str
    compile: Callable[[], Usage]  # raises `UnsupportedError` with the reason to skip it


def builds_for(target: Target, kernels: Sequence[str] = KERNELS, everything: bool = False) -> list[Build]:
    triton.require(target)
    builds: list[Build] = []
    for kernel in kernels:
        try:
            builds += _all_reduces(target, everything) if kernel == _ALL_REDUCE else _tiles(target, kernel, everything)
        except UnsupportedError as error:
            builds.append(Build(kernel, "", functools.partial(_refuse, error)))
    return builds


def _tiles(target: Target, table: str, everything: bool) -> Iterator[Build]:
    for planned in launches_for(target, table, everything):
        variant = f"{planned.op} {planned.shape} {_spelled(planned.tile)}"
        yield Build(table, variant, functools.partial(triton.build, planned.launch, target))


def _all_reduces(target: Target, everything: bool) -> Iterator[Build]:
    target.check_dual_all_reduce()
    for ranks in communicator.BYTE_LIMITS if everything else [max(communicator.BYTE_LIMITS)]:
        for name, dtype in communicator.VARIANTS:
            constants = communicator.constants(ranks, dtype)
            source = runtime.source_of(name, constants)
            compile = functools.partial(hip.build, source, runtime.entry_of(name), target)
            yield Build(_ALL_REDUCE, f"{name} {_spelled(constants)}", compile)


def _spelled(constants: Mapping[str, object]) -> str:
    return " ".join(f"{name}={value}" for name, value in constants.items())


def _refuse(error: UnsupportedError) -> Usage:
    raise error
