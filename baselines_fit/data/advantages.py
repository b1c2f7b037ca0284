"""Generalised advantage estimation (Schulman et al., 2016)."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from .. import checks
from ..checks import Array
from ..envs.nested import map_nested
from ..errors import NonFiniteWarning, warn
from .path import (
    Path,
    entry,
    is_terminated,
    listed,
    path_number,
    require_one_episode,
    rewards_of,
    steps_of,
)
from .returns import discounted, generalized_advantages


def gae(
    rewards: Any,
    values: Any,
    next_values: Any,
    terminated: Any,
    truncated: Any,
    discount: float,
    gae_lambda: float,
) -> Array:
    """Compute generalised advantage estimates from arrays that are all (T,) or all (T, envs).

    δ[t] = rewards[t] + γ next_values[t] - values[t], without the middle term where terminated.
    A[t] = δ[t] + γλ A[t + 1], without the last term where terminated or truncated.

    Args:
        rewards: The reward of each step.
        values: The value of the observation that each step started from.
        next_values: The value of the observation that it led to. At a truncated step this is
            the episode's final observation, and not the one after the reset.
        terminated: Whether the step ended its episode in a terminal state.
        truncated: Whether a time limit ended the episode there.
        discount: γ, from 0 to 1.
        gae_lambda: λ, from 0 to 1.

    Returns:
        The advantages, in float64 and in the shape of ``rewards``.
    """
    discount = checks.fraction("discount", discount)
    gae_lambda = checks.fraction("gae_lambda", gae_lambda)
    rewards = checks.numeric("rewards", rewards)
    if rewards.ndim not in (1, 2):
        raise ValueError(f"rewards must have shape (T,) or (T, envs), got {rewards.shape}")

    def like_rewards(name: str, array: Any) -> Array:
        array = checks.numeric(name, array)
        if array.shape != rewards.shape:
            raise ValueError(
                f"{name} must have the rewards' shape {rewards.shape}, got {array.shape}"
            )
        return array

    terminated = like_rewards("terminated", terminated) != 0
    truncated = like_rewards("truncated", truncated) != 0
    next_values = like_rewards("next_values", next_values)
    values = like_rewards("values", values)

    next_values = np.where(terminated, 0, next_values)
    ends = terminated | truncated
    return generalized_advantages(rewards, values, next_values, ends, discount, gae_lambda)


class Scorer:
    """What `add_advantages` asks of a baseline. Only ``predict`` has no default."""

    __slots__ = ()
    predict: Any

    def advantage_settings(self, discount: Any, gae_lambda: float | None) -> tuple[Any, float]:
        """Return the discount and λ to use, given the arguments."""
        return (
            0.99 if discount is None else checks.fraction("discount", discount),
            0.97 if gae_lambda is None else checks.fraction("gae_lambda", gae_lambda),
        )

    def before_fitting(self, paths: list[Path]) -> Self:
        """Return the baseline that is to score these paths."""
        return self

    def predict_paths(self, paths: list[Path], names: list[str]) -> list[Array]:
        return [self.predict(path) for path in paths]

    def level_error(self, rewards: Array, deltas: Array, discounts: Array) -> float:
        """Return what all values lack, in a batch in which no episode terminates."""
        return 0.0


class _UsersBaseline(Scorer):
    """Takes the methods that an object has, as a wrapper of one of the library's baselines may."""

    def __init__(self, baseline: Any) -> None:
        if not callable(getattr(baseline, "predict", None)):
            raise TypeError(f"baseline must have a predict method, got {baseline!r}")
        for name in ("predict", *vars(Scorer)):
            if not name.startswith("_") and hasattr(baseline, name):
                setattr(self, name, getattr(baseline, name))


def add_advantages(
    paths: Any,
    baseline: Any,
    discount: Any = None,
    gae_lambda: float | None = None,
    *,
    lambda_returns: bool = False,
) -> None:
    """Write ``values``, ``advantages``, ``returns`` and ``valid`` to each path, in place.

    A path that did not terminate ends in the value of its ``final_observation``. Advantages that
    a non-finite number reaches are 0 and not valid, with a warning; such returns stay NaN, so a
    fit leaves them out. Paths that the baseline has just been fitted to get its values from
    before that fit, so the order of the two calls does not matter.

    Args:
        paths: A list of dicts with ``observations`` and ``rewards``, or one such dict.
        baseline: Anything whose ``predict(path)`` gives a value for each step.
        discount: γ. None is 0.99, or a `Critic`'s own; a critic refuses any other.
        gae_lambda: λ. None is 0.97, or a `Critic`'s own.
        lambda_returns: Whether ``returns`` are the values plus the advantages, instead of the
            discounted sums of the rewards.
    """
    paths = listed(paths)
    scorer = baseline if isinstance(baseline, Scorer) else _UsersBaseline(baseline)
    discount, gae_lambda = scorer.advantage_settings(discount, gae_lambda)
    write_advantages(paths, scorer.before_fitting(paths), discount, gae_lambda, lambda_returns)


