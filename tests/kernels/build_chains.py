"""Compiles chains with no name for a target, and prints the skeletons that it compiled.

A script, because Triton must be imported with its interpreter off.
"""

import functools
import json
import sys
from unittest import mock

import torch

from fusewright.commands.aot import triton
from fusewright.kernels.float8 import FORMATS, has_format
from fusewright.kernels.plans.rows import Rows
from fusewright.kernels.source import entry_point
from fusewright.kernels.targets import assuming, target_named
from fusewright.lowerings.providers.triton import plan
from fusewright.ops.chains.chain import Chain
from fusewright.ops.chains.naming import named
from fusewright.ops.stages.attention import Attention
from fusewright.ops.stages.cat import Cat
from fusewright.ops.stages.float8 import EXACT_IN_FLOAT64, Float8, Recipe, RowLargest
from fusewright.ops.stages.gather import Gather
from fusewright.ops.stages.linear import Linear
from fusewright.ops.stages.norm import Norm
from fusewright.ops.stages.pointwise import OPERATIONS, Pointwise
from fusewright.ops.stages.rotate import Rotate
from fusewright.ops.stages.rotate_runs import RotateRuns
from fusewright.ops.stages.scatter import Scatter
from fusewright.ops.stages.stage import ROWS, STAGES
from fusewright.ops.stages.store import Store
from fusewright.ops.stages.sums import ColumnSum, RowSum


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def every_operation(x, y):
    return functools.reduce(lambda so_far, op: Pointwise(op, (so_far, y, 0.5)[: OPERATIONS[op].arity]), OPERATIONS, x)


def row_chain():
    """With any stage that takes x alone, so that a new one is built too."""
    x, eps = Cat((empty(64, 200), empty(64, 56)), -1), torch.tensor(0.1, dtype=torch.float64)
    scale = Gather(empty(3, 256), empty(64, dtype=torch.int64))
    x = Norm(every_operation(x, empty(256)), "layer", 0.0, eps, scale=scale)
    for stage in (own for own in STAGES.values() if own.skeletons[:1] == (ROWS,) and own.field_names() == ["x"]):
        x = Pointwise("add", (x, stage(x)))
    return Chain(Store(x, into=empty(70, 256), cuts=((0, 6, None, 1),)))


def gradient_chain():
    x, tables = empty(2, 64, 1536), (empty(64, 128), empty(64, 128))
    turned = Pointwise("add", tuple(RotateRuns(x, *tables, interleaved) for interleaved in (False, True)))
    return Chain(Store(Pointwise("mul", (x, RowSum(turned)))), *(Store(ColumnSum(turned, n)) for n in ((0, 1), (1,))))


def rotary_chain():
    x = Norm(Pointwise("add", (empty(64, 8, 128), empty(8, 128))), "rms", 0.1)
    return Chain(Store(Pointwise("tanh", (Rotate(x, empty(64, 1, 128), empty(64, 1, 128)),))))


def cache_chain():
    slots, tables = {"slots": empty(dtype=torch.int64), "axis": 1}, (empty(3, 128), empty(3, 128))
    key, value = (
        Scatter(x, into=empty(2, 64, 128), **slots) for x in (Rotate(empty(2, 3, 128), *tables), empty(2, 3, 128))
    )
    return Chain(Store(Rotate(empty(8, 3, 128), *tables)), key, value)


def split_matmul_chain():
    return Chain(Store(Pointwise("mul", (Linear(empty(4, 8192), empty(64, 8192), empty(64)), empty(4, 64)))))


def one_row_chain():
    x = Norm(empty(1, 3000), "layer", 0.0, torch.tensor(0.1, dtype=torch.float64), weight=empty(3000))
    return Chain(Store(Pointwise("add", (Linear(x, empty(64, 3000), None), empty(1, 64)))))


def attention_chain():
    options = {"soft_cap": 30.0, "replacing": -1e9, "overflows": True, "dynamic_scale": torch.tensor(0.1)}
    return Chain(Store(Attention(empty(8, 3, 80), empty(2, 900, 80), empty(2, 900, 64), empty(3, 900), **options)))


def float8_chain(dtype):
    """With every step that a scale can have."""
    x, wide = empty(64, 12288), [(name, 3.0, torch.float64) for name in EXACT_IN_FLOAT64]
    narrow = [(name, None, torch.float32) for name in ("cast", "log2", "floor", "ceil", "round", "exp2")]
    scale = Recipe(RowLargest(x), (*wide, *narrow, ("div", 448.0, torch.bfloat16), ("cast", None, torch.float32)))
    return Chain(Store(Float8(x, scale, dtype)), Store(scale))


def launches(chain):
    op, arguments = named(chain, torch.is_tensor)
    return plan(call := op.bind(**arguments), call.chain.empty_outputs())


def with_host_scalars_by_value(launch, literal_sizes):
    kernel, arguments, written = entry_point(launch, literal_sizes)
    return kernel, {name: x.item() if getattr(x, "is_cpu", False) else x for name, x in arguments.items()}, written


if __name__ == "__main__":
    with assuming(target := target_named(sys.argv[1])):
        found = launches(row_chain()) + launches(rotary_chain()) + launches(cache_chain())
        found += launches(gradient_chain())
        with mock.patch.object(Rows, "launches", lambda rows: [rows.sweeping()]):
            found += launches(row_chain())
        for dtype in (own for own in FORMATS if has_format(target, own)):
            found += launches(float8_chain(dtype))
        for chain in (split_matmul_chain, one_row_chain, attention_chain) if sys.argv[2] == "with matmuls" else ():
            found += launches(chain())
    with mock.patch.object(triton, "entry_point", with_host_scalars_by_value):
        print(json.dumps([triton.compiled(launch, target).name for launch in found]))
