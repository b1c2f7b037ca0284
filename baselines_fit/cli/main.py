"""Parses the command line, and turns bad input into one message and exit status 2."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from .. import __version__
from ..checks import printable
from . import fit

COMMANDS = {"fit": fit}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see {self.prog} --help)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="baselines-fit", description="Fit value baselines, and read their logs.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        # Without abbreviations, a new flag can never change what a script means.
        module.add_arguments(
            commands.add_parser(
                name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
            )
        )
    return parser


def _say(kind: str, message: object) -> None:
    print(f"baselines-fit: {kind}: {printable(message)}", file=sys.stderr)


def _show_warning(message: Any, *details: Any, **more: Any) -> None:
    _say("warning", message)


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            options = _parser().parse_args(arguments)
            COMMANDS[options.command].run(options)
        sys.stdout.flush()
    except BrokenPipeError:  # As when piped into `head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        _say("stopped", "interrupted")
        return 130
    except OSError as error:
        _say("error", f"{error.filename}: {error.strerror}" if error.filename else error)
        return 2
    except (ValueError, TypeError, MemoryError) as error:
        _say("error", error)
        return 2
    return 0
