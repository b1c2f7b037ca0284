"""What an action-value critic takes from its rewards and targets: their scale, and its caution."""

import numpy as np

from ...checks import Array
from ...fitting.rewriting import preserve_outputs
from ...networks.network import Network
from ...optimizers.context import State
from ...parallel.group import Group
from ...stats.moments import moments_of
from ...stats.normalization import constants_of
from ..rewards import clipped, initial_records, spread_of, width_between, with_records

_LEAST_SCALE = 1e-30  # A new critic starts here, so that its first targets set the scale.
_MOST_SHRINKAGE = 0.7
_REWARD_SHARE = 0.05
_PESSIMISM_MEMORY = 0.9
# In widths of the believed range. A memory replays a false penalty for the rest of the run, whereas
# a true one is believed as soon as it recurs. A lone prize keeps more, so that it is sought again.
_LONE_PENALTY = 3.0
_LEARNED_SHIFT = (
    0.25  # In stds of the targets. The networks learn a shift of up to this themselves.
)


def initial_state() -> State:
    return {
        "y_mean": np.zeros((1, 1)),
        "y_std": np.full((1, 1), _LEAST_SCALE),
        "pessimism": np.ones(()),
        **initial_records(1),
        "rewards.settled": np.zeros((), bool),  # Whether the values have had their start.
    }


def believed(state: State, rewards: Array) -> Array:
    """Clip the rewards that lie far beyond all that two fits have seen."""
    _, low, high, _ = state["rewards.records"]
    width = width_between(low, high)
    least = np.where(width > 0, low - _LONE_PENALTY * width, -np.inf)
    return np.maximum(clipped(state, rewards), least)


def with_rewards_seen(
    state: State, network: Network, rewards: Array, terminated: Array, discount: float, group: Group
) -> State:
    """Note a fit's new rewards.

    Where no episode has terminated, values start from that of the mean reward once rewards vary.
    So a constant in every reward does not drown the rest, as in the `Critic`.
    """
    spread = spread_of(rewards, group)
    state = with_records(state, spread)
    least, *_, greatest = state["rewards.records"]
    if state["rewards.settled"]:
        return state
    if group.allreduce(int(terminated.any())) or discount == 1:
        return {**state, "rewards.settled": np.array(True)}
    if not width_between(least, greatest).any():
        return state
    usual = moments_of(np.clip(rewards, spread.low, spread.high), group).mean
    params = state["params"].copy()
    for own in params:
        weights, bias = network.split(own)[: network.mean_arrays][-2:]
        weights[:] = bias[:] = 0
    return {
        **state,
        "params": params,
        "y_mean": usual[None] / (1 - discount),
        "y_std": np.full((1, 1), _LEAST_SCALE),
        "rewards.settled": np.array(True),
    }


def with_pessimism(state: State, rewards: Array, group: Group) -> State:
    """Be as pessimistic as the rewards' interquartile range is large beside their std.

    Where a few rewards dwarf the others, the two networks disagree most wherever those may come.
    The smaller value then keeps a policy standing still.
    """
    spread = spread_of(rewards, group)
    (std,) = np.sqrt(moments_of(rewards, group).var)
    wanted = min(1.0, float((spread.upper_quartile - spread.quartile)[0] / std)) if std else 0.0
    pessimism = _PESSIMISM_MEMORY * state["pessimism"] + (1 - _PESSIMISM_MEMORY) * wanted
    return {**state, "pessimism": np.asarray(pessimism)}


def with_targets_scaled(state: State, network: Network, targets: Array, group: Group) -> State:
    """Standardise by these targets, and rewrite the last layers so that the values stay put."""
    mean, var, _ = moments_of(targets, group)
    # Between two sparse rewards the targets vanish, and following them would erase the networks.
    low, high = state["rewards.records"][1:3]
    width = width_between(low, high)
    least = _REWARD_SHARE * np.where(width > 0, width, np.abs(high))
    least = np.maximum(np.maximum(least, _MOST_SHRINKAGE * state["y_std"]), _LEAST_SCALE)
    scaled = {"y_mean": mean[None], "y_std": np.maximum(np.sqrt(var), least)}
    old, new = constants_of(state), constants_of({**state, **scaled})
    params = np.stack([preserve_outputs(network, own, old, new) for own in state["params"]])
    return {**state, **scaled, "params": params}


def with_values_shifted(state: State, network: Network, shared_error: float) -> State:
    """Add most of an error that all values share, which would drown what tells them apart.

    While rewards are constant, values sink only where they are fitted, which leads somewhere new.
    """
    shift = shared_error - np.clip(shared_error, -_LEARNED_SHIFT, _LEARNED_SHIFT)
    if shift == 0 or not state["rewards.settled"]:
        return state
    params = state["params"].copy()
    for own in params:
        network.split(own)[network.mean_arrays - 1][:] += shift
    return {**state, "params": params}
