"""Models as people run them: with a cache, a mask, a backward pass, an adapter or float8."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from benchmarks.workloads import Inputs
from benchmarks.workloads.tensors import DTYPE

Compiler = Mapping[str, Any] | None  # the arguments of `torch.compile`, or None for eager
Comparisons = dict[str, tuple[Any, Any]]  # "output" or "gradients", to their values from a run and in float32


@dataclass(frozen=True)
class Task:
    """A model with its inputs. Run it with `run = task.bind(compiler)`, and check it with `task.compare(run())`."""

    shape: str
    bind: Callable[[Compiler], Callable[..., Any]]
    compare: Callable[[Any], Comparisons]  # it may move the weights, so a CUDA graph is of no use afterwards
    reset: Callable[[], None] = lambda: None  # undoes what a run does to the model's state
    # Either gives it a floor: a count of the bytes that it must move, or a call that does only the unavoidable work.
    least_bytes: Callable[[], int] | None = None
    least_work: Callable[[], Any] | None = None
    bind_liger: Callable[[], Callable[..., Any]] | None = None  # as `bind`, with Liger's patches and no compiler
    # Given `wrap`, returns `wrap(model)(*inputs)`: the call as a user would hand it to `fusewright.compare`.
    call_through: Callable[[Callable[..., Any]], Any] | None = None


def inference(shape: str, module: nn.Module, inputs: Inputs, original: nn.Module | None = None) -> Task:
    """One forward pass. `original` is what a quantised module was made from."""

    def compare(output: Any) -> Comparisons:
        with in_float32(module if original is None else original) as exact:
            return {"output": (output, exact(*upcast(inputs)))}

    return Task(
        shape,
        lambda compiler: partial(compile_with(compiler, module), *inputs),
        compare,
        call_through=lambda wrap: wrap(module)(*inputs),
    )


def compile_with(compiler: Compiler, function: Callable[..., Any]) -> Callable[..., Any]:
    return function if compiler is None else torch.compile(function, **compiler)


@contextmanager
def in_float32(module: nn.Module) -> Iterator[nn.Module]:
    """Casts the weights there and back, which loses nothing and takes less memory than a copy."""
    weights = [weight for weight in module.parameters() if weight.dtype == DTYPE]
    try:
        for weight in weights:
            weight.data = weight.data.float()
        yield module
    finally:
        for weight in weights:
            weight.data = weight.data.to(DTYPE)


def shape_of(x: Tensor) -> str:
    return " × ".join(map(str, x.shape))


def upcast(inputs: Inputs) -> Inputs:
    return tree_map_only(Tensor, lambda x: x.float() if x.dtype == DTYPE else x, inputs)
