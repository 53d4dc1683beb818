"""Reports what the passes find in a script that calls torch.compile, or in an exported program."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

from fusewright.commands.explain_files import UnusableFileError, explain_program, explain_script
from fusewright.driver.settings import Settings
from fusewright.explaining.preview.device import target_to_preview
from fusewright.kernels.targets import Target
from fusewright.report import Report, text
from fusewright.report.rows import printable

_SETTINGS = ("only", "skip", "policy", "provider", "codegen")
_OUTPUTS = ("html", "json", "graphs")


def add_arguments(explain: argparse.ArgumentParser) -> None:
    explain.description = __doc__
    _add_options(explain)
    explain.add_argument("file", type=Path, metavar="FILE", help="script.py, or model.pt2 from torch.export.save")
    everything_after = explain.add_argument(
        "arguments", nargs=argparse.REMAINDER, metavar="ARGS", help="all that follows a script goes to that script"
    )
    everything_after.required = False


def _add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--html", type=Path, metavar="PATH", help="write the report as one page")
    parser.add_argument("--json", type=Path, metavar="PATH", help="write the report as JSON")
    parser.add_argument("--graphs", type=Path, metavar="FOLDER", help="write each graph, before and after")
    parser.add_argument("--verify", action="store_true", help="run each fused op beside what it replaced")
    parser.add_argument("--target", metavar="GPU", help="preview what a GPU such as sm_90 would get, without one")
    settings = parser.add_argument_group("settings", "They apply wherever a script passes none of its own.")
    for name in ("only", "skip"):
        settings.add_argument(f"--{name}", type=lambda given: given.split(","), metavar="FAMILY,...")
    settings.add_argument("--policy", help="profitable or always")
    settings.add_argument("--provider", help="force one provider")
    settings.add_argument("--codegen", help="inductor, or none to run the graphs op by op")


def run(options: argparse.Namespace) -> None:
    is_program = options.file.suffix.lower() == ".pt2"
    if is_program:
        parser = argparse.ArgumentParser(prog="fusewright explain")
        _add_options(parser)
        parser.parse_args(options.arguments, options)
    elif stray := [
        flag for flag in (f"--{name}" for name in (*_OUTPUTS, "verify", "target")) if flag in options.arguments
    ]:
        print(f"fusewright explain: {stray[0]} follows the script, so it goes to the script", file=sys.stderr)
    settings, target = _settings(options), _target(options)
    outputs = _outputs(options)

    try:
        if is_program:
            report, status = explain_program(options.file, options.verify, settings, target), None
        else:
            report, status = explain_script(options.file, options.arguments, options.verify, settings, target)
    except UnusableFileError as error:
        _fail(str(error))
    if report.graphs or report.graph_breaks:
        print(report)
        _write(report, outputs)
    elif not status:
        _fail(f"{options.file} ran nothing through torch.compile with Inductor or fusewright as the backend")
    if status or report.mismatches:
        sys.exit(status or 1)


def _settings(options: argparse.Namespace) -> dict[str, Any]:
    given = {name: value for name in _SETTINGS if (value := getattr(options, name)) is not None}
    try:
        Settings.parse(given)
    except ValueError as error:
        _fail(str(error))
    return given


def _target(options: argparse.Namespace) -> Target | None:
    if options.target is None:
        return None
    if options.verify:
        _fail("a preview computes nothing, so it cannot verify; leave out --verify or --target")
    try:
        return target_to_preview(options.target)
    except ValueError as error:
        _fail(str(error))


def _outputs(options: argparse.Namespace) -> dict[str, Path]:
    """Checked before the run, which may be long, and made absolute, since a script may change folder."""
    paths = {name: path.expanduser().resolve() for name in _OUTPUTS if (path := getattr(options, name))}
    taken = {options.file.resolve(): "the file to explain"}
    for name, path in paths.items():
        if path in taken:
            _fail(f"--{name} would overwrite {taken[path]}")
        taken[path] = f"what --{name} writes"
        if not path.parent.is_dir():
            _fail(f"--{name}: there is no folder {path.parent}")
        if path.exists() and path.is_dir() != (name == "graphs"):
            _fail(f"--{name}: {path} is {'a' if path.is_dir() else 'not a'} folder")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            _fail(f"--{name}: there is no permission to write {path}")
    return paths


def _write(report: Report, outputs: dict[str, Path]) -> None:
    if "html" in outputs:
        report.to_html(outputs["html"])
    if "json" in outputs:
        report.to_json(outputs["json"])
    if folder := outputs.get("graphs"):
        folder.mkdir(exist_ok=True)
        for place, pair in enumerate(report.graphs):
            for side, module in (("before", pair.before), ("after", pair.after)):
                (folder / f"graph{place}.{side}.txt").write_text(text.listing(module.graph), encoding="utf-8")


def _fail(cause: str) -> NoReturn:
    sys.exit(f"fusewright explain: {printable(cause)}")
