"""Turns a function that communicates into a torch op that compilers neither drop nor reorder."""

from collections.abc import Callable
from typing import Any

import torch

from fusewright.lowerings import collective

# `custom_op` would take more host time than a small all-reduce does.
_LIBRARY = torch.library.Library("fusewright", "FRAGMENT")


def collective_op(
    name: str,
    run: Callable[..., Any],
    allocate: Callable[..., Any],
    backward: Callable[..., Any],
) -> Any:
    """`run`'s signature is the schema. `backward` finds the arguments that are not tensors in `ctx.constants`."""

    def fake(*args: Any) -> Any:
        collective.register(overload)  # tracing comes before any lowering, whichever backend follows
        return allocate(*args)

    _LIBRARY.define(name + torch.library.infer_schema(run, mutates_args=()), tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    overload = getattr(torch.ops.fusewright, name).default
    torch.library.register_fake(overload, fake, lib=_LIBRARY)
    torch.library.register_autograd(overload, backward, setup_context=_save_constants, lib=_LIBRARY)
    torch.fx.node.has_side_effect(overload)  # the other ranks need this one's part, even if it ignores the result
    return overload


def _save_constants(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.constants = [value for value in inputs if not isinstance(value, torch.Tensor)]
