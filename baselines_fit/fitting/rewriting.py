"""Changes to a network's parameters that are no optimiser's step."""

import numpy as np

from ..checks import Array
from ..networks.network import Network
from ..stats.normalization import Normalization


def preserve_outputs(
    network: Network, params: Array, old: Normalization, new: Normalization
) -> Array:
    """Parameters that predict under the new constants what these did under the old (PopArt)."""
    flat, outputs = params.astype(np.float64), network.outputs
    arrays, own = network.split(flat), len(network.mean.shapes)
    for first in (0,) if network.std is None else (0, own):
        weights, bias = arrays[first : first + 2]
        bias += ((new.x_mean - old.x_mean) / old.x_std)[0] @ weights
        weights *= (new.x_std / old.x_std).T
    weights, bias = arrays[own - 2 : own]
    ratio = (old.y_std / new.y_std)[0]
    weights[:, :outputs] *= ratio
    bias[:outputs] = bias[:outputs] * ratio + ((old.y_mean - new.y_mean) / new.y_std)[0]
    if network.learn_std and network.std_kind != "none":
        flat[-outputs:] += np.log(ratio)
    return flat.astype(params.dtype)


def reset_std(network: Network, params: Array, chosen: Array, log_std: Array) -> Array:
    """Give the chosen outputs this log std, whatever the input."""
    flat = params.copy()
    flat[-network.outputs :][chosen] = log_std[chosen]
    if network.std_per_row:
        network.split(flat)[-2][:, -network.outputs :][:, chosen] = 0
    return flat
