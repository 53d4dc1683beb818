"""The estimate for a chain with no matmul, whose time is that of the bytes it moves and of its launches."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fusewright.common.sizes import count, hint
from fusewright.kernels import tuning
from fusewright.kernels.launch import VECTOR
from fusewright.lowerings.providers import triton
from fusewright.ops.chains.chain import Chain, activations_of, in_order, parts_of
from fusewright.ops.definition.definition import Call
from fusewright.ops.stages.stage import Stage, Stock
from fusewright.passes.rewriting.neighbours import Surroundings
from fusewright.policy.costs import BYTES_PER_US, LAUNCH_US, NEIGHBOURS, UNALIGNED, Saving
from fusewright.policy.interface import Gain, Refusal

_PROGRAM_US = 6e-4  # a GPU starts programs no faster than this
_MARGIN, _UNMEASURED_MARGIN = 1.02, 1.25
_IN_COMPLEX_NUMBERS = Stock(4.0, launches=3)  # which Inductor leaves to eager ops
_WITH_SCATTERS = 1.3

AT_THE_FLOOR = "Inductor's own kernel is already about as fast as a copy"


def as_a_kernel(call: Call, around: Surroundings) -> Gain | Refusal:
    floor, stock = floor_of(call.chain) / BYTES_PER_US, _stock(call.chain, around)
    theirs = floor * stock.slowdown + stock.launches * LAUNCH_US * (stock.slowdown if stock.slows_small_launches else 1)
    affordable = theirs / (_MARGIN if tuning.is_measured(call.device) else _UNMEASURED_MARGIN)
    if floor + LAUNCH_US > affordable:
        return Refusal(AT_THE_FLOOR)

    if around.holds_a_repeat:
        return Refusal("it would keep a tensor in memory that Inductor computes again from small ones")
    launches = [launch for launch in triton.plan(call, call.chain.empty_outputs()) if hint(launch.programs)]
    if not all(launch.is_vectorised for launch in launches) or not all(map(_has_aligned_rows, call.chain.activations)):
        return Refusal(UNALIGNED)
    starting = sum(hint(launch.programs) for launch in launches) * _PROGRAM_US
    ours = max(floor, starting) + len(launches) * LAUNCH_US
    if ours > affordable:
        return Refusal("each token has too few channels to keep the kernel busy" if starting > floor else AT_THE_FLOOR)
    ours += _lost(call.chain, around).microseconds
    return Refusal(NEIGHBOURS) if ours > affordable else Gain(theirs - ours)


def saving(call: Call, around: Surroundings) -> Saving:
    stock, lost = _stock(call.chain, around), _lost(call.chain, around)
    return Saving(floor_of(call.chain) * (stock.slowdown - 1) - lost.bytes, stock.launches - 1 - lost.launches)


def floor_of(chain: Chain) -> int:
    """The bytes that must be read and written for what the chain computes."""
    parts = [(part, output) for output in chain.outputs for part in parts_of(output) if isinstance(part, Stage)]
    written = (count(chain.described[part].shape) * chain.described[output].dtype.itemsize for part, output in parts)
    return sum(written) + sum(map(_bytes, activations_of(part for part, _ in parts)))


def _lost(chain: Chain, around: Surroundings) -> Saving:
    """The kernel copies a part of a cat that Inductor might have had written in its place."""
    parts = (part for output in chain.outputs if output.into is None for part in parts_of(output))
    copied = (part for part in parts if not isinstance(part, Stage))
    return Saving(around.extra_bytes + 2 * sum(map(_bytes, copied)), around.extra_launches)


def _stock(chain: Chain, around: Surroundings) -> Stock:
    """Each final result costs Inductor what the last stage with an opinion says."""
    behind = [in_order([part]) for output in chain.outputs for part in parts_of(output) if isinstance(part, Stage)]
    on_the_way = {stage for stages in behind for stage in stages[:-1]}
    each = [
        next(filter(None, (stage.stock(chain.described[stage]) for stage in reversed(stages))), Stock())
        for stages in behind
        if stages[-1] not in on_the_way
    ]
    each = [_IN_COMPLEX_NUMBERS] * len(each) if around.is_complex else each
    each += filter(None, (output.stock(chain.described[output]) for output in chain.outputs))
    slowdown = max(_WITH_SCATTERS if around.scatters else 1.0, *(own.slowdown for own in each))
    return Stock(slowdown, sum(own.launches for own in each), any(own.slows_small_launches for own in each))


def _bytes(x: Any) -> int:
    return count(x.shape) * x.dtype.itemsize


def _has_aligned_rows(x: Tensor) -> bool:
    if count(x.shape[-1:]) == 1:
        return True
    return hint(x.stride(-1)) == 1 and hint(x.shape[-1]) % VECTOR == hint(x.storage_offset()) % VECTOR == 0
