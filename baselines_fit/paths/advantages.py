"""Generalised advantage estimation (Schulman et al., 2016)."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .. import checks
from ..checks import Array
from ..errors import NonFiniteWarning, warn
from .nested import map_nested
from .path import Path, entry, is_terminated, listed, require_one_episode, rewards_of, steps_of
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

    deltas = np.where(terminated, 0, next_values).astype(np.float64)
    with np.errstate(all="ignore"):
        deltas *= discount
        deltas += rewards
        deltas -= values
    return discounted(deltas, discount * gae_lambda, ends=terminated | truncated)


def usual_settings(discount: float | None, gae_lambda: float | None) -> tuple[float, float]:
    """Return the checked discount and λ, for a baseline that has none of its own."""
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
    if not callable(getattr(baseline, "predict", None)):
        raise TypeError(f"baseline must have a predict method, got {baseline!r}")
    settings = getattr(baseline, "advantage_settings", usual_settings)
    discount, gae_lambda = settings(discount, gae_lambda)
    if hasattr(baseline, "before_fitting"):
        baseline = baseline.before_fitting(paths)
    write_advantages(paths, baseline, discount, gae_lambda, lambda_returns)


def write_advantages(
    paths: list[Path], baseline: Any, discount: Any, gae_lambda: float, lambda_returns: bool = False
) -> None:
    """Do as `add_advantages`, with checked settings and the baseline's values as they are now."""
    if not paths:
        return
    heads = np.size(discount)
    discounts = np.reshape(discount, heads)
    steps = _joined_steps(paths, baseline, heads)
    with np.errstate(all="ignore"):
        steps = _corrected(steps, baseline, discounts)
        deltas = steps.deltas(discounts)
        advantages = discounted_by_head(deltas, discounts * gae_lambda, steps.ends)
        if lambda_returns:
            returns = steps.values + advantages
        else:
            final_values = np.where(steps.ends[:, None], steps.next_values, 0)
            bootstrapped = steps.rewards + discounts * final_values
            returns = discounted_by_head(bootstrapped, discounts, steps.ends)
    valid: Array = np.asarray(np.isfinite(advantages).all(axis=1))
    advantages[~valid] = 0

    results = {"values": steps.values, "advantages": advantages, "returns": returns}
    if heads == 1:
        results = {key: array[:, 0] for key, array in results.items()}
    results["valid"] = valid
    for path, rows in zip(paths, steps.path_rows, strict=True):
        path.update({key: array[rows] for key, array in results.items()})
    if not valid.all():
        _warn_of_invalid(steps, valid)


class _Steps(NamedTuple):
    """The steps of all paths, end to end. Rewards and values have a column for each head."""

    rewards: Array
    values: Array
    next_values: Array
    ends: Array  # It marks the last step of each path.
    path_rows: list[slice]
    any_terminated: bool

    def deltas(self, discounts: Array) -> Array:
        return discounts * self.next_values + self.rewards - self.values


def _corrected(steps: _Steps, baseline: Any, discounts: Array) -> _Steps:
    """Let a baseline that can do so clip absurd rewards, and shift values that all lie too low."""
    if hasattr(baseline, "believed_rewards"):
        steps = steps._replace(rewards=baseline.believed_rewards(steps.rewards))
    if hasattr(baseline, "level_error") and not steps.any_terminated:
        shift = baseline.level_error(steps.rewards, steps.deltas(discounts), discounts.item())
        steps = steps._replace(values=steps.values + shift, next_values=steps.next_values + shift)
    return steps


def _joined_steps(paths: list[Path], baseline: Any, heads: int) -> _Steps:
    names = [f"paths[{number}]" for number in range(len(paths))]
    rewards = [rewards_of(path, name, heads) for path, name in zip(paths, names, strict=True)]
    lengths = [len(own) for own in rewards]
    extended = list(map(_with_final_step, paths, names, lengths))
    values, next_values = _values(baseline, extended, names, lengths, heads)
    stops = np.cumsum(lengths)
    ends = np.zeros(len(values), bool)
    ends[stops[stops > 0] - 1] = True
    path_rows = [slice(stop - length, stop) for stop, length in zip(stops, lengths, strict=True)]
    joined = np.concatenate(rewards).astype(np.float64)
    return _Steps(
        joined, values, next_values, ends, path_rows, any(map(is_terminated, paths, names))
    )


def _warn_of_invalid(steps: _Steps, valid: Array) -> None:
    number = next(number for number, rows in enumerate(steps.path_rows) if not valid[rows].all())
    rows = steps.path_rows[number]
    # A non-finite number spreads backwards in time, so it arose at the last step that it reached.
    step = int(np.flatnonzero(~valid[rows])[-1])
    cause = "value or the next" if np.isfinite(steps.rewards[rows][step]).all() else "reward"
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
    baseline: Any, paths: list[Path], names: list[str], lengths: list[int], heads: int
) -> tuple[Array, Array]:
    """Return each step's value, and the next step's, which is 0 after a termination."""
    if hasattr(baseline, "predict_paths"):
        predictions = baseline.predict_paths(paths, names)
    else:
        predictions = [baseline.predict(path) for path in paths]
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
