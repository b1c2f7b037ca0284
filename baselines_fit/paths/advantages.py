"""Generalised advantage estimation (Schulman et al., 2016)."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array
from ..errors import NonFiniteWarning, warn
from .nested import map_nested
from .path import Path, entry, is_terminated, listed, rewards_of, steps_of
from .returns import discounted, discounted_by_head


def gae(
    rewards: Any,
    values: Any,
    next_values: Any,
    terminated: Any,
    truncated: Any,
    discount: float,
    gae_lambda: float,
) -> Array:
    """Advantages, for arrays that are all (T,) or all (T, envs).

    δ[t] = rewards[t] + γ next_values[t] - values[t], without the middle term where terminated.
    A[t] = δ[t] + γλ A[t + 1], without the last term where terminated or truncated.
    At a truncated step, ``next_values`` is the value of the episode's final observation.
    """
    discount, gae_lambda = (
        checks.fraction("discount", discount),
        checks.fraction("gae_lambda", gae_lambda),
    )
    rewards = checks.numeric("rewards", rewards)
    if rewards.ndim not in (1, 2):
        raise ValueError(f"rewards must have shape (T,) or (T, envs), got {rewards.shape}")

    def like_rewards(name: str, array: Any) -> Array:
        if (array := checks.numeric(name, array)).shape != rewards.shape:
            raise ValueError(
                f"{name} must have the rewards' shape {rewards.shape}, got {array.shape}"
            )
        return array

    over = like_rewards("terminated", terminated) != 0
    ends = over | (like_rewards("truncated", truncated) != 0)
    deltas = np.where(over, 0, like_rewards("next_values", next_values)).astype(np.float64)
    with np.errstate(all="ignore"):
        deltas *= discount
        deltas += rewards
        deltas -= like_rewards("values", values)
    return discounted(deltas, discount * gae_lambda, ends)


def usual_settings(discount: float | None, gae_lambda: float | None) -> tuple[float, float]:
    """The checked discount and λ, for a baseline that has none of its own."""
    return (
        0.99 if discount is None else checks.fraction("discount", discount),
        0.97 if gae_lambda is None else checks.fraction("gae_lambda", gae_lambda),
    )


def add_advantages(
    paths: Any,
    baseline: Any,
    discount: Any = None,
    gae_lambda: float | None = None,
    *,
    lambda_returns: bool = False,
) -> None:
    """Write ``values``, ``advantages``, ``returns`` and ``valid`` to each path.

    By default the discount and λ are a `Critic`'s own, and 0.99 and 0.97 for any other baseline.
    A path that did not terminate ends in the value of its final observation. Advantages that a
    non-finite number reaches are 0 and not valid; such returns stay NaN, so a fit leaves them out.
    """
    paths = listed(paths)
    if not callable(getattr(baseline, "predict", None)):
        raise TypeError(f"baseline must have a predict method, got {baseline!r}")
    settings = getattr(baseline, "advantage_settings", usual_settings)
    discount, gae_lambda = settings(discount, gae_lambda)
    if not paths:
        return

    heads = np.size(discount)
    names = [f"paths[{number}]" for number in range(len(paths))]
    rewards = [rewards_of(path, name, heads) for path, name in zip(paths, names, strict=True)]
    lengths = [len(own) for own in rewards]
    extended = list(map(_with_final_step, paths, names, lengths))
    values, following = _values(baseline, extended, names, lengths, heads)
    stops = np.cumsum(lengths)
    ends = np.zeros(len(values), bool)
    ends[stops[stops > 0] - 1] = True

    joined = np.concatenate(rewards).astype(np.float64)
    discounts = np.reshape(discount, heads)
    with np.errstate(all="ignore"):
        deltas = discounts * following + joined - values
        advantages = discounted_by_head(deltas, discounts * gae_lambda, ends)
        if lambda_returns:
            returns = values + advantages
        else:
            bootstrapped = joined + discounts * np.where(ends[:, None], following, 0)
            returns = discounted_by_head(bootstrapped, discounts, ends)
    valid: Array = np.asarray(np.isfinite(advantages).all(axis=1))
    advantages[~valid] = 0
    if heads == 1:
        values, advantages, returns = values[:, 0], advantages[:, 0], returns[:, 0]
    written = {"values": values, "advantages": advantages, "returns": returns, "valid": valid}
    for path, stop, length in zip(paths, stops, lengths, strict=True):
        path.update({key: array[stop - length : stop] for key, array in written.items()})
    if not valid.all():
        number = int(np.searchsorted(stops, valid.argmin(), side="right"))
        step = int(np.flatnonzero(~paths[number]["valid"])[-1])
        cause = "value or the next" if np.isfinite(rewards[number][step]).all() else "reward"
        warn(
            f"{np.count_nonzero(~valid)} advantages are set to 0 and marked not valid: in path "
            f"{number}, step {step}'s {cause} is not finite",
            NonFiniteWarning,
        )


def _with_final_step(path: Path, name: str, length: int) -> Path:
    """The path, one step longer if it needs the value of its final observation."""
    if is_terminated(path, name) or length == 0:
        return path
    final, observations = entry(path, "final_observation", name), entry(path, "observations", name)
    if isinstance(observations, list) and isinstance(final, Mapping | tuple):
        observations = [*observations, final]
    else:
        observations = map_nested(
            lambda steps, last: _appended(steps, last, name), observations, final
        )
    steps = steps_of(path, name, length)
    longer = {"steps": np.append(steps, steps[-1] + 1), "rewards": np.zeros(length + 1)}
    return {"observations": observations, "cut": True, **longer}


def _appended(steps: Any, last: Any, name: str) -> Array:
    steps, last = (checks.numeric(f"the observations of {name}", array) for array in (steps, last))
    if last.size != steps[0].size:
        raise ValueError(
            f"{name}['final_observation'] must have shape {steps.shape[1:]}, got {last.shape}"
        )
    return np.concatenate([steps, last.reshape(1, *steps.shape[1:])])


def _values(
    baseline: Any, paths: list[Path], names: list[str], lengths: list[int], heads: int
) -> tuple[Array, Array]:
    """Each step's value and the next one's, which is 0 after a termination; a column per head."""
    at_once = getattr(baseline, "predict_paths", None)
    predictions = at_once(paths, names) if at_once else [baseline.predict(path) for path in paths]
    values, following = [], []
    for path, name, length, own in zip(paths, names, lengths, predictions, strict=True):
        own = checks.numeric("the baseline's prediction", own).reshape(-1, heads)
        if len(own) != len(path["rewards"]):
            raise ValueError(f"{name} has {len(path['rewards'])} rewards, but {len(own)} values")
        values.append(own[:length])
        following.append(np.concatenate([own, np.zeros((1, heads))])[1 : length + 1])
    return np.concatenate(values).astype(np.float64), np.concatenate(following)
