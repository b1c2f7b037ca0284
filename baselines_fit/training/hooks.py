"""The hooks that most runs want."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array
from ..parallel.group import Group, checked_group
from ..storage.state_dicts import prefixed, under
from .checkpoints import Checkpoints
from .loop import Hook, TrainingLoop


class Validation(Hook):
    """After each epoch, records a regressor's mean negative log-likelihood of held-out rows.

    In a group, each rank passes its own rows.
    """

    def __init__(
        self,
        model: Any,
        xs: Any,
        ys: Any,
        *,
        batch_size: int = 4096,
        name: str = "ValidationLoss",
        group: Group | None = None,
    ) -> None:
        self._model, self._name, self._group = model, name, checked_group(group)
        self._xs, self._ys = checks.numeric("xs", xs), checks.numeric("ys", ys)
        self._batch_size = checks.integer("batch_size", batch_size)
        if len(self._xs) != len(self._ys):
            raise ValueError(
                f"xs and ys must have the same length, got {len(xs)} and {len(ys)} rows"
            )

    def on_epoch(self, loop: TrainingLoop) -> None:
        totals = np.zeros(2)
        for start in range(0, len(self._xs), self._batch_size):
            rows = slice(start, start + self._batch_size)
            losses = -self._model.predict_log_likelihood(self._xs[rows], self._ys[rows])
            totals += np.nansum(losses), np.count_nonzero(~np.isnan(losses))
        total, count = self._group.allreduce(totals)
        loop.record(self._name, total / count if count else math.nan)


class EarlyStopping(Hook):
    """Stops after ``patience`` epochs without a lower metric, and at the end restores the best."""

    stage = "anneal"  # After every evaluation, whatever the order of the list.

    def __init__(self, model: Any, patience: int, *, metric: str = "ValidationLoss") -> None:
        self._model, self._patience, self._metric = (
            model,
            checks.integer("patience", patience),
            metric,
        )
        self.best_value, self.best_epoch = math.inf, 0
        self._best: Mapping[str, Array] = {}

    def on_epoch(self, loop: TrainingLoop) -> None:
        if self._metric not in (metrics := loop.metrics):
            raise ValueError(
                f"metric must be one that is recorded, {list(metrics)}, got {self._metric!r}"
            )
        if (value := float(metrics[self._metric])) < self.best_value:
            self.best_value, self.best_epoch, self._best = (
                value,
                loop.epoch,
                self._model.state_dict(),
            )
        elif loop.epoch - self.best_epoch >= self._patience:
            loop.stop()

    def after_run(self, loop: TrainingLoop) -> None:
        if self._best:
            self._model.load_state_dict(self._best)

    def state_dict(self) -> dict[str, Array]:
        return {
            "value": np.array(self.best_value),
            "epoch": np.array(self.best_epoch),
            **prefixed("best.", self._best),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.best_value, self.best_epoch = float(state["value"]), int(state["epoch"])
        self._best = under("best.", state)


class Annealing(Hook):
    """Multiplies a regressor's Adam learning rate by ``factor`` every ``every`` epochs."""

    stage = "anneal"

    def __init__(self, model: Any, factor: float, *, every: int = 1) -> None:
        if not hasattr(getattr(model, "optimizer", None), "learning_rate"):
            raise ValueError(
                "Annealing needs a model whose optimizer has a learning rate, as Adam has"
            )
        self._model, self._initial = model, model.optimizer.learning_rate
        self._factor = checks.number("factor", factor, 0, 1, closed="]")
        self._every = checks.integer("every", every)

    def before_run(self, loop: TrainingLoop) -> None:
        # The rate follows from the epoch alone, so a resumed run needs no state from here.
        rate = self._initial * self._factor ** (loop.epoch // self._every)
        self._model.optimizer = replace(self._model.optimizer, learning_rate=rate)

    def on_epoch(self, loop: TrainingLoop) -> None:
        loop.record("LearningRate", self._model.optimizer.learning_rate)
        self.before_run(loop)


class Logging(Hook):
    """After each epoch, writes a row of the metrics. An array takes one column per element."""

    stage = "log"

    def __init__(self, logger: Any) -> None:
        self._logger = logger

    def before_epoch(self, loop: TrainingLoop) -> None:
        self._logger.record_tabular("Iteration", loop.epoch)

    def on_epoch(self, loop: TrainingLoop) -> None:
        for name, metric in loop.metrics.items():
            for index, value in np.ndenumerate(metric):
                self._logger.record_tabular("_".join(map(str, (name, *index))), value)
        self._logger.record_tabular("Iteration", loop.epoch - 1)
        self._logger.dump_tabular()


class Checkpointing(Hook):
    """Saves after every ``every_epochs`` epochs and the last, and every ``every_steps`` steps."""

    stage = "checkpoint"

    def __init__(
        self, checkpoints: Checkpoints, *, every_epochs: int = 1, every_steps: int | None = None
    ) -> None:
        self._checkpoints = checkpoints
        self._every_epochs = checks.integer("every_epochs", every_epochs)
        self._every_steps = checks.optional_integer("every_steps", every_steps)

    def on_step(self, loop: TrainingLoop) -> None:
        if self._every_steps and loop.step % self._every_steps == 0:
            self._checkpoints.save(loop.step)

    def on_epoch(self, loop: TrainingLoop) -> None:
        if loop.epoch % self._every_epochs == 0 or loop.epoch == loop.max_epochs or loop._over():
            self._checkpoints.save(loop.step)
