"""The mean and the std that both critics standardise their targets with (PopArt).

When they change, the last layer is rewritten so that the values stay put. Targets are bootstrapped
from the values, so a jump in them would be learned as a fact.
"""

import numpy as np

from ..batch import Batch
from ..checks import Array
from ..fitting.rewriting import preserve_outputs
from ..networks.network import Network
from ..optimizers.context import State
from ..parallel.group import Group
from ..stats.moments import moments_of
from ..stats.normalization import constants_of
from .rewards import accepted_range, clipped

# Between two sparse rewards the targets vanish, and a std that followed them would erase the
# network. So it shrinks only so fast, and not below this share of such a reward.
MOST_SHRINKAGE = 0.7
REWARD_SHARE = 0.05
_LEAST_STD = 1e-30  # A new critic starts here, so that its first targets set the scale.
_ROUNDING = 4 * float(np.finfo(np.float32).eps)


def initial_scale(heads: int) -> State:
    return {
        "y_mean": np.zeros((1, heads)),
        "y_std": np.full((1, heads), _LEAST_STD),
        "y_started": np.zeros(heads, bool),  # Whether rewards have varied, or a step terminated.
    }


def differ(low: Array, high: Array) -> Array:
    """Whether more than rounding parts two rewards."""
    return high - low > _ROUNDING * np.abs(high)


def with_values_started(
    state: State, network: Network, new: Batch, discounts: Array | float, group: Group
) -> State:
    """Start each head from the value of the mean reward, when its rewards first vary.

    Where no episode terminates, a constant in every reward adds a constant to every value, which
    would drown the rest for hundreds of fits. Until then the values stay near 0, which draws a
    policy to unvisited states if each step costs the same, as in MountainCar.
    """
    if state["y_started"].all():
        return state
    if group.allreduce(int(new["terminated"].any())):
        return {**state, "y_started": np.ones_like(state["y_started"])}
    varies = differ(*accepted_range(state))
    afresh = varies & ~state["y_started"] & (np.asarray(discounts) < 1)
    start = moments_of(clipped(state, new["rewards"]), group).mean / (1 - discounts)
    params = state["params"].copy()
    for own in np.atleast_2d(params):
        weights, bias = network.split(own)[: network.mean_arrays][-2:]
        weights[:, afresh] = bias[afresh] = 0
    return {
        **state,
        "params": params,
        "y_mean": np.where(afresh, start, state["y_mean"]),
        "y_std": np.where(afresh, _LEAST_STD, state["y_std"]),
        "y_started": state["y_started"] | varies,
    }


def rescaled(state: State, network: Network, mean: Array, std: Array) -> State:
    """Return the state with these constants, and the same values in each of its networks."""
    scaled = {**state, "y_mean": mean, "y_std": np.maximum(std, _LEAST_STD)}
    old, new = constants_of(state), constants_of(scaled)
    params = [preserve_outputs(network, own, old, new) for own in np.atleast_2d(state["params"])]
    return {**scaled, "params": np.reshape(params, state["params"].shape)}
