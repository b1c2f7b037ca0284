"""Runs a network that begins with `Branches`, with a fused engine for each and one for the rest."""

from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from ..checks import Array
from ..data.batch import Batch
from ..networks.network import Network
from ..stats.normalization import Normalization, identity
from .base import Engine, Gradients, Prediction, Predictor
from .fused.engine import FusedEngine
from .inputs import Inputs

_FLOORS = {"identity": -np.inf, "relu": 0.0}  # These are the activations that it has.


class BranchedEngine(Engine):
    def __init__(self, network: Network, dtype: str) -> None:
        super().__init__(network, dtype)
        first, *rest = network.mean
        self._floor = _FLOORS[str(first.activation)]
        self._branches = [(span, FusedEngine(own, dtype)) for span, own in network.branches]
        self._head = FusedEngine(replace(network, inputs=first.outputs, mean=tuple(rest)), dtype)
        self._stops = list(accumulate(own.size for _, own in network.branches))
        self.chunk_rows = min(engine.chunk_rows for _, engine in self._branches)

    def forward(self, params: Array, inputs: Inputs) -> tuple[Array, Any]:
        *of_branches, of_head = np.split(params, self._stops)
        pairs = zip(self._branches, of_branches, strict=True)
        rows = np.asarray(inputs, self.dtype)
        passes = [engine.forward(own, rows[:, span]) for (span, engine), own in pairs]
        hidden = np.maximum(sum(outputs for outputs, _ in passes), self._floor)
        outputs, head_tape = self._head.forward(of_head, hidden)
        return outputs, ([tape for _, tape in passes], hidden, head_tape)

    def backward(
        self, tape: Any, output_gradients: Array, *, params: bool = True, inputs: bool = False
    ) -> Gradients:
        tapes, hidden, head_tape = tape
        head = self._head.backward(head_tape, output_gradients, params=params, inputs=True)
        of_sum = head.inputs * (hidden > self._floor)
        parts = [
            engine.backward(own, of_sum, params=params, inputs=inputs)
            for (_, engine), own in zip(self._branches, tapes, strict=True)
        ]
        return Gradients(
            np.concatenate([part.params for part in (*parts, head)]) if params else None,
            np.hstack([part.inputs for part in parts]) if inputs else None,
        )

    def fisher_product(self, params: Array, batch: Batch, vector: Array, threads: int) -> Array:
        """The fused engines do not hand out their tangents, so this is left to the graph engine."""
        return self._graph.fisher_product(params, batch, vector, threads)

    def predictor(
        self, params: Array, constants: Normalization, clip: float | None, threads: int
    ) -> Predictor:
        """The parts' own predictors need no tape, which for one row is most of the work."""
        *of_branches, of_head = np.split(params, self._stops)
        width = self._head.network.inputs
        plain = identity(width, width)
        branches = []
        for (span, engine), own in zip(self._branches, of_branches, strict=True):
            scale = plain._replace(x_mean=constants.x_mean[:, span], x_std=constants.x_std[:, span])
            branches.append((span, engine.predictor(own, scale, clip, threads)))
        scale = constants._replace(x_mean=plain.x_mean, x_std=plain.x_std)
        head = self._head.predictor(of_head, scale, None, threads)

        def predict(xs: Array, with_std: bool) -> Prediction:
            total = sum(branch(xs[:, span], False).outputs for span, branch in branches)
            return head(np.maximum(total, self._floor), with_std)

        return predict

    @cached_property
    def _graph(self) -> Engine:
        from .graph.engine import GraphEngine

        return GraphEngine(self.network, self.dtype.name, "pytensor")
