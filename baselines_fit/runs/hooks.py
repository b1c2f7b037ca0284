"""The hooks that most runs want."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array
from ..fitting.model import Model, core_of
from ..parallel.group import Group, checked_group
from ..storage.state_dicts import prefixed, under
from .checkpoints import Checkpoints
from .loop import Hook, TrainingLoop


class Validation(Hook):
    """After each epoch, records a regressor's mean negative log-likelihood of held-out rows.

    Args:
        model: A regressor, or anything with ``predict_log_likelihood(xs, ys)``.
        xs, ys: The held-out inputs and targets. A row whose loss is NaN is left out.
        batch_size: The most rows that are predicted at once.
        name: The name of the metric, which `EarlyStopping` can watch.
        group: In a group, each rank passes its own rows, and all record the mean over them all.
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
        self._model = model
        self._name = name
        self._group = checked_group(group)
        self._xs = checks.numeric("xs", xs)
        self._ys = checks.numeric("ys", ys)
        self._batch_size = checks.integer("batch_size", batch_size)
        if len(self._xs) != len(self._ys):
            raise ValueError(
                f"xs and ys must have the same length, got {len(xs)} and {len(ys)} rows"
            )

    def on_epoch(self, loop: TrainingLoop) -> None:
        """Record the loss of the held-out rows."""
        total = 0.0
        count = 0.0
        for start in range(0, len(self._xs), self._batch_size):
            rows = slice(start, start + self._batch_size)
            losses = -self._model.predict_log_likelihood(self._xs[rows], self._ys[rows])
            total += float(np.nansum(losses))
            count += np.count_nonzero(~np.isnan(losses))
        total, count = self._group.allreduce(np.array([total, count]))
        loop.record(self._name, total / count if count else math.nan)


class EarlyStopping(Hook):
    """Stops a loop when a metric no longer falls, and at the end restores the model's best state.

    List it among the objects of `Checkpoints`, so that a resumed run remembers the best.

    Args:
        model: Anything with ``state_dict`` and ``load_state_dict``.
        patience: The number of epochs without a lower value after which the loop stops.
        metric: The name of a metric of the loop. The default is the one that `Validation` records.

    Attributes:
        best_value: The lowest value so far.
        best_epoch: The number of epochs that were done when it was reached.
    """

    stage = "anneal"  # It must follow every evaluation, whatever the order of the list.

    def __init__(self, model: Any, patience: int, *, metric: str = "ValidationLoss") -> None:
        self._model = model
        self._patience = checks.integer("patience", patience)
        self._metric = metric
        self.best_value = math.inf
        self.best_epoch = 0
        self._best: Mapping[str, Array] = {}

    def on_epoch(self, loop: TrainingLoop) -> None:
        """Keep the model's state if it is the best so far, or stop if patience has run out."""
        metrics = loop.metrics
        if self._metric not in metrics:
            raise ValueError(
                f"metric must be one that is recorded, {list(metrics)}, got {self._metric!r}"
            )
        value = float(metrics[self._metric])
        if value < self.best_value:
            self._best = self._model.state_dict()
            self.best_value = value
            self.best_epoch = loop.epoch
        elif loop.epoch - self.best_epoch >= self._patience:
            loop.stop()

    def after_run(self, loop: TrainingLoop) -> None:
        """Put the model back in its best state."""
        if self._best:
            self._model.load_state_dict(self._best)

    def state_dict(self) -> dict[str, Array]:
        """Return the best value, its epoch and the model's state then, as a dict of arrays."""
        return {
            "value": np.array(self.best_value),
            "epoch": np.array(self.best_epoch),
            **prefixed("best.", self._best),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` gave. The model itself is not changed."""
        self.best_value = float(state["value"])
        self.best_epoch = int(state["epoch"])
        self._best = under("best.", state)


class Annealing(Hook):
    """Lowers a regressor's learning rate as the epochs pass, and records it as ``LearningRate``.

    Args:
        model: A regressor whose optimizer is Adam. The first epoch has the rate that the
            regressor was built with, or was last assigned.
        factor: What the rate is multiplied by, above 0 and at most 1.
        every: The number of epochs from one multiplication to the next.
    """

    stage = "anneal"

    def __init__(self, model: Any, factor: float, *, every: int = 1) -> None:
        if not hasattr(getattr(model, "optimizer", None), "learning_rate"):
            raise ValueError(
                "Annealing needs a model whose optimizer has a learning rate, as Adam has"
            )
        self._model = model
        # A rate that a checkpoint brought may have been annealed already.
        given = core_of(model).given_optimizer if isinstance(model, Model) else None
        self._initial = getattr(given, "learning_rate", model.optimizer.learning_rate)
        self._factor = checks.number("factor", factor, 0, 1, closed="]")
        self._every = checks.integer("every", every)

    def before_run(self, loop: TrainingLoop) -> None:
        """Set the rate of the epoch that comes next."""
        # The rate follows from the epoch alone, so a resumed run needs no state from here.
        rate = self._initial * self._factor ** (loop.epoch // self._every)
        self._model.optimizer = replace(self._model.optimizer, learning_rate=rate)

    def on_epoch(self, loop: TrainingLoop) -> None:
        """Record the rate that this epoch had, and set the next one's."""
        loop.record("LearningRate", self._model.optimizer.learning_rate)
        self.before_run(loop)


class Logging(Hook):
    """After each epoch, writes a row with ``Iteration`` and the loop's metrics.

    A metric that is an array takes a column per element, such as ``name_0``. Whatever a model
    has recorded with the same logger is in the row too.

    Args:
        logger: A `TabularLogger`, or anything with ``record_tabular`` and ``dump_tabular``.
    """

    stage = "log"

    def __init__(self, logger: Any) -> None:
        self._logger = logger

    def before_epoch(self, loop: TrainingLoop) -> None:
        """Record ``Iteration`` before anything else, so that it is the first column."""
        self._logger.record_tabular("Iteration", loop.epoch)

    def on_epoch(self, loop: TrainingLoop) -> None:
        """Record the metrics, and write the row."""
        for name, metric in loop.metrics.items():
            for index, value in np.ndenumerate(metric):
                key = "_".join(map(str, (name, *index)))
                self._logger.record_tabular(key, value)
        self._logger.record_tabular("Iteration", loop.epoch - 1)
        self._logger.dump_tabular()


class Checkpointing(Hook):
    """Saves checkpoints as a loop runs, each under the loop's count of steps.

    Args:
        checkpoints: The `Checkpoints` to save. To resume, the loop must be among its objects.
        every_epochs: It saves after every so many epochs, and always after the last.
        every_steps: If given, it also saves after every so many steps.
    """

    stage = "checkpoint"

    def __init__(
        self, checkpoints: Checkpoints, *, every_epochs: int = 1, every_steps: int | None = None
    ) -> None:
        self._checkpoints = checkpoints
        self._every_epochs = checks.integer("every_epochs", every_epochs)
        self._every_steps = checks.optional_integer("every_steps", every_steps)

    def on_step(self, loop: TrainingLoop) -> None:
        """Save, if ``every_steps`` calls for it."""
        if self._every_steps and loop.step % self._every_steps == 0:
            self._checkpoints.save(loop.step)

    def on_epoch(self, loop: TrainingLoop) -> None:
        """Save, if ``every_epochs`` calls for it or this epoch was the last."""
        was_last = loop.epoch == loop.max_epochs or loop.is_stopping()
        if was_last or loop.epoch % self._every_epochs == 0:
            self._checkpoints.save(loop.step)
