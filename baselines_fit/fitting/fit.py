"""One fit, for every model and group: subsample, begin, then keep or roll back each batch."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..checks import Array
from ..optimizers.minibatches import edges_of
from ..parallel.group import Group, gather, gather_json
from ..randomness import generator_state
from .learner import Context, DivergedError, Learner, Portion, State, Step, non_finite_entries
from .report import Failure, FitReport
from .rows import Rows

_MAX_RISE = 10  # A loss that ends this many times max(1, |loss|) above its start has diverged.


class Incident(NamedTuple):
    """A failed batch, with the state and the generator from before it."""

    portion: Portion
    state: State
    generator: Array
    cause: str  # "data", "constants" or "step"
    reason: str
    action: str  # "dropped" or "rolled back"


class Screened(NamedTuple):
    good: Rows
    bad: Array  # Row numbers, sorted.


@dataclass
class Fit:
    learner: Learner
    context: Context
    on_nonfinite: str
    record: Callable[[Incident], Failure]
    steps: list[Step] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    trained_rows: int = 0
    total_kl: float = math.nan

    def run(self, state: State, screened: Screened) -> State | None:
        """The new state, or None if no batch trained."""
        good, bad = screened
        group = self.context.group
        used = self._subsample(good)
        sizes = gather(group, [len(used), len(bad)])
        any_bad = bool(sizes[:, 1].any())
        if any_bad and self.on_nonfinite == "drop":
            self._drop(state, screened, sizes[:, 1])
            bad, any_bad, sizes[:, 1] = bad[:0], False, 0
        begun = self.learner.begin(state, used, self.context) if sizes[:, 0].any() else state
        overflow = non_finite_entries(begun)
        current = state if overflow else begun
        trained = []
        for portion in self._batches(used, bad, sizes.sum(axis=1)):
            among = np.intersect1d(portion.rows.numbers(), bad) if len(bad) else bad
            if any_bad and (reason := _describe(good, among, group)):
                self._fail(portion, current, "data", reason)
            elif overflow:
                reason = f"the data was finite, but so large that {overflow[0]} overflowed"
                self._fail(portion, current, "constants", reason)
            elif step := self._attempt(current, portion):
                current = step.state
                self.steps.append(step._replace(state={}))
                self.trained_rows += int(portion.counts.sum())
                trained.append(portion.rows)
            if self.failures and self.on_nonfinite == "raise":
                return None
        if not self.steps:
            return None
        if self.trained_rows < sizes.sum() and self.learner.trust_region:
            used = replace(used, index=np.concatenate([r.numbers() for r in trained]))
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

    def _subsample(self, rows: Rows) -> Rows:
        share = self.learner.batching[1]
        if share == 1 or len(rows) == 0:
            return rows
        drawn = self.context.rng.integers(len(rows), size=max(1, int(share * len(rows))))
        return rows.select(np.sort(drawn))

    def _batches(self, used: Rows, bad: Array, counts: Array) -> Iterator[Portion]:
        """Bad rows join the others whatever the subsample was, so that none goes unnoticed."""
        if not (total := int(counts.sum())):
            return
        parts, group = math.ceil(total / (self.learner.batching[0] or total)), self.context.group
        if len(bad):
            used = replace(used, index=np.sort(np.concatenate([used.numbers(), bad])))
        if parts == 1:
            yield Portion(used, counts)
            return
        order = None if self.learner.reads_in_order else self.context.rng.permutation(len(used))
        edges = np.array([edges_of(counts, rank, parts, 0, parts) for rank in range(group.size)])
        for number, (starts, stops) in enumerate(pairwise(edges.T)):
            span = slice(starts[group.rank], stops[group.rank])
            rows = used.select(span if order is None else np.sort(order[span]))
            yield Portion(rows, stops - starts, (number / parts, (number + 1) / parts))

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
        cause: str,
        reason: str,
        action: str = "rolled back",
        generator: Array | None = None,
    ) -> None:
        generator = generator_state(self.context.rng) if generator is None else generator
        self.failures.append(
            self.record(Incident(portion, state, generator, cause, reason, action))
        )


def checked_step(step: Step) -> Step:
    before, after = step.loss_before, step.loss_after
    if entries := non_finite_entries(step.state):
        raise DivergedError(f"{entries[0]} was no longer finite")
    if not math.isfinite(after - before) or after - before > _MAX_RISE * max(1.0, abs(before)):
        raise DivergedError(f"the loss went from {before:.4g} to {after:.4g}")
    return step


def screen(rows: Rows) -> Screened:
    bad, weightless = rows.screen()
    return Screened(rows.without(np.union1d(bad, weightless) if len(weightless) else bad), bad)


def _describe(rows: Rows, bad: Array, group: Group) -> str:
    """Where each rank's first bad row is, or "" if no rank has one."""
    own = ""
    if len(bad):
        own = f"on rank {group.rank}, " * (group.size > 1) + rows.describe(int(bad[0]))
        own += f" ({len(bad)} rows are not finite)" * (len(bad) > 1)
    return "; ".join(filter(None, gather_json(group, own)))
