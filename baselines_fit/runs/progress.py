"""Says how far a run is: with a bar on a terminal, and with lines in a file or a pipe."""

import logging
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

# This takes the number of iterations that are done, and the log's latest row if there is one.
Advance = Callable[[int, Mapping[str, Any]], None]

_SECONDS_BETWEEN_LINES = 5
_SHOWN = ("TotalSteps", "AverageReturn", "EvalReturn", "SuccessRate", "ValidationLoss")


@contextmanager
def showing_progress(total: int, shown: bool, auto_refresh: bool = True) -> Iterator[Advance]:
    """Give a function to call at the start, and after each of so many iterations."""
    outputs: list[Advance] = []

    def advance(done: int, row: Mapping[str, Any]) -> None:
        for output in outputs:
            output(done, row)

    with ExitStack() as stack:
        if shown:
            stack.enter_context(_compile_notice())
        if shown and not sys.stdout.isatty():
            outputs.append(lines := _Lines(total))
            stack.callback(lines.print_latest)
        if shown and sys.stderr.isatty():
            outputs.append(stack.enter_context(_bar(total, auto_refresh)))
        yield advance


class _Lines:
    """Prints the first iteration, the last, and one every few seconds between them."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._begun = self._due = time.monotonic()
        self._done: int | None = None
        self._printed: int | None = None
        self._figures: dict[str, float] = {}

    def __call__(self, done: int, row: Mapping[str, Any]) -> None:
        self._done = done
        # A row in which no episode ended has NaN, and leaves the last return standing.
        for key in _SHOWN:
            if isinstance(value := row.get(key), int | float) and not math.isnan(value):
                self._figures[key] = value
        if self._printed is None:
            self._printed = done  # A resumed run had done these before.
        elif time.monotonic() >= self._due:
            self.print_latest()

    def print_latest(self) -> None:
        if self._done == self._printed:
            return
        now = time.monotonic()
        self._printed, self._due = self._done, now + _SECONDS_BETWEEN_LINES
        elapsed = timedelta(seconds=round(now - self._begun))
        parts = [f"{self._done} of {self._total} iterations after {elapsed}"]
        for key, value in self._figures.items():
            parts.append(f"{key} {value:,}" if isinstance(value, int) else f"{key} {value:.4g}")
        try:
            print("; ".join(parts), flush=True)
        except OSError:
            drop_output()  # A run must not end because nobody reads its output.


def drop_output() -> None:
    """Send what is printed nowhere. Otherwise the line in the buffer would fail every flush."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), sys.stdout.fileno())


@contextmanager
def _bar(total: int, auto_refresh: bool) -> Iterator[Advance]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=Console(stderr=True),
        transient=True,
        auto_refresh=auto_refresh,
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        task = bar.add_task("Iterations", total=total)
        yield lambda done, _: bar.update(task, completed=done, refresh=not auto_refresh)


class _CompileNotice(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        self.setLevel(logging.CRITICAL)  # Once is enough.
        print(record.getMessage(), file=sys.stderr)


@contextmanager
def _compile_notice() -> Iterator[None]:
    """Within the block, say so on the terminal when kernels are first compiled."""
    log = logging.getLogger("baselines_fit.compiling.jit")
    notice = _CompileNotice()
    previous_level = log.level
    log.setLevel(logging.INFO)
    log.addHandler(notice)
    try:
        yield
    finally:
        log.removeHandler(notice)
        log.setLevel(previous_level)
