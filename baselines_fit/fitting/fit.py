"""One fit, for every model and group: screen, train, and then commit or leave the model as it was.

A model's ``fit`` reads like this. Every rank decides alike at each step.

    fit = Fit(core)
    batch = together(fit.group, read_the_arguments)
    with fit.on(batch):
        fitted = fit.run(fit.state, fit.good)
    return fit.finish(fitted, figures)
"""

import hashlib
import json
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from itertools import pairwise
from typing import Any

import numpy as np

from ..checks import Array
from ..data.batch import AllBut, Batch
from ..errors import NonFiniteError, NonFiniteWarning, warn
from ..logs.logger import TabularLogger, logger
from ..optimizers.base import DivergedError
from ..optimizers.context import Context, State
from ..optimizers.descent import edges_of
from ..parallel.blas import one_blas_thread
from ..parallel.group import announcing_errors, gather, gather_json
from .core import Core
from .failures import Incident, message, record
from .learner import Step
from .report import Failure, FitReport

_MAX_RISE = 10  # A loss that ends this many times max(1, |loss|) above its start has diverged.
_NO_ROWS = np.zeros(0, np.int64)


class LossRoseError(DivergedError):
    """The state stayed finite, but the loss ended far above its start or was not finite."""


class Fit:
    def __init__(self, core: Core[Any]) -> None:
        self._started = time.perf_counter()
        self._core = core
        self._failures: list[Failure] = []
        self._outcomes: list[str] = []  # Each says what became of a failed batch and its record.
        self._trained_rows = 0
        self._total_kl = math.nan
        self.group = core.options.group
        self.state = core.state  # Within `on`, this is rank 0's.
        self.steps: list[Step] = []

    @property
    def has_failed(self) -> bool:
        return bool(self._failures)

    @property
    def has_to_raise(self) -> bool:
        """Once `finish` will raise, no more training is of use."""
        return self.has_failed and self._core.options.on_nonfinite == "raise"

    @contextmanager
    def on(self, batch: Batch, bad: Array | None = None) -> Iterator[None]:
        """Set the bad rows aside, agree with the other ranks, and train within the block.

        The ``bad`` rows are by default those that are not finite. ``self.good`` has the others,
        unless they weigh nothing. A model that draws its own batches has a block for each.
        """
        core, group = self._core, self.group
        with announcing_errors(group):
            self._bad, left_out = _screen(batch) if bad is None else (bad, bad)
        self._locate = batch.locate
        self.good = Batch(batch.columns, AllBut(len(batch), left_out)) if len(left_out) else batch
        ranks = np.array([[len(batch), len(self.good), len(self._bad), 0.0]])
        ranks[0, -1] = batch.rounding if len(self.good) else 0
        if group.size > 1:
            ranks, self.state = _agree(core, ranks[0])
        given, good, self._bad_counts = ranks[:, :-1].T.astype(np.int64)
        if not given.any():
            raise ValueError("there are no rows to fit" + " in the whole group" * (group.size > 1))
        if not (good.any() or self._bad_counts.any()):
            raise ValueError("weights are all zero; at least one must be positive")
        self.context = Context(group, core.rng, core.threads, good, rounding=ranks[:, -1].max())
        blas_limit = one_blas_thread() if core.learner.uses_blas else nullcontext()
        with announcing_errors(group), blas_limit, np.errstate(all="ignore"):
            yield

    def admit(self, state: State) -> bool:
        """Record the bad rows, and say whether the others may still train."""
        if not self._bad_counts.any():
            return True
        reason = self._describe(self._bad)
        if self._core.options.on_nonfinite != "drop":
            context = self.context._replace(counts=self.context.counts + self._bad_counts)
            self._fail(Incident(self._with_bad(self.good), context, state, "data", reason))
            return False
        context = self.context._replace(counts=self._bad_counts)
        dropped = Batch(self.good.columns, self._bad)
        self._fail(Incident(dropped, context, state, "data", reason, action="dropped"))
        self._bad, self._bad_counts = _NO_ROWS, np.zeros_like(self._bad_counts)
        return True

    def run(self, state: State, rows: Batch) -> State | None:
        """Keep or roll back each batch of the rows. Give the new state, or None if none trained."""
        learner = self._core.learner
        on_nonfinite = self._core.options.on_nonfinite
        if (learner.batchsize is None or on_nonfinite == "drop") and not self.admit(state):
            return None
        if learner.subsample_factor < 1:
            rows = _subsample(rows, learner.subsample_factor, self.context.rng)
        whole = self.context._replace(counts=gather(self.group, len(rows)))
        begun = learner.begin(state, rows, whole) if whole.counts.any() else state
        overflowed = non_finite_entries(_changed(state, begun))
        current = state if overflowed else begun

        # Bad rows join the others whatever the subsample was, so that none goes unnoticed.
        whole = whole._replace(counts=whole.counts + self._bad_counts)
        if not whole.counts.any():
            return None
        parts: Any = [(rows, whole)]
        if learner.batchsize is not None:
            parts = _batches(self._with_bad(rows), learner.batchsize, learner.reads_in_order, whole)
        trained = []
        for batch, context in parts:
            has_bad = self._bad_counts.any()
            if has_bad and (reason := self._describe(np.intersect1d(batch.numbers(), self._bad))):
                self._fail(Incident(batch, context, current, "data", reason))
            elif overflowed:
                reason = f"the data was finite, but so large that {overflowed[0]} overflowed"
                self._fail(Incident(batch, context, current, "constants", reason))
            elif (step := self._attempt(current, batch, context)) is not None:
                current = step.state
                self.steps.append(step._replace(state={}))
                self._trained_rows += int(context.counts.sum())
                trained.append(batch)
            if self.has_to_raise:
                return None
        if trained and learner.trust_region:
            # The KL is over the rows that trained, since the others may not even be finite.
            if self._trained_rows < whole.counts.sum():
                rows = Batch(rows.columns, np.concatenate([batch.numbers() for batch in trained]))
            self._total_kl = learner.divergence(state, current, rows, whole)
        return current if trained else None

    def finish(
        self, state: State | None, figures: Mapping[str, float] | None, memory: Any = None
    ) -> FitReport:
        """Commit what is new, and log the report with the figures unless they are None."""
        core = self._core
        if self.has_to_raise:
            raise NonFiniteError(message(core, self._outcomes))
        measures = [[step.loss_before, step.loss_after, step.kl] for step in self.steps]
        loss_before, loss_after, mean_kl = np.mean(measures or [[math.nan] * 3], axis=0).tolist()
        report = FitReport(
            loss_before=loss_before,
            loss_after=loss_after,
            mean_kl=mean_kl,
            total_kl=self._total_kl,
            rows=self._trained_rows,
            batches=len(self.steps),
            stalled=sum(step.stalled for step in self.steps),
            evaluations=sum(step.evaluations for step in self.steps),
            seconds=time.perf_counter() - self._started,
            failures=self._failures,
        )
        before = core.state, core.memory
        try:
            core.commit(self.state if state is None else state, memory)
            if figures is not None:
                self._log(report, figures)
            if report.failures:
                warn(message(core, self._outcomes), NonFiniteWarning)
        except BaseException:  # A logger may raise, and so may a warning.
            core.commit(*before)
            raise
        return report

    def _attempt(self, state: State, batch: Batch, context: Context) -> Step | None:
        generator = context.rng.bit_generator.state
        try:
            return checked_step(state, self._core.learner.train(state, batch, context))
        except DivergedError as error:
            reason = f"the data was finite, and the step diverged: {error}"
        self._fail(Incident(batch, context, state, "step", reason, generator=generator))
        return None

    def _fail(self, incident: Incident) -> None:
        failure, note = record(self._core, incident)
        self._failures.append(failure)
        self._outcomes.append(f"{incident.action}: {incident.reason}. {note}")

    def _with_bad(self, rows: Batch) -> Batch:
        if len(self._bad) == 0:
            return rows
        return Batch(rows.columns, np.sort(np.concatenate([rows.numbers(), self._bad])))

    def _describe(self, bad: Array) -> str:
        """Say where each rank's first bad row is, or give "" if no rank has one."""
        own = ""
        if len(bad):
            own = (self._locate or self.good.describe)(int(bad[0]))
            if self.group.size > 1:
                own = f"on rank {self.group.rank}, {own}"
            if len(bad) > 1:
                own += f" ({len(bad)} rows are not finite)"
        return "; ".join(filter(None, gather_json(self.group, own)))

    def _log(self, report: FitReport, figures: Mapping[str, float]) -> None:
        """Put the entries in the current row of the model's logger, under the model's name."""
        core = self._core
        entries: dict[str, float] = {}
        # A call that only gathers rows has no losses, and must not overwrite the last fit's.
        if report.batches or report.failures:
            entries = {"LossBefore": report.loss_before, "LossAfter": report.loss_after}
            entries["dLoss"] = report.loss_before - report.loss_after
        if core.learner.trust_region:
            entries |= {"MeanKL": report.mean_kl, "TotalKL": report.total_kl}
        entries |= {"RolledBack": len(report.failures), "Stalled": report.stalled}
        entries |= {"FitTime": report.seconds, **figures}
        name = core.options.name
        destination = logger if core.options.logger is None else core.options.logger
        if isinstance(destination, TabularLogger):
            destination.record_figures(name, entries, core)
        else:
            for key, value in entries.items():
                destination.record_tabular(f"{name}_{key}" if name else key, value)


