"""The Python side of the fused engine's predictions: constants, chunks and threads."""

import math
from collections.abc import Callable

import numpy as np

from ...checks import Array, frozen
from ...parallel.threads import run_tasks
from ...stats.moments import kernel_ready
from ...stats.normalization import Normalization
from ..aligned import aligned_zeros
from ..base import InputScaling, Prediction, Predictor, input_limit
from ..inputs import readable_images
from .images import Images
from .layout import Layout
from .plan import TILE
from .prediction import predict_images, predict_rows
from .stem_layout import StemLayout

CHUNKS_PER_THREAD = 2  # With less to do, a thread does not earn its start.
_MAX_CHUNK_VALUES = 2**20  # A chunk's inputs may be copied, so their number is bounded.

# This fills the means and the log stds of some raw rows, and returns how many were not finite.
_Fill = Callable[[Array, Array, Array], int]


def make_predictor(
    layout: Layout,
    params: Array,
    constants: Normalization,
    clip: float | None,
    chunk_rows: int,
    threads: int,
) -> Predictor:
    scaling = InputScaling(constants.x_mean, constants.x_std, input_limit(clip, params.dtype))
    y_constants = np.concatenate([constants.y_mean, constants.y_std, np.log(constants.y_std)], None)
    if layout.stem is None:
        fill = _rows_filler(layout, layout.pack(params), scaling, y_constants)
    else:
        fill = _images_filler(layout, layout.stem, layout.pack(params), scaling, y_constants)
    outputs = layout.header.outputs
    no_rows = np.zeros((0, outputs))
    chunk = max(TILE, min(chunk_rows, _MAX_CHUNK_VALUES // layout.header.inputs))

    def predict(xs: Array, with_std: bool) -> Prediction:
        means = np.empty((len(xs), outputs))
        log_stds = np.empty_like(means) if with_std else no_rows
        if len(xs) <= chunk:
            return Prediction(means, log_stds, fill(xs, means, log_stds))
        chunks = math.ceil(len(xs) / chunk)
        bad_counts = [0] * chunks

        def predict_chunk(number: int) -> None:
            rows = slice(number * chunk, (number + 1) * chunk)
            bad_counts[number] = fill(xs[rows], means[rows], log_stds[rows])

        run_tasks(lambda: predict_chunk, chunks, min(threads, chunks // CHUNKS_PER_THREAD))
        return Prediction(means, log_stds, sum(bad_counts))

    return predict


def _rows_filler(layout: Layout, packed: Array, scaling: InputScaling, y_constants: Array) -> _Fill:
    plan = layout.plan
    constants = np.concatenate([scaling.clip, scaling.mean, 1 / scaling.std, y_constants], None)

    def fill(xs: Array, means: Array, log_stds: Array) -> int:
        return predict_rows(plan, packed, constants, kernel_ready(xs), means, log_stds)

    return fill


def _images_filler(
    layout: Layout, stem: StemLayout, packed: Array, scaling: InputScaling, y_constants: Array
) -> _Fill:
    def fill(xs: Array, means: Array, log_stds: Array) -> int:
        finite = np.isfinite(xs).all(axis=1) if xs.dtype.kind == "f" else np.ones(len(xs), bool)
        work = aligned_zeros(stem.forward_workspace, layout.dtype)
        images = images_of(stem, xs, scaling)
        predict_images(
            layout.plan, packed, work, y_constants, images, finite.view(np.uint8), means, log_stds
        )
        return len(xs) - int(finite.sum())

    return fill


def images_of(stem: StemLayout, xs: Array, scaling: InputScaling | None) -> Images:
    """Return raw images as the kernels take them. Without a scaling, they are read as they are."""
    if scaling is None:
        scaling = InputScaling(np.zeros((1, xs.shape[1])), np.ones((1, xs.shape[1])), None)
    xs = readable_images(xs)
    return Images(
        plan=stem.plan,
        pixels=xs.reshape(-1).view(np.uint8),
        pixel_bytes=xs.itemsize,
        mean=frozen(scaling.mean[0]),
        factor=1 / scaling.std[0],
        limit=math.inf if scaling.clip is None else float(scaling.clip),
    )
