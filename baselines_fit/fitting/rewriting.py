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
    flat = params.astype(np.float64)
    arrays = network.split(flat)  # These are views, so changing them changes `flat`.

    # The first layer of each tower takes up the change in the inputs' constants.
    # A filter's weight meets many pixels of one channel. They must share their constants, and the
    # filter must meet no padding.
    for first, columns in network.first_layers:
        weights, bias = arrays[first : first + 2]
        # This avoids BLAS, whose bits change with its number of threads.
        bias += np.einsum("i,ij", ((new.x_mean - old.x_mean) / old.x_std)[0, columns], weights)
        weights *= (new.x_std / old.x_std)[0, columns, None]

    preserve_means(network, flat, old, new)
    if network.learn_std and network.std_kind != "none":
        flat[-network.outputs :] += np.log(old.y_std / new.y_std)[0]
    return flat.astype(params.dtype)


def preserve_means(network: Network, params: Array, old: Normalization, new: Normalization) -> None:
    """Change the mean's last layer in place, to take up the change in the targets' constants."""
    outputs = network.outputs
    weights, bias = network.split(params)[: network.mean_arrays][-2:]
    ratio = (old.y_std / new.y_std)[0]
    shift = ((old.y_mean - new.y_mean) / new.y_std)[0]
    weights[:, :outputs] *= ratio
    bias[:outputs] = bias[:outputs] * ratio + shift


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
