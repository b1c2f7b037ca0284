"""The compiled functions that Python calls to predict. They release the GIL."""

import math

import numpy as np

from ...checks import Array
from ...jit import device, kernel
from ..aligned import LINE_BYTES
from .convolution import forward_stem
from .gaussian import floored
from .images import Images
from .passes import FIRST_LAYER, forward, header_of, layer_of
from .plan import NO_STD, ROW_STD, TILE, Header
from .vectors import Pointer, at


@device
def _denormalize(
    header: Header,
    packed: Pointer,
    work: Pointer,
    y_constants: Pointer,
    finite: Pointer,
    rows: int,
    means: Pointer,
    log_stds: Pointer,
    with_std: bool,
) -> None:
    """Write a tile's outputs. ``y_constants`` joins y mean, y std and log y std."""
    outputs = header.outputs
    y_mean = y_constants
    y_std = at(y_mean, outputs)
    y_log_std = at(y_std, outputs)
    out = at(work, header.out)
    for row in range(rows):
        for output in range(outputs):
            mean = out[output * TILE + row] * y_std[output] + y_mean[output]
            means[row * outputs + output] = mean if finite[row] else math.nan
        if not with_std:
            continue
        for output in range(outputs):
            if header.std == NO_STD:
                log_std = 0.0
            elif header.std == ROW_STD:
                log_std = floored(out[(outputs + output) * TILE + row])
            else:
                log_std = floored(packed[header.log_std + output])
            log_std += y_log_std[output]
            log_stds[row * outputs + output] = log_std if finite[row] else math.nan


@kernel
def predict_rows(
    plan: Array, packed: Array, constants: Array, xs: Array, means: Array, log_stds: Array
) -> int:
    """Normalise, run and denormalise. Return how many rows were not finite; they get NaN.

    ``constants`` joins the clip, x mean, 1 / x std, y mean, y std and log y std. They come as one
    array because each argument adds to the cost of predicting a single row. ``log_stds`` has no
    rows if they are not wanted.
    """
    header = header_of(at(plan, 0))
    stride = layer_of(at(plan, 0), FIRST_LAYER).in_stride
    limit = constants[0]
    x_mean = at(constants, 1)
    x_factor = at(x_mean, header.inputs)

    padded = np.empty(header.workspace + LINE_BYTES, packed.dtype)
    bytes_to_next_line = -np.int64(padded.ctypes.data) % LINE_BYTES
    work = padded[bytes_to_next_line // padded.itemsize :]
    finite = np.empty(TILE, np.uint8)
    empty_queue = np.zeros(2, np.int64)

    bad_rows = 0
    for start in range(0, len(xs), TILE):
        rows = min(TILE, len(xs) - start)
        for row in range(rows):
            x = at(xs, (start + row) * header.inputs)
            normalized = at(work, row * stride)
            bad_cells = 0
            for i in range(header.inputs):
                if not abs(x[i]) < math.inf:
                    bad_cells += 1
                value = (x[i] - x_mean[i]) * x_factor[i]
                value = limit if value > limit else value
                normalized[i] = -limit if value < -limit else value
            for i in range(header.inputs, stride):
                normalized[i] = 0.0
            finite[row] = bad_cells == 0
            if bad_cells:
                bad_rows += 1

        forward(at(plan, 0), at(packed, 0), at(work, 0), rows, at(empty_queue, 0))
        _denormalize(
            header,
            at(packed, 0),
            at(work, 0),
            at(x_factor, header.inputs),
            at(finite, 0),
            rows,
            at(means, start * header.outputs),
            at(log_stds, start * header.outputs),
            len(log_stds) > 0,
        )
    return bad_rows


@kernel
def predict_images(
    plan: Array,
    packed: Array,
    work: Array,
    y_constants: Array,
    images: Images,
    finite: Array,
    means: Array,
    log_stds: Array,
) -> None:
    """Do as `predict_rows` for images, of which the caller has marked those that are finite."""
    header = header_of(at(plan, 0))
    indices = np.empty(TILE, np.int64)
    empty_queue = np.zeros(2, np.int64)
    for start in range(0, len(means), TILE):
        rows = min(TILE, len(means) - start)
        for row in range(rows):
            indices[row] = start + row
        queue = at(empty_queue, 0)
        forward_stem(images, at(indices, 0), rows, at(packed, 0), at(work, 0), np.False_, queue)
        forward(at(plan, 0), at(packed, 0), at(work, 0), rows, queue)
        _denormalize(
            header,
            at(packed, 0),
            at(work, 0),
            at(y_constants, 0),
            at(finite, start),
            rows,
            at(means, start * header.outputs),
            at(log_stds, start * header.outputs),
            len(log_stds) > 0,
        )
