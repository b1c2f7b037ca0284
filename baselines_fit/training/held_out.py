"""Scores a baseline after each epoch, on episodes that it is not fitted to."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..parallel.group import Group
from ..paths.advantages import write_advantages
from ..paths.path import Path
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
