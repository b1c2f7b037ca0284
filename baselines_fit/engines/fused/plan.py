"""The records that tell the kernels where things lie.

Shapes are data, so one compilation serves every network. A *plan* is a vector of integers: a
`Header`, each `Layer`, each `Transpose`, and then the edges of the categorical choices. A network
with convolutions has a second plan for them: a `Stem`, each `Convolution`, and then their tables.
"""

from typing import NamedTuple

from ...networks.layers import NONLINEARITIES

TILE = 64  # The kernels take this many rows at a time.

# A hidden layer's activation is its place in NONLINEARITIES.
IDENTITY, RECTIFIER, TANH, SIGMOID = range(len(NONLINEARITIES))
OUTPUT_LAYER = -1
# A layer has this as its source's activation if it reads the network's inputs.
INPUTS = -1

# An epilogue is what a matrix product does with its result. The last three multiply it by the
# nonlinearity's derivative, at the activation that the destination holds.
STORE, ADD, RELU, RELU_GRADIENT, TANH_GRADIENT, SIGMOID_GRADIENT = range(6)
# The backward pass through each of NONLINEARITIES ends in this epilogue.
BACKWARD_EPILOGUES = (STORE, RELU_GRADIENT, TANH_GRADIENT, SIGMOID_GRADIENT)

# A network has no std, one std for all rows, or a std that it computes for each row.
NO_STD, VECTOR_STD, ROW_STD = range(3)


class Header(NamedTuple):
    inputs: int
    outputs: int
    std: int
    layers: int
    # The last transposes are of the first layers, and only the inputs' gradient needs them.
    inner_transposes: int
    transposes: int
    # These are the lengths of the packed parameters, of their trainable part, of a workspace, and
    # of the part of that which a forward pass alone uses.
    size: int
    trainable: int
    workspace: int
    forward_workspace: int
    # These are offsets into the packed vector.
    log_std: int
    zeros: int
    ones: int
    out: int  # This is the outputs' offset in the workspace.
    product: int  # This is the address in this process of the compiled matrix product.


class Layer(NamedTuple):
    """One of the layers of `layers.py`. An output layer's weights are stored transposed."""

    kind: int
    inputs: int
    outputs: int
    in_stride: int
    out_stride: int
    activation: int
    source_activation: int
    # These are offsets into the packed vector.
    weights: int
    bias: int
    transposed: int
    # These are offsets into the workspace, which begins with the inputs of an MLP.
    source: int
    target: int


class Transpose(NamedTuple):
    """A matrix of weights that the backward pass reads transposed, and where that copy lies."""

    target: int
    target_stride: int
    source: int
    source_stride: int
    rows: int
    columns: int


class Stem(NamedTuple):
    """What a network's convolutions share.

    A tile's images go through them in *bundles* that fit in the cache. Each bundle has a *slot* in
    the workspace, which holds every convolution's input for those images, with its padding.
    """

    convolutions: int
    bundle: int
    slots: int
    slot_size: int
    # The normalised images begin a slot. They are written in runs, between which is the padding.
    image_size: int
    runs: int
    run_length: int
    # This is the offset in the workspace of a buffer in which gradients are added up.
    scratch: int
    # These are offsets among the tables: of the runs' starts, of zeros, and of 0, 1, 2 and so on.
    run_starts: int
    zeros: int
    counting: int
    product: int  # This is the address of the product that reads through tables.


class Convolution(NamedTuple):
    """One convolution, as a product of (images × positions, taps) and (taps, filters).

    A *tap* is a place in a filter. The left matrix is never built: its element (position, tap) is
    ``source[patch_starts[position] + tap_offsets[tap]]``. The channels of an activation are its
    last axis, and are padded to whole cache lines.
    """

    positions: int
    out_width: int
    taps: int
    filters: int
    padded_filters: int
    filter_height: int
    activation: int
    source_activation: int
    # These are offsets into the packed vector.
    weights: int
    bias: int
    transposed: int
    # These are offsets into a slot. A tower's last convolution is the exception, and writes to a
    # dense layer's source in the workspace. A size is the distance between two images.
    source: int
    source_size: int
    source_pitch: int
    target: int
    target_size: int
    is_last: int
    # These are offsets among the tables, each of which holds offsets itself.
    patch_starts: int
    tap_offsets: int
    output_starts: int
    weight_rows: int
    transposed_rows: int
