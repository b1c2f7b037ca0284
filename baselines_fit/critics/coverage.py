"""Whether a policy takes actions like those that a critic's memory has in similar states."""

import numpy as np

from ..fitting.model import core_of
from .q_critic import Act, QCritic, answer_of

_CHECKED_ROWS = 512
_COMPARED_ROWS = 50_000
_NEIGHBOURS = 100
_NEAR = 0.1  # The networks take an action's bounds as ±2.


def unlogged_share(critic: QCritic, policy: Act) -> float:
    """Return the share of the remembered states in which the policy's action is far from any.

    It is far if it lies twice as far from all those in the nearest states as nearly any remembered
    action does.
    """
    core = core_of(critic)
    learner, buffer = core.learner, core.memory.buffer
    steps = buffer.steps(buffer.oldest + core.rng.permutation(buffer.ring.rows)[:_COMPARED_ROWS])
    inputs = learner.inputs(core.state, steps["observations"], steps["actions"])
    states, logged = np.hsplit(inputs, [learner.observed])
    checked = steps["observations"][:_CHECKED_ROWS]
    taken = learner.inputs(core.state, checked, answer_of(critic, policy, checked)[0])

    neighbours, squares = min(_NEIGHBOURS, len(steps) - 1), np.square(states).sum(axis=1)
    of_logs, of_policy = np.zeros((2, len(checked)))
    for row, action in enumerate(taken[:, learner.observed :]):
        distances = squares - 2 * states @ states[row]
        distances[row] = np.inf
        others = logged[np.argpartition(distances, neighbours)[:neighbours]]
        of_policy[row] = np.linalg.norm(np.vstack([others, logged[row]]) - action, axis=1).min()
        of_logs[row] = np.linalg.norm(others - logged[row], axis=1).min() if neighbours else 0
    return float(np.mean(of_policy > 2 * np.quantile(of_logs, 0.95) + _NEAR))
