"""What an optimiser sees: means over a batch's rows, added up across the group."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

import numpy as np

from ..checks import Array
from ..engines.base import Block, Engine, Head, Sums
from ..networks.network import Network
from ..parallel.group import Group
from ..stats.normalization import identity

_ANCHOR_CHUNK_ROWS = 2**16
_KEPT_ANCHOR_VALUES = 2**18  # Past this, a batch that is not resident computes old outputs again.


class Source(Protocol):
    """Normalised rows. ``whole`` is None where they are too many to hold."""

    @property
    def whole(self) -> Block | None: ...

    @property
    def part_rows(self) -> int: ...

    def __len__(self) -> int: ...

    def blocks(self) -> Iterator[Block]: ...

    def take(self, positions: slice | Array) -> Block: ...


@dataclass
class Objective:
    """Its points are the trainable parameters. The KL is measured from ``start``."""

    engine: Engine
    network: Network
    head: Head
    source: Source
    start: Array
    step_size: float | None
    group: Group
    counts: Array  # Each rank's rows.
    rng: np.random.Generator
    threads: int
    progress: tuple[float, float] = (0.0, 1.0)  # The part of the fit that this batch is.
    evaluations: int = 0
    _known: dict[bytes, Sums] = field(default_factory=dict)
    _anchors: dict[int, dict[str, Array]] = field(default_factory=dict)

    @cached_property
    def origin(self) -> Array:
        return self.start[: self.network.trainable].astype(np.float64)

    def params_at(self, point: Array) -> Array:
        params = self.start.copy()
        params[: len(point)] = point
        return params

    def measure(self, point: Array) -> Sums:
        """The mean loss and KL, with no gradient."""
        params = self.params_at(point)
        return self._known.get(params.tobytes()) or self._evaluate(params, None)

    def differentiate(self, point: Array, penalty: float = 0.0) -> tuple[float, Array]:
        """The value and gradient of loss + penalty × KL."""
        self.evaluations += 1
        loss, kl, gradient = self._evaluate(self.params_at(point), penalty)
        return loss + penalty * kl, np.asarray(gradient)

    def fisher(self, share: float) -> Callable[[Array], Array]:
        """Products with the mean Fisher matrix at the start, over a random share of the rows."""
        source, sample = self.source, None
        if share < 1:
            count = min(len(source), max(1, int(share * len(source))))
            sample = np.sort(self.rng.choice(len(source), count, replace=False))
        kept = None if source.whole is None or sample is None else [source.take(sample)]

        def blocks() -> Iterator[Block]:
            if sample is None:
                return source.blocks()
            parts = range(0, len(sample), source.part_rows)
            return iter(kept or (source.take(sample[i : i + source.part_rows]) for i in parts))

        def product(vector: Array) -> Array:
            totals = np.zeros(len(vector) + 1)
            for block in blocks():
                part = self.engine.fisher_product(
                    self.start, block, self.head, vector, self.threads
                )
                totals += np.append(part, _weight_of(block))
            totals = self.group.allreduce(totals)
            return totals[:-1] / totals[-1]

        return product

    def _evaluate(self, params: Array, penalty: float | None) -> Sums:
        totals = np.zeros(3 if penalty is None else 3 + self.network.trainable)
        for number, block in enumerate(self.source.blocks()):
            anchored = self._anchored(number, block)
            loss, kl, gradient = self.engine.sums(
                params, anchored, self.head, penalty, self.threads
            )
            totals[:3] += _weight_of(block), loss, kl
            if gradient is not None:
                totals[3:] += gradient
        totals = self.group.allreduce(totals)
        means = totals[1:] / totals[0]
        if len(self._known) > 16:
            del self._known[
                list(self._known)[1]
            ]  # The first is the origin's, which is asked again.
        known = self._known[params.tobytes()] = Sums(float(means[0]), float(means[1]), None)
        return known if penalty is None else known._replace(gradient=means[2:])

    def _anchored(self, number: int, block: Block) -> Block:
        if self.step_size is None or block.old_mean is not None:
            return block
        old = self._anchors.get(number) or old_outputs(
            self.engine, self.network, self.start, block, self.threads
        )
        if number == 0 or len(self.source) * self.network.outputs <= _KEPT_ANCHOR_VALUES:
            self._anchors[number] = old
        return replace(block, **old)


def old_outputs(
    engine: Engine, network: Network, params: Array, block: Block, threads: int
) -> dict[str, Array]:
    """The fields that anchor a block at these parameters."""
    constants = identity(network.inputs, network.outputs)
    predict = engine.predictor(params, constants, None, threads)
    mean = np.empty_like(block.y)
    log_std = np.empty_like(mean if network.std_per_row else mean[:1])
    for start in range(0, len(mean), _ANCHOR_CHUNK_ROWS):
        rows = slice(start, start + _ANCHOR_CHUNK_ROWS)
        mean[rows], log_stds, _ = predict(block.x[rows], True)
        log_std[rows] = log_stds[: len(log_std[rows])]
    return {"old_mean": mean, "old_log_std": log_std}


def _weight_of(block: Block) -> float:
    return len(block.x) if block.weights is None else float(block.weights.sum(dtype=np.float64))
