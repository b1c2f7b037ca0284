"""The graph engine. Trial parameters and rows are function inputs, so nothing recompiles."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ... import symbolic
from ...checks import Array
from ...networks.network import Network, UsersNetwork
from ...parallel.threads import one_blas_thread
from ...stats.normalization import Normalization, normalize_into
from ..base import (
    ADAM_BETAS,
    ADAM_FLOOR,
    Block,
    Head,
    Minibatches,
    Prediction,
    Predictor,
    Reduce,
    Sums,
    input_limit,
)
from . import heads as graph_heads
from .evaluation import compile_graph

_CHUNK_VALUES = 2**19  # Activations in one chunk of rows; the backward pass holds a few times that.
_MAX_CHUNK_ROWS = 4096


class GraphEngine:
    """It runs on one thread, so it ignores ``threads``."""

    def __init__(self, network: Network, dtype: str, library: str) -> None:
        self.network, self.dtype, self.library = network, dtype, symbolic.load(library)
        values = network.inputs + sum(tower.values_per_row for tower in network.towers)
        self.chunk_rows = min(max(1, _CHUNK_VALUES // values), _MAX_CHUNK_ROWS)
        self._x = self.library.variable(dtype, 2)
        self._params = [self.library.variable(dtype, len(shape)) for shape in network.shapes]
        self._trainable = (
            self._params if network.learn_std else self._params[: len(network.mean.shapes)]
        )
        outputs = network.build(self._x, self._params, self.library)
        self._outputs = [self.library.tensor.cast(output, "float64") for output in outputs]
        self._functions: dict[tuple[Any, ...], Callable[..., Any]] = {}
        if isinstance(network.mean, UsersNetwork):
            self._check_width()

    def _check_width(self) -> None:
        function = compile_graph(self.library, [*self._params, self._x], self._outputs[:1])
        x = np.zeros((2, self.network.inputs), self.dtype)
        with np.errstate(all="ignore"):
            shape = function(*self._split(np.zeros(0)), x)[0].shape
        if shape != (2, self.network.outputs):
            raise ValueError(
                f"mean_network.build must give shape (N, {self.network.outputs}), "
                f"got {shape} for two rows"
            )

    def _function(self, build: Callable[..., Any], *variant: Any) -> Callable[..., Any]:
        key, functions = (build.__name__, *variant), self._functions
        if key not in functions:
            inputs, outputs = build(*variant)
            functions[key] = compile_graph(self.library, [*self._params, self._x, *inputs], outputs)
        return functions[key]

    def _forward_graph(self) -> tuple[list[Any], list[Any]]:
        return [], self._outputs

    def _gradient(self, cost: Any) -> list[Any]:
        return self.library.module.grad(cost, self._trainable, disconnected_inputs="ignore")

    def _sums_graph(self, head: Head, anchored: bool, slopes: bool) -> tuple[list[Any], list[Any]]:
        inputs = [self.library.variable("float64", n) for n in (2, 1, 1, 2, 2, 0)]
        y, weights, advantages, old_mean, old_log_std, penalty = inputs
        tensor, old = self.library.tensor, (old_mean, old_log_std)
        loss = (weights * graph_heads.loss(tensor, head, self._outputs, y, advantages, old)).sum()
        kl = (
            (weights * graph_heads.kl(tensor, head, self._outputs, old)).sum()
            if anchored
            else 0 * penalty
        )
        return inputs, [loss, kl, *(self._gradient(loss + penalty * kl) if slopes else [])]

    def _fisher_graph(self, head: Head) -> tuple[list[Any], list[Any]]:
        weights = self.library.variable("float64", 1)
        vector = [param.type() for param in self._trainable]
        cost = (weights * graph_heads.local_kl(self.library, head, self._outputs)).sum()
        along = sum((g * v).sum() for g, v in zip(self._gradient(cost), vector, strict=True))
        return [weights, *vector], self._gradient(along)

    def _chunks(self, block: Block) -> Iterator[list[Array]]:
        """Each chunk's x, then in float64 the rest of the block, with ones for what it lacks."""
        for start in range(0, len(block.x), self.chunk_rows):
            x, y, *rest = vars(block.rows(slice(start, start + self.chunk_rows))).values()
            shapes = ((len(x),), (len(x),), y.shape, y.shape)
            filled = (
                np.broadcast_to(1.0 if a is None else a, s)
                for a, s in zip(rest, shapes, strict=True)
            )
            yield [x, *(np.array(array, np.float64) for array in (y, *filled))]

    def _split(self, flat: Array) -> list[Array]:
        whole = np.zeros(self.network.size, self.dtype)
        whole[: len(flat)] = flat
        return self.network.split(whole)

    def sums(
        self, params: Array, block: Block, head: Head, penalty: float | None, threads: int
    ) -> Sums:
        slopes = penalty is not None
        function = self._function(self._sums_graph, head, block.old_mean is not None, slopes)
        totals, arrays = np.zeros(2 + slopes * self.network.trainable), self._split(params)
        for chunk in self._chunks(block):
            totals += np.concatenate(function(*arrays, *chunk, np.array(float(penalty or 0))), None)
        return Sums(totals[0], totals[1], totals[2:] if slopes else None)

    def fisher_product(
        self, params: Array, block: Block, head: Head, vector: Array, threads: int
    ) -> Array:
        function, arrays = self._function(self._fisher_graph, head), self._split(params)
        direction, total = self._split(vector)[: len(self._trainable)], np.zeros(len(vector))
        for x, _, weights, *_ in self._chunks(block):
            total += np.concatenate(function(*arrays, x, weights, *direction), axis=None)
        return total

    def predictor(
        self, params: Array, constants: Normalization, clip: float | None, threads: int
    ) -> Predictor:
        arrays, limit = self._split(params), input_limit(clip, params.dtype)

        def predict(xs: Array, with_std: bool) -> Prediction:
            function = self._function(self._forward_graph)
            means = np.empty((len(xs), self.network.outputs))
            log_stds, bad_rows = np.empty_like(means if with_std else means[:0]), 0
            for start in range(0, len(xs), self.chunk_rows):
                rows = slice(start, start + self.chunk_rows)
                x = np.empty(xs[rows].shape, self.dtype)
                normalize_into(x, xs[rows], constants.x_mean, constants.x_std, limit)
                bad = ~np.isfinite(xs[rows]).all(axis=1, keepdims=True)
                bad_rows += int(bad.sum())
                with np.errstate(all="ignore"), one_blas_thread():
                    mean, log_std = function(*arrays, np.where(bad, 0, x))
                means[rows] = np.where(bad, np.nan, mean * constants.y_std + constants.y_mean)
                if with_std:
                    log_stds[rows] = np.where(bad, np.nan, log_std + np.log(constants.y_std))
            return Prediction(means, log_stds, bad_rows)

        return predict

    def descent(
        self, start: tuple[Array, Array, Array], head: Head, max_norm: float, threads: int
    ) -> "GraphDescent":
        return GraphDescent(self, start, head, max_norm)


