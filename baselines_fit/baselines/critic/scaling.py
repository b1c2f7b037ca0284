"""The constants that a critic's targets are scaled by, and the restarts of its heads.

When a constant changes, the last layer is rewritten so that the values stay put. Targets are
bootstrapped from the values, so a jump in them would be learned as a fact.
"""

import numpy as np

from ...checks import Array
from ...fitting.rewriting import preserve_outputs
from ...networks.network import Network
from ...optimizers.context import State
from ...stats.moments import Moments
from ...stats.normalization import constants_of
from ..rewards import Spread, clipped, initial_records, width_between, with_records

_LEAST_SCALE = 1e-30  # A new critic starts here, so that its first targets set the scale.
_MEAN_SHARE = 0.2
_MOST_SHRINKAGE = 0.7
_REWARD_SHARE = 0.05
_REWARD_WINDOW = 16  # In fits.
_RUNAWAY = 100.0
_LONGEST_HORIZON = 1e4  # It stands in for 1 / (1 - γ) at a discount of 1.


def initial_state(heads: int) -> State:
    return {
        "y_mean": np.zeros((1, heads)),
        "y_std": np.full((1, heads), _LEAST_SCALE),
        **initial_records(heads),
        "rewards.recent": np.zeros((_REWARD_WINDOW, 2, heads)),  # The latest fits' extremes.
        "rewards.rare": np.zeros(heads),  # The size of a rare reward that has recurred.
        "rewards.centred": np.zeros(heads, bool),
        "rewards.terminate": np.zeros((), bool),
    }


def with_targets_scaled(state: State, network: Network, targets: Moments, before: State) -> State:
    """Follow the targets' scale, which may shrink only so far below that ``before`` the fit."""
    # Values that are on their way somewhere need larger steps than their spread would give.
    distance = targets.mean - state["y_mean"]
    wanted = np.sqrt(np.square(_MEAN_SHARE * distance) + targets.var)
    least = np.maximum(_MOST_SHRINKAGE * before["y_std"], _LEAST_SCALE)
    # Between two sparse rewards the targets vanish, and following them would erase the network.
    lows, highs = clipped(state, state["rewards.recent"]).swapaxes(0, 1)
    recent = (highs - lows).max(axis=0)
    believed = width_between(*state["rewards.records"][1:3])
    recent = np.where(believed > 0, np.minimum(recent, believed), recent)
    least = np.maximum(least, _REWARD_SHARE * np.maximum(recent, state["rewards.rare"]))
    updated = {**state, "y_std": np.maximum(wanted, least)}
    params = preserve_outputs(network, state["params"], constants_of(state), constants_of(updated))
    return {**updated, "params": params}


def has_seen_signal(state: State) -> bool:
    """Whether any step has differed from the others, by its reward or by a termination."""
    least, *_, greatest = state["rewards.records"]
    return bool(state["rewards.terminate"] or width_between(least, greatest).any())


def with_rewards_seen(
    state: State, network: Network, spread: Spread, terminates: bool, discounts: Array
) -> State:
    """Note a fit's new rewards, and start any head afresh whose values are of no use.

    Where no episode terminates, a constant in every reward adds a constant to every value, which
    must not drown the rest. So once its rewards vary, a head starts from the value of the median
    reward. Until then its values stay near 0, which draws a policy to unvisited states if each step
    costs the same.

    No true value exceeds max |reward| / (1 - γ). A head that is far beyond that starts afresh too,
    since bootstrapping alone would take hundreds of fits to bring it back from 1e20.
    """
    state = _with_extremes(with_records(state, spread), spread)
    terminates = bool(terminates or state["rewards.terminate"])
    least, *_, greatest = state["rewards.records"]
    may_centre = (width_between(least, greatest) > 0) & (discounts < 1) & (not terminates)
    first_centring = may_centre & ~state["rewards.centred"]

    horizons = 1 / np.maximum(1 - discounts, 1 / _LONGEST_HORIZON)
    recent = np.abs(clipped(state, state["rewards.recent"])).max(axis=(0, 1))
    bound = np.maximum(recent, state["rewards.rare"]) * horizons
    size = np.maximum(state["y_std"], np.abs(state["y_mean"]))[0]
    afresh = first_centring | (size > _RUNAWAY * bound)

    params = state["params"].copy()
    weights, bias = network.split(params)[: network.mean_arrays][-2:]
    weights[:, afresh] = 0
    bias[afresh] = 0
    start = np.where(may_centre, clipped(state, spread.median) * horizons, 0)
    return {
        **state,
        "params": params,
        "y_mean": np.where(afresh, start, state["y_mean"]),
        "y_std": np.where(afresh, _LEAST_SCALE, state["y_std"]),
        "rewards.centred": state["rewards.centred"] | first_centring,
        "rewards.terminate": np.array(terminates),
    }


def _with_extremes(state: State, spread: Spread) -> State:
    extremes = np.array([[spread.least, spread.greatest]])
    advanced = np.concatenate([state["rewards.recent"][1:], extremes])
    # Rewards that are all 0 say nothing about the scale.
    recent = np.where(extremes.any(axis=1), advanced, state["rewards.recent"])

    # A rare reward may stay away for longer than any window, so its size is kept for good.
    width = spread.greatest - spread.least
    has_recurred = width <= 2 * width_between(*state["rewards.records"][1:3])
    is_rare = spread.stands_out(width) & has_recurred
    rare = np.maximum(state["rewards.rare"], np.where(is_rare, width, 0))
    return {**state, "rewards.recent": recent, "rewards.rare": rare}
