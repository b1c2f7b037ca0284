"""A training loop of epochs and steps, with hooks."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array
from ..storage.state_dicts import prefixed, under

STAGES = ("evaluate", "anneal", "log", "checkpoint")


class Hook:
    """A base class for objects that act at the events of a `TrainingLoop`.

    Override the events that matter; each gets the loop. They come in this order: ``before_run``,
    ``before_epoch``, ``before_step``, ``on_step``, ``after_step``, ``on_epoch``, ``after_epoch``,
    ``after_run``.

    Attributes:
        stage: Hooks run in the order of their stages, which is "evaluate", "anneal", "log",
            "checkpoint", and within a stage as they are listed. The ``after_`` events run in
            the reverse order.
    """

    stage = "evaluate"

    def before_run(self, loop: "TrainingLoop") -> None:
        """Called when `TrainingLoop.run` begins, whether or not the loop was restored."""

    def before_epoch(self, loop: "TrainingLoop") -> None:
        """Called before an epoch's first step, and again if the loop resumes within it."""

    def before_step(self, loop: "TrainingLoop") -> None:
        """Called before each step."""

    def on_step(self, loop: "TrainingLoop") -> None:
        """Called when a step is done, and counted in ``loop.step``."""

    def after_step(self, loop: "TrainingLoop") -> None:
        """Called after every hook's `on_step`."""

    def on_epoch(self, loop: "TrainingLoop") -> None:
        """Called when an epoch is done, and counted in ``loop.epoch``."""

    def after_epoch(self, loop: "TrainingLoop") -> None:
        """Called after every hook's `on_epoch`."""

    def after_run(self, loop: "TrainingLoop") -> None:
        """Called when the run is complete. An exception skips this."""


class TrainingLoop:
    """Runs epochs of steps until a limit is reached or `stop` is called, with hooks between.

    Args:
        train_step: Is called with each batch. If it returns a dict, that is recorded as metrics.
        batches: Gives the batches of an epoch, from its number. To resume within an epoch, it
            must give the same order for the same number. Without it an epoch is one step, whose
            batch is the epoch's number.
        max_epochs: The most epochs, counting those from before a restore. None is no limit.
        max_steps: The most steps, counted in the same way.
        hooks: The `Hook` objects to call.

    Attributes:
        epoch: The number of epochs that are done.
        step: The number of steps that are done, in all epochs.
        hooks: The list of hooks, to which more may be appended.
    """

    def __init__(
        self,
        train_step: Callable[[Any], Any],
        batches: Callable[[int], Iterable[Any]] | None = None,
        *,
        max_epochs: int | None = None,
        max_steps: int | None = None,
        hooks: Iterable[Hook] = (),
    ) -> None:
        self._train_step = train_step
        self._batches = batches or (lambda epoch: [epoch])
        self.max_epochs = checks.optional_integer("max_epochs", max_epochs, 0)
        self.max_steps = checks.optional_integer("max_steps", max_steps, 0)
        self.hooks = list(hooks)
        self.epoch = 0
        self.step = 0
        self._position = 0  # This counts the steps that are done in the current epoch.
        self._stopped = False
        self._running = False
        self._sums: dict[str, Array] = {}
        self._weights: dict[str, Array] = {}

    @property
    def metrics(self) -> dict[str, Any]:
        """This epoch's metrics by name: the weighted means of `record`, and each timer's total."""
        with np.errstate(invalid="ignore"):
            return {name: total / self._weights[name] for name, total in self._sums.items()}

    def record(self, name: str, value: Any, weight: float = 1.0) -> None:
        """Add a number or an array to this epoch's weighted mean of that name, in `metrics`."""
        weight = checks.number("weight", weight, closed="[")
        value = checks.numeric(name, value)
        total = self._sums.get(name, np.zeros(value.shape))
        if total.shape != value.shape:
            raise ValueError(f"the metric {name!r} had shape {total.shape}, and now {value.shape}")
        if weight > 0:  # A value of no weight must not count, even if it is NaN.
            total = total + weight * value
        self._sums[name] = np.asarray(total)
        self._weights[name] = np.asarray(self._weights.get(name, 0.0) + weight)

    @contextmanager
    def timer(self, name: str) -> Iterator[None]:
        """Time a ``with`` block, and add its seconds to this epoch's metric of that name."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self.record(name, time.perf_counter() - start)
            self._weights[name] = np.ones(())  # A weight of 1 turns the mean into a total.

    def stop(self) -> None:
        """End the run after the current step, and close its epoch."""
        self._stopped = True

    def is_stopping(self) -> bool:
        """Return whether `stop` was called or ``max_steps`` is reached, so that no step follows."""
        return self._stopped or (self.max_steps is not None and self.step >= self.max_steps)

    def run(self) -> None:
        """Run to the end, from the beginning or from where a restored state left off.

        Calling this from one of the loop's own steps or hooks is a RuntimeError.
        """
        if self._running:
            raise RuntimeError(
                "run() was called from within this loop's own run(); use another loop"
            )
        self._running = True
        try:
            self._fire("before_run")
            while not self.is_stopping() and self._has_epochs_left():
                self._run_epoch()
            if self._position:  # It was restored at a last step, before that epoch was closed.
                self._close_epoch()
            self._fire("after_run")
        finally:
            self._running = False

    def _has_epochs_left(self) -> bool:
        return self.max_epochs is None or self.epoch < self.max_epochs

    def _run_epoch(self) -> None:
        if not self._position:
            self._sums = {}
            self._weights = {}
        self._fire("before_epoch")
        for batch in islice(self._batches(self.epoch), self._position, None):
            self._fire("before_step")
            result = self._train_step(batch)
            if isinstance(result, Mapping):
                for name, value in result.items():
                    self.record(name, value)
            self.step += 1
            self._position += 1
            self._fire("on_step", "after_step")
            if self.is_stopping():
                break
        if not self._position:
            raise ValueError(f"batches({self.epoch}) gave no batch")
        self._close_epoch()

    def _close_epoch(self) -> None:
        self.epoch += 1
        self._position = 0
        self._fire("on_epoch", "after_epoch")

    def _fire(self, *events: str) -> None:
        hooks = sorted(self.hooks, key=_stage_number)
        for event in events:
            ordered = reversed(hooks) if event.startswith("after_") else hooks
            for hook in ordered:
                getattr(hook, event)(self)

    def state_dict(self) -> dict[str, Array]:
        """Return the loop's counters and this epoch's metrics so far, as a dict of arrays."""
        counters = np.array([self.epoch, self.step, self._position, self._stopped], np.int64)
        return {
            "counters": counters,
            **prefixed("sum.", self._sums),
            **prefixed("weight.", self._weights),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take what `state_dict` gave, so that `run` goes on from there."""
        epoch, step, position, stopped = state["counters"]
        self.epoch = int(epoch)
        self.step = int(step)
        self._position = int(position)
        self._stopped = bool(stopped)
        self._sums = under("sum.", state)
        self._weights = under("weight.", state)


def _stage_number(hook: Hook) -> int:
    return STAGES.index(checks.choice("stage", hook.stage, STAGES))
