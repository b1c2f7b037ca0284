"""Scores each run by its return, and says whether one group of runs beats another."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..checks import Array
from . import statistics
from .comparison import RunGroup, environments_of
from .curves import curve_of, mean_between
from .run_log import RunLog

SCORES = ("mean", "last_tenth")
FEWEST_FOR_AN_INTERVAL = 3
_NEARLY = 0.9  # Runs whose lengths are within this share of each other count as equally long.
_MOST_GROUPS_IN_PAIRS = 5  # With more, only the leader is compared with each of the others.


class Horizon(NamedTuple):
    """An environment's runs are scored up to here, although some went further."""

    environment: str | None
    length: float
    unit: str


class Scores:
    """The scores of the runs in some groups, each of which may span several environments.

    All runs of an environment are scored over the same span: the usual length of the group whose
    runs are shortest. ``horizons`` says where that cuts others, and ``left_out`` has the runs that
    ended before it.
    """

    def __init__(self, groups: Sequence[RunGroup]) -> None:
        runs = [run for group in groups for run in group.runs]
        self._environments = environments_of(runs)
        self._by_run: dict[Path, Array] = {}
        self._ranges: dict[str | None, tuple[Array, Array]] = {}
        self.horizons: list[Horizon] = []
        self.left_out: list[RunLog] = []
        for environment in dict.fromkeys(self._environments.values()):
            parts = [self._runs_in(group, environment) for group in groups]
            self._score(environment, [part for part in parts if part])

    def _runs_in(self, group: RunGroup, environment: str | None) -> list[RunLog]:
        own = [run for run in group.runs if self._environments[run.file] == environment]
        return [run for run in own if run.return_key is not None]

    def _score(self, environment: str | None, groups: list[list[RunLog]]) -> None:
        runs = [run for group in groups for run in group]
        if not runs:
            return
        positions = {run.file: _positions(run) for run in runs}
        lengths = [sorted(positions[run.file][-1] for run in group) for group in groups]
        horizon = min(own[len(own) // 2] for own in lengths)
        units = {"rows" if run.steps is None else "steps" for run in runs}
        if len(units) == 1 and horizon < _NEARLY * max(map(max, lengths)):
            self.horizons.append(Horizon(environment, float(horizon), *units))

        scored = {}
        for run in runs:
            own = positions[run.file]
            # Rows cannot be measured against steps, so then each run is scored whole.
            scores = _scores_of(run, own, horizon if len(units) == 1 else own[-1])
            if scores is None:
                self.left_out.append(run)
            else:
                scored[run.file] = scores
        self._by_run |= scored
        if scored:
            table = np.array(list(scored.values()))
            self._ranges[environment] = (table.min(axis=0), np.ptp(table, axis=0))

    def _strata(self, group: RunGroup) -> dict[str | None, Array]:
        """Return each environment's scores, with a row for each of `SCORES`."""
        strata: dict[str | None, list[Array]] = {}
        for run in group.runs:
            if run.file in self._by_run:
                strata.setdefault(self._environments[run.file], []).append(self._by_run[run.file])
        return {name: np.transpose(strata[name]) for name in sorted(strata, key=str)}

    def summary(self, group: RunGroup) -> dict[str, Any] | None:
        """Return each score's interquartile mean and interval, or None if no run has a return.

        Across environments, scores are scaled to run from the worst run's 0 to the best run's 1.
        """
        strata = self._strata(group)
        if not strata:
            return None
        scaled = len(strata) > 1
        tables = [self._scaled(*item) if scaled else item[1] for item in strata.items()]
        counts = [table.shape[1] for table in tables]
        means = statistics.interquartile_mean(*tables)
        lows = highs = np.full(len(SCORES), np.nan)
        if min(counts) > 1 and sum(counts) >= FEWEST_FOR_AN_INTERVAL:
            lows, highs = statistics.interval(tables)
        summary: dict[str, Any] = {"runs": sum(counts), "scaled": scaled}
        for name, mean, low, high in zip(SCORES, means, lows, highs, strict=True):
            summary[name] = {"iqm": float(mean), "low": float(low), "high": float(high)}
        return summary

    def _scaled(self, environment: str | None, table: Array) -> Array:
        least, spread = self._ranges[environment]
        return (table - least[:, None]) / np.where(spread > 0, spread, 1)[:, None]

    def comparisons(self, groups: Sequence[RunGroup]) -> list[dict[str, Any]]:
        """Compare the groups on each score, in the environments that both have run."""
        scored = [group for group in groups if self._strata(group)]
        pairs = list(combinations(scored, 2))
        if len(scored) > _MOST_GROUPS_IN_PAIRS:
            leader = max(scored, key=self._standing)
            pairs = [(leader, other) for other in scored if other is not leader]
        return [comparison for pair in pairs for comparison in self._compared(*pair)]

    def _standing(self, group: RunGroup) -> float:
        tables = [self._scaled(*item) for item in self._strata(group).items()]
        return float(statistics.interquartile_mean(*tables)[0])

    def _compared(self, one: RunGroup, other: RunGroup) -> Iterator[dict[str, Any]]:
        """Yield an entry for each score, whose first group is the one that is ahead."""
        own_strata = self._strata(one)
        other_strata = self._strata(other)
        shared = [name for name in own_strata if name in other_strata]
        if not shared:
            return
        for row, score in enumerate(SCORES):
            own = [own_strata[name][row] for name in shared]
            others = [other_strata[name][row] for name in shared]
            probability, p_value = statistics.probability_of_beating(own, others)
            if not statistics.could_tell(own, others):
                verdict = "too few seeds"
            elif p_value < statistics.LEVEL:
                verdict = "beyond the noise"
            else:
                verdict = "within the noise"
            first, second = (one, other) if probability >= 0.5 else (other, one)
            yield {
                "score": score,
                "first": first.label,
                "second": second.label,
                "probability": max(probability, 1 - probability),
                "p_value": p_value,
                "verdict": verdict,
            }


def _positions(run: RunLog) -> Array:
    return np.arange(1.0, len(run.frame) + 1) if run.steps is None else run.steps


def _scores_of(run: RunLog, positions: Array, horizon: float) -> Array | None:
    """Return a run's `SCORES`, or None if it, or its returns, ended well before the horizon."""
    curve = curve_of(positions, run.series[str(run.return_key)])
    if positions[-1] < _NEARLY * horizon or not (curve.positions > horizon / 2).any():
        return None
    # Where episodes are long, the last rows may have no return.
    stop = min(horizon, curve.positions[-1])
    return np.array([mean_between(curve, 0, stop), mean_between(curve, 0.9 * stop, stop)])
