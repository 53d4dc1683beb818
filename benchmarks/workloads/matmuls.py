"""Matmuls with what follows them, at the edges of every band of rows, and the quantisation that feeds int8 ones."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.options import Options
from benchmarks.workloads import Builder, Contender, Inputs, Workload
from benchmarks.workloads.tensors import DTYPE, randn


def int8_matmul(
    options: Options, rows: int, depth: int = 5120, columns: int = 17408, compiled_at: int | None = None
) -> Workload:
    depth, columns = options.width(depth), options.width(columns)

    def scaled(x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor) -> Tensor:
        return (torch._int_mm(x, weight.T) * x_scale * weight_scale).to(DTYPE)

    def inputs(rows: int = options.tokens(rows)) -> Inputs:
        x, weight = (
            torch.randint(-128, 128, (count, depth), dtype=torch.int8, device=options.device)
            for count in (rows, columns)
        )
        return x, weight, randn(options, rows, 1, dtype=torch.float32), randn(options, columns, dtype=torch.float32)

    # It takes half a minute to compile, so it runs at two sizes.
    is_headline = rows in (32, 2048) and columns == 17408 and not compiled_at
    rivals = {"autotune": Contender(torch.compile(scaled, mode="max-autotune-no-cudagraphs"))} if is_headline else {}
    first = partial(inputs, options.tokens(compiled_at)) if compiled_at else None
    return Workload(f"{options.tokens(rows)}, {depth}, {columns}", scaled, inputs, rivals, first_inputs=first)


def _qkv(x: Tensor, *weights: Tensor) -> list[Tensor]:
    return [functional.linear(x, weight) for weight in weights]


def _gate_and_up(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(functional.linear(x, gate)) * functional.linear(x, up)


def _packed(x: Tensor, weight: Tensor) -> Tensor:
    gate, up = functional.linear(x, weight).chunk(2, -1)
    return functional.silu(gate) * up


def projections(
    options: Options, function: Callable[..., object], rows: int, depth: int, columns: tuple[int, ...]
) -> Workload:
    rows, depth, widths = options.tokens(rows), options.width(depth), [options.width(count) for count in columns]

    def inputs() -> Inputs:
        return randn(options, rows, depth) / depth**0.5, *(randn(options, count, depth) for count in widths)

    return Workload(f"{rows}, {depth}, {' + '.join(map(str, widths))}", function, inputs)


def _quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = (x.abs().amax(-1, keepdim=True).float() / 127).clamp(min=1e-7)
    return (x / scale).round().clamp(-128, 127).to(torch.int8), scale


def _after_adaln(x: Tensor, y: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    return _quantize(functional.layer_norm(x, x.shape[-1:]) * (1 + table[:1]) + table[1:])


def _after_sum_and_norm(x: Tensor, y: Tensor, table: Tensor) -> tuple[Tensor, ...]:
    return (total := x + y), *_quantize(functional.rms_norm(total, x.shape[-1:], table[0], 1e-6))


_BEFORE_QUANTISING: dict[str, tuple[Callable[..., object], tuple[int, ...]]] = {
    "alone": (lambda x, y, table: _quantize(x), (1536, 4096)),
    "adaln": (_after_adaln, (1536, 3072)),
    "sum-norm": (_after_sum_and_norm, (1536, 4096)),
    "glu": (lambda x, y, table: _quantize(functional.silu(x) * y), (3072, 14336)),
}


def quantisation(options: Options, function: Callable[..., object], rows: int, width: int) -> Workload:
    rows, width = options.tokens(rows), options.width(width)

    def inputs() -> Inputs:
        return randn(options, rows, width), randn(options, rows, width), randn(options, 2, width)

    return Workload(f"{rows} × {width}", function, inputs)


_PROJECTIONS = {
    "qkv-0.6b": (_qkv, 1024, (2048, 1024, 1024)),
    "qkv-8b": (_qkv, 4096, (4096, 1024, 1024)),
    "glu-0.6b": (_gate_and_up, 1024, (3072, 3072)),
    "glu-8b": (_gate_and_up, 4096, (12288, 12288)),
}
_OTHER_PROJECTIONS = {
    "qkv-shard": (_qkv, 4096, (512, 128, 128)),
    "qkv-70b": (_qkv, 8192, (8192, 1024, 1024)),
    "pair-deep": (_qkv, 16384, (64, 64)),
    "packed-3.8b": (_packed, 3072, (16384,)),
    "glu-shard": (_gate_and_up, 4096, (1536, 1536)),
    "packed-uneven": (_packed, 4096, (8960,)),
    "packed-small": (_packed, 1024, (2048,)),
    "packed-shard": (_packed, 8192, (3584,)),
}

MATMULS: dict[str, Builder] = {
    # Stock cannot run an int8 matmul of 16 rows or fewer.
    **{f"a8w8-{m}": partial(int8_matmul, rows=m) for m in (17, 32, 33, 64, 65, 128, 129, 256, 257, 512, 2048, 8192)},
    **{f"a8w8-narrow-{m}": partial(int8_matmul, rows=m, depth=14336, columns=4096) for m in (32, 128, 257, 512)},
    **{f"a8w8-small-{m}": partial(int8_matmul, rows=m, depth=1024, columns=1024) for m in (32, 512, 2048)},
    "a8w8-deep-32": partial(int8_matmul, rows=32, depth=16384, columns=128),
    "a8w8-32-after-2048": partial(int8_matmul, rows=32, compiled_at=2048),
    "a8w8-2048-after-32": partial(int8_matmul, rows=2048, compiled_at=32),
    **{
        f"{name}-{rows}": partial(projections, function=function, rows=rows, depth=depth, columns=columns)
        for table, edges in ((_PROJECTIONS, (1, 16, 17, 32, 33, 64, 65, 128, 129)), (_OTHER_PROJECTIONS, (1, 32, 64)))
        for name, (function, depth, columns) in table.items()
        for rows in edges
    },
    **{
        f"int8-{name}-{width}-{rows}": partial(quantisation, function=function, rows=rows, width=width)
        for name, (function, widths) in _BEFORE_QUANTISING.items()
        for width in widths
        for rows in (32, 256, 4096)
    },
}
