"""What all baselines share: fitting on paths, and the figures that they log."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..checks import Array
from ..parallel.group import gather
from ..paths.path import Path
from ..regressors.learner import Context, Learner, State
from ..regressors.model import Model
from ..regressors.options import Options
from ..regressors.report import FitReport
from ..regressors.rows import Rows
from ..stats.moments import column_moments
from .features import Features

_JOINED_VALUES = 2**20


class Baseline(Model):
    def __init__(
        self, learner: Learner, features: Features, options: Options, arguments: Mapping[str, Any]
    ) -> None:
        self._features = features
        named = options._replace(name=options.name or "vf")
        super().__init__(learner, named, {**arguments, "env_spec": features.space})

    def fit(self, paths: Any) -> FitReport:
        """Fit the paths' ``returns``. If the call raises, the baseline is as it was."""
        return self._fit(lambda: self._features.rows(paths), log=True)

    def predict(self, path: Path) -> Array:
        """The value of each step, of shape (T,), in float64."""
        return self._predict(self._features.of_path(path), what="path['observations']").mean[:, 0]

    def _predict_paths(self, paths: list[Path], names: list[str]) -> list[Array]:
        """`predict` for many paths in few calls. The caller reports what is not finite."""
        if type(self).predict is not Baseline.predict:
            return [self.predict(path) for path in paths]
        predictions: list[Array] = []
        waiting, values = [], 0
        for number, (path, name) in enumerate(zip(paths, names, strict=True), start=1):
            waiting.append(self._features.of_path(path, name))
            values += waiting[-1].size
            if values > _JOINED_VALUES or number == len(paths):
                means = self._predict(np.concatenate(waiting), what="").mean[:, 0]
                predictions += np.split(
                    means, np.cumsum([len(xs) for xs in waiting[:-1]], dtype=int)
                )
                waiting, values = [], 0
        return predictions

    def log_diagnostics(self, paths: Any) -> None:
        """rllab calls this. `fit` has already logged everything."""

    def _widths(self) -> tuple[int, int]:
        return self._features.width, 1

    def _assess(self, state: State, rows: Rows, context: Context) -> tuple[State, dict[str, float]]:
        predict = self._learner.candidates(state, context.threads)
        largest, parts = np.zeros(2), []
        for chunk in rows.chunks():
            extremes = [_max_abs(chunk.ys), _max_abs(chunk.xs[:, : self._features.observed])]
            largest = np.maximum(largest, extremes)
            parts.append(((chunk.ys, chunk.ys - predict(chunk.xs)), None))
        width = 1 + self._learner.candidate_count
        mean, var, count = column_moments(lambda: parts, width, context.group)
        figures = {
            "ExplainedVariance": 1 - var[1] / var[0] if var[0] > 0 else math.nan,
            "TargetMean": mean[0],
            "TargetStd": math.sqrt(var[0]),
            **dict(
                zip(
                    ("TargetMaxAbs", "InputMaxAbs"),
                    gather(context.group, largest).max(axis=0),
                    strict=True,
                )
            ),
        }
        if count == 0:
            return state, dict.fromkeys(figures, math.nan)
        return self._learner.scored(state, mean[1:], var[1:]), {
            k: float(v) for k, v in figures.items()
        }


def _max_abs(values: Array) -> float:
    return max(float(values.max(initial=0)), -float(values.min(initial=0)))
