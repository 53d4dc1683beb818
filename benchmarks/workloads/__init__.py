"""The code that is measured. A builder takes `Options` and returns a `Workload`; nothing here reads a clock."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from benchmarks.options import Options

Inputs = tuple[Any, ...]


@dataclass(frozen=True)
class Contender:
    function: Callable[..., Any]
    prepare: Callable[..., Inputs] = lambda *inputs: inputs  # untimed: brings the inputs into the form it needs

    def bind(self, inputs: Inputs) -> Callable[[], Any]:
        return partial(self.function, *self.prepare(*inputs))


@dataclass(frozen=True)
class Workload:
    """Run it with `workload.function(*workload.inputs())`."""

    shape: str
    function: Callable[..., Any]
    inputs: Callable[[], Inputs]  # draws a new random set
    rivals: Mapping[str, Contender] = field(default_factory=dict)  # other code that computes the same
    bytes_read: int | None = None  # where it reads only a part of its inputs
    first_inputs: Callable[[], Inputs] | None = None  # of another length, to compile for with dynamic shapes


Builder = Callable[[Options], Workload]
