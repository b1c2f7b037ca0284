"""Hindsight relabelling (Andrychowicz et al., 2017): steps replayed as if for a goal they reached.

All of a segment's steps in one episode get the same goal, so that their trace stays whole.
"""

from dataclasses import dataclass

import numpy as np

from ..checks import Array
from ..data.batch import Batch
from ..envs.goals import Goals
from .replay_buffer import SEGMENT_STEPS, ReplayBuffer

_REACH = 64  # A goal comes from within so many steps of its segment's start.


@dataclass(frozen=True)
class Hindsight:
    goals: Goals

    def draw(
        self, buffer: ReplayBuffer, rows: int, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Return the numbers of steps in segments, and for each a later goal of its episode."""
        runs = buffer.runs(-(-rows // SEGMENT_STEPS), _REACH, rng)
        steps = buffer.steps(runs.ravel())
        ends, back = (steps[name].reshape(runs.shape) for name in ("ends", "back"))
        ends[:, :-1] |= (runs - back)[:, 1:] != runs[:, :-1]
        ends[:, -1] = True

        # These are the first and the last place of each step's episode, within its run.
        places = np.arange(_REACH)
        first = np.maximum.accumulate(np.where(np.roll(ends, 1, axis=1), places, 0), axis=1)
        last = np.minimum.accumulate(np.where(ends, places, _REACH)[:, ::-1], axis=1)[:, ::-1]
        first, last = first[:, :SEGMENT_STEPS], last[:, :SEGMENT_STEPS]
        shares = np.take_along_axis(rng.random(first.shape), first, axis=1)
        chosen = first + (shares * (last + 1 - first)).astype(np.int64)

        reached = np.take_along_axis(runs, chosen, axis=1).ravel()[-rows:]
        goals = buffer.steps(reached)["next_observations"][:, self.goals.achieved]
        return runs[:, :SEGMENT_STEPS].ravel()[-rows:], goals

    def aimed(self, observations: Array, goals: Array) -> Array:
        """Return flat observations with these goals as the desired ones."""
        observations = observations.copy()
        observations[:, self.goals.desired] = goals
        return observations

    def relabelled(self, steps: Batch, goals: Array) -> Batch:
        """A step that terminated keeps its own goal, since the buffer lacks where it led."""
        rows = np.flatnonzero(~steps["terminated"])
        achieved = steps["next_observations"][rows][:, self.goals.achieved]
        if len(rows):
            for name in ("observations", "next_observations"):
                steps[name][rows] = self.aimed(steps[name][rows], goals[rows])
            steps["rewards"][rows, 0] = self.goals.rewards(achieved, goals[rows])
            steps["terminated"][rows] = self.goals.terminated(achieved, goals[rows])
        return steps
