"""Scores each run by its return, and says whether one group of runs beats another."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from ..checks import Array
from . import statistics
from .comparison import RunGroup, environments_of, samples_of
from .curves import Curve, curve_of, mean_between
from .run_log import RunLog
from .trainers import EVALUATED_RETURN

SCORES = ("mean", "last_tenth")
_NEARLY = 0.9  # Runs whose lengths are within this share of each other count as equally long.
_MOST_GROUPS_IN_PAIRS = 5  # With more, only the leader is compared with each of the others.


class _Returns(NamedTuple):
    """The returns of one or more runs, and how far they reach."""

    curves: dict[RunLog, Curve]
    length: float
    unit: str
    samples: list[list[RunLog]]

    def table(self, horizon: float | None = None) -> Array:
        """Return a row for each of `SCORES`, and a column for each sample."""
        columns = []
        for runs in self.samples:
            scores = [_scores_of(self.curves[run], horizon or self.length) for run in runs]
            means = np.mean(scores, axis=0)
            # Runs that all reach a task's ceiling must tie, however their sums were rounded.
            columns.append([float(f"{mean:.12g}") for mean in means])
        return np.transpose(columns)


def _scores_of(curve: Curve, horizon: float) -> tuple[float, float]:
    stop = min(horizon, curve.positions[-1])
    return mean_between(curve, 0, stop), mean_between(curve, 0.9 * stop, stop)


def _returns_of(run: RunLog) -> _Returns | None:
    if run.return_key is None:
        return None
    positions, unit = run.steps, "steps"
    if positions is None and run.count.noun in ("step", run.axis):
        positions = run.count.values
        unit = "logged steps" if run.count.noun == "step" else run.count.noun
    elif positions is None:
        positions, unit = np.arange(1.0, len(run.frame) + 1), "rows"
    values = run.series[run.return_key]
    every, of_training = run.settings.get("evaluate_every"), run.column("AverageReturn")
    if run.return_key == EVALUATED_RETURN and isinstance(every, int) and of_training is not None:
        # Evaluations that began at a resume must not stand for all the steps before them.
        first = positions[np.isfinite(values).argmax()]
        is_late = first >= 2 * max(every, positions[0])
        values = np.where(is_late & (positions <= first - every), of_training, values)
    curve = curve_of(positions, values)
    if not (curve.positions > 0).any():
        return None
    # Where episodes are long, the last rows rightly have no return. A longer silence is an end.
    longest_gap = np.diff(curve.positions, prepend=0).max()
    length = min(positions[-1], curve.positions[-1] + longest_gap)
    return _Returns({run: curve}, float(length), unit, [[run]])


class Scores:
    """The scores of the runs in some groups, each of which may span several environments.

    A group is scored over its own length, and two groups are compared over the shorter of theirs.
    """

    def __init__(self, groups: Sequence[RunGroup]) -> None:
        runs = [run for group in groups for run in group.runs]
        self._environments = environments_of(runs)
        self._returns = {run: _returns_of(run) for run in runs}
        self._tables: dict[str | None, list[Array]] = {}
        for group in groups:
            for environment, stratum in self._strata(group).items():
                self._tables.setdefault(environment, []).append(stratum.table())

    def _strata(self, group: RunGroup) -> dict[str | None, _Returns]:
        """Return the runs in each environment, without those that ended before the median one."""
        by_environment: dict[str | None, list[_Returns]] = {}
        for run in group.runs:
            if returns := self._returns[run]:
                by_environment.setdefault(self._environments[run], []).append(returns)
        strata = {}
        for environment in sorted(by_environment, key=str):
            runs = sorted(by_environment[environment], key=lambda run: run.length)
            _, length, unit, _ = runs[len(runs) // 2]
            whole = [run for run in runs if run.unit == unit and run.length >= _NEARLY * length]
            curves = {run: curve for each in whole for run, curve in each.curves.items()}
            samples = samples_of([run for run in group.runs if run in curves])
            strata[environment] = _Returns(curves, length, unit, samples)
        return strata

    def left_out(self, group: RunGroup) -> list[RunLog]:
        """Return the group's runs that are not scored, although others are."""
        scored = {run for stratum in self._strata(group).values() for run in stratum.curves}
        return [run for run in group.runs if scored and run not in scored]

    def summary(self, group: RunGroup) -> dict[str, Any] | None:
        """Return each score's interquartile mean and interval, or None if no run has a return.

        Across environments, scores are scaled to run from the worst run's 0 to the best run's 1.
        """
        strata = self._strata(group)
        if not strata:
            return None
        summary: dict[str, Any]
        if len(strata) > 1:
            tables = self._scaled_tables(group)
            summary = {"scaled": True, "length": None, "unit": None}
        else:
            (stratum,) = strata.values()
            tables = [stratum.table()]
            summary = {"scaled": False, "length": stratum.length, "unit": stratum.unit}

        counts = [table.shape[1] for table in tables]
        means = statistics.interquartile_mean(*tables)
        lows = highs = np.full(len(SCORES), np.nan)
        if min(counts) > 1 and sum(counts) >= statistics.FEWEST_FOR_AN_INTERVAL:
            lows, highs = statistics.interval(tables)
        for name, mean, low, high in zip(SCORES, means, lows, highs, strict=True):
            summary[name] = {"iqm": float(mean), "low": float(low), "high": float(high)}
        runs = sum(len(stratum.curves) for stratum in strata.values())
        return {"runs": runs, "seeds": sum(counts), **summary}

    def _scaled_tables(self, group: RunGroup) -> list[Array]:
        tables = []
        for environment, stratum in self._strata(group).items():
            of_all_runs = np.hstack(self._tables[environment])
            least = of_all_runs.min(axis=1, keepdims=True)
            spread = np.ptp(of_all_runs, axis=1, keepdims=True)
            tables.append((stratum.table() - least) / np.where(spread > 0, spread, 1))
        return tables

    def comparisons(self, groups: Sequence[RunGroup]) -> list[dict[str, Any]]:
        """Compare the groups on each score, in the environments that both have run."""
        scored = [group for group in groups if self._strata(group)]
        if len(scored) <= _MOST_GROUPS_IN_PAIRS:
            pairs = list(combinations(scored, 2))
        else:
            means = [statistics.interquartile_mean(*self._scaled_tables(g))[0] for g in scored]
            leader = scored[np.argmax(means)]
            pairs = [(leader, other) for other in scored if other is not leader]
        return [comparison for pair in pairs for comparison in self._compared(*pair)]

    def _compared(self, one: RunGroup, other: RunGroup) -> Iterator[dict[str, Any]]:
        """Yield an entry for each score, whose first group is the one that is ahead."""
        own_strata = self._strata(one)
        other_strata = self._strata(other)
        shared = [name for name in own_strata if name in other_strata]
        if not shared:
            return
        tables = []
        cuts = []
        for name in shared:
            own, others = own_strata[name], other_strata[name]
            horizon = min(own.length, others.length) if own.unit == others.unit else np.inf
            if horizon < _NEARLY * max(own.length, others.length):
                cuts.append({"environment": name, "length": horizon, "unit": own.unit})
            tables.append((own.table(horizon), others.table(horizon)))

        for row, score in enumerate(SCORES):
            samples = [own[row] for own, _ in tables], [others[row] for _, others in tables]
            probability, p_value = statistics.probability_of_beating(*samples)
            first, second = (one, other) if probability >= 0.5 else (other, one)
            if any(own_strata[name].unit != other_strata[name].unit for name in shared):
                verdict = "lengths unknown"
            elif not statistics.could_tell(*samples):
                verdict = "too few seeds"
            else:
                verdict = "beyond the noise" if p_value < statistics.LEVEL else "within the noise"
            yield {
                "score": score,
                "first": first.label,
                "second": second.label,
                "environments": shared,
                "cuts": cuts,
                "probability": max(probability, 1 - probability),
                "p_value": p_value,
                "verdict": verdict,
            }
