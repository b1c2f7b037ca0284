"""Fitted Q evaluation (Le et al., 2019): a policy's value, from the steps that others took."""

from dataclasses import dataclass, replace
from itertools import pairwise, starmap

import numpy as np

from ..baselines.outliers import clipped
from ..checks import Array
from ..data.batch import Batch
from ..data.path import Path
from ..errors import warn
from ..fitting.model import core_of
from .coverage import dwelling
from .q_critic import Act, QCritic, answer_of, sweep_again
from .replay import Replay
from .replay_buffer import ReplayBuffer

# A sweep carries rewards one step further, so a *stage* has as many as the horizon has steps.
_STAGE_SWEEPS = (100, 1000)
_MOST_STAGES = 24  # These are at the full rate, until the estimate settles.
_FALLING_STAGES = 20  # The rate then falls to 0, and the noise of the steps with it.
_SETTLED = 0.03
_WATCHED_STARTS = 256
_DRAWN_STARTS = 8192  # A policy that draws its actions is asked about so many in the end.


@dataclass(frozen=True, kw_only=True)
class _ByWeight(Replay):
    """Without a trace, steps need not come in segments."""

    cumulative: Array  # This adds up the steps' chances.

    def sweep(self, buffer: ReplayBuffer, rows: int, new: int, rng: np.random.Generator) -> Batch:
        numbers = buffer.oldest + self.cumulative[:-1].searchsorted(rng.random(rows))
        steps = buffer.steps(numbers)
        columns = {name: steps[name] for name in steps.columns if name != "back"}
        return Batch(columns | {"new": np.zeros(rows, bool), "number": numbers})


def fitted_value(critic: QCritic, paths: list[Path], starts: Array, policy: Act) -> float:
    """Fit a new critic to the policy's values, and return their mean over the flat ``starts``."""
    core = core_of(critic)
    usual = core.learner
    core.learner = replace(usual, is_estimating=True)
    critic.fit(paths, policy=policy)
    if core.memory.buffer.ring.rows == 0:
        raise ValueError("the paths have no finite step")
    # An error counts again at every visit, so half of the rows come from where the policy dwells.
    weights = dwelling(critic, policy, starts)
    cumulative = np.cumsum(weights + 1 / len(weights)) / 2
    core.memory = core.memory._replace(replay=_ByWeight(cumulative=cumulative))

    def value_of(observations: Array) -> float:
        actions, bonus = answer_of(critic, policy, observations)
        return float(np.mean(usual.values(core.state, observations, actions, core.threads) + bonus))

    watched = core.rng.permutation(starts)[:_WATCHED_STARTS]
    sweeps = int(np.clip(1 / max(1 - critic.discount, 1e-9), *_STAGE_SWEEPS))

    remembered = core.memory.buffer.steps(np.arange(core.memory.buffer.count))
    noise = clipped(core.state, remembered["rewards"]).std() * np.sqrt(sweeps)

    def stage(first_rate: float, final_rate: float) -> float:
        values = []
        for number, rate in enumerate(np.linspace(first_rate, final_rate, sweeps, endpoint=False)):
            sweep_again(critic, policy, rate)
            if number % 10 == 0:
                values.append(value_of(watched))
        return float(np.mean(values))

    def has_settled(stages: list[float]) -> bool:
        """A value near 0 is judged by the noise in a return."""
        earlier, later = np.mean(stages[-4:-2]), np.mean(stages[-2:])
        return abs(later - earlier) <= _SETTLED * max(abs(later), noise)

    stages = [stage(1, 1) for _ in range(4)]
    while not (is_settled := has_settled(stages)) and len(stages) < _MOST_STAGES:
        stages.append(stage(1, 1))
    stages += starmap(stage, pairwise(np.linspace(1, 0, _FALLING_STAGES + 1)))
    value = value_of(np.tile(starts, (-(-_DRAWN_STARTS // len(starts)), 1)))
    if not (is_settled and has_settled(stages)):
        late = stages[len(stages) // 2 :]
        warn(
            f"the estimate of {value:.4g} did not settle: it moved between {min(late):.4g} and "
            f"{max(late):.4g}. The logs may not show where the policy goes, or the discount may "
            "be too high"
        )

    core.learner = usual
    core.memory = core.memory._replace(replay=Replay())
    core.commit({**core.state, "rate_multiplier": np.ones(())})
    return value
