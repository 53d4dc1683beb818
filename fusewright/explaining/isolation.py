"""A compilation that neither sees what Dynamo has compiled and learned so far, nor adds to it.

Dynamo keeps compiled code on the code objects of the frames that it enters, and can drop only all of a frame's at once.
"""

from __future__ import annotations

import builtins
import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any
from unittest import mock

import torch

from fusewright.common import private_torch

# An entry counts towards `recompile_limit` only in frames that have the objects which it was compiled for.
_NO_FRAME_HAS = {"<fusewright>": weakref.ref(sys)}
ONE_AT_A_TIME = threading.RLock()  # what is set aside here belongs to the whole process


@contextlib.contextmanager
def compiled_apart(model: Callable[..., Any], backend: Callable[..., Any], **how: Any) -> Iterator[Callable[..., Any]]:
    """Yields `torch.compile(model, backend=backend, **how)`, for a backend that equals no other."""
    with ONE_AT_A_TIME, contextlib.ExitStack() as scope:
        known = private_torch.convert_frame.input_codes
        entered = type(known)()
        scope.callback(_forget, backend, entered, known)
        scope.enter_context(mock.patch.object(private_torch.convert_frame, "input_codes", entered))
        # Which sizes have varied, in memory and on disk. One call here must not make the user's next compile dynamic.
        scope.enter_context(mock.patch.object(private_torch.pgo, "_CODE_STATE", None))
        scope.enter_context(private_torch.compiler_config.patch(job_id=None))
        scope.enter_context(private_torch.dynamo.config.patch(accumulated_recompile_limit=sys.maxsize))
        for guards in (entry.guard_manager for code in _alive(known) for entry in private_torch.cache_entries(code)):
            scope.callback(setattr, guards, "id_matched_objs", guards.id_matched_objs)
            guards.id_matched_objs = _NO_FRAME_HAS
        yield torch.compile(_in_a_new_frame(model), backend=backend, **how)


def _in_a_new_frame(model: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo traces into the model from here, so it enters the model's own frames only where the graph breaks."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    return FunctionType(call.__code__.replace(), _globals_of(model), closure=call.__closure__)


def _globals_of(model: Any) -> dict[str, Any]:
    """Dynamo finds any globals but the outermost frame's by importing their module, which a script may not have."""
    for function in (getattr(model, "forward", model), getattr(model, "func", None), type(model).__call__):
        if (found := getattr(function, "__globals__", None)) is not None:
            return found
    return {"__builtins__": builtins}


def _forget(backend: Callable[..., Any], entered: Any, known: Any) -> None:
    def is_ours(wrapper: Any) -> bool:
        return getattr(wrapper, "compiler_fn", None) is backend

    frames = private_torch.eval_frame
    as_usual = frames._FrameExecStrategy(frames._FrameAction.DEFAULT, frames._FrameAction.DEFAULT)
    for code in _alive(entered):
        live = [entry for entry in private_torch.cache_entries(code) if entry.backend is not None]
        ours = [entry for entry in live if is_ours(entry.backend)]
        if code not in known and len(ours) == len(live):
            frames.reset_code(code)
            continue
        known.add(code)
        frames.set_code_exec_strategy(code, as_usual)  # as it was, or Dynamo would not have entered it
        for entry in ours:
            tombstone = private_torch.DeletedGuards("fusewright.explain has returned")
            tombstone.id_matched_objs = _NO_FRAME_HAS
            private_torch.invalidate(entry, tombstone)
    for key in [key for key, wrapper in private_torch.cached_backends.items() if is_ours(wrapper)]:
        del private_torch.cached_backends[key]


def _alive(tracker: Any) -> list[CodeType]:
    return [code for reference in tracker.seen if (code := reference()) is not None]
