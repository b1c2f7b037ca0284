"""Turns a model's rollouts into paths, with the rewards as all its callbacks have left them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..checks import Array
from ..data.path import Path
from ..data.recorder import PathRecorder
from .units import Units

_FINAL = "terminal_observation"


class Recording:
    """One baseline's view of the model's environments."""

    def __init__(self, baseline: Any) -> None:
        self.baseline = baseline  # It is held so that its id, which names this, is not used again.
        self.unfitted: list[Path] = []
        self.recorder: Any = None
        self._last_observations: Any = None
        self._latest: Any = None  # The algorithm changes this array of rewards in place.
        self._start_rollout()

    def begin(self, model: Any, units: Units) -> None:
        """Start a rollout. The episodes go on if the model is where the last one left it."""
        # Stable-Baselines3 has no public names for these. A wrapper may reuse the array at a reset.
        observations = model._last_obs  # noqa: SLF001
        were_reset = model._last_episode_starts.all()  # noqa: SLF001
        if were_reset or observations is not self._last_observations:
            self.recorder = PathRecorder(model.env)
            self.recorder.reset(units.for_critic(observations))
        self.recorder.take()  # This throws away what an interrupted rollout left.
        self._start_rollout()

    def add(self, step: Mapping[str, Any], units: Units) -> None:
        """Record a step from the algorithm's local variables."""
        infos = [
            {**info, _FINAL: units.for_critic(info[_FINAL])} if _FINAL in info else info
            for info in step["infos"]
        ]
        masks = step.get("action_masks")
        extras = {} if masks is None else {"action_masks": masks}
        results = (units.for_critic(step["new_obs"]), step["rewards"], step["dones"], infos)
        self.recorder.add(step["actions"], *results, **extras)
        self._last_observations = step["new_obs"]
        self._reward_units.append(units.reward)
        self._lost.append(np.broadcast_to(units.lost_rewards(step["rewards"]), len(infos)))

    def note_rewards(self, step: Mapping[str, Any]) -> None:
        """Note a step's rewards before the algorithm adds its own values to them at time limits."""
        if self._given:
            self._stored.append(step["rollout_buffer"].rewards[len(self._stored)].copy())
        self._given.append(np.array(step["rewards"], np.float64))
        self._timeouts.append([info.get("TimeLimit.truncated", False) for info in step["infos"]])
        self._latest = step["rewards"]

    def rewards(self, buffer: Any) -> Array:
        """The buffer's rewards without the algorithm's values, in the baseline's units."""
        given = np.array(self._given)
        stored = np.array([*self._stored, self._latest], buffer.rewards.dtype)
        # The rewards that were given are exact, where the buffer has rounded them.
        before = np.where(self._timeouts, stored, given.astype(stored.dtype))
        changes = buffer.rewards - before
        return (given + changes) * np.array(self._reward_units)[:, None] + np.array(self._lost)

    def _start_rollout(self) -> None:
        self._given: list[Array] = []
        self._stored: list[Array] = []
        self._timeouts: list[list[bool]] = []
        self._reward_units: list[float] = []
        self._lost: list[Array] = []
