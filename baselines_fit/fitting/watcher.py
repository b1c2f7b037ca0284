"""Wraps an engine during a replay, to find where the first non-finite value arises."""

import numpy as np

from ..checks import Array
from ..engines.base import AdamState, Block, Descent, Engine, Minibatches, Predictor, Reduce, Sums
from ..engines.inputs import normalized
from ..engines.losses import Loss
from ..networks.activations import activate
from ..networks.mlp import MLP
from ..networks.network import Network
from ..stats.normalization import Normalization
from .learner import non_finite_entries


class Watcher:
    """Counts a learner's evaluations and Adam steps, and notes the first that is not finite.

    Give `wrap` to a `Context`. Afterwards ``finding`` says where the value arose, or is None if
    every value was finite.
    """

    def __init__(self) -> None:
        self.evaluations = 0
        self.adam_steps = 0
        self.finding: str | None = None

    def wrap(self, engine: Engine, network: Network) -> Engine:
        return _WatchedEngine(self, engine, network)


class _WatchedEngine:
    def __init__(self, watcher: Watcher, engine: Engine, network: Network) -> None:
        self.watcher = watcher
        self.engine = engine
        self.network = network

    def predictor(
        self, params: Array, constants: Normalization, clip: float | None, threads: int
    ) -> Predictor:
        return self.engine.predictor(params, constants, clip, threads)

    def fisher_product(self, params: Array, block: Block, vector: Array, threads: int) -> Array:
        return self.engine.fisher_product(params, block, vector, threads)

    def sums(
        self, params: Array, block: Block, loss: Loss, threads: int, *, with_gradient: bool
    ) -> Sums:
        sums = self.engine.sums(params, block, loss, threads, with_gradient=with_gradient)
        watcher = self.watcher
        watcher.evaluations += 1
        if watcher.finding is None and not _is_finite(sums):
            stage = _first_non_finite_stage(self.network, params, block, sums)
            watcher.finding = f"{stage}, in evaluation {watcher.evaluations}"
        return sums

    def descent(self, start: AdamState, loss: Loss, max_norm: float, threads: int) -> Descent:
        descent = self.engine.descent(start, loss, max_norm, threads)
        return _WatchedDescent(self.watcher, self.engine, self.network, descent, loss)


class _WatchedDescent:
    """Takes Adam's steps one by one, and looks at the result of each."""

    def __init__(
        self, watcher: Watcher, engine: Engine, network: Network, descent: Descent, loss: Loss
    ) -> None:
        self.watcher = watcher
        self.engine = engine
        self.network = network
        self.descent = descent
        self.loss = loss

    def run(self, minibatches: Minibatches, reduce: Reduce | None) -> None:
        watcher = self.watcher
        for step in range(len(minibatches.schedule)):
            params_before = self.result().params
            one_step = minibatches._replace(
                edges=minibatches.edges[step : step + 2],
                schedule=minibatches.schedule[step : step + 1],
            )
            self.descent.run(one_step, reduce)
            watcher.adam_steps += 1
            spoiled = self._non_finite_results()
            if watcher.finding is None and spoiled:
                rows = minibatches.block.rows(minibatches.positions(step))
                stage = self._stage_at_fault(params_before, rows, spoiled[0])
                watcher.finding = f"{stage}, at Adam step {watcher.adam_steps}"

    def result(self) -> AdamState:
        return self.descent.result()

    def _non_finite_results(self) -> list[str]:
        """Name what is not finite after a step. A moment comes before the parameters it spoils."""
        adam = self.result()
        results = {
            "second moment": adam.second_moment,
            "first moment": adam.first_moment,
            "parameters": adam.params,
        }
        return non_finite_entries(results)

    def _stage_at_fault(self, params: Array, rows: Block, spoiled: str) -> str:
        """Compute a step's gradient again. If that is finite, the update was at fault."""
        sums = self.engine.sums(params, rows, self.loss, 1, with_gradient=True)
        if _is_finite(sums):
            return f"the update of the {spoiled}"
        return _first_non_finite_stage(self.network, params, rows, sums)


def _is_finite(sums: Sums) -> bool:
    return all(np.isfinite(part).all() for part in sums if part is not None)


def _first_non_finite_stage(network: Network, params: Array, block: Block, sums: Sums) -> str:
    """Name the first stage on the way to these sums that has a value which is not finite."""
    x = normalized(block.x, block.scaling, params.dtype)
    stages = {
        "the normalised inputs": x,
        "the normalised targets": block.y,
        "the parameters": params,
        **_layer_outputs(network, params, x),
        "the loss": np.array(sums.loss),
        "the KL": np.array(sums.kl),
    }
    spoiled = non_finite_entries(stages)
    return spoiled[0] if spoiled else "the gradient"


def _layer_outputs(network: Network, params: Array, x: Array) -> dict[str, Array]:
    """Run the mean tower in NumPy, if it is an MLP with a named nonlinearity."""
    tower = network.mean
    if not (isinstance(tower, MLP) and isinstance(tower.nonlinearity, str)):
        return {}
    arrays = network.split(params)
    outputs = {}
    h = x
    for layer in range(len(tower.sizes) - 1):
        weights, bias = arrays[2 * layer : 2 * layer + 2]
        h = h @ weights + bias
        outputs[f"the output of layer {layer + 1}"] = h
        # `activate` builds its ReLU from a function that only the graph libraries have.
        is_relu = tower.nonlinearity == "relu"
        h = np.maximum(h, 0) if is_relu else activate(tower.nonlinearity, h, np)
    return outputs
