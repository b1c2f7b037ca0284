"""Gives a new `QCritic` more to replay than its own steps.

Its statistics learn of them too, or their rewards and inputs would be clipped as outliers.
"""

import numpy as np

from ..baselines.outliers import APART, with_histogram_added, with_rewards_seen
from ..data.batch import Batch
from ..envs.goals import Goals
from ..fitting.model import core_of
from ..optimizers.context import Context, State
from ..parallel.group import ALONE
from .hindsight import Hindsight
from .q_critic import QCritic
from .replay_buffer import ReplayBuffer
from .transitions import SEEN_ROWS, NewSteps, Screened


def inherit(critic: QCritic, steps: Batch, histogram: State) -> None:
    """Begin with this rank's share of another critic's steps, and with all its rewards seen."""
    core = core_of(critic)
    memory = core.memory._replace(buffer=core.memory.buffer.holding(steps))
    core.commit(with_histogram_added(core.state, histogram), memory)


def replay_demonstrations(critic: QCritic, shown: NewSteps) -> None:
    """Every rank is given all of them."""
    core = core_of(critic)
    screened = Screened(shown, {"actions": shown.actions.reshape(len(shown.steps), -1)}, False)
    steps = screened.good_runs()
    # They stay unseen, and so all count as recent.
    buffer = ReplayBuffer(core.template, len(steps)).added(steps, np.array([len(steps)]))

    context = Context(ALONE, core.rng, 1, np.array([len(steps)]), rounding=shown.steps.rounding)
    seen = steps.select(core.rng.permutation(len(steps))[:SEEN_ROWS])
    state = core.learner.begin(screened.with_rewards_seen(core.state, ALONE), seen, context)
    core.commit(state, core.memory.replaying(demonstrations=buffer))


def set_demonstrated_share(critic: QCritic, share: float) -> None:
    core = core_of(critic)
    core.memory = core.memory.replaying(demonstrated_share=share)


def replay_in_hindsight(critic: QCritic, goals: Goals) -> None:
    core = core_of(critic)
    in_two_episodes = np.full((2, 1), goals.best_reward), np.array([0, APART])
    state = with_rewards_seen(core.state, *in_two_episodes, ALONE)
    core.commit(state, core.memory.replaying(hindsight=Hindsight(goals)))