def checked_step(start: State, step: Step) -> Step:
    before, after = step.loss_before, step.loss_after
    if entries := non_finite_entries(_changed(start, step.state)):
        raise DivergedError(f"{entries[0]} was no longer finite")
    if not math.isfinite(after - before) or after - before > _MAX_RISE * max(1.0, abs(before)):
        raise LossRoseError(f"the loss went from {before:.4g} to {after:.4g}")
    return step


def non_finite_entries(state: State) -> list[str]:
    """Most entries are single numbers, on which NumPy would take many times as long."""
    return [
        name
        for name, array in state.items()
        if not (math.isfinite(array.item()) if array.size == 1 else np.isfinite(array).all())
    ]


def _changed(old: State, new: State) -> State:
    return {name: array for name, array in new.items() if array is not old.get(name)}


def _screen(batch: Batch) -> tuple[Array, Array]:
    """Return the rows that are not finite; and those along with the ones that weigh nothing."""
    bad, left_out = [_NO_ROWS], [_NO_ROWS]
    for chunk in batch.chunks():
        finite = chunk.finite()
        usable = finite & (chunk["weights"] != 0) if "weights" in chunk.columns else finite
        if not usable.all():
            bad.append(chunk.numbers()[~finite])
            left_out.append(chunk.numbers()[~usable])
    return np.concatenate(bad), np.concatenate(left_out)


