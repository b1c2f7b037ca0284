"""The directory of a `fit` or `train` run: its settings, log and checkpoints, and its workers."""

import math
import os
import time
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..checks import require_compiler
from ..errors import NonFiniteWarning, WorkerError
from ..fitting.model import Model
from ..fitting.saving import save
from ..logs.cells import Cell
from ..logs.csv_output import CsvOutput
from ..logs.lock import LOCK_NAME
from ..logs.logger import TabularLogger
from ..logs.tensorboard import require_tensorboard
from ..parallel.group import ALONE, Group, announcing_errors, together
from ..parallel.launch import run_workers
from .checkpoints import Checkpoints
from .hooks import Checkpointing, Logging
from .loop import Hook, TrainingLoop
from .progress import Advance, showing_progress
from .resuming import (
    MODEL_FILES,
    SEEDS_FILE,
    ended_note,
    holds_a_run,
    require_same_settings,
    saved_settings,
)

_CHECKPOINTS_SHARE = 0.01  # Of a run's time.
_open_runs: dict[tuple[int, Path], object] = {}  # The key has the process, because of fork.


class _Rows(list[dict[str, Cell]]):
    """A logger's output that keeps the rows."""

    def write(self, row: Mapping[str, Cell]) -> None:
        self.append(dict(row))

    def keep_rows(self, count: int) -> None:
        del self[count:]


@dataclass
class _Progress(Hook):
    advance: Advance
    rows: _Rows

    def after_epoch(self, loop: TrainingLoop) -> None:
        self.advance(loop.epoch, self.rows[-1])


@dataclass
class _CheckpointingByCost(Hook):
    """Saves after the first and the last epoch, and in between as often as its share allows."""

    stage = "checkpoint"

    checkpoints: Checkpoints
    group: Group
    due: float = -math.inf

    def on_epoch(self, loop: TrainingLoop) -> None:
        started = time.perf_counter()
        if self.group.allreduce(int(started >= self.due or loop.epoch == loop.max_epochs)):
            self.checkpoints.save(loop.step)
            self.due = started + (time.perf_counter() - started) / _CHECKPOINTS_SHARE


@dataclass(frozen=True)
class RunOptions:
    """Where a run is written, the settings that it records, and how it starts and reports."""

    out: Path | None
    settings: Mapping[str, Any]
    may_change: Collection[str]  # The run may resume with other values of these settings.
    resume: bool = False
    tensorboard: bool = False
    progress: bool = False
    checkpoint_every: int | None = 1  # None goes by what a checkpoint costs.


