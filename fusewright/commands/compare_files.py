"""Comparisons on files: a script that compiles something, or an exported program."""

from __future__ import annotations

import dataclasses
import functools
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from fusewright.commands.explain_files import UnusableFileError, load_program, run_script
from fusewright.common import private_torch
from fusewright.comparing import contest, show, sides
from fusewright.comparing.result import Comparison
from fusewright.comparing.sides import Setup
from fusewright.comparing.uncompiled import original
from fusewright.driver.backend import NAME, Backend
from fusewright.driver.names import resolved
from fusewright.report.rows import printable


def compare_program(path: Path, setup: Setup) -> Comparison:
    """Inference on the program's saved example inputs."""
    program = load_program(path)
    if not program.example_inputs:
        raise UnusableFileError(f"{path} holds no example inputs to time it on")
    args, kwargs = program.example_inputs
    try:
        with torch.no_grad():
            return dataclasses.replace(contest.run(program.module(), args, kwargs, setup, show), model=path.name)
    except (ValueError, contest.IncomparableError) as error:
        raise UnusableFileError(f"{path}: {error}") from None


def compare_script(
    path: Path, arguments: Sequence[str], setup: Setup, limit: int, keep: Callable[[Comparison], None]
) -> Any:
    """Runs a script as `python` would, and compares each new kind of compiled call just before the script makes it.

    Returns the script's exit status, or 1 if that is 0 and a comparison failed.
    """
    interceptor = _Interceptor(setup, limit, keep)
    with mock.patch.object(torch, "compile", interceptor.compile):
        status = run_script(path, arguments)
    if (left_out := len(interceptor.seen) - limit) > 0:
        show(f"{left_out} more of the script's calls were not compared; raise --limit for those")
    return status or int(interceptor.has_failed)


class _Interceptor:
    def __init__(self, defaults: Setup, limit: int, keep: Callable[[Comparison], None]) -> None:
        self._defaults, self._limit, self._keep = defaults, limit, keep
        self._compile: Callable[..., Any] = torch.compile
        self._is_busy = self.has_failed = False
        self.seen: set[Any] = set()

    def compile(self, model: Any = None, **how: Any) -> Any:
        if model is None:
            return functools.partial(self.compile, **how)
        compiled, backend = self._compile(model, **how), resolved(how.get("backend") or "inductor")
        if (
            compiled is model
            or how.get("disable")
            or not (backend in ("inductor", NAME) or isinstance(backend, Backend))
        ):
            return compiled
        if isinstance(compiled, nn.Module):
            compiled.forward = self._intercepted(compiled.forward, model, how)
            return compiled
        return self._intercepted(compiled, model, how)

    def _intercepted(self, compiled: Callable[..., Any], model: Any, how: dict[str, Any]) -> Callable[..., Any]:
        @functools.wraps(compiled)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self._is_busy:  # it is a part of another compiled call
                return compiled(*args, **kwargs)
            self._is_busy = True
            try:
                self._compare_if_new(original(model), args, kwargs, how)
                return compiled(*args, **kwargs)
            finally:
                self._is_busy = False

        vars(call)["_torchdynamo_wrapper_id"] = id(call)  # so that it is unwrapped as torch's own wrapper is
        return call

    def _compare_if_new(self, model: Any, args: Any, kwargs: Any, how: dict[str, Any]) -> None:
        if (kind := _kind_of_call(model, args, kwargs)) in self.seen:
            return
        self.seen.add(kind)
        if len(self.seen) > self._limit:
            return
        show(name := printable(contest.name_of(model)))
        try:
            self._keep(contest.run(model, args, kwargs, self._setup_for(how), show))
        except Exception as error:  # the state is restored, so the script can go on
            self.has_failed = True
            show(f"{name} was not compared: {''.join(traceback.format_exception_only(error)).strip()}")

    def _setup_for(self, how: dict[str, Any]) -> Setup:
        setup = dataclasses.replace(self._defaults, dynamic=how.get("dynamic"), fullgraph=bool(how.get("fullgraph")))
        if how.get("mode") or how.get("options"):
            setup = dataclasses.replace(setup, mode=how.get("mode"), options=how.get("options"))
        backend = resolved(how.get("backend"))
        own = [backend._fusion] if isinstance(backend, Backend) else sides.passes_in_use(setup.inductor_options())
        return dataclasses.replace(setup, settings=own[0]._settings) if own else setup


def _kind_of_call(model: Any, args: Any, kwargs: Any) -> Any:
    """Equal for repeated layers that are compiled one by one, and for a loop's later steps."""
    owner = getattr(model, "__self__", model)
    weights = tuple(weight.shape for weight in owner.parameters()) if isinstance(owner, nn.Module) else ()
    inputs = tuple(
        (x.shape, x.dtype) for x in private_torch.pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)
    )
    return type(owner), getattr(model, "__code__", None), weights, inputs, torch.is_grad_enabled()
