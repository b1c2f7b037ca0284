"""The constants that a critic's inputs and targets are scaled by, and its guards against outliers.

When a constant changes, the first or the last layer is rewritten so that the values stay put.
Targets are bootstrapped from the values, so a jump in them would be learned as a fact.
"""

import numpy as np

from ...checks import Array
from ...fitting.learner import State
from ...fitting.rewriting import first_layer_columns, input_moments, preserve_outputs
from ...networks.network import Network
from ...parallel.group import Group, gather
from ...stats.moments import Moments, merged, moments_within
from ...stats.normalization import Normalization, input_scale

_LEAST_SCALE = 1e-30  # A new critic starts here, so that its first targets set the scale.
_MEAN_SHARE = 0.2
_MOST_SHRINKAGE = 0.7
_REWARD_SHARE = 0.05
_INPUT_OUTLIER = 100.0  # In standard deviations.
_MOST_INPUT_WEIGHT = 1.0  # A root mean square above this would saturate the tanh units.
_REWARD_WINDOW = 16  # In fits.
_REWARD_OUTLIER = 100.0
_RUNAWAY = 100.0
_LONGEST_HORIZON = 1e4  # It stands in for 1 / (1 - γ) at a discount of 1.


def initial_state(inputs: int, heads: int) -> State:
    return {
        "x_mean": np.zeros((1, inputs)),
        "x_std": np.ones((1, inputs)),
        "x_var": np.zeros((1, inputs)),
        "x_count": np.zeros(()),
        "y_std": np.full((1, heads), _LEAST_SCALE),
        # Each fit's largest reward counts here: in the two greatest ever, and among the latest.
        "record_rewards": np.zeros((2, heads)),
        "recent_rewards": np.zeros((_REWARD_WINDOW, heads)),
    }


def constants_of(state: State) -> Normalization:
    """Targets are scaled and not centred: values that start at 0 lead a policy to explore."""
    y_std = state["y_std"]
    return Normalization(state["x_mean"], state["x_std"], np.zeros_like(y_std), y_std)


def with_inputs_seen(
    state: State, network: Network, observations: Array, epsilon: float, group: Group
) -> State:
    """Add the group's observations to the running statistics."""
    seen = Moments(state["x_mean"], state["x_var"], float(state["x_count"]))
    # The statistics never forget, so one absurd row must not be able to swamp them.
    reach = _INPUT_OUTLIER * np.where(seen.var > 0, state["x_std"], np.inf)
    observed = moments_within(observations, seen.mean - reach, seen.mean + reach, group)
    mean, var, count = merged(seen, input_moments(network, observed))
    std = input_scale(mean, var, epsilon)
    updated = {**state, "x_mean": mean, "x_std": std, "x_var": var, "x_count": np.array(count)}
    if seen.weight == 0:  # The first weights were drawn for standardised inputs, so they stay.
        return updated

    # Following an input that had hardly varied until now would multiply its weights beyond use.
    weights = network.split(state["params"].astype(np.float64))[0]
    most_growth = np.ones(network.inputs)
    sizes = np.sqrt(np.square(weights).mean(axis=1))
    most_growth[first_layer_columns(network)] = np.maximum(_MOST_INPUT_WEIGHT / sizes, 1)
    old = constants_of(state)._replace(x_std=np.maximum(state["x_std"], std / most_growth))
    params = preserve_outputs(network, state["params"], old, constants_of(updated))
    return {**updated, "params": params}


def with_targets_scaled(state: State, network: Network, targets: Moments, before: State) -> State:
    """Follow the targets' scale, which may shrink only so far below that ``before`` the fit."""
    wanted = np.sqrt(np.square(_MEAN_SHARE * targets.mean) + targets.var)
    least = np.maximum(_MOST_SHRINKAGE * before["y_std"], _LEAST_SCALE)
    # Between two sparse rewards the targets vanish, and following them would erase the network.
    least = np.maximum(least, _REWARD_SHARE * state["recent_rewards"].max(axis=0))
    updated = {**state, "y_std": np.maximum(wanted, least)}
    params = preserve_outputs(network, state["params"], constants_of(state), constants_of(updated))
    return {**updated, "params": params}


def clipped_rewards(state: State, rewards: Array) -> Array:
    """One absurd reward would spoil the values for many fits. A size that recurs is believed."""
    second_greatest = state["record_rewards"][0]
    limit = np.where(second_greatest > 0, _REWARD_OUTLIER * second_greatest, np.inf)
    return np.clip(rewards, -limit, limit)


def with_rewards_seen(
    state: State, network: Network, rewards: Array, discounts: Array, group: Group
) -> State:
    """Note the size of the group's new rewards, and restart any head that is far beyond them.

    No true value exceeds max |reward| / (1 - γ). Bootstrapping alone would take hundreds of fits
    to bring the values back from 1e20.
    """
    largest = gather(group, np.abs(rewards).max(axis=0, initial=0)).max(axis=0)
    records = np.sort(np.vstack([state["record_rewards"], largest]), axis=0)[1:]
    state = {**state, "record_rewards": records}
    advanced = np.vstack([state["recent_rewards"][1:], clipped_rewards(state, largest)])
    # Rewards that are all 0 say nothing about the scale.
    recent = np.where(largest > 0, advanced, state["recent_rewards"])

    horizons = 1 / np.maximum(1 - discounts, 1 / _LONGEST_HORIZON)
    runaway = state["y_std"][0] > _RUNAWAY * recent.max(axis=0) * horizons
    params = state["params"].copy()
    weights, bias = last_layer(network, params)
    weights[:, runaway] = 0
    bias[runaway] = 0
    y_std = np.where(runaway, _LEAST_SCALE, state["y_std"])
    return {**state, "params": params, "y_std": y_std, "recent_rewards": recent}


def last_layer(network: Network, params: Array) -> list[Array]:
    """Views of the weights and the bias that give the values."""
    return network.split(params)[: len(network.mean.shapes)][-2:]
