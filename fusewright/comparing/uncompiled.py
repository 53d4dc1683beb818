"""Takes the user's own compilation off a model for a while, or it would serve both sides after a graph break."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any
from unittest import mock

from torch import nn

from fusewright.common import private_torch
from fusewright.comparing.state.reach import reach_of


@contextlib.contextmanager
def uncompiled(model: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    model = original(model)
    reach = reach_of(model)
    with contextlib.ExitStack() as scope:
        for place in reach.places:
            if any(map(_is_compiled_function, place.held())):
                scope.callback(place.restore)
                place.substitute(lambda value: original(value) if _is_compiled_function(value) else value)
        for module in reach.objects.values():
            if isinstance(module, nn.Module) and vars(module).get("_compiled_call_impl"):  # from `module.compile()`
                scope.enter_context(mock.patch.dict(vars(module), _compiled_call_impl=None))
        yield model


def original(model: Callable[..., Any]) -> Callable[..., Any]:
    """What was given to `torch.compile`, if this came from there."""
    if isinstance(model, private_torch.CompiledModule):
        return original(model._orig_mod)
    return original(vars(model)["_torchdynamo_orig_callable"]) if _is_compiled_function(model) else model


def _is_compiled_function(value: Any) -> bool:
    marks = vars(value) if isinstance(value, FunctionType) else {}
    # Another decorator copies these marks, and `torch.compiler.disable` leaves them too.
    is_wrapper = marks.get("_torchdynamo_wrapper_id") == id(value) and "_torchdynamo_orig_callable" in marks
    return is_wrapper and not marks.get("_torchdynamo_disable")
