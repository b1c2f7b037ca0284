"""The form in which a network's inputs go to an engine.

Rows are normalised beforehand. Images are not, since as floats they would take four times the
memory. They go as they are with an `InputScaling`, which the engine applies to a few at a time.
"""

import numpy as np

from ..checks import Array, frozen
from ..networks.network import Network
from ..stats.moments import kernel_ready
from ..stats.normalization import identity, normalize_into
from .aligned import aligned_matrix
from .base import Engine, InputScaling, Predictor

# The engines read images of these dtypes where they lie.
_IMAGE_DTYPES = tuple(map(np.dtype, ("bool", "uint8", "float32", "float64")))


def readable_in_place(images: Array) -> bool:
    return images.dtype in _IMAGE_DTYPES and images.flags.c_contiguous


def readable_images(images: Array) -> Array:
    """Return the images read-only, in C order, and as uint8, float32 or float64."""
    if images.dtype not in _IMAGE_DTYPES:
        return kernel_ready(images)
    images = np.ascontiguousarray(images)
    return frozen(images.view(np.uint8) if images.dtype == bool else images)


def normalized(xs: Array, scaling: InputScaling | None, dtype: str | np.dtype) -> Array:
    """Return the rows as the network takes them. Without a scaling, they are so already."""
    if scaling is None:
        return xs
    x = aligned_matrix(len(xs), xs.shape[1], dtype)
    normalize_into(x, xs, *scaling)
    return x


def block_inputs(
    network: Network, xs: Array, scaling: InputScaling
) -> tuple[Array, InputScaling | None]:
    """Return the ``x`` and the ``scaling`` of a float32 block that holds these raw rows."""
    if network.convolutional:
        return readable_images(xs), scaling
    return normalized(xs, scaling, "float32"), None


def block_predictor(
    engine: Engine, network: Network, params: Array, scaling: InputScaling | None, threads: int
) -> Predictor:
    """Return a predictor that takes a block's ``x``, and leaves the network's outputs unscaled."""
    constants = identity(network.inputs, network.outputs)
    if scaling is None:
        return engine.predictor(params, constants, None, threads)
    constants = constants._replace(x_mean=scaling.mean, x_std=scaling.std)
    return engine.predictor(params, constants, scaling.clip, threads)