def _agree(core: Core[Any], facts: Array) -> tuple[Array, State]:
    """Return a row of each rank's facts, and rank 0's state. Other settings raise on all ranks."""
    group, state = core.options.group, core.state
    with announcing_errors(group):
        settings = core.description()
        digests = [
            _digest(json.dumps(settings, sort_keys=True).encode()),
            _digest(b"".join(np.ascontiguousarray(array).tobytes() for array in state.values())),
        ]
        ranks = gather(group, np.append(facts, digests))
        settings_differ, states_differ = (ranks[:, -2:] != digests).any(axis=0)
        if not settings_differ:
            if states_differ:
                state = {name: group.broadcast(array) for name, array in state.items()}
            return ranks[:, :-2], state
        differences = _differences(gather_json(group, settings))
    # This is outside the block, since an error that all ranks share does not break the group.
    raise ValueError(differences)


def _digest(data: bytes) -> int:
    """A hash that is short enough to be exact in a float64."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=6).digest())


def _differences(settings: list[dict[str, Any]]) -> str:
    first = settings[0]
    rank = next(rank for rank, other in enumerate(settings) if other != first)
    other = settings[rank]
    names = ["class"] if first["class"] != other["class"] else list(first | other)
    found = [
        f"{name} is {first.get(name)} on rank 0 and {other.get(name)} on rank {rank}"
        for name in names
        if first.get(name) != other.get(name)
    ]
    return "the ranks' models differ: " + "; ".join(found)


def _subsample(rows: Batch, share: float, rng: np.random.Generator) -> Batch:
    """Draw a share of the rows, with replacement."""
    if len(rows) == 0:
        return rows
    return rows.select(np.sort(rng.integers(len(rows), size=max(1, int(share * len(rows))))))


def _batches(
    rows: Batch, size: int, in_order: bool, context: Context
) -> Iterator[tuple[Batch, Context]]:
    """Yield this rank's part of each batch, which has at most ``size`` rows over the group."""
    group, counts = context.group, context.counts
    parts = math.ceil(counts.sum() / size)
    if parts == 1:
        yield rows, context
        return
    order = None if in_order else context.rng.permutation(len(rows))
    edges = np.array([edges_of(counts, rank, parts, 0, parts) for rank in range(group.size)])
    for number, (starts, stops) in enumerate(pairwise(edges.T)):
        span = slice(starts[group.rank], stops[group.rank])
        batch = rows.select(span if order is None else np.sort(order[span]))
        progress = (number / parts, (number + 1) / parts)
        yield batch, context._replace(counts=stops - starts, progress=progress)
