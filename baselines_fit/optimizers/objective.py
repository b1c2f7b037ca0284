"""What an optimiser sees: means over a batch's rows, added up across the group."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from ..checks import Array
from ..engines.base import Block, Engine, Sums
from ..engines.inputs import block_predictor
from ..engines.losses import Loss
from ..networks.network import Network
from ..parallel.group import Group

_OLD_OUTPUT_CHUNK_ROWS = 2**16
# Past this many values, a batch that is not resident computes its old outputs again at each use.
_MAX_KEPT_OLD_OUTPUTS = 2**18
_MAX_KEPT_MEASUREMENTS = 17


class Source(Protocol):
    """This rank's normalised rows of one batch."""

    @property
    def whole(self) -> Block | None:
        """All the rows, or None where they are too many to hold."""
        ...

    @property
    def part_rows(self) -> int:
        """How many rows to hold at once, where there is no whole."""
        ...

    def __len__(self) -> int: ...

    def blocks(self) -> Iterator[Block]:
        """Yield all the rows in order, in the same blocks each time."""
        ...

    def take(self, positions: slice | Array) -> Block:
        """Return a block of the rows at these positions."""
        ...


class OldOutputs(NamedTuple):
    """A network's outputs for a block's rows, before the update."""

    mean: Array
    log_std: Array

    def added_to(self, block: Block) -> Block:
        return replace(block, old_mean=self.mean, old_log_std=self.log_std)


@dataclass
class Objective:
    """One batch's mean loss, as a function of a *point*: the trainable parameters in float64.

    ``start`` holds all the parameters before the update. The KL is measured from there, and
    ``step_size`` is its limit, or None without a trust region. ``counts`` holds each rank's number
    of rows, and ``progress`` says from where to where in the fit this batch lies.
    """

    engine: Engine
    network: Network
    loss: Loss
    source: Source
    start: Array
    step_size: float | None
    group: Group
    counts: Array
    rng: np.random.Generator
    threads: int
    progress: tuple[float, float] = (0.0, 1.0)
    evaluations: int = 0
    _measurements: dict[bytes, Sums] = field(default_factory=dict)
    _old_outputs: dict[int, OldOutputs] = field(default_factory=dict)

    @cached_property
    def origin(self) -> Array:
        """The point that the update starts from."""
        return self.start[: self.network.trainable].astype(np.float64)

    def params_at(self, point: Array) -> Array:
        """Return all the parameters, in the working dtype, with the trainable ones at a point."""
        params = self.start.copy()
        params[: len(point)] = point
        return params

    def measure(self, point: Array) -> Sums:
        """Return the mean loss, without its KL penalty, and the mean KL. There is no gradient."""
        params = self.params_at(point)
        known = self._measurements.get(params.tobytes())
        if known is not None:
            return known
        return self._evaluate(params, self.loss, with_gradient=False)

    def differentiate(self, point: Array, loss: Loss | None = None) -> tuple[float, Array]:
        """Return the mean loss with its KL penalty, and the gradient of that.

        ``loss`` is the objective's own by default. It may differ from that only in its KL penalty,
        since `measure` reuses what is computed here.
        """
        if loss is None:
            loss = self.loss
        self.evaluations += 1
        means = self._evaluate(self.params_at(point), loss, with_gradient=True)
        return means.loss + loss.kl_penalty * means.kl, np.asarray(means.gradient)

    def fisher(self, share: float) -> Callable[[Array], Array]:
        """Return a function that multiplies a vector by the mean Fisher matrix at the start.

        The mean is over one random sample, which is this share of the rows.
        """
        blocks = self._sample(share) if share < 1 else self.source.blocks

        def product(vector: Array) -> Array:
            totals = np.zeros(len(vector) + 1)
            for block in blocks():
                totals[:-1] += self.engine.fisher_product(self.start, block, vector, self.threads)
                totals[-1] += _weight_of(block)
            totals = self.group.allreduce(totals)
            return totals[:-1] / totals[-1]

        return product

    def _sample(self, share: float) -> Callable[[], Iterator[Block]]:
        """Draw a share of the rows, and return a function that yields their blocks."""
        source = self.source
        count = min(len(source), max(1, int(share * len(source))))
        positions = np.sort(self.rng.choice(len(source), count, replace=False))
        if source.whole is not None:
            block = source.take(positions)
            return lambda: iter([block])

        def blocks() -> Iterator[Block]:
            for start in range(0, count, source.part_rows):
                yield source.take(positions[start : start + source.part_rows])

        return blocks

    def _evaluate(self, params: Array, loss: Loss, with_gradient: bool) -> Sums:
        """Return the means over the whole group's rows."""
        # The weight, the loss, the KL and the gradient share a vector, so one exchange adds them.
        totals = np.zeros(3 + self.network.trainable if with_gradient else 3)
        for number, block in enumerate(self.source.blocks()):
            block = self._with_old_outputs(number, block)
            sums = self.engine.sums(params, block, loss, self.threads, with_gradient=with_gradient)
            totals[:3] += (_weight_of(block), sums.loss, sums.kl)
            if sums.gradient is not None:
                totals[3:] += sums.gradient
        totals = self.group.allreduce(totals)
        means = totals / totals[0]
        measurement = Sums(loss=float(means[1]), kl=float(means[2]), gradient=None)
        self._keep(params, measurement)
        return measurement._replace(gradient=means[3:]) if with_gradient else measurement

    def _keep(self, params: Array, measurement: Sums) -> None:
        if len(self._measurements) >= _MAX_KEPT_MEASUREMENTS:
            # The oldest stays, since it is the origin's, which is asked for again at the end.
            second_oldest = list(self._measurements)[1]
            del self._measurements[second_oldest]
        self._measurements[params.tobytes()] = measurement

    def _with_old_outputs(self, number: int, block: Block) -> Block:
        """Give the source's block of this number its old outputs, if a trust region needs them."""
        if self.step_size is None or block.old_mean is not None:
            return block
        old = self._old_outputs.get(number)
        if old is None:
            old = old_outputs(self.engine, self.network, self.start, block, self.threads)
            if number == 0 or len(self.source) * self.network.outputs <= _MAX_KEPT_OLD_OUTPUTS:
                self._old_outputs[number] = old
        return old.added_to(block)


def old_outputs(
    engine: Engine, network: Network, params: Array, block: Block, threads: int
) -> OldOutputs:
    """Return the outputs for a block's rows at these parameters, in the block's dtype."""
    predict = block_predictor(engine, network, params, block.scaling, threads)
    mean = np.empty_like(block.y)
    log_std = np.empty_like(mean if network.std_per_row else mean[:1])
    for start in range(0, len(mean), _OLD_OUTPUT_CHUNK_ROWS):
        rows = slice(start, start + _OLD_OUTPUT_CHUNK_ROWS)
        prediction = predict(block.x[rows], True)
        mean[rows] = prediction.mean
        if network.std_per_row:
            log_std[rows] = prediction.log_std
        elif start == 0:
            log_std[0] = prediction.log_std[0]
    return OldOutputs(mean, log_std)


def _weight_of(block: Block) -> float:
    if block.weights is None:
        return len(block.x)
    return float(block.weights.sum(dtype=np.float64))
