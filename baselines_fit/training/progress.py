"""A run's progress on a terminal."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class _CompileNotice(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        self.setLevel(logging.CRITICAL)  # Once is enough.
        print(record.getMessage(), file=sys.stderr)


@contextmanager
def progress_bar(total: int, shown: bool) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, and a notice when compiling. Gives a function of the work done."""
    if not shown:
        yield lambda done: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    log, notice = logging.getLogger("baselines_fit.jit"), _CompileNotice()
    level, columns = log.level, (*Progress.get_default_columns(), MofNCompleteColumn())
    log.setLevel(logging.INFO)
    log.addHandler(notice)
    bar = Progress(
        *columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    )
    try:
        with bar:
            task = bar.add_task("Iterations", total=total)
            yield lambda done: bar.update(task, completed=done)
    finally:
        log.removeHandler(notice)
        log.setLevel(level)
