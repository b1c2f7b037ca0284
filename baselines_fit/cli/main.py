"""Parses the command line, and turns bad input into one message and exit status 2.

An error of the user's own code is left to Python, which prints its traceback.
"""

import argparse
import io
import signal
import sys
from collections.abc import Sequence
from threading import current_thread, main_thread
from typing import NoReturn

from .. import __version__
from ..errors import NotDoneError, WorkerError, is_from_users_code
from ..runs.progress import drop_output
from . import evaluate, export, fit, plot, predict, replay, show, train
from .terminal import say, warnings_as_lines

COMMANDS = {
    "fit": fit,
    "train": train,
    "evaluate": evaluate,
    "export": export,
    "predict": predict,
    "show": show,
    "plot": plot,
    "replay": replay,
}


class _Parser(argparse.ArgumentParser):
    """Raises a mistake in the arguments, so that it is reported like any other bad input."""

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see {self.prog} --help)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="baselines-fit", description="Fit value baselines, and read their logs.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        # Without abbreviations, a new flag can never change what a script means.
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
    return parser


def _terminate(number: int, frame: object) -> NoReturn:
    raise KeyboardInterrupt(number)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, by default with the process's arguments, and return its exit status."""
    options = argparse.Namespace(group=None)
    previous_handler = None
    if current_thread() is main_thread():  # No other thread may set a handler.
        previous_handler = signal.signal(signal.SIGTERM, _terminate)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _run_command(arguments, options)
    except KeyboardInterrupt as interrupt:
        message = "interrupted"
        if hasattr(options, "resume"):
            message += "; --resume goes on from the last checkpoint"
        _report(options, "stopped", message)
        signal_number = interrupt.args[0] if interrupt.args else signal.SIGINT
        return 128 + signal_number
    except SystemExit as error:
        if is_from_users_code(error):  # Its status may be 0.
            raise RuntimeError("the environment ended the process") from error
        raise
    except (WorkerError, NotDoneError, OSError, ValueError, TypeError, MemoryError) as error:
        if is_from_users_code(error):
            raise
        return _reported(options, error)
    finally:
        if previous_handler is not None:
            signal.signal(signal.SIGTERM, previous_handler)
    return 0


def _run_command(arguments: Sequence[str] | None, options: argparse.Namespace) -> None:
    with warnings_as_lines():
        _parser().parse_args(arguments, options)
        COMMANDS[options.command].run(options)
    sys.stdout.flush()


def _reported(options: argparse.Namespace, error: Exception) -> int:
    """Say what went wrong in one line, and return the exit status."""
    if isinstance(error, WorkerError):
        say("error", error)
        return 1
    if isinstance(error, BrokenPipeError) and error.filename is None:
        # A reader such as `head` has seen enough, and the command's job is done by now.
        drop_output()
        return 0
    message = str(error) or type(error).__name__
    if isinstance(error, OSError) and error.filename:
        message = f"{error.filename}: {error.strerror}"
    _report(options, "error", message)
    return 1 if isinstance(error, NotDoneError) else 2


def _report(options: argparse.Namespace, kind: str, message: object) -> None:
    # Under MPI all ranks hold the same error, unless it broke the group.
    group = options.group
    if group is None or group.rank == 0 or (group.broken and kind == "error"):
        say(kind, message)