class GraphDescent:
    """Adam in NumPy, one step at a time."""

    def __init__(
        self, engine: GraphEngine, start: tuple[Array, Array, Array], head: Head, max_norm: float
    ) -> None:
        self.engine, self.head, self.max_norm = engine, head, max_norm
        self.params, self.first, self.second = (array.copy() for array in start)

    def run(self, minibatches: Minibatches, reduce: Reduce | None) -> None:
        block, order, edges, schedule = minibatches
        for step, (divisor, rate, epsilon) in enumerate(schedule.tolist()):
            rows = block.rows(order[edges[step] : edges[step + 1]])
            total: Any = self.engine.sums(self.params, rows, self.head, 0.0, 1).gradient
            slope = (total if reduce is None else reduce(total)) / divisor
            if (norm := math.sqrt(np.square(slope).sum())) > self.max_norm:
                slope *= self.max_norm / norm
            slope = slope.astype(self.params.dtype)
            for moment, beta, new in zip(
                (self.first, self.second), ADAM_BETAS, (slope, slope * slope), strict=True
            ):
                moment[:] = beta * moment + (1 - beta) * new
                moment[np.abs(moment) < ADAM_FLOOR] = 0
            self.params[: len(slope)] -= rate * self.first / (np.sqrt(self.second) + epsilon)

    def result(self) -> tuple[Array, Array, Array]:
        return self.params.copy(), self.first.copy(), self.second.copy()
