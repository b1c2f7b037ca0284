"""The fast path from raw rows to predictions, which normalises and denormalises in the cache."""

import math

import numpy as np

from ...checks import Array
from ...compiling.jit import device, kernel
from ...parallel.threads import run_tasks
from ...stats.moments import kernel_ready
from ...stats.normalization import Normalization
from ..base import Prediction, Predictor
from ..inputs import RawImages
from .allocator import LINE_BYTES
from .convolution import forward_stem
from .gaussian import floored
from .images import Images, images_of
from .layers import FIRST_LAYER, NO, forward
from .layout import Layout
from .memory import Memory, header_of, layer_of
from .outputs import raw_output
from .plan import NO_STD, TILE
from .vectors import Pointer, at

CHUNKS_PER_THREAD = 2  # With less to do, a thread does not earn its start.
_MAX_CHUNK_VALUES = 2**20  # A chunk's inputs may be copied, so their number is bounded.
_NO_ROWS = kernel_ready(np.zeros((0, 0), np.float32))


def constants_for(scaling: Normalization, limit: float) -> Array:
    """Return the ``constants`` of `predict_rows`."""
    x_mean, x_std, y_mean, y_std = scaling
    return np.concatenate([limit, y_mean, y_std, np.log(y_std), x_mean, 1 / x_std], None)


def make_predictor(
    layout: Layout, packed: Array, scaling: Normalization, limit: float, chunk: int, threads: int
) -> Predictor:
    plan, header, stem = layout.plan, layout.header, layout.stem
    constants = constants_for(scaling, limit)
    widths = header.outputs, header.outputs * (1 if header.std == NO_STD else 2)
    chunk = max(TILE, min(chunk, _MAX_CHUNK_VALUES // header.inputs))

    def fill(xs: Array, outputs: Array) -> int:
        if stem is None:
            return predict_rows(plan, packed, constants, kernel_ready(xs), None, outputs)
        images = images_of(stem.plan, RawImages(xs, scaling.x_mean, scaling.x_std, limit))
        predict_rows(plan, packed, constants, _NO_ROWS, images, outputs)
        if xs.dtype.kind != "f":
            return 0
        bad = ~np.isfinite(xs).all(axis=1)
        outputs[bad] = np.nan
        return int(bad.sum())

    def predict(xs: Array, with_std: bool) -> Prediction:
        outputs = np.empty((len(xs), widths[with_std]))
        if len(xs) <= chunk:
            return Prediction(outputs, fill(xs, outputs))
        bad_counts = []

        def predict_chunk(number: int) -> None:
            rows = slice(number * chunk, (number + 1) * chunk)
            bad_counts.append(fill(xs[rows], outputs[rows]))

        chunks = math.ceil(len(xs) / chunk)
        run_tasks(lambda: predict_chunk, chunks, min(threads, chunks // CHUNKS_PER_THREAD))
        return Prediction(outputs, sum(bad_counts))

    return predict


@device
def _normalize(memory: Memory, constants: Pointer, x: Pointer, row: int) -> bool:
    """Write one row to the start of the workspace, and say whether it was finite."""
    header = header_of(memory.plan)
    stride = layer_of(memory.plan, FIRST_LAYER).in_stride
    limit = constants[0]
    mean = at(constants, 1 + 3 * header.outputs)
    factor = at(mean, header.inputs)
    normalized = at(memory.work, row * stride)
    bad_cells = 0
    for i in range(header.inputs):
        if not abs(x[i]) < math.inf:
            bad_cells += 1
        value = (x[i] - mean[i]) * factor[i]
        value = limit if value > limit else value
        normalized[i] = -limit if value < -limit else value
    for i in range(header.inputs, stride):
        normalized[i] = 0.0
    return bad_cells == 0


@kernel
def predict_rows(
    plan: Array, packed: Array, constants: Array, xs: Array, images: Images | None, outputs: Array
) -> int:
    """Normalise, run and denormalise. Return how many of ``xs`` were not finite; they get NaN.

    ``constants`` joins the clip, y mean, y std, log y std, x mean and 1 / x std. They come as one
    array because each argument adds to the cost of predicting a single row.
    """
    header = header_of(at(plan, 0))
    padded = np.empty(header.forward_workspace + LINE_BYTES, packed.dtype)
    if images is not None:
        padded[:] = 0  # Nothing else writes the padding of the maps.
    work = at(padded, -np.int64(padded.ctypes.data) % LINE_BYTES // padded.itemsize)
    indices = np.zeros(TILE + 2, np.int64)  # The last two are a queue with nothing to prefetch.
    finite = np.ones(TILE, np.uint8)
    memory = Memory(at(plan, 0), at(packed, 0), work, work, at(indices, TILE))
    means = header.outputs
    bad_rows = 0
    for start in range(0, len(outputs), TILE):
        rows = min(TILE, len(outputs) - start)
        if images is None:
            for row in range(rows):
                x = at(xs, (start + row) * header.inputs)
                finite[row] = _normalize(memory, at(constants, 0), x, row)
                bad_rows += not finite[row]
        else:
            for row in range(rows):
                indices[row] = start + row
            forward_stem(memory, images, at(indices, 0), rows, NO)
        forward(memory, rows)
        for row in range(rows):
            for column in range(outputs.shape[1]):
                value = raw_output(memory, header, row, column)
                if column < means:
                    result = value * constants[1 + means + column] + constants[1 + column]
                else:
                    result = floored(value) + constants[1 + means + column]
                outputs[start + row, column] = result if finite[row] else math.nan
    # Numba frees an array after its last use, which a pointer does not count as.
    padded[0] = indices[0] = 0
    return bad_rows
