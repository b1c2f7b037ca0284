"""Stands in for an engine during a replay, to find where the first non-finite value arises."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from ..batch import Batch
from ..checks import Array
from ..engines.base import AdamState, Engine, Minibatches, Sums
from ..engines.choice import build_engine
from ..engines.losses import Loss
from ..networks.layers import Dense
from ..networks.network import Network
from .fit import non_finite_entries


class Watcher:
    """Counts a learner's evaluations and Adam steps, and notes the first that is not finite."""

    def __init__(self) -> None:
        self._evaluations = 0
        self._adam_steps = 0
        self.finding: str | None = None  # It says where the value arose.

    def of(self, engine: Engine) -> Any:
        """For a `Context`: return what has the two methods with which this engine trains."""
        self._engine = engine
        return self

    def sums(self, params: Array, batch: Batch, *arguments: Any, **options: Any) -> Sums:
        sums = self._engine.sums(params, batch, *arguments, **options)
        self._evaluations += 1
        if self.finding is None and (stage := self._stage_at_fault(params, batch, sums)):
            self.finding = f"{stage}, in evaluation {self._evaluations}"
        return sums

    def descend(
        self, state: AdamState, pieces: Iterable[Minibatches], loss: Loss, *arguments: Any
    ) -> AdamState:
        """Take Adam's steps one by one, and look at the result of each."""
        for batch, edges, schedule in pieces:
            for step in range(len(schedule)):
                params = state.params
                one_step = Minibatches(batch, edges[step : step + 2], schedule[step : step + 1])
                state = self._engine.descend(state, [one_step], loss, *arguments)
                self._adam_steps += 1
                # A moment comes before the parameters that it spoils.
                names = ("second moment", "first moment", "parameters")
                spoiled = non_finite_entries(dict(zip(names, state[::-1], strict=True)))
                if self.finding is None and spoiled:
                    rows = batch.select(slice(edges[step], edges[step + 1]))
                    sums = self._engine.sums(params, rows, loss, 1, with_gradient=True)
                    stage = self._stage_at_fault(params, rows, sums)
                    stage = stage or f"the update of the {spoiled[0]}"
                    self.finding = f"{stage}, at Adam step {self._adam_steps}"
        return state

    def _stage_at_fault(self, params: Array, batch: Batch, sums: Sums) -> str:
        """Name the first stage on the way to these sums that is not finite, if they are not."""
        if all(np.isfinite(part).all() for part in sums if part is not None):
            return ""
        inputs = np.asarray(batch["inputs"], params.dtype)
        stages = {"the normalised inputs": inputs}
        if "targets" in batch.columns:
            stages["the normalised targets"] = batch["targets"]
        stages["the parameters"] = params
        stages |= _layer_outputs(self._engine.network, params, inputs)
        stages |= {"the loss": np.array(sums.loss), "the KL": np.array(sums.kl)}
        return [*non_finite_entries(stages), "the gradient"][0]


def _layer_outputs(network: Network, params: Array, inputs: Array) -> dict[str, Array]:
    """Run the mean tower up to each dense layer. Layers are numbered as they have parameters."""
    outputs = {}
    for place, layer in enumerate(network.mean):
        if isinstance(layer, Dense):
            tower = (*network.mean[:place], replace(layer, activation="identity"))
            part = Network(network.inputs, layer.outputs, tower)
            engine = build_engine("auto", part, params.dtype.name)
            number = sum(bool(each.shapes) for each in tower)
            outputs[f"the output of layer {number}"], _ = engine.forward(
                params[: part.size], inputs
            )
    return outputs
