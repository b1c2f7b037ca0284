"""Where among the steps in a critic's memory a policy would go, and which actions they lack."""

import numpy as np

from ..checks import Array
from ..fitting.model import core_of
from .q_critic import Act, QCritic, answer_of

_CELLS = 1024
_CELL_ROWS = 16
_CHUNK_ROWS = 4096

_CHECKED_ROWS = 512
_COMPARED_ROWS = 50_000
_NEIGHBOURS = 100
_NEAR = 0.1  # The networks take an action's bounds as ±2.


def dwelling(critic: QCritic, policy: Act, starts: Array) -> Array:
    """Return a weight for each remembered step, which is high where the policy would dwell.

    Pairs of a state and an action fall into cells, by the nearest of some remembered ones. Between
    those the steps give a Markov chain. A cell weighs as the square of its discounted visits.
    """
    core = core_of(critic)
    learner, buffer = core.learner, core.memory.buffer
    steps = buffer.steps(np.arange(buffer.oldest, buffer.count))
    count = min(_CELLS, -(-len(steps) // _CELL_ROWS))
    drawn = steps.select(core.rng.permutation(len(steps))[:count])
    centres = learner.inputs(core.state, drawn["observations"], drawn["actions"])

    def cells_of(observations: Array, actions: Array | None = None) -> Array:
        """Without actions, they are the policy's."""
        if actions is None:
            actions, _ = answer_of(critic, policy, observations)
        inputs = learner.inputs(core.state, observations, actions)
        return (np.square(centres).sum(axis=1) - 2 * inputs @ centres.T).argmin(axis=1)

    cells, following = np.hstack(
        [
            (
                cells_of(chunk["observations"], chunk["actions"]),
                cells_of(chunk["next_observations"]),
            )
            for chunk in steps.chunks(_CHUNK_ROWS)
        ]
    )
    shares = 1 / np.bincount(cells)[cells]
    moves = np.zeros((count, count))
    np.add.at(moves, (cells, following), shares * ~steps["terminated"])
    first = np.bincount(cells_of(core.rng.permutation(starts)[:_CHUNK_ROWS]), minlength=count)
    visits = np.linalg.solve(np.eye(count) - min(critic.discount, 0.999) * moves.T, first)
    weights = np.square(visits[cells]) * shares
    return weights / weights.sum()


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
