"""What an optimiser sees: means over a batch's rows, added up across the group."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ..checks import Array
from ..data.batch import Batch
from ..engines.base import Engine, Sums
from ..engines.losses import Loss
from .context import Context

# Past this many values, a batch that comes in parts computes its old outputs again at each use.
_MAX_KEPT_OLD_OUTPUTS = 2**19
_MAX_KEPT_MEASUREMENTS = 17


@dataclass
class Objective:
    """One batch's mean loss, as a function of a *point*: the trainable parameters in float64.

    ``start`` holds all the parameters before the update. The KL is measured from there, and
    ``step_size`` is its limit, or None without a trust region. The batch is ready for the engine,
    unless it is too large for that. Then ``prepare`` makes it so, ``part_rows`` at a time.
    """

    engine: Engine
    loss: Loss
    batch: Batch
    start: Array
    context: Context
    step_size: float | None = None
    prepare: Callable[[Batch], Batch] | None = None
    part_rows: int = 0
    evaluations: int = 0
    # A dict would hash all the parameters, whereas a comparison stops at the first that differs.
    _measurements: list[tuple[bytes, Sums]] = field(default_factory=list)
    _old_outputs: dict[int, Array] = field(default_factory=dict)

    @cached_property
    def origin(self) -> Array:
        """The point that the update starts from."""
        return self.start[: self.engine.network.trainable].astype(np.float64)

    def params_at(self, point: Array) -> Array:
        """Return all the parameters, in the working dtype, with the trainable ones at a point."""
        params = self.start.copy()
        params[: len(point)] = point
        return params

    def take(self, positions: slice | Array) -> Batch:
        """Return some rows, ready for the engine."""
        rows = self.batch.select(positions)
        return rows if self.prepare is None else self.prepare(rows)

    def measure(self, point: Array) -> Sums:
        """Return the mean loss, without its KL penalty, and the mean KL. There is no gradient."""
        params = self.params_at(point)
        wanted = params.tobytes()
        known = next((sums for key, sums in self._measurements if key == wanted), None)
        return known or self._evaluate(params, self.loss, with_gradient=False)

    def differentiate(self, point: Array, loss: Loss | None = None) -> tuple[float, Array]:
        """Return the mean loss with its KL penalty, and the gradient of that.

        ``loss`` is the objective's own by default. It may differ from that only in its KL penalty,
        since `measure` reuses what is computed here.
        """
        loss = loss or self.loss
        self.evaluations += 1
        means = self._evaluate(self.params_at(point), loss, with_gradient=True)
        return means.loss + loss.kl_penalty * means.kl, means.gradient

    def fisher(self, share: float) -> Callable[[Array], Array]:
        """Return a function that multiplies a vector by the mean Fisher matrix at the start.

        The mean is over one random sample, which is this share of the rows.
        """
        group, rng, threads, *_ = self.context
        sample = self.batch
        if share < 1:
            count = min(len(sample), max(1, int(share * len(sample))))
            sample = sample.select(np.sort(rng.choice(len(sample), count, replace=False)))

        def product(vector: Array) -> Array:
            totals = np.zeros(len(vector) + 1)
            for part in self._parts(sample):
                totals[:-1] += self.engine.fisher_product(self.start, part, vector, threads)
                totals[-1] += _weight_of(part)
            totals = group.allreduce(totals)
            return totals[:-1] / totals[-1]

        return product

    def _parts(self, batch: Batch) -> Iterator[Batch]:
        if self.prepare is None:
            return iter([batch])
        return map(self.prepare, batch.chunks(self.part_rows))

    def _evaluate(self, params: Array, loss: Loss, with_gradient: bool) -> Sums:
        """Return the means over the whole group's rows."""
        context = self.context
        engine = context.watcher(self.engine) if context.watcher else self.engine
        # The weight, the loss, the KL and the gradient share a vector, so one exchange adds them.
        totals = np.zeros(3 + len(self.origin) if with_gradient else 3)
        for number, part in enumerate(self._parts(self.batch)):
            if self.step_size is not None and "old_outputs" not in part.columns:
                part = part.with_columns(old_outputs=self._old_outputs_of(number, part))
            sums = engine.sums(params, part, loss, context.threads, with_gradient=with_gradient)
            totals[:3] += (_weight_of(part), sums.loss, sums.kl)
            if with_gradient:
                totals[3:] += sums.gradient
            del part  # Or two parts would be held while the next is prepared.
        totals = context.group.allreduce(totals)

        means = totals / totals[0]
        if len(self._measurements) >= _MAX_KEPT_MEASUREMENTS:
            # The oldest stays, since it is the origin's, which is asked for again at the end.
            del self._measurements[1]
        self._measurements.append((params.tobytes(), Sums(float(means[1]), float(means[2]), None)))
        return Sums(float(means[1]), float(means[2]), means[3:] if with_gradient else None)

    def _old_outputs_of(self, number: int, part: Batch) -> Array:
        old = self._old_outputs.get(number)
        if old is None:
            old = self.engine.outputs(self.start, part["inputs"], self.context.threads)
            if number == 0 or len(self.batch) * old.shape[1] <= _MAX_KEPT_OLD_OUTPUTS:
                self._old_outputs[number] = old
        return old


def _weight_of(batch: Batch) -> float:
    if "weights" not in batch.columns:
        return len(batch)
    return float(batch["weights"].sum(dtype=np.float64))
