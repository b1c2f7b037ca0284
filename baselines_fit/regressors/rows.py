"""A regressor's arrays as a batch, and that batch normalised for an engine."""

import math
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array
from ..data.batch import Batch, rounding_of
from ..engines.fused.allocator import aligned_zeros
from ..engines.inputs import RawImages
from ..stats.normalization import Normalization, normalize_into


def regression_template(inputs: int, outputs: int) -> Batch:
    return Batch({"xs": np.zeros((0, inputs)), "ys": np.zeros((0, outputs))})


def input_matrix(xs: Any, shape: tuple[int, ...]) -> Array:
    xs = checks.numeric("xs", xs)
    width = math.prod(shape)
    if xs.ndim == 2 and xs.shape[1] == width:
        return xs
    if xs.shape[1:] != shape and xs.shape != (0,):
        expected = ", ".join(map(str, shape))
        raise ValueError(f"xs must have shape (N, {expected}), got {xs.shape}: the width is wrong")
    return xs.reshape(len(xs), width)


def target_matrix(ys: Any, rows: int, outputs: int) -> Array:
    ys = checks.numeric("ys", ys)
    if ys.ndim == 1 and (outputs == 1 or len(ys) == 0):
        ys = ys.reshape(len(ys), outputs)
    if ys.shape[1:] != (outputs,):
        raise ValueError(f"ys must have shape (N, {outputs}), got {ys.shape}: the width is wrong")
    if len(ys) != rows:
        raise ValueError(f"xs and ys must have the same length, got {rows} and {len(ys)} rows")
    return ys


def checked_batch(xs: Any, ys: Any, weights: Any, shape: tuple[int, ...], outputs: int) -> Batch:
    xs = input_matrix(xs, shape)
    columns = {"xs": xs, "ys": target_matrix(ys, len(xs), outputs)}
    if weights is not None:
        weights = columns["weights"] = checks.numeric("weights", weights)
        if weights.shape != (len(xs),):
            raise ValueError(f"weights must have shape ({len(xs)},), got {weights.shape}")
        least = np.fmin.reduce(weights) if len(weights) else 0
        if -math.inf < least < 0:  # A weight that is not finite is a bad row, and no error.
            raise ValueError(f"weights must not be negative, got {least}")
    return Batch(columns, rounding=rounding_of(xs.dtype))


def normalized(
    batch: Batch,
    constants: Normalization,
    clip: float | None,
    dtype: str,
    mean_weight: float,
    images: bool,
) -> Batch:
    """Weights are divided by their mean, so that their scale cannot overflow float32."""
    rows = len(batch)
    x_constants = constants.x_mean, constants.x_std, clip

    def matrix_like(name: str) -> Array:
        width = batch.columns[name].shape[1]
        return aligned_zeros(rows * width, dtype).reshape(rows, width)

    columns: dict[str, Any] = {"targets": matrix_like("ys")}
    columns["inputs"] = RawImages(batch["xs"], *x_constants) if images else matrix_like("xs")
    if "weights" in batch.columns:
        columns["weights"] = np.empty(rows, dtype)
    result = Batch(columns)
    for chunk, out in zip(batch.chunks(), result.chunks(batch.chunk_rows), strict=True):
        if not images:
            normalize_into(out["inputs"], chunk["xs"], *x_constants)
        normalize_into(out["targets"], chunk["ys"], constants.y_mean, constants.y_std, None)
        if "weights" in columns:
            out["weights"][:] = chunk["weights"] / np.float64(mean_weight)
    return result
