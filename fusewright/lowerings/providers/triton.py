"""The Triton provider."""

from __future__ import annotations

import dataclasses
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fusewright.common import private_torch
from fusewright.common.errors import UnsupportedError
from fusewright.common.sizes import hint, same
from fusewright.kernels import tuning
from fusewright.kernels.launch import Launch
from fusewright.kernels.targets import Target, check_assembler, target_of
from fusewright.kernels.terms import Load, Write
from fusewright.lowerings.inductor import launches
from fusewright.lowerings.providers import direct
from fusewright.lowerings.providers.writes import writes_of
from fusewright.ops.definition.definition import Call
from fusewright.ops.definition.provider import Provider
from fusewright.ops.stages.stage import ROWS


class TritonProvider(Provider):
    """Our kernels, on a GPU. On the CPU they run in Triton's interpreter, and only when asked for by name."""

    name = "triton"

    def serves(self, call: Call, target: Target) -> bool:
        return target.runs_triton and call.op.has_a_skeleton and (call.op.is_named or bool(call.chain.skeleton))

    def prepare(self, call: Call) -> Callable[[], Any]:
        target = target_of(call.device)
        if _triton() is None:
            raise UnsupportedError("Triton is not installed")
        if not target.runs_triton and not (call.device.type == "cpu" and _interpreting()):
            raise UnsupportedError(f"the Triton kernels do not run on {target}")
        check_assembler(target)
        if any(isinstance(x, private_torch.FakeTensor) for x in call.tensors):
            plan(call, call.chain.empty_outputs())
            return call.allocate
        if (ready := direct.KEPT.get(key := direct.key_of(call))) is None:
            outputs = call.chain.empty_outputs()
            ready = direct.keep(key, direct.Plan(call, plan(call, outputs), outputs))
        return functools.partial(ready.run, call)

    def lower(self, call: Call) -> Any:
        if _interpreting():
            return None  # Inductor's wrapper cannot launch an interpreted kernel
        return launches.lower(call, plan)

    def fingerprint(self) -> str:
        return "no Triton" if _triton() is None else f"Triton {_triton().__version__}, interpreted: {_interpreting()}"


def plan(call: Call, outputs: Sequence[Tensor | None], reads_them: bool = False) -> list[Launch]:
    chain, target = call.chain, target_of(call.device)
    if chain.skeleton is None:
        raise UnsupportedError(f"there is no Triton kernel for {call.op.name}")
    if chain.uses_float64:
        raise UnsupportedError("the Triton kernels compute in float32, and this is float64")
    writes = writes_of(chain, outputs, reads_them)
    found = _planned(chain.skeleton, [own for own in writes if not _is_a_copy(own)], chain.tuning_table)
    found += _planned(ROWS, list(filter(_is_a_copy, writes)), tuning.POINTWISE)
    for launch in found:
        if hint(launch.programs) > (most := target.most_programs(launch.num_warps)):
            raise UnsupportedError(f"the launch needs more than {most} programs")
    return [dataclasses.replace(launch, label=call.op.name) for launch in found if not same(launch.programs, 0)]


def _is_a_copy(write: Write) -> bool:
    return isinstance(write.value, Load) and write.slots is None


def _planned(skeleton: str, writes: Sequence[Write], table: str) -> list[Launch]:
    """The plans import Triton, which may be missing."""
    return list(importlib.import_module(f"fusewright.kernels.plans.{skeleton}").plan(writes, table)) if writes else []


def _triton() -> Any:
    try:
        return importlib.import_module("triton")
    except ImportError:
        return None


def _interpreting() -> bool:
    return bool(_triton().knobs.runtime.interpret)
