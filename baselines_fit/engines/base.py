"""The open engine: a network's forward and backward passes, and all that is built from the two."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ..checks import Array
from ..data.batch import Batch
from ..networks.categorical import MASKED, masked
from ..networks.network import Network
from ..parallel.group import Group
from ..stats.normalization import Normalization, identity, normalize_into
from .adam import AdamState, Minibatches
from .inputs import Inputs, RawImages
from .losses import Loss

_OUTPUT_CHUNK_ROWS = 2**16


class Gradients(NamedTuple):
    """Those that were asked for. That of the parameters is flat, and covers the trainable ones."""

    params: Any
    inputs: Any


class Sums(NamedTuple):
    """Weighted sums over rows. ``loss`` leaves out the KL penalty, and ``gradient`` includes it."""

    loss: float
    kl: float
    gradient: Any


class Prediction(NamedTuple):
    """Outputs in float64 and in the targets' units. Rows that were not finite are NaN."""

    outputs: Array
    bad_rows: int


# A predictor takes raw rows, and whether to give all the outputs or only the means.
Predictor = Callable[[Array, bool], Prediction]


class Engine(ABC):
    """The arithmetic of one network. It keeps no parameters, and knows nothing of logs.

    A subclass gives `forward` and `backward`. It may override the other methods with faster ones
    that use ``threads``. A batch has its normalised rows as the column ``inputs``.
    """

    chunk_rows: int  # A tape holds the activations of no more rows than this.

    def __init__(self, network: Network, dtype: str) -> None:
        self.network = network
        self.dtype = np.dtype(dtype)
        # A prediction clips normalised inputs here at the latest, so that no finite row overflows.
        self.input_limit = float(np.finfo(dtype).max) / 1e8

    @abstractmethod
    def forward(self, params: Array, inputs: Inputs) -> tuple[Array, Any]:
        """Return the network's outputs for normalised rows, and a tape for one `backward`."""

    @abstractmethod
    def backward(
        self, tape: Any, output_gradients: Array, *, params: bool = True, inputs: bool = False
    ) -> Gradients:
        """Return the gradients of ``(outputs * output_gradients).sum()`` that are asked for."""

    @abstractmethod
    def fisher_product(self, params: Array, batch: Batch, vector: Array, threads: int) -> Array:
        """Multiply the weighted sum of the rows' Fisher matrices by a trainable-length vector."""

    def sums(
        self, params: Array, batch: Batch, loss: Loss, threads: int, *, with_gradient: bool
    ) -> Sums:
        """Return the batch's weighted sums of the loss, the KL and, if asked, the gradient."""
        totals = np.zeros(2 + self.network.trainable if with_gradient else 2)
        for chunk in batch.chunks(self.chunk_rows):
            outputs, tape = self.forward(params, chunk["inputs"])
            # A KL is a small difference of large terms, and a penalty magnifies its error.
            losses, kls, gradients = self._row_losses(outputs.astype(np.float64), chunk, loss)
            totals[:2] += np.sum(losses), np.sum(kls)
            if with_gradient:
                totals[2:] += self.backward(tape, gradients).params
        return Sums(totals[0], totals[1], totals[2:] if with_gradient else None)

    def gradient(self, params: Array, batch: Batch, loss: Loss, threads: int) -> Array:
        """Return the gradient of `sums` in the working precision, which is quicker on few rows."""
        if not 0 < len(batch) <= self.chunk_rows:
            return self.sums(params, batch, loss, threads, with_gradient=True).gradient.astype(
                self.dtype
            )
        outputs, tape = self.forward(params, batch["inputs"])
        return self.backward(tape, self._row_losses(outputs, batch, loss)[2]).params

    def _row_losses(self, outputs: Array, batch: Batch, loss: Loss) -> tuple[Array, Any, Array]:
        """Return each row's weighted loss and KL, and the gradient in its outputs."""
        outputs = self._masked(outputs, batch)
        losses, gradients = loss(outputs, batch)
        kls: Any = 0.0
        if "old_outputs" in batch.columns:
            distribution = self.network.distribution
            old = batch["old_outputs"].astype(outputs.dtype)
            kls = distribution.kl(old, outputs)
            gradients = gradients + loss.kl_penalty * distribution.kl_gradient(old, outputs)
        if "weights" not in batch.columns:
            return losses, kls, gradients
        weights = batch["weights"]
        return weights * losses, weights * kls, weights[:, None] * gradients

    def _masked(self, outputs: Array, batch: Batch) -> Array:
        """Rule out the choices that the batch's ``old_outputs`` rule out."""
        has_choices = self.network.std_kind == "none" or self.network.choices
        if not has_choices or "old_outputs" not in batch.columns:
            return outputs
        return masked(outputs, batch["old_outputs"] != MASKED)

    def descend(
        self,
        start: AdamState,
        pieces: Iterable[Minibatches],
        loss: Loss,
        max_norm: float,
        group: Group,
        threads: int,
    ) -> AdamState:
        """Take Adam's steps on a copy of the state. Each gradient is reduced, and then clipped."""
        from .fused.adam import adam_update

        state = AdamState(*map(np.array, start))
        for batch, edges, schedule in pieces:
            for (first, stop), numbers in zip(pairwise(edges.tolist()), schedule, strict=True):
                gradient = self.gradient(
                    state.params, batch.select(slice(first, stop)), loss, threads
                )
                adam_update(*state, group.allreduce(gradient), numbers, max_norm)
        return state

    def predictor(
        self, params: Array, constants: Normalization, clip: float | None, threads: int
    ) -> Predictor:
        """Return a function that normalises raw rows, runs the network and denormalises."""
        limit = min(clip or np.inf, self.input_limit)
        means = self.network.outputs

        def denormalized(raw: Array) -> Array:
            outputs = raw.astype(np.float64)
            outputs[:, :means] = outputs[:, :means] * constants.y_std + constants.y_mean
            if self.network.width > means:
                outputs[:, means:] += np.log(constants.y_std)
            return outputs

        def predict(xs: Array, with_std: bool) -> Prediction:
            width = self.network.width if with_std else means
            outputs = np.empty((len(xs), width))
            bad_rows = 0
            for start in range(0, len(xs), self.chunk_rows):
                rows = slice(start, start + self.chunk_rows)
                x = np.empty(xs[rows].shape, self.dtype)
                normalize_into(x, xs[rows], constants.x_mean, constants.x_std, limit)
                bad = ~np.isfinite(xs[rows]).all(axis=1, keepdims=True)
                bad_rows += int(bad.sum())
                raw = self.forward(params, np.where(bad, 0, x))[0]
                outputs[rows] = np.where(bad, np.nan, denormalized(raw)[:, :width])
            return Prediction(outputs, bad_rows)

        return predict

    def outputs(self, params: Array, inputs: Inputs, threads: int) -> Array:
        """Return the outputs of `forward` for any number of rows, and keep no tape."""
        constants = identity(self.network.inputs, self.network.outputs)
        limit = None
        if isinstance(inputs, RawImages):
            constants = constants._replace(x_mean=inputs.mean, x_std=inputs.std)
            limit = inputs.clip
            inputs = inputs.pixels
        predict = self.predictor(params, constants, limit, threads)
        outputs = np.empty((len(inputs), self.network.width), self.dtype)
        for start in range(0, len(inputs), _OUTPUT_CHUNK_ROWS):
            rows = slice(start, start + _OUTPUT_CHUNK_ROWS)
            outputs[rows] = predict(inputs[rows], True).outputs
        return outputs