class Run:
    """One rank's part in a run. `open_run` makes it."""

    def __init__(self, options: RunOptions, group: Group) -> None:
        self.options = options
        self.settings = options.settings
        self.group = group
        self.rows = _Rows()
        self.logger = TabularLogger(options.out, group=group)
        self.logger.add_output(self.rows)
        self.started = False

    def claim_directory(self) -> None:
        """Record a new run's settings, or check that the run in the directory may resume."""
        out = self.options.out
        if out is None or self.group.rank != 0:
            return
        if (out / SEEDS_FILE).exists():
            raise ValueError(f"{out} holds the runs of several seeds; choose another --out")
        if not holds_a_run(out):
            # These come before the first checkpoint, which could not resume without them.
            self.logger.log_variant(self.settings)
        elif self.options.resume:
            require_same_settings(out, saved_settings(out), self.settings, self.options.may_change)
            CsvOutput(out / "progress.csv").require_counting("Iteration")
        else:
            raise ValueError(f"{out} already holds a run; choose another --out, or pass --resume")

    def execute(
        self,
        step: Callable[[int], Any],
        epochs: int,
        objects: Mapping[str, Any],
        hooks: Iterable[Hook] = (),
    ) -> None:
        """Run an epoch per row of the log, from the newest checkpoint of these objects."""
        loop = TrainingLoop(step, max_epochs=epochs, hooks=[*hooks, Logging(self.logger)])
        if self.options.out is not None:
            self._start_in(self.options.out, loop, objects)
        shown = self.options.progress and self.group.rank == 0
        with showing_progress(epochs, shown) as advance:
            advance(loop.epoch, {})
            if shown:
                loop.hooks.append(_Progress(advance, self.rows))
            loop.run()
        if self.options.out is not None:
            self.logger.log(ended_note(loop.epoch))

    def _start_in(self, out: Path, loop: TrainingLoop, objects: Mapping[str, Any]) -> None:
        """Restore the newest checkpoint or write the first, and have the loop write the next."""
        group = self.group
        named = {**objects, "loop": loop, "logger": self.logger}
        checkpoints = Checkpoints(out / "checkpoints", named, group=group)
        if checkpoints.restore(missing="fresh") is None:
            together(group, lambda: self._require_nothing_done(out))
            checkpoints.save(0)
        self.started = True
        # A run that is resumed with less than it has done keeps the length that it recorded.
        if loop.epoch <= (loop.max_epochs or 0):
            together(group, lambda: self.logger.log_variant(self.settings))
        if (every := self.options.checkpoint_every) is None:
            loop.hooks.append(_CheckpointingByCost(checkpoints, group))
        else:
            loop.hooks.append(Checkpointing(checkpoints, every_epochs=every))
        if self.options.tensorboard:
            together(group, lambda: self.logger.add_tensorboard_output(out / "tensorboard"))
        self.logger.log(f"Starting at iteration {loop.epoch}")

    def _require_nothing_done(self, out: Path) -> None:
        if self.logger.state_dict()["rows"]:
            raise ValueError(f"{out} has a log but no checkpoint, so it cannot resume")
        if any((out / name).exists() for name in MODEL_FILES):
            raise ValueError(f"{out} has a model but no checkpoint, so it cannot resume")

    def save(self, **models: Model) -> None:
        """Write each model to the directory, as ``NAME.npz``."""
        if self.options.out is not None and self.group.rank == 0:
            for name, model in models.items():
                save(model, self.options.out / f"{name}.npz")


@contextmanager
def open_run(options: RunOptions, group: Group) -> Iterator[Run]:
    """Give this rank's `Run`. The directory changes only if the run is new, or may resume."""
    together(group, require_compiler)
    if options.tensorboard:
        together(group, lambda: require_tensorboard() if group.rank == 0 else None)
    lock = options.out / LOCK_NAME if options.out is not None and group.rank == 0 else None
    had_lock = lock is not None and lock.exists()
    with ExitStack() as stack:

        def opened() -> Run:
            if lock is not None:
                stack.enter_context(_only_run_in(lock.parent))
            return Run(options, group)

        run = together(group, opened)
        stack.enter_context(run.logger)

        @stack.callback
        def remove_new_lock_file() -> None:
            # A run that was refused takes away the file that its logger made, while it holds it.
            if lock is not None and not (had_lock or run.started):
                with suppress(PermissionError):  # Windows cannot remove a file that is open.
                    lock.unlink(missing_ok=True)

        if group.rank != 0:  # Rank 0 gives the same warnings.
            stack.enter_context(warnings.catch_warnings(action="ignore", category=NonFiniteWarning))
        together(group, run.claim_directory)
        with announcing_errors(group):
            yield run


@contextmanager
def _only_run_in(directory: Path) -> Iterator[None]:
    """Refuse another thread's run in the directory. Its lock keeps out only other processes."""
    key = (os.getpid(), directory.resolve())
    mine = object()
    if _open_runs.setdefault(key, mine) is not mine:
        raise ValueError(
            f"{directory} is being written by another run of this process; wait for it, or "
            "choose another directory"
        )
    try:
        yield
    finally:
        del _open_runs[key]


def on_workers(
    job: Callable[..., Any], group: Group | None, options: RunOptions, *args: Any
) -> Any:
    """Run ``job(group, options, *args)`` here, or in new workers; then give rank 0's result."""
    workers = options.settings["workers"]
    if group is not None or workers == 1:
        return job(group or ALONE, options, *args)
    try:
        return run_workers(job, workers, options, *args)[0]
    except WorkerError as error:
        # Bad input raises the same error as it does without workers.
        cause = error.__cause__
        if isinstance(cause, ValueError | TypeError | OSError):
            raise cause from cause.__cause__
        raise
