"""What all baselines share: fitting on paths, and the figures that they log."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, Self, cast

import numpy as np

from .. import checks
from ..checks import Array
from ..fitting.core import Widths
from ..fitting.fit import Fit, Screened
from ..fitting.learner import Context, Learner, State, shared_part
from ..fitting.model import Model
from ..fitting.options import Options
from ..fitting.report import FitReport
from ..paths import spaces
from ..paths.advantages import usual_settings
from ..paths.path import Path, entry, listed
from ..stats.moments import column_moments
from .features import Features, PathRows
from .figures import Extremes, batch_figures, max_abs
from .steps import with_steps_within

_JOINED_VALUES = 2**20


class _LastFit(NamedTuple):
    """A fit to paths that have no advantages yet. It holds only while its state is the model's."""

    checksums: set[int]
    before: State
    after: State


class Baseline(Model):
    """Predicts the value of each step of a path, and is fitted to a batch of paths at a time."""

    __slots__ = ("_discount", "_features", "_last_fit")

    def __init__(
        self,
        learner: Learner,
        features: Features,
        options: Options,
        arguments: Mapping[str, Any],
        widths: Widths | None = None,
    ) -> None:
        self._features = features
        self._discount: float | None = None  # This is that of the advantages it last served.
        self._last_fit: _LastFit | None = None
        super().__init__(
            learner,
            widths or Widths(features.width, 1),
            options._replace(name=options.name or "vf"),
            {**arguments, "env_spec": features.space},
        )

    def fit(self, paths: Any) -> FitReport:
        """Fit the ``returns`` of a list of paths, log the figures, and return a `FitReport`.

        A path is a dict of arrays with time first. If the call raises, the baseline is as it was.
        """
        paths = list(paths) if isinstance(paths, Iterator) else paths
        with self._fitting(paths):
            return self._fit(lambda: self._features.rows(paths), log=True)

    def predict(self, path: Path) -> Array:
        """Return the value of each of a path's steps, in float64, with the steps first."""
        return self._values(self._inputs(path, "path"), warn_of="path['observations']")

    def advantage_settings(
        self, discount: float | None, gae_lambda: float | None
    ) -> tuple[float | Array, float]:
        """For `add_advantages`: the discount and λ to use, given its arguments.

        The baseline notes the discount, to log how large a value the rewards allow.
        """
        discount, gae_lambda = usual_settings(discount, gae_lambda)
        self._discount = discount
        return discount, gae_lambda

    def before_fitting(self, paths: list[Path]) -> Self:
        """For `add_advantages`: the baseline from before its last fit, if that saw these paths.

        A network memorises the rewards that it is fitted to, and its advantages would lack them.
        """
        last = self._last_fit
        if last is None or last.after is not self._core.state:
            return self
        if last.checksums.isdisjoint(self._checksums(paths)) or not self._can_score(last.before):
            return self
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._features = self._features
        twin._core = self._core.at(last.before)
        return twin

    def _can_score(self, state: State) -> bool:
        """A first fit to returns may be the only one, and before it there were no values."""
        return any(not np.array_equal(state[name], a) for name, a in self._core.new_state().items())

    @contextmanager
    def _fitting(self, paths: Any) -> Iterator[None]:
        """Note the state from before a fit, for the paths that still await their advantages."""
        before = shared_part(self._core.state)
        yield
        awaiting = [path for path in listed(paths) if "advantages" not in path]
        checksums = set(self._checksums(awaiting))
        self._last_fit = _LastFit(checksums, before, self._core.state) if checksums else None

    def _checksums(self, paths: list[Path]) -> Iterator[int]:
        """Paths are known by their observations and their rewards, so copies are too."""
        space = self._features.space
        for number, path in enumerate(paths):
            name = f"paths[{number}]"
            observations = entry(path, "observations", name) if space else None
            if space and path.get("rewards") is not None:
                widths = (self._features.observed,)
                flat = spaces.flatten(space, observations, f"{name}['observations']", widths)
                rewards = checks.numeric(f"{name}['rewards']", path["rewards"])
                yield zlib.crc32(np.ascontiguousarray(flat).data, zlib.crc32(rewards.tobytes()))

    def _inputs(self, path: Path, name: str) -> Array:
        """The rows from which a path's values are predicted."""
        return self._features.of_path(path, name)

    def _values(self, xs: Array, warn_of: str | None = None) -> Array:
        return self._core.predict(xs, warn_of=warn_of).mean[:, 0]

    def predict_paths(self, paths: list[Path], names: list[str]) -> list[Array]:
        """For `add_advantages`: `predict` for many paths, in few calls of the network.

        ``names`` are for error messages. It is the caller who warns of values that are not finite.
        """
        if type(self).predict is not Baseline.predict:  # A subclass's own method must be used.
            return [self.predict(path) for path in paths]
        predictions: list[Array] = []
        for inputs in _in_groups(map(self._inputs, paths, names)):
            stops = np.cumsum([len(xs) for xs in inputs])
            predictions += np.split(self._values(np.concatenate(inputs)), stops[:-1])
        return predictions

    def log_diagnostics(self, paths: Any) -> None:
        """Do nothing. rllab's trainers call this, but `fit` has already logged everything."""

    def _train(
        self, fit: Fit, state: State, screened: Screened
    ) -> tuple[State | None, dict[str, float]]:
        rows = cast(PathRows, screened.good)
        bootstrapped = bool(fit.context.group.allreduce(int(rows.bootstrapped)))
        drops_steps = bootstrapped and self._features.uses_step
        # The figures are of the values that the paths were bootstrapped from.
        seen = (
            replace(rows, xs=with_steps_within(rows.xs, state["step_range"]))
            if drops_steps
            else rows
        )
        # Only bootstrapped targets can leave the range that the rewards allow.
        discount = self._discount if bootstrapped else None
        scored, figures = self._score(state, seen, discount, fit.context)
        if drops_steps:
            # A model that has seen only step 0 gives every step that step's value.
            steps = rows.xs[:, -1]
            steps[np.isfinite(steps)] = 0
        return fit.run(scored, screened), figures

    def _score(
        self, state: State, rows: PathRows, discount: float | None, context: Context
    ) -> tuple[State, dict[str, float]]:
        """The state once it knows its errors on these unseen rows, and the log's figures."""
        predict = self._core.learner.candidates(state, context.threads)
        largest = np.zeros(3)
        parts = []
        for chunk in rows.chunks():
            predictions = predict(chunk.xs)
            sized = (chunk.ys, predictions[:, 0], chunk.xs[:, : self._features.observed])
            largest = np.maximum(largest, [max_abs(array) for array in sized])
            parts.append(((chunk.ys, chunk.ys - predictions), None))
        moments = column_moments(
            lambda: parts, 1 + self._core.learner.candidate_count, context.group
        )

        target, value, observation = largest
        reward = 0.0 if discount is None else max_abs(rows.finite_rewards())
        extremes = Extremes(target, value, observation, reward)
        figures = batch_figures(moments, extremes, discount, context.group)
        if moments.weight:
            state = self._core.learner.scored(state, moments.mean[1:], moments.var[1:])
        return state, figures


def _in_groups(inputs: Iterable[Array]) -> Iterator[list[Array]]:
    """Consecutive arrays that are few enough to be joined without much memory."""
    group: list[Array] = []
    values = 0
    for xs in inputs:
        group.append(xs)
        values += xs.size
        if values > _JOINED_VALUES:
            yield group
            group = []
            values = 0
    if group:
        yield group
