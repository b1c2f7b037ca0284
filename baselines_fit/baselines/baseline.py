"""What all baselines share: fitting on paths, and the figures that they log."""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np

from .. import checks
from ..checks import Array
from ..data.advantages import Scorer
from ..data.batch import Batch
from ..data.path import Path, entry, listed
from ..envs import spaces
from ..fitting.fit import Fit
from ..fitting.learner import Learner
from ..fitting.model import Model
from ..fitting.options import Options
from ..fitting.report import FitReport
from ..optimizers.context import State
from ..parallel.group import Group, gather, together
from ..regressors.rows import regression_template
from ..stats.moments import Moments, moments_of
from .features import Features
from .steps import is_bootstrapped, with_steps_within

_JOINED_VALUES = 2**20


class _LastFit(NamedTuple):
    """A fit to paths that have no advantages yet. It holds only while its state is the model's."""

    checksums: set[int]
    before: State
    after: State


class Baseline(Model, Scorer):
    """Predicts the value of each step of a path, and is fitted to a batch of paths at a time."""

    __slots__ = ("_discount", "_features", "_last_fit")

    def __init__(
        self,
        learner: Learner,
        features: Features,
        options: Options,
        arguments: Mapping[str, Any],
        template: Batch | None = None,
    ) -> None:
        self._features = features
        self._discount: float | None = None  # This is that of the advantages it last served.
        self._last_fit: _LastFit | None = None
        super().__init__(
            learner,
            regression_template(features.width, 1) if template is None else template,
            options._replace(name=options.name or "vf"),
            {**arguments, "env_spec": features.space},
        )

    def fit(self, paths: Any) -> FitReport:
        """Fit the ``returns`` of a list of paths, log the figures, and return a `FitReport`.

        A path is a dict of arrays with time first. If the call raises, the baseline is as it was.
        """
        fit = Fit(self._core)

        def read() -> tuple[list[Path], Batch, bool]:
            given = listed(paths)
            return given, self._features.batch(given), any(map(is_bootstrapped, given))

        given, batch, bootstrapped = together(fit.group, read)
        with self._fitting(given):
            with fit.on(batch):
                fitted, figures = self._train(fit, given, bootstrapped)
            return fit.finish(fitted, figures)

    def predict(self, path: Path) -> Array:
        """Return the value of each of a path's steps, in float64, with the steps first."""
        return self._values(self._inputs(path, "path"), warn_of="path['observations']")

    def advantage_settings(
        self, discount: float | None, gae_lambda: float | None
    ) -> tuple[float | Array, float]:
        """For `add_advantages`: the discount and λ to use, given its arguments.

        The baseline notes the discount, to log how large a value the rewards allow.
        """
        discount, gae_lambda = super().advantage_settings(discount, gae_lambda)
        self._discount = discount
        return discount, gae_lambda

    def before_fitting(self, paths: list[Path]) -> Self:
        """For `add_advantages`: the baseline from before its last fit, if that saw these paths.

        A network memorises the rewards that it is fitted to, and its advantages would lack them.
        """
        last = self._last_fit
        if last is None or last.after is not self._core.state:
            return self
        if last.checksums.isdisjoint(self._checksums(paths)) or not self._prefers_earlier(
            last.before
        ):
            return self
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._features = self._features
        twin._core = self._core.at(last.before)
        return twin

    def _prefers_earlier(self, state: State) -> bool:
        """A first fit to returns may be the only one, and before it there were no values."""
        return any(not np.array_equal(state[name], a) for name, a in self._core.new_state().items())

    @contextmanager
    def _fitting(self, paths: list[Path]) -> Iterator[None]:
        """Note the state from before a fit, for the paths that still await their advantages."""
        before = self._core.state
        yield
        awaiting = [path for path in paths if "advantages" not in path]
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
        return self._core.predict(xs, warn_of=warn_of).outputs[:, 0]

    def predict_paths(self, paths: list[Path], names: list[str]) -> list[Array]:
        """For `add_advantages`: `predict` for many paths, in few calls of the network.

        ``names`` are for error messages. It is the caller who warns of values that are not finite.
        """
        if type(self).predict is not Baseline.predict:  # A subclass's own method must be used.
            return super().predict_paths(paths, names)
        predictions: list[Array] = []
        for inputs in _in_groups(map(self._inputs, paths, names)):
            stops = np.cumsum([len(xs) for xs in inputs])
            predictions += np.split(self._values(np.concatenate(inputs)), stops[:-1])
        return predictions

    def log_diagnostics(self, paths: Any) -> None:
        """Do nothing. rllab's trainers call this, but `fit` has already logged everything."""

    def _train(
        self, fit: Fit, paths: list[Path], bootstrapped: bool
    ) -> tuple[State | None, dict[str, float]]:
        """Give the state after a fit, or None if it stays; and the figures from before it."""
        state, rows = fit.state, fit.good
        bootstrapped = bool(fit.group.allreduce(int(bootstrapped)))
        drops_steps = bootstrapped and self._features.uses_step
        predict = self._candidates(state, fit.context.threads)
        parts, extremes = [], []
        for chunk in rows.chunks() if len(rows) else [rows]:
            # The figures are of the values that the paths were bootstrapped from.
            xs = with_steps_within(chunk["xs"], state["step_range"]) if drops_steps else chunk["xs"]
            parts.append(np.hstack([chunk["ys"], predict(xs)]))
            observations = xs[:, : self._features.observed]
            extremes += [observations.min(initial=0), observations.max(initial=0)]
        # Only bootstrapped targets can leave the range that the rewards allow.
        discount = self._discount if bootstrapped else None
        rewards = _finite_rewards([] if discount is None else paths)
        figures, moments = batch_figures(
            np.concatenate(parts), np.array(extremes), rewards, discount, fit.group
        )
        if drops_steps:
            # A model that has seen only step 0 gives every step that step's value.
            steps = rows.columns["xs"][:, -1]
            steps[np.isfinite(steps)] = 0
        return self._run(fit, state, moments, paths), figures

    def _candidates(self, state: State, threads: int) -> Callable[[Array], Array]:
        """Return a function whose columns are the baseline's values, and those of any parts."""
        predict = self._core.learner.predictor(state, threads)
        return lambda xs: predict(xs, False).outputs

    def _run(self, fit: Fit, state: State, errors: Moments, paths: list[Path]) -> State | None:
        """``errors`` are the moments of `batch_figures`, on rows that it has not been fitted to."""
        return fit.run(state, fit.good)


