"""Whether a run learned: whether its return ended above its start by more than the noise."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..checks import Array
from .run_log import RunLog

# Each verdict, and how a count of runs reads with it.
VERDICTS = {
    "learned": "learned",
    "began well": "had little to learn",
    "never rose": "did not learn",
    "never scored": "learned only to avoid costs",
    "fell": "fell back",
    "too early": "cannot be judged yet",
}

_BEYOND_NOISE = 3.0  # In standard errors. It is high, since several spans are tried.
_FEWEST_ROWS = 10
_FEWEST_EPISODES = 8  # This is for each end of the run.
_LOST_SHARE = 0.75  # A run has fallen once it has lost so much of what it had gained.
_MOST_CORRELATION = 0.95


class Learning(NamedTuple):
    verdict: str
    key: str
    first: float
    last: float
    message: str


class _Returns:
    """The logged returns, each a mean of so many episodes, and the noise in their differences."""

    def __init__(self, run: RunLog, key: str) -> None:
        self._run = run
        known = np.isfinite(run.series[key])
        self.rows = np.flatnonzero(known)
        self.means = run.series[key][known]
        counts, stds = run.column("NumTrajs"), run.column("StdReturn")
        self.counts, self._stds = np.ones(len(self.rows)), np.zeros(len(self.rows))
        self.are_episodes = run.kind.episodes == 1
        if key == "AverageReturn" and counts is not None and stds is not None:
            self.counts, self._stds = np.fmax(counts[known], 1), np.nan_to_num(stds[known])
            self.are_episodes = True

    def span(self, share: float, from_end: bool = False) -> Array:
        """Return that share of the returns at one end, or more if it has too few episodes."""
        order = np.arange(len(self.rows))[:: -1 if from_end else 1]
        least = _FEWEST_EPISODES if self.are_episodes else 1
        enough = np.searchsorted(self.counts[order].cumsum(), least) + 1
        return order[: max(int(enough), round(share * len(order)))]

    def mean(self, span: Array) -> float:
        return float(np.average(self.means[span], weights=self.counts[span]))

    def rises(self, one: Array, other: Array) -> bool:
        """Say whether the second span is above the first, beyond the noise."""
        spans = one, other
        if self.are_episodes:
            sizes = [self.counts[span].sum() for span in spans]
            variance = sum(map(self._squares, spans)) / (sum(sizes) - 2)
            error = math.sqrt(sum(variance / size for size in sizes))
        else:
            error = math.sqrt(sum(self._row_variance(s) / self._independent_rows(s) for s in spans))
        rounding = 1e-6 * abs(self.mean(one))
        return self.mean(other) - self.mean(one) > _BEYOND_NOISE * error + rounding

    def _squares(self, span: Array) -> float:
        distances = self.means[span] - self.mean(span)
        return float(self.counts[span] @ (np.square(distances) + np.square(self._stds[span])))

    @cached_property
    def _window(self) -> float:
        """The rows that a moving average spans, which is 1 where each row has its own episodes."""
        averaged = self._run.kind.episodes
        if averaged <= 1:
            return 1.0
        lengths, steps = self._run.column_of("lengths"), self._run.steps
        if lengths is not None and steps is not None:
            episodes = np.nanmedian(np.diff(steps[self.rows]) / lengths[self.rows[1:]])
            if episodes > 0:
                return max(1.0, averaged / episodes)
        late = self.means[len(self.means) // 3 :]
        times = np.arange(len(late))
        errors = late - np.polyval(np.polyfit(times, late, 1), times)
        correlation = np.nan_to_num(errors[1:] @ errors[:-1] / (errors @ errors))
        return 1 / (1 - np.clip(correlation, 0, _MOST_CORRELATION))

    def _row_variance(self, span: Array) -> float:
        """Return the variance of one row's own episodes, from the steps of their moving average.

        Returns vary more as they grow, so an early span goes by the run's first half.
        """
        before = np.arange(1, len(self.means))
        gains = np.where(before < self._window, before * (before + 1), self._window**2 / 2)
        changes = np.diff(self.means) * np.sqrt(gains)
        is_early = span.max() < len(before) // 2
        changes = changes[: len(before) // 2 + 1] if is_early else changes[len(before) // 3 :]
        return float(np.mean(np.square(np.diff(changes)))) / 2  # A trend cancels out here.

    def _independent_rows(self, span: Array) -> float:
        averaged = min(span.min() + 1, self._window)
        return max(averaged, (averaged + len(span) - 1) / min(self._window, 2))


def learning_of(run: RunLog) -> Learning | None:
    """Judge a run by the returns of its training, since evaluations begin after the start."""
    key = run.training_return_key
    if key is None or run.settings.get("command") == "fit":  # Its episodes were only recorded.
        return None
    with np.errstate(all="ignore"):
        return _judged(run, key, _Returns(run, key))


def _judged(run: RunLog, key: str, returns: _Returns) -> Learning:
    # A quick learner leaves its start within a few rows, and a slow one needs many to show.
    starts = [returns.span(0), returns.span(0.1)]
    end = returns.span(0.2, from_end=True)
    rows = len(run.frame) if returns.are_episodes else len(returns.rows)
    if rows < _FEWEST_ROWS or not 0 < len(starts[1]) + len(end) <= len(returns.rows):
        return Learning("too early", key, math.nan, math.nan, "It is too early to judge this run.")

    ends = [end, returns.span(0.5, from_end=True)]
    risen = [start for start in starts if any(returns.rises(start, each) for each in ends)]
    first, last = returns.mean((risen or starts[1:])[0]), returns.mean(end)
    course = f"its {key} went from {first:.4g} to {last:.4g}"
    solved, time_limit = _known_of_task(run)

    def verdict(name: str, message: str) -> Learning:
        return Learning(name, key, first, last, message)

    if last >= solved and not risen:
        return verdict("began well", f"The run solves its task from the start: {course}.")
    if (best := _lost_best(returns, starts, end)) is not None and not last >= solved:
        return verdict("fell", f"The run learned and fell back: {course}, by way of {best:.4g}.")
    if not risen and run.settings.get("start_from"):
        if returns.rises(end, starts[1]):
            return verdict("fell", f"The run ended below the policy it began with: {course}.")
        message = f"The run ended within the noise of the policy it began with: {course}."
        return verdict("began well", message)
    if not risen:
        message = f"The run did not learn. Its return never rose clearly: {course}."
        return verdict("never rose", message)
    lengths = run.column_of("lengths")
    times_out = lengths is not None and np.mean(lengths[returns.rows[end]]) >= 0.8 * time_limit
    if times_out and last <= 0 < solved:
        return verdict(
            "never scored",
            f"The run did not learn its task, but only to avoid costs: {course}. Its episodes time "
            f"out, and its return never rose above 0, where {solved:g} counts as solved.",
        )
    return verdict("learned", f"The run learned: {course}.")


def _lost_best(returns: _Returns, starts: list[Array], end: Array) -> float | None:
    """Return the mean of the run's best tenth, if most of the rise to that has been lost."""
    spans = np.array_split(np.arange(len(returns.rows)), min(10, len(returns.rows)))
    best = max(spans, key=returns.mean)
    gain, loss = (returns.mean(best) - returns.mean(span) for span in (starts[0], end))
    has_risen = any(returns.rises(start, best) for start in starts)
    is_lost = has_risen and loss > _LOST_SHARE * gain and returns.rises(end, best)
    return returns.mean(best) if is_lost else None


def _known_of_task(run: RunLog) -> tuple[float, float]:
    """Return the return that solves a task of Gymnasium's and its time limit, or else NaN."""
    if run.environment is None or any(name.startswith("env_kwargs.") for name in run.settings):
        return math.nan, math.nan
    import gymnasium

    spec = gymnasium.registry.get(run.environment)  # Unlike `make`, this imports nothing.
    solved, limit = (
        getattr(spec, name, None) for name in ("reward_threshold", "max_episode_steps")
    )
    return math.nan if solved is None else solved, limit or math.nan
