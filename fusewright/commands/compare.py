"""Times stock torch.compile against fusewright, on what a script compiles or on an exported program."""

from __future__ import annotations

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

from fusewright.commands.compare_files import compare_program, compare_script
from fusewright.commands.explain_files import UnusableFileError
from fusewright.comparing import result
from fusewright.comparing.sides import Setup
from fusewright.driver.settings import Settings
from fusewright.report.rows import printable

_SETTINGS = ("only", "skip", "policy", "provider", "codegen")


def add_arguments(compare: argparse.ArgumentParser) -> None:
    compare.description = __doc__
    _add_options(compare)
    compare.add_argument("file", type=Path, metavar="FILE", help="script.py, or model.pt2 from torch.export.save")
    everything_after = compare.add_argument(
        "arguments", nargs=argparse.REMAINDER, metavar="ARGS", help="all that follows a script goes to that script"
    )
    everything_after.required = False


def _add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="PATH", help="write the comparisons as JSON")
    parser.add_argument("--limit", type=int, default=3, metavar="N", help="the most calls of a script to compare (3)")
    settings = parser.add_argument_group("settings", "They apply wherever a script passes none of its own.")
    settings.add_argument("--mode", help="torch.compile's mode, for both sides")
    settings.add_argument("--options", metavar="JSON", help="Inductor's options, for both sides")
    for name in ("only", "skip"):
        settings.add_argument(f"--{name}", type=lambda given: given.split(","), metavar="FAMILY,...")
    settings.add_argument("--policy", help="which recognised sites are rewritten")
    settings.add_argument("--provider", help="force one provider")
    settings.add_argument("--codegen", help="inductor, or none to run both sides op by op")


def run(options: argparse.Namespace) -> None:
    is_program = options.file.suffix.lower() == ".pt2"
    if is_program:
        parser = argparse.ArgumentParser(prog="fusewright compare")
        _add_options(parser)
        parser.parse_args(options.arguments, options)
    elif "--json" in options.arguments:
        print("fusewright compare: --json follows the script, so it goes to the script", file=sys.stderr)
    if options.limit < 1:
        _fail(f"--limit must be at least 1, not {options.limit}")
    setup, path = _setup(options), _json_path(options)
    comparisons: list[result.Comparison] = []

    def keep(comparison: result.Comparison) -> None:
        """At once, so that a script which is killed later loses nothing."""
        comparisons.append(comparison)
        print(f"{comparison}\n", flush=True)
        if path:
            path.write_text(result.document({"comparisons": list(map(result.entry, comparisons))}), encoding="ascii")

    try:
        if is_program:
            keep(compare_program(options.file, setup))
        elif status := compare_script(options.file, options.arguments, setup, options.limit, keep):
            sys.exit(status)
    except UnusableFileError as error:
        _fail(str(error))
    if not comparisons:
        _fail(f"{options.file} ran nothing through torch.compile with Inductor or fusewright as the backend")


def _setup(options: argparse.Namespace) -> Setup:
    given: dict[str, Any] = {name: value for name in _SETTINGS if (value := getattr(options, name)) is not None}
    try:
        return Setup(Settings.parse(given), options.mode, options.options and json.loads(options.options))
    except json.JSONDecodeError as error:
        _fail(f"--options is not JSON: {error}")
    except ValueError as error:
        _fail(str(error))


def _json_path(options: argparse.Namespace) -> Path | None:
    """Checked before the run, which may be long, and made absolute, since a script may change folder."""
    if options.json is None:
        return None
    path: Path = options.json.expanduser().resolve()
    if path == options.file.resolve():
        _fail("--json would overwrite the file to compare")
    if not path.parent.is_dir():
        _fail(f"--json: there is no folder {path.parent}")
    if path.is_dir():
        _fail(f"--json: {path} is a folder")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        _fail(f"--json: there is no permission to write {path}")
    return path


def _fail(cause: str) -> NoReturn:
    sys.exit(f"fusewright compare: {printable(cause)}")
