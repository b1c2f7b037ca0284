"""The value of a policy, estimated from the logs of other policies."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ..algorithms.policy import Policy
from ..checks import Array
from ..critics.coverage import unlogged_share
from ..critics.estimation import fitted_value
from ..critics.q_critic import QCritic
from ..data.path import Path, entry
from ..envs import spaces
from ..envs.actions import describe_actions
from ..envs.masks import MASK_KEY
from ..envs.nested import concatenated, stacked
from ..errors import warn
from ..fitting.model import core_of
from ..logs.logger import TabularLogger
from .demonstrations import paths_in

_RATE = 6e-4
_MOST_STATES = 1024
_MOST_UNLOGGED_SHARE = 0.1


class Estimate(NamedTuple):
    """What `estimate_value` returns: the expected discounted return, and the fitted critic."""

    value: float
    critic: QCritic


def estimate_value(
    paths: Any,
    policy: Any,
    action_space: Any,
    *,
    discount: float = 0.99,
    seed: int | None = None,
    env_spec: Any = None,
) -> Estimate:
    """Estimate a policy's discounted return from others' episodes. Return ``(value, critic)``.

    The value is the mean over the episodes' first observations, of a task that goes on past any
    time limit. It warns if the estimate does not settle, or the policy acts far outside the logs.

    Args:
        paths: Paths with ``actions``, or a file of them that `read_rollouts` reads.
        policy: A trained policy, whose most likely actions count. Or a function of observations
            with one leading axis, as for `QCritic.update`.
        action_space: A ``Box`` of floats with finite bounds, or a ``Discrete`` space.
        discount: The returns' γ.
        seed: The same seed gives the same estimate, if the policy draws nothing.
        env_spec: The observations' space. By default it is a trained policy's. Otherwise it is
            read off the paths, where a single integer counts as one of a number of states.
    """
    paths = [path for path in paths_in(paths) if len(entry(path, "rewards", "a path"))]
    if not paths:
        raise ValueError("paths has no step")
    if isinstance(policy, Policy):
        own = core_of(policy).settings
        if own["action_space"] != describe_actions(action_space):
            raise ValueError(f"the policy's actions are {own['action_space']}, not {action_space}")
        if policy.takes_masks and MASK_KEY not in own["env_spec"].get("dict", ()):
            raise ValueError(
                "the policy needs action masks, which are not in its observations; pass a function "
                "that finds them, and calls policy.act(observations, mask=masks)"
            )
        env_spec = _logged_space(policy, paths[0]) if env_spec is None else env_spec
        policy = policy.act
    space = _space_of(_observations_in(paths)) if env_spec is None else spaces.describe(env_spec)

    critic = QCritic(
        space,
        action_space,
        discount=discount,
        trace_lambda=0,
        memory=sum(len(path["rewards"]) for path in paths),
        learning_rate=_RATE,
        replay_ratio=1,
        seed=seed,
        logger=TabularLogger(),
    )
    value = fitted_value(critic, paths, _starts(space, paths), policy)
    if (share := unlogged_share(critic, policy)) > _MOST_UNLOGGED_SHARE:
        warn(
            f"the policy acts far outside the logs in {share:.0%} of their states, so its estimate "
            "is a guess; log episodes with more varied actions, or some of this policy's"
        )
    return Estimate(value, critic)


def _logged_space(policy: Policy, path: Path) -> spaces.Space:
    """The logs of a real system lack the parts that were privileged in training."""
    learner = core_of(policy).learner
    with suppress(ValueError):
        spaces.flatten(learner.whole_space, entry(path, "observations", "a path"), "observations")
        return learner.whole_space
    return learner.space


def _starts(space: spaces.Space, paths: list[Path]) -> Array:
    """A path whose ``steps`` begin above 0 is a later piece of an episode."""
    whole = [path for path in paths if np.ravel(path.get("steps", 0))[0] == 0] or paths
    given = (entry(path, "observations", "a path") for path in whole)
    starts = np.concatenate([spaces.flatten(space, own, "observations")[:1] for own in given])
    return starts[np.isfinite(starts).all(axis=1)]


def _observations_in(paths: list[Path]) -> Any:
    parts = [stacked("observations", entry(path, "observations", "a path")) for path in paths]
    finals = (path.get("final_observation") for path in paths)
    parts += [stacked("final_observation", [final]) for final in finals if final is not None]
    return concatenated(parts)


def _space_of(observations: Any) -> spaces.Space:
    if isinstance(observations, Mapping):
        return {"dict": {str(key): _space_of(part) for key, part in observations.items()}}
    if isinstance(observations, tuple):
        return {"tuple": list(map(_space_of, observations))}
    if observations.ndim == 1 and observations.dtype.kind in "iu":
        least, states = int(observations.min()), int(np.ptp(observations)) + 1
        if states <= _MOST_STATES:
            return {"discrete": [states], "start": [least]}
    return {"box": list(observations.shape[1:])}
