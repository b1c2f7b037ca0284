"""Holds an off-policy actor near its demonstrations, for as long as they do better than it does.

Replaying them teaches the critic, but its gradients alone find their gait and lose it again.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..checks import Array
from ..critics.transitions import NewSteps
from ..data.batch import Batch
from ..engines.losses import Loss
from ..envs.actions import Actions
from ..envs.collector import Rollout
from ..parallel.group import Group

_WEIGHT = 30.0  # This is beside values in units of their std.
_LEAST_WEIGHT = 0.01
_MOST_HALVINGS = 12
_SETBACK = 0.25  # An episode that falls short of them takes back so much of a halving.
_REPLAYED_SHARES = (0.1, 0.5)  # Of a sweep, once they are outdone and until then.


@dataclass(frozen=True)
class Anchored(Loss):
    """A loss, plus ``anchor`` × |tanh(mean) - ``shown``|² / 2, as in Fujimoto and Gu (2021)."""

    loss: Loss

    def __call__(self, outputs: Array, batch: Batch) -> tuple[Array, Array]:
        losses, gradient = self.loss(outputs, batch)
        shown, weights = batch["shown"], batch["anchor"][:, None]
        actions = np.tanh(outputs[:, : shown.shape[1]])
        gradient[:, : shown.shape[1]] += weights * (actions - shown) * (1 - actions * actions)
        return losses + (weights * np.square(actions - shown)).sum(axis=1) / 2, gradient


class Anchor:
    def __init__(self, shown: NewSteps, actions: Actions, envs: int) -> None:
        steps = shown.steps
        self._observations = steps["observations"]
        self._actions = actions.kept(shown.actions, "actions")
        episodes = shown.carry.episodes  # A path that was cut is only a piece of one.
        whole = max(1, episodes.begun - len(episodes.unfinished))
        self._mean_return = steps["rewards"].sum() / whole
        self._running = np.zeros(envs)  # The log's returns may be in a recorder's other units.
        self._halvings = 0.0  # Each of the run's episodes that reaches that return adds one.

    @property
    def _credit(self) -> float:
        return 0.5**self._halvings

    @property
    def replayed_share(self) -> float:
        return float(np.interp(self._credit, (0, 1), _REPLAYED_SHARES))

    def judge(self, steps: Rollout, group: Group) -> None:
        change, ends = 0.0, steps.terminated | steps.truncated
        for rewards, ended in zip(np.where(steps.valid, steps.rewards, 0), ends, strict=True):
            self._running += rewards
            change += np.where(self._running[ended] >= self._mean_return, 1, -_SETBACK).sum()
            self._running[ended] = 0
        self._halvings = float(np.clip(self._halvings + group.allreduce(change), 0, _MOST_HALVINGS))

    def added_to(self, batch: Batch, remaining: float, rng: np.random.Generator) -> Batch:
        """Put demonstrated steps in the place of every second row, unless the weight has faded.

        In the middle of a run the actor is free to get past them. If it has not by the end, it is
        drawn back.
        """
        weight = _WEIGHT * self._credit * (2 * remaining - 1) ** 2
        if weight < _LEAST_WEIGHT:
            return batch
        drawn = rng.integers(len(self._actions), size=len(batch))
        is_shown = np.arange(len(batch)) % 2 == 0
        observations = np.where(is_shown[:, None], self._observations[drawn], batch["observations"])
        shown, anchor = self._actions[drawn], weight * is_shown
        return Batch({"observations": observations, "shown": shown, "anchor": anchor})

    def state_dict(self) -> dict[str, Array]:
        return {"halvings": np.array(self._halvings), "running": self._running.copy()}

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        self._halvings = float(state["halvings"])
        self._running = np.array(state["running"])