def _finite_rewards(paths: list[Path]) -> Array:
    given = [path["rewards"] for path in paths if path.get("rewards") is not None]
    rewards = np.concatenate([[], *(checks.numeric("rewards", part) for part in given)], axis=None)
    return rewards[np.isfinite(rewards)]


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


def batch_figures(
    columns: Array, observations: Array, rewards: Array, discount: float | None, group: Group
) -> tuple[dict[str, float], Moments]:
    """Return the log's entries, and the moments of the targets and of each prediction's errors.

    ``columns`` holds the targets, the values, and any other predictions. Explained variance stays
    high while bootstrapped values and their targets run away together. So where the discount is
    known, the log also has the largest value that the rewards allow.
    """
    targets = columns[:, :1]
    moments = moments_of(np.hstack([targets, targets - columns[:, 1:]]), group)
    own = [
        max(float(array.max(initial=0)), -float(array.min(initial=0)))
        for array in (targets, columns[:, 1], observations, rewards)
    ]
    target, value, observation, reward = gather(group, own).max(axis=0)
    target_variance, residual_variance = moments.var[:2]
    explained = 1 - residual_variance / target_variance if target_variance > 0 else math.nan
    figures = {
        "ExplainedVariance": explained,
        "TargetMean": moments.mean[0],
        "TargetStd": math.sqrt(target_variance),
        "TargetMaxAbs": target,
        "InputMaxAbs": observation,
        "ValueMaxAbs": value,
    }
    if discount is not None and discount < 1:
        figures["ValueBound"] = reward / (1 - discount)
    return {key: float(x) if moments.weight else math.nan for key, x in figures.items()}, moments
