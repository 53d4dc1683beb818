"""The `fusewright` command. Each subcommand is a module with a docstring, `add_arguments` and `run`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from fusewright.commands import build, compare, doctor, explain, tune
from fusewright.common.errors import UnsupportedError
from fusewright.kernels.tuning import TuningTableError

_COMMANDS = (explain, compare, build, doctor, tune)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="fusewright")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for module in _COMMANDS:
        command = commands.add_parser(module.__name__.rpartition(".")[2], help=module.__doc__)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except (OSError, TuningTableError, UnsupportedError) as error:
        sys.exit(f"fusewright {options.command}: {error}")
