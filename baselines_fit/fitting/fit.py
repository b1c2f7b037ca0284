"""One fit, for every model and group: subsample, begin, then keep or roll back each batch."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from ..checks import Array
from ..optimizers.minibatches import edges_of
from ..parallel.group import Group, gather, gather_json
from ..randomness import generator_state
from .learner import (
    Context,
    DivergedError,
    Learner,
    LossRoseError,
    Portion,
    State,
    Step,
    non_finite_entries,
)
from .report import Failure, FitReport
from .rows import Rows

_MAX_RISE = 10  # A loss that ends this many times max(1, |loss|) above its start has diverged.

Cause = Literal["data", "constants", "step"]
Action = Literal["dropped", "rolled back"]


class Incident(NamedTuple):
    """A failed batch, with the state and the random generator from before it."""

    portion: Portion
    state: State
    generator: Array
    cause: Cause
    reason: str
    action: Action


class Screened(NamedTuple):
    """The rows that can be fitted, and the sorted numbers of those that are not finite."""

    good: Rows
    bad: Array


@dataclass
class Fit:
    """Trains batch by batch, and keeps what the report needs. Every rank decides alike."""

    learner: Learner
    context: Context
    on_nonfinite: str
    record: Callable[[Incident], Failure]
    steps: list[Step] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    trained_rows: int = 0
    total_kl: float = math.nan

    def run(self, state: State, screened: Screened) -> State | None:
        """Give the new state, or None if no batch trained."""
        good, bad = screened
        used = self._subsample(good)
        used_counts, bad_counts = gather(self.context.group, [len(used), len(bad)]).T
        if bad_counts.any() and self.on_nonfinite == "drop":
            self._drop(state, screened, bad_counts)
            bad = bad[:0]
            bad_counts = np.zeros_like(bad_counts)
        counts = used_counts + bad_counts

        begun = self.learner.begin(state, used, self.context) if used_counts.any() else state
        overflowed = non_finite_entries(begun)
        current = state if overflowed else begun
        trained: list[Rows] = []
        for portion in self._batches(used, bad, counts):
            bad_data = self._bad_data(portion, screened) if bad_counts.any() else ""
            if bad_data:
                self._fail(portion, current, "data", bad_data)
            elif overflowed:
                reason = f"the data was finite, but so large that {overflowed[0]} overflowed"
                self._fail(portion, current, "constants", reason)
            elif (step := self._attempt(current, portion)) is not None:
                current = step.state
                self.steps.append(step._replace(state={}))
                self.trained_rows += int(portion.counts.sum())
                trained.append(portion.rows)
            if self.failures and self.on_nonfinite == "raise":
                return None
        if not self.steps:
            return None

        # The KL is over the rows that trained, since the others may not even be finite.
        if self.trained_rows < counts.sum() and self.learner.trust_region:
            used = replace(used, index=np.concatenate([rows.numbers() for rows in trained]))
        self.total_kl = self.learner.divergence(state, current, used, self.context)
        return current

    def admit(self, state: State, screened: Screened) -> bool:
        """Record the rows that are not finite, and say whether the others may still train.

        This is for a model that adds rows of its own between the screening and `run`.
        """
        good, bad = screened
        group = self.context.group
        good_counts, bad_counts = gather(group, [len(good), len(bad)]).T
        if not bad_counts.any():
            return True
        if self.on_nonfinite == "drop":
            self._drop(state, screened, bad_counts)
            return True
        whole = Portion(replace(good, index=range(len(good.xs))), good_counts + bad_counts)
        self._fail(whole, state, "data", _describe(good, bad, group))
        return False

    def _drop(self, state: State, screened: Screened, counts: Array) -> None:
        good, bad = screened
        reason = _describe(good, bad, self.context.group)
        self._fail(Portion(replace(good, index=bad), counts), state, "data", reason, "dropped")

    def report(self, seconds: float) -> FitReport:
        def mean(name: str) -> float:
            values = [getattr(step, name) for step in self.steps]
            return math.fsum(values) / len(values) if values else math.nan

        return FitReport(
            loss_before=mean("loss_before"),
            loss_after=mean("loss_after"),
            mean_kl=mean("kl"),
            total_kl=self.total_kl,
            rows=self.trained_rows,
            batches=len(self.steps),
            stalled=sum(step.stalled for step in self.steps),
            evaluations=sum(step.evaluations for step in self.steps),
            seconds=seconds,
            failures=self.failures,
        )

    def _bad_data(self, portion: Portion, screened: Screened) -> str:
        """Say where a batch's rows are not finite on any rank, or give "" if they all are."""
        among = np.intersect1d(portion.rows.numbers(), screened.bad)
        return _describe(screened.good, among, self.context.group)

    def _subsample(self, rows: Rows) -> Rows:
        _, share = self.learner.batching
        if share == 1 or len(rows) == 0:
            return rows
        drawn = self.context.rng.integers(len(rows), size=max(1, int(share * len(rows))))
        return rows.select(np.sort(drawn))

    def _batches(self, used: Rows, bad: Array, counts: Array) -> Iterator[Portion]:
        """Bad rows join the others whatever the subsample was, so that none goes unnoticed."""
        total = int(counts.sum())
        if total == 0:
            return
        if len(bad):
            used = replace(used, index=np.sort(np.concatenate([used.numbers(), bad])))
        batch_size, _ = self.learner.batching
        parts = math.ceil(total / (batch_size or total))
        if parts == 1:
            yield Portion(used, counts)
            return

        group = self.context.group
        order = None if self.learner.reads_in_order else self.context.rng.permutation(len(used))
        edges = np.array([edges_of(counts, rank, parts, 0, parts) for rank in range(group.size)])
        for number, (starts, stops) in enumerate(pairwise(edges.T)):
            span = slice(starts[group.rank], stops[group.rank])
            rows = used.select(span if order is None else np.sort(order[span]))
            progress = (number / parts, (number + 1) / parts)
            yield Portion(rows, stops - starts, progress)

    def _attempt(self, state: State, portion: Portion) -> Step | None:
        generator = generator_state(self.context.rng)
        try:
            return checked_step(self.learner.train(state, portion, self.context))
        except DivergedError as error:
            reason = f"the data was finite, and the step diverged: {error}"
        self._fail(portion, state, "step", reason, generator=generator)
        return None

    def _fail(
        self,
        portion: Portion,
        state: State,
        cause: Cause,
        reason: str,
        action: Action = "rolled back",
        generator: Array | None = None,
    ) -> None:
        if generator is None:
            generator = generator_state(self.context.rng)
        incident = Incident(portion, state, generator, cause, reason, action)
        self.failures.append(self.record(incident))


def checked_step(step: Step) -> Step:
    before, after = step.loss_before, step.loss_after
    if entries := non_finite_entries(step.state):
        raise DivergedError(f"{entries[0]} was no longer finite")
    if not math.isfinite(after - before) or after - before > _MAX_RISE * max(1.0, abs(before)):
        raise LossRoseError(f"the loss went from {before:.4g} to {after:.4g}")
    return step


def screen(rows: Rows) -> Screened:
    """Set aside the rows that are not finite, and those that weigh nothing."""
    bad, weightless = rows.screen()
    left_out = np.union1d(bad, weightless) if len(weightless) else bad
    return Screened(rows.without(left_out), bad)


def _describe(rows: Rows, bad: Array, group: Group) -> str:
    """Say where each rank's first bad row is, or give "" if no rank has one."""
    own = ""
    if len(bad):
        own = rows.describe(int(bad[0]))
        if group.size > 1:
            own = f"on rank {group.rank}, {own}"
        if len(bad) > 1:
            own += f" ({len(bad)} rows are not finite)"
    return "; ".join(filter(None, gather_json(group, own)))
