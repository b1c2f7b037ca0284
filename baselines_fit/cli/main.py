"""Parses the command line, and turns bad input into one message and exit status 2."""

import argparse
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from threading import current_thread, main_thread
from typing import Any, NoReturn

from .. import __version__
from ..checks import printable
from ..errors import NonFiniteWarning, WorkerError
from . import fit, plot, predict, replay, show, train

COMMANDS = {
    "fit": fit,
    "train": train,
    "predict": predict,
    "show": show,
    "plot": plot,
    "replay": replay,
}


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


def _terminate(number: int, frame: object) -> NoReturn:
    raise KeyboardInterrupt(number)


def main(arguments: Sequence[str] | None = None) -> int:
    options = argparse.Namespace(group=None)
    previous = (
        signal.signal(signal.SIGTERM, _terminate) if current_thread() is main_thread() else None
    )
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", UserWarning)
            warnings.simplefilter("always", NonFiniteWarning)
            warnings.showwarning = _show_warning
            COMMANDS[_parser().parse_args(arguments, options).command].run(options)
        sys.stdout.flush()
    except BrokenPipeError:  # As when piped into `head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt as stop:
        advice = "; --resume goes on from the last iteration" * hasattr(options, "resume")
        return _fail(
            options, "stopped", f"interrupted{advice}", 128 + (stop.args or [signal.SIGINT])[0]
        )
    except WorkerError as error:
        _say("error", error)
        return 1
    except OSError as error:
        return _fail(
            options, "error", f"{error.filename}: {error.strerror}" if error.filename else error, 2
        )
    except (ValueError, TypeError, MemoryError) as error:
        return _fail(options, "error", error, 2)
    finally:
        if previous is not None:
            signal.signal(signal.SIGTERM, previous)
    return 0


def _fail(options: argparse.Namespace, kind: str, message: object, status: int) -> int:
    # Under MPI all ranks hold the same error, unless it broke the group.
    group = options.group
    if group is None or group.rank == 0 or (group.broken and kind == "error"):
        _say(kind, message)
    return status
