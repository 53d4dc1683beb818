"""Reports on files: a script that compiles something, or an exported program."""

from __future__ import annotations

import contextlib
import logging
import runpy
import sys
import traceback
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.fx import Graph, GraphModule

from fusewright.common import private_torch
from fusewright.driver.backend import DEFAULT, Backend, Inductor
from fusewright.driver.fusion_pass import FusionPass
from fusewright.explaining.preview.compiling import move_to_the_gpu, preview_graph
from fusewright.explaining.preview.running import preview
from fusewright.explaining.recorder import Recorder
from fusewright.kernels.targets import Target
from fusewright.report import Report


class UnusableFileError(Exception):
    """The file cannot be explained. The message says why, in one line."""


def explain_script(
    path: Path, arguments: Sequence[str], verify: bool, settings: dict[str, Any], target: Target | None
) -> tuple[Report, Any]:
    """Runs a script as `python` would. Returns the report on all that it compiled, and its exit status."""
    recorder = Recorder(verify=verify, target=target.architecture if target else None)
    previewing = _previewing(target) if target else contextlib.nullcontext()
    with recorder.watching(FusionPass), _in_every_compilation(settings), previewing:
        status = run_script(path, arguments)
    return recorder.report(), status


def run_script(path: Path, arguments: Sequence[str]) -> Any:
    """Returns its exit status."""
    try:
        compile(_existing(path).read_bytes(), path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        raise UnusableFileError(f"{path} is neither a Python script nor a .pt2 file: {error}") from None

    with (
        mock.patch.object(sys, "argv", [str(path), *arguments]),
        mock.patch.object(sys, "path", [str(path.resolve().parent), *sys.path]),
    ):
        return _run(str(path))


def _run(script: str) -> Any:
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as exit:
        return exit.code
    except (Exception, KeyboardInterrupt) as error:  # what it compiled until then is still worth a report
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1 if isinstance(error, Exception) else 130
    return None


class _UnlessDone(FusionPass):
    """Comes last in Inductor's hook, and leaves alone a graph that the script's own `FusionPass` has had."""

    def __call__(self, graph: Graph) -> None:
        if self._recorder and self._recorder.latest is not graph:
            super().__call__(graph)


@contextlib.contextmanager
def _in_every_compilation(settings: dict[str, Any]) -> Iterator[None]:
    backend, compile_as_it_is = Backend(_UnlessDone(**settings)), private_torch.CompileOptions.__call__

    def compile_with_ours(stock: Any, module: GraphModule, inputs: Sequence[Any], config_patches: Any = None) -> Any:
        if isinstance(stock, Inductor):
            return compile_as_it_is(stock, module, inputs)
        return backend(module, inputs, options=stock.config | (config_patches or {}))

    with (
        mock.patch.object(private_torch.CompileOptions, "__call__", compile_with_ours),
        mock.patch.object(DEFAULT, "_fusion", backend._fusion),
    ):
        yield


def _previewing(target: Target) -> contextlib.AbstractContextManager[Any]:
    """The script goes on with its own tensors, uncompiled, so that it takes the same way as it would otherwise."""
    return mock.patch.object(Backend, "__call__", lambda *args, **kwargs: preview_graph(target, *args, **kwargs))


def explain_program(path: Path, verify: bool, settings: dict[str, Any], target: Target | None) -> Report:
    """Runs the passes on a program's core ATen graph. The program itself runs only to verify."""
    program = load_program(path)
    if target:
        return _preview_of(program, path, FusionPass(**settings), target)
    if verify and not program.example_inputs:
        raise UnusableFileError(f"{path} holds no example inputs to verify on")
    module, fusion, recorder = program.run_decompositions().module(), FusionPass(**settings), Recorder(verify=verify)
    with recorder.watching(fusion), torch.no_grad():
        fusion(module.graph)
        if verify:
            args, kwargs = program.example_inputs
            module(*args, **kwargs)
    return recorder.report()


def _preview_of(program: torch.export.ExportedProgram, path: Path, fusion: FusionPass, target: Target) -> Report:
    """As if it were compiled there. Its core ATen graph would have the attention of the device that it was saved on."""
    if not program.example_inputs:
        raise UnusableFileError(f"{path} holds no example inputs to preview with")
    module, (args, kwargs) = program.module(), program.example_inputs
    move_to_the_gpu(module)
    with torch.no_grad():
        try:
            return preview(module, args, kwargs, target, fusion)
        except ValueError as error:
            raise UnusableFileError(f"{path} has no preview: {error}") from None


def load_program(path: Path) -> torch.export.ExportedProgram:
    if not zipfile.is_zipfile(_existing(path)):
        raise UnusableFileError(f"{path} is cut short, or was not written by torch.export.save")
    causes: list[BaseException] = []

    def hold_back(record: logging.LogRecord) -> bool:
        """torch logs the true cause with its traceback, and then raises an error that points to the log."""
        if record.exc_info and record.exc_info[1]:
            causes.append(record.exc_info[1])
        return False

    with mock.patch.object(logging.getLogger("torch.export"), "filters", [hold_back]):
        try:
            with path.open("rb") as file:  # given a path, torch minds how its suffix is spelled
                return torch.export.load(file)
        except Exception as error:
            cause = [*causes, error][0]
            while cause.__cause__:
                cause = cause.__cause__
            first_line = str(cause).strip().partition("\n")[0]
            raise UnusableFileError(f"torch.export cannot load {path}: {type(cause).__name__}: {first_line}") from None


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise UnusableFileError(f"{path} is a folder" if path.is_dir() else f"there is no file {path}")
    return path
