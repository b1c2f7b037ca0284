"""Changes to a network's parameters that are no optimiser's step."""

import numpy as np

from ..checks import Array
from ..networks.network import Network
from ..stats.normalization import Normalization


def preserve_outputs(
    network: Network, params: Array, old: Normalization, new: Normalization
) -> Array:
    """Return parameters that predict under the new constants what these did under the old.

    This is PopArt (van Hasselt et al., 2016), for the inputs as well as the targets.
    """
    are_inputs_kept = new.x_mean is old.x_mean and new.x_std is old.x_std
    # A lone layer that takes up both changes could overflow between them.
    flat = params.astype(params.dtype if are_inputs_kept else np.float64)
    arrays = network.split(flat)  # These are views, so changing them changes `flat`.
    mean_arrays = network.mean_arrays
    outputs = network.outputs

    # The first layer of each tower takes up the change in the inputs' constants. It must be dense.
    first_layers = [0, mean_arrays] if network.std else [0]
    for first in [] if are_inputs_kept else first_layers:
        weights, bias = arrays[first : first + 2]
        # This avoids BLAS, whose bits change with its number of threads.
        bias += np.einsum("i,ij", ((new.x_mean - old.x_mean) / old.x_std)[0], weights)
        weights *= (new.x_std / old.x_std).T

    # The mean's last layer and the log std take up the change in the targets' constants.
    weights, bias = arrays[mean_arrays - 2 : mean_arrays]
    ratio = (old.y_std / new.y_std)[0]
    shift = ((old.y_mean - new.y_mean) / new.y_std)[0]
    weights[:, :outputs] *= ratio
    bias[:outputs] = bias[:outputs] * ratio + shift
    if network.learn_std and network.std_kind != "none":
        flat[-outputs:] += np.log(ratio)
    return flat.astype(params.dtype, copy=False)


def reset_std(network: Network, params: Array, chosen: Array, log_std: Array) -> Array:
    """Return parameters that give the chosen outputs this log std, whatever the input."""
    flat = params.copy()
    log_std_biases = flat[-network.outputs :]
    log_std_biases[chosen] = log_std[chosen]
    if network.std_per_row:
        last_weights = network.split(flat)[-2]
        log_std_weights = last_weights[:, -network.outputs :]
        log_std_weights[:, chosen] = 0
    return flat
