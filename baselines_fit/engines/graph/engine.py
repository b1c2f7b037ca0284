"""The graph engine. Parameters, rows and a loss's settings are inputs, so nothing recompiles."""

from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from ... import symbolic
from ...checks import Array
from ...networks.network import Network, UsersNetwork
from ...parallel.blas import one_blas_thread
from ...stats.normalization import Normalization, normalize_into
from ..base import AdamState, Block, Prediction, Predictor, Sums, input_limit
from ..inputs import normalized
from ..losses import Loss
from .descent import GraphDescent
from .evaluation import compile_graph
from .losses import Categorical, Distribution, Gaussian, Targets, local_kls, row_kls, row_losses

# A chunk of rows makes about this many activations. The backward pass holds a few times that.
_CHUNK_VALUES = 2**19
_MAX_CHUNK_ROWS = 4096

Function = Callable[..., list[Array]]


class GraphEngine:
    """An engine for any network. It runs on one thread, so it ignores ``threads``."""

    def __init__(self, network: Network, dtype: str, library: str) -> None:
        self.network = network
        self.dtype = dtype
        self.library = symbolic.load(library)
        values_per_row = network.inputs + sum(tower.values_per_row for tower in network.towers)
        self.chunk_rows = min(max(1, _CHUNK_VALUES // values_per_row), _MAX_CHUNK_ROWS)

        self._x = self.library.variable(dtype, 2)
        self._params = [self.library.variable(dtype, len(shape)) for shape in network.shapes]
        self._trainable = self._params
        if not network.learn_std:
            self._trainable = self._params[: len(network.mean.shapes)]

        tensor = self.library.tensor
        mean, log_std = network.build(self._x, self._params, self.library)
        outputs = tensor.cast(mean, "float64"), tensor.cast(log_std, "float64")
        self._distribution: Distribution
        if network.categorical:
            self._distribution = Categorical(tensor, *outputs, network.choice_edges)
        else:
            self._distribution = Gaussian(tensor, *outputs)
        self._sums_functions: dict[tuple[type[Loss], bool, bool], Function] = {}
        if isinstance(network.mean, UsersNetwork):
            self._check_width()

    def sums(
        self, params: Array, block: Block, loss: Loss, threads: int, *, with_gradient: bool
    ) -> Sums:
        variant = (type(loss), block.old_mean is not None, with_gradient)
        if variant not in self._sums_functions:
            self._sums_functions[variant] = self._compile_sums(*variant)
        function = self._sums_functions[variant]

        arrays = self._split(params)
        settings = [np.array(getattr(loss, field.name), np.float64) for field in fields(loss)]
        totals = np.zeros(2 + self.network.trainable if with_gradient else 2)
        for chunk in self._chunks(block):
            results = function(*arrays, chunk.x, *_targets_of(chunk), *settings)
            totals += np.concatenate(results, axis=None)
        return Sums(loss=totals[0], kl=totals[1], gradient=totals[2:] if with_gradient else None)

    def fisher_product(self, params: Array, block: Block, vector: Array, threads: int) -> Array:
        arrays = self._split(params)
        direction = self._split(vector)[: len(self._trainable)]
        total = np.zeros(len(vector))
        for chunk in self._chunks(block):
            weights = _targets_of(chunk).weights
            results = self._fisher_function(*arrays, chunk.x, weights, *direction)
            total += np.concatenate(results, axis=None)
        return total

    def predictor(
        self, params: Array, constants: Normalization, clip: float | None, threads: int
    ) -> Predictor:
        arrays = self._split(params)
        limit = input_limit(clip, params.dtype)

        def predict(xs: Array, with_std: bool) -> Prediction:
            forward = self._forward_function
            means = np.empty((len(xs), self.network.outputs))
            log_stds = np.empty_like(means if with_std else means[:0])
            bad_rows = 0
            for start in range(0, len(xs), self.chunk_rows):
                rows = slice(start, start + self.chunk_rows)
                x = np.empty(xs[rows].shape, self.dtype)
                normalize_into(x, xs[rows], constants.x_mean, constants.x_std, limit)
                bad = ~np.isfinite(xs[rows]).all(axis=1, keepdims=True)
                bad_rows += int(bad.sum())
                with np.errstate(all="ignore"), one_blas_thread():
                    mean, log_std = forward(*arrays, np.where(bad, 0, x))
                means[rows] = np.where(bad, np.nan, mean * constants.y_std + constants.y_mean)
                if with_std:
                    log_stds[rows] = np.where(bad, np.nan, log_std + np.log(constants.y_std))
            return Prediction(means, log_stds, bad_rows)

        return predict

    def descent(self, start: AdamState, loss: Loss, max_norm: float, threads: int) -> GraphDescent:
        return GraphDescent(self, start, loss, max_norm)

    def _compile(self, inputs: list[Any], outputs: list[Any]) -> Function:
        """Compile a function of the parameter arrays, x and then ``inputs``."""
        return compile_graph(self.library, [*self._params, self._x, *inputs], outputs)

    @cached_property
    def _forward_function(self) -> Function:
        return self._compile([], [self._distribution.mean, self._distribution.log_std])

    def _compile_sums(
        self, loss_class: type[Loss], has_old_outputs: bool, with_gradient: bool
    ) -> Function:
        variable = self.library.variable
        targets = Targets(
            y=variable("float64", 2),
            weights=variable("float64", 1),
            advantages=variable("float64", 1),
            old_mean=variable("float64", 2),
            old_log_std=variable("float64", 2),
        )
        # The settings of this loss are variables, so one function serves all of their values.
        settings = {field.name: variable("float64", 0) for field in fields(loss_class)}
        loss = loss_class(**settings)

        loss_sum = (targets.weights * row_losses(loss, self._distribution, targets)).sum()
        if has_old_outputs:
            kl_sum = (targets.weights * row_kls(self._distribution, targets)).sum()
        else:
            kl_sum = self.library.tensor.zeros_like(loss.kl_penalty)
        outputs = [loss_sum, kl_sum]
        if with_gradient:
            outputs += self._gradient(loss_sum + loss.kl_penalty * kl_sum)
        return self._compile([*targets, *settings.values()], outputs)

    @cached_property
    def _fisher_function(self) -> Function:
        """The Hessian of the local KL times a vector is the gradient of (gradient · vector)."""
        weights = self.library.variable("float64", 1)
        vector = [param.type() for param in self._trainable]
        kl_sum = (weights * local_kls(self.library, self._distribution)).sum()
        pairs = zip(self._gradient(kl_sum), vector, strict=True)
        dot_product = sum((gradient * direction).sum() for gradient, direction in pairs)
        return self._compile([weights, *vector], self._gradient(dot_product))

    def _gradient(self, cost: Any) -> list[Any]:
        return self.library.module.grad(cost, self._trainable, disconnected_inputs="ignore")

    def _check_width(self) -> None:
        """Run a user's network on two rows, since its graph does not tell its width."""
        function = self._compile([], [self._distribution.mean])
        params = self.network.split(np.zeros(self.network.size, self.dtype))
        x = np.zeros((2, self.network.inputs), self.dtype)
        with np.errstate(all="ignore"):
            shape = function(*params, x)[0].shape
        if shape != (2, self.network.outputs):
            raise ValueError(
                f"mean_network.build must give shape (N, {self.network.outputs}), "
                f"got {shape} for two rows"
            )

    def _chunks(self, block: Block) -> Iterator[Block]:
        for start in range(0, len(block.x), self.chunk_rows):
            chunk = block.rows(slice(start, start + self.chunk_rows))
            yield replace(chunk, x=normalized(chunk.x, chunk.scaling, self.dtype), scaling=None)

    def _split(self, flat: Array) -> list[Array]:
        """Return the parameter arrays of a flat vector. One that is short is padded with zeros."""
        whole = np.zeros(self.network.size, self.dtype)
        whole[: len(flat)] = flat
        return self.network.split(whole)


def _targets_of(block: Block) -> Targets:
    """Return a block's arrays in float64 and at full size, with ones for those that it lacks."""

    def filled(array: Array | None, shape: tuple[int, ...]) -> Array:
        return np.array(np.broadcast_to(1.0 if array is None else array, shape), np.float64)

    rows = len(block.x)
    return Targets(
        y=np.array(block.y, np.float64),
        weights=filled(block.weights, (rows,)),
        advantages=filled(block.advantages, (rows,)),
        old_mean=filled(block.old_mean, block.y.shape),
        old_log_std=filled(block.old_log_std, block.y.shape),
    )
