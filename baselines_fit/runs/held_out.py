"""Scores a baseline after each epoch, on episodes that it is not fitted to."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..checks import Array
from ..data.advantages import write_advantages
from ..data.path import Path
from ..networks.network import MIN_LOG_STD
from ..parallel.group import Group
from ..regressors.mlp import GaussianMLPRegressor
from ..stats.moments import moments_of
from .loop import Hook, TrainingLoop

_LEAST_SPREAD = 1e-3


@dataclass
class HeldOutEpisodes(Hook):
    """Records how well the values predict the discounted returns of this rank's held-out paths.

    Given a ``discount``, a path that did not terminate ends in the baseline's last value. Without
    one, the paths must have their ``returns`` already.

    ``ValidationLoss`` is the mean squared error. Unlike the explained variance, it shows values
    that are all off by the same amount.
    """

    baseline: Any
    paths: list[Path]
    group: Group
    discount: float | None

    def on_epoch(self, loop: TrainingLoop) -> None:
        for name, value in self.figures().items():
            loop.record(name, value)

    def figures(self) -> dict[str, float]:
        """Return the scores of the baseline as it is now, over the whole group's paths."""
        returns, values = self._returns_and_values()
        with np.errstate(all="ignore"):
            columns = np.column_stack([returns, returns - values])
            moments = moments_of(columns[np.isfinite(columns).all(axis=1)], self.group)
        return_variance, error_variance = moments.var
        squared_error = error_variance + moments.mean[1] ** 2 if moments.weight else np.nan
        # Where the returns hardly vary, the least error would look large beside their variance.
        varies = return_variance > (_LEAST_SPREAD * moments.mean[0]) ** 2
        scale = return_variance if varies else np.nan
        return {
            "ValidationLoss": float(squared_error),
            "ValidationR2": float(1 - squared_error / scale),
            "ExplainedVariance": float(1 - error_variance / scale),
        }

    def _returns_and_values(self) -> tuple[Any, Any]:
        if self.discount is not None:
            write_advantages(self.paths, self.baseline, self.discount, gae_lambda=1.0)
            values = [path["values"] for path in self.paths]
        else:
            values = [self.baseline.predict(path) for path in self.paths]
        returns = [path["returns"] for path in self.paths]
        return np.concatenate([[], *returns]), np.concatenate([[], *values])


FEWEST_ROWS = 5  # The errors on fewer rows say too little about the std.
_LEAST_WEIGHT = 0.1


@dataclass
class Calibration(Hook):
    """After each epoch, makes ``calibrated`` the recent average of ``trained``, with a new std.

    The std that training learns measures the errors on the training rows, which a network can
    make far smaller than those on new rows. So the copy's std is set from the held-out ``xs`` and
    ``ys``. Averaging removes the noise of Adam's last steps.

    Both models have the same shapes, and one std for each output. In a group, each rank passes its
    own rows. The hook has no state but ``calibrated``, which belongs in the checkpoints.
    """

    trained: GaussianMLPRegressor
    calibrated: GaussianMLPRegressor
    xs: Array
    ys: Array
    group: Group

    def on_epoch(self, loop: TrainingLoop) -> None:
        # The weight starts at 1 and falls, so that the first, poor epochs are soon forgotten.
        weight = max(4 / (loop.epoch + 3), _LEAST_WEIGHT)
        earlier = self.calibrated.get_param_values()
        params = (1 - weight) * earlier + weight * self.trained.get_param_values()
        self.calibrated.load_state_dict(self.trained.state_dict())
        self.calibrated.set_param_values(params)

        log_std = self._held_out_log_std()
        if np.isfinite(log_std).all():
            params[-len(log_std) :] = log_std  # The log stds are the last parameters.
            self.calibrated.set_param_values(params)

    def _held_out_log_std(self) -> Array:
        """Return the log std of each output's errors, in the network's normalised units."""
        model = self.calibrated
        with np.errstate(all="ignore"):
            errors = (model.predict(self.xs) - self.ys) / model.normalization.y_std
            totals = self.group.allreduce(np.append(np.square(errors).sum(axis=0), len(errors)))
            squared_errors, rows = totals[:-1], totals[-1]
            # Given n errors, the next follows Student's t, whose variance divides by n - 2.
            return np.maximum(0.5 * np.log(squared_errors / (rows - 2)), MIN_LOG_STD)
