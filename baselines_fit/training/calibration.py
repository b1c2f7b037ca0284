"""A hook that keeps a steadier copy of a regressor, whose std suits rows that it has not seen."""

from dataclasses import dataclass

import numpy as np

from ..checks import Array
from ..networks.network import MIN_LOG_STD
from ..parallel.group import Group
from ..regressors.mlp import GaussianMLPRegressor
from .loop import Hook, TrainingLoop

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
