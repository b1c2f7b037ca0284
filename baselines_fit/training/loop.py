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
    """Override the events that matter. Hooks run by ``stage``; ``after_`` events run in reverse."""

    stage = "evaluate"

    def before_run(self, loop: "TrainingLoop") -> None: ...

    def before_epoch(self, loop: "TrainingLoop") -> None: ...

    def before_step(self, loop: "TrainingLoop") -> None: ...

    def on_step(self, loop: "TrainingLoop") -> None:
        """A step is done and counted."""

    def after_step(self, loop: "TrainingLoop") -> None: ...

    def on_epoch(self, loop: "TrainingLoop") -> None:
        """An epoch is done and counted."""

    def after_epoch(self, loop: "TrainingLoop") -> None: ...

    def after_run(self, loop: "TrainingLoop") -> None:
        """The run is complete. An exception skips this."""


class TrainingLoop:
    """Calls ``train_step(batch)`` for each of ``batches(epoch)``, until a limit or `stop`.

    Without ``batches`` an epoch is one step, whose batch is the epoch's number. A step may return
    a dict of metrics. ``epoch`` and ``step`` count what is done.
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
        self._train_step, self._batches = train_step, batches or (lambda epoch: [epoch])
        self.max_epochs = checks.optional_integer("max_epochs", max_epochs, 0)
        self.max_steps = checks.optional_integer("max_steps", max_steps, 0)
        self.hooks = list(hooks)
        self.epoch = self.step = self._position = 0
        self._stopped = self._running = False
        self._sums: dict[str, Array] = {}
        self._weights: dict[str, Array] = {}

    @property
    def metrics(self) -> dict[str, Any]:
        """This epoch's weighted means, and its timers' total seconds."""
        with np.errstate(invalid="ignore"):
            return {name: total / self._weights[name] for name, total in self._sums.items()}

    def record(self, name: str, value: Any, weight: float = 1.0) -> None:
        """Add a number or an array to the epoch's mean of that name."""
        weight, value = checks.number("weight", weight, closed="["), checks.numeric(name, value)
        total = self._sums.get(name, np.zeros(value.shape))
        if total.shape != value.shape:
            raise ValueError(f"the metric {name!r} had shape {total.shape}, and now {value.shape}")
        self._sums[name] = np.asarray(total + weight * value if weight else total)
        self._weights[name] = np.asarray(self._weights.get(name, 0.0) + weight)

    @contextmanager
    def timer(self, name: str) -> Iterator[None]:
        """Add the block's seconds to the epoch's total of that name."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self.record(name, time.perf_counter() - start)
            self._weights[name] = np.ones(())

    def stop(self) -> None:
        """End the run after the current step, and close its epoch."""
        self._stopped = True

    def run(self) -> None:
        if self._running:
            raise RuntimeError(
                "run() was called from within this loop's own run(); use another loop"
            )
        self._running = True
        try:
            self._fire("before_run")
            while not self._over() and (self.max_epochs is None or self.epoch < self.max_epochs):
                self._run_epoch()
            if self._position:  # Restored at a last step, before its epoch was closed.
                self._close_epoch()
            self._fire("after_run")
        finally:
            self._running = False

    def _over(self) -> bool:
        return self._stopped or (self.max_steps is not None and self.step >= self.max_steps)

    def _run_epoch(self) -> None:
        if not self._position:
            self._sums, self._weights = {}, {}
        self._fire("before_epoch")
        for batch in islice(self._batches(self.epoch), self._position, None):
            self._fire("before_step")
            result = self._train_step(batch)
            for name, value in result.items() if isinstance(result, Mapping) else ():
                self.record(name, value)
            self.step, self._position = self.step + 1, self._position + 1
            self._fire("on_step", "after_step")
            if self._over():
                break
        if not self._position:
            raise ValueError(f"batches({self.epoch}) gave no batch")
        self._close_epoch()

    def _close_epoch(self) -> None:
        self.epoch, self._position = self.epoch + 1, 0
        self._fire("on_epoch", "after_epoch")

    def _fire(self, *events: str) -> None:
        hooks = sorted(
            self.hooks, key=lambda h: STAGES.index(checks.choice("stage", h.stage, STAGES))
        )
        for event in events:
            for hook in reversed(hooks) if event.startswith("after_") else hooks:
                getattr(hook, event)(self)

    def state_dict(self) -> dict[str, Array]:
        counters = np.array([self.epoch, self.step, self._position, self._stopped], np.int64)
        return {
            "counters": counters,
            **prefixed("sum.", self._sums),
            **prefixed("weight.", self._weights),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.epoch, self.step, self._position, stopped = (int(n) for n in state["counters"])
        self._stopped = bool(stopped)
        self._sums, self._weights = under("sum.", state), under("weight.", state)
