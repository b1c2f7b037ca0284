"""Adam for the graph engine: in NumPy, one step at a time."""

import math

import numpy as np

from ...checks import Array
from ..base import ADAM_BETAS, ADAM_FLOOR, AdamState, Engine, Minibatches, Reduce
from ..losses import Loss


class GraphDescent:
    def __init__(self, engine: Engine, start: AdamState, loss: Loss, max_norm: float) -> None:
        self.engine = engine
        self.state = _copied(start)
        self.loss = loss
        self.max_norm = max_norm

    def run(self, minibatches: Minibatches, reduce: Reduce | None) -> None:
        for step, (divisor, rate, epsilon) in enumerate(minibatches.schedule.tolist()):
            rows = minibatches.block.rows(minibatches.positions(step))
            sums = self.engine.sums(self.state.params, rows, self.loss, 1, with_gradient=True)
            total = np.asarray(sums.gradient)
            if reduce is not None:
                total = reduce(total)
            self._update(total / divisor, rate, epsilon)

    def _update(self, gradient: Array, rate: float, epsilon: float) -> None:
        params, first, second = self.state
        norm = math.sqrt(np.square(gradient).sum())
        if norm > self.max_norm:
            gradient *= self.max_norm / norm
        gradient = gradient.astype(params.dtype)
        _update_moment(first, gradient, ADAM_BETAS[0])
        _update_moment(second, gradient * gradient, ADAM_BETAS[1])
        params[: len(gradient)] -= rate * first / (np.sqrt(second) + epsilon)

    def result(self) -> AdamState:
        return _copied(self.state)


def _update_moment(moment: Array, value: Array, beta: float) -> None:
    moment[:] = beta * moment + (1 - beta) * value
    moment[np.abs(moment) < ADAM_FLOOR] = 0


def _copied(state: AdamState) -> AdamState:
    return AdamState(state.params.copy(), state.first_moment.copy(), state.second_moment.copy())