def write_advantages(
    paths: list[Path],
    scorer: Scorer,
    discount: Any,
    gae_lambda: float,
    lambda_returns: bool = False,
) -> None:
    """Do as `add_advantages`, with checked settings and the baseline's values as they are now."""
    if not paths:
        return
    discounts = np.ravel(discount)
    heads = len(discounts)
    # The paths' steps lie end to end here. Rewards and values have a column for each head.
    names = [f"paths[{number}]" for number in range(len(paths))]
    parts = [rewards_of(path, name, heads) for path, name in zip(paths, names, strict=True)]
    lengths = [len(part) for part in parts]
    extended = list(map(_with_final_step, paths, names, lengths))
    values, next_values = _values(scorer, extended, names, lengths, heads)
    stops = np.cumsum(lengths)
    ends = np.zeros(len(values), bool)
    ends[stops[stops > 0] - 1] = True

    with np.errstate(all="ignore"):
        rewards = np.concatenate(parts).astype(np.float64)
        if not any(map(is_terminated, paths, names)):
            deltas = generalized_advantages(rewards, values, next_values, ends, discounts, 0)
            shift = scorer.level_error(rewards, deltas, discounts)
            values, next_values = values + shift, next_values + shift
        advantages = generalized_advantages(
            rewards, values, next_values, ends, discounts, gae_lambda
        )
        returns = values + advantages
        if not lambda_returns:
            final_values = np.where(ends[:, None], next_values, 0)
            returns = discounted(rewards + discounts * final_values, discounts, ends)
    valid: Array = np.asarray(np.isfinite(advantages).all(axis=1))
    advantages[~valid] = 0

    results = {"values": values, "advantages": advantages, "returns": returns}
    if heads == 1:
        results = {key: array[:, 0] for key, array in results.items()}
    results["valid"] = valid
    for path, stop, length in zip(paths, stops, lengths, strict=True):
        path.update({key: array[stop - length : stop] for key, array in results.items()})

    if not valid.all():
        number = path_number(lengths, int(valid.argmin()))
        # A non-finite number spreads backwards in time, so it arose at the last step it reached.
        step = int(np.flatnonzero(~paths[number]["valid"])[-1])
        cause = "value or the next" if np.isfinite(parts[number][step]).all() else "reward"
        warn(
            f"{np.count_nonzero(~valid)} advantages are set to 0 and marked not valid: in path "
            f"{number}, step {step}'s {cause} is not finite",
            NonFiniteWarning,
        )


def _with_final_step(path: Path, name: str, length: int) -> Path:
    """Return the path, one step longer if the value of its final observation is needed."""
    require_one_episode(path, name)
    if is_terminated(path, name) or length == 0:
        return path
    final = entry(path, "final_observation", name)
    observations = entry(path, "observations", name)
    if isinstance(observations, list) and isinstance(final, Mapping | tuple):
        observations = [*observations, final]
    else:
        observations = map_nested(
            lambda steps, last: _appended(steps, last, name), observations, final
        )
    steps = steps_of(path, name, length)
    return {
        "observations": observations,
        "cut": True,
        "steps": np.append(steps, steps[-1] + 1),
        "rewards": np.zeros(length + 1),
    }


def _appended(steps: Any, last: Any, name: str) -> Array:
    steps = checks.numeric(f"the observations of {name}", steps)
    last = checks.numeric(f"the observations of {name}", last)
    if last.size != steps[0].size:
        raise ValueError(
            f"{name}['final_observation'] must have shape {steps.shape[1:]}, got {last.shape}"
        )
    return np.concatenate([steps, last.reshape(1, *steps.shape[1:])])


def _values(
    scorer: Scorer, paths: list[Path], names: list[str], lengths: list[int], heads: int
) -> tuple[Array, Array]:
    """Return each step's value, and the next step's, which is 0 after a termination."""
    predictions = scorer.predict_paths(paths, names)
    values = []
    next_values = []
    for path, name, length, own in zip(paths, names, lengths, predictions, strict=True):
        own = checks.numeric("the baseline's prediction", own).reshape(-1, heads)
        if len(own) != len(path["rewards"]):
            raise ValueError(f"{name} has {len(path['rewards'])} rewards, but {len(own)} values")
        # The 0 is reached only in a path that was not given a final step.
        padded = np.concatenate([own, np.zeros((1, heads))])
        values.append(own[:length])
        next_values.append(padded[1 : length + 1])
    return np.concatenate(values).astype(np.float64), np.concatenate(next_values)
