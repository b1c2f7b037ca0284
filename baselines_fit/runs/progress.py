"""A run's progress on a terminal."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext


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


@contextmanager
def progress_bar(
    total: int, shown: bool, auto_refresh: bool = True
) -> Iterator[Callable[[int], None]]:
    """Show a bar on a terminal, and give a function to call with the count of what is done."""
    if not shown:
        yield lambda done: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    bar = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=Console(stderr=True),
        transient=True,
        auto_refresh=auto_refresh,
    )
    with _compile_notice(), bar if sys.stderr.isatty() else nullcontext():
        task = bar.add_task("Iterations", total=total)
        yield lambda done: bar.update(task, completed=done, refresh=not auto_refresh)
