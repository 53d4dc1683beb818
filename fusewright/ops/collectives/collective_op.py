"""Turns a function that communicates into a torch op that compilers neither drop nor reorder."""

from collections.abc import Callable
from typing import Any

import torch

from fusewright.ops.definition.library import define

WHEN_TRACED: list[Callable[[Any], None]] = []  # tracing comes before any lowering, whichever backend follows


def collective_op(
    name: str,
    run: Callable[..., Any],
    allocate: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    differentiable: Callable[..., Any] | None = None,
) -> Any:
    """`run`'s signature is the schema. `backward` finds the arguments that are not tensors in `ctx.constants`.

    An op without a `backward` gives `differentiable`, which runs in its place when a gradient is needed.
    """

    def fake(*args: Any) -> Any:
        for notify in WHEN_TRACED:
            notify(overload)
        return allocate(*args)

    def refuse(*args: Any) -> Any:
        raise NotImplementedError(f"{name} has a gradient, but no forward-mode derivative")

    schema = torch.library.infer_schema(run, mutates_args=())
    gradient: dict[str, Any] = {"backward": backward, "setup_context": _save_constants} if backward else {}
    overload = define(name, schema, run=run, fake=fake, in_torch_ops=differentiable or refuse, **gradient)
    torch.fx.node.has_side_effect(overload)  # the other ranks need this one's part, even if it ignores the result
    return overload


def _save_constants(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.constants = [value for value in inputs if not isinstance(value, torch.Tensor)]
