"""The fused engine's Python side: packing, chunks and threads."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...checks import Array, frozen
from ...networks.network import Network
from ...parallel.threads import run_tasks
from ...stats.moments import kernel_ready
from ...stats.normalization import Normalization
from ..aligned import aligned_zeros
from ..base import Block, Head, Minibatches, Prediction, Predictor, Reduce, Sums, input_limit
from . import kernels
from .heads import SCRATCH_SIZE
from .layout import TILE, Layout
from .prefetch import QUEUE_SIZE

_CHUNK_FLOP = 4e7  # About half a millisecond, which hides the cost of a call.
_CALL_FLOP = 2e9  # Adam returns to Python this often, so that Ctrl-C is heard.
_CHUNKS_PER_THREAD = 2  # With less to do, a thread does not earn its start.
_MAX_PARTIAL_SUMS = 2**22  # Values, over all chunks.
_MAX_CHUNKS = 256
_IN_PLACE = frozen(np.zeros(0, np.int64))


class FusedEngine:
    def __init__(self, network: Network, dtype: str) -> None:
        self.network = network
        self.layout = Layout(network, np.dtype(dtype))
        self.row_flop = 6 * self.layout.size
        spans = round(_CHUNK_FLOP / self.row_flop / kernels.SPAN)
        self.chunk_rows = kernels.SPAN * min(max(spans, 1), 4)
        self._absent = frozen(np.zeros((0, 0), dtype))

    def buffers(self, workspaces: int = 1) -> tuple[Array, ...]:
        work, gradient = self.layout.workspace(workspaces), self.layout.gradient()
        index, queue = np.zeros(TILE, np.int64), np.zeros(QUEUE_SIZE, np.int64)
        return work, np.zeros(SCRATCH_SIZE), index, queue, gradient

    def arrays(self, block: Block) -> tuple[Array, ...]:
        """The block as read-only matrices, so that one compilation serves."""
        arrays = (self._absent if a is None else frozen(a) for a in vars(block).values())
        return tuple(array if array.ndim == 2 else array[:, None] for array in arrays)

    def pack(self, params: Array) -> Array:
        packed = self.layout.pack(params)
        kernels.refresh_transposes(self.layout.plan, packed)
        return packed

    def add_up(
        self,
        kernel: Any,
        packed: Array,
        block: Block,
        order: Array,
        extra: tuple[Any, ...],
        width: int,
        threads: int,
    ) -> Array:
        """Run a kernel over chunks of rows, and add the chunks' totals in order.

        The chunks depend on the shapes alone, so the number of threads cannot change a bit.
        """
        rows, arrays = len(order) or len(block.x), self.arrays(block)
        most = max(1, min(_MAX_CHUNKS, _MAX_PARTIAL_SUMS // self.layout.size))
        chunk = self.chunk_rows * max(1, math.ceil(rows / self.chunk_rows / most))
        totals = np.zeros((math.ceil(rows / chunk), width))

        def make_worker() -> Callable[[int], None]:
            buffers = self.buffers(3 if kernel is kernels.add_fisher_product else 1)
            fixed = (self.layout.plan, packed, buffers, arrays, order)
            return lambda k: kernel(
                *fixed, k * chunk, min((k + 1) * chunk, rows), *extra, totals[k]
            )

        run_tasks(make_worker, len(totals), min(threads, len(totals) // _CHUNKS_PER_THREAD))
        return totals.sum(axis=0)

    def sums(
        self, params: Array, block: Block, head: Head, penalty: float | None, threads: int
    ) -> Sums:
        width = 2 if penalty is None else 2 + self.layout.size
        extra = (int(head), float(penalty or 0.0))
        totals = self.add_up(
            kernels.add_sums, self.pack(params), block, _IN_PLACE, extra, width, threads
        )
        gradient = None if penalty is None else totals[2:][self.layout.trainable_positions]
        return Sums(totals[0], totals[1], gradient)

    def fisher_product(
        self, params: Array, block: Block, head: Head, vector: Array, threads: int
    ) -> Array:
        packed, extra = self.pack(params), (self.layout.pack(vector),)
        kernel, width = kernels.add_fisher_product, self.layout.size
        totals = self.add_up(kernel, packed, block, _IN_PLACE, extra, width, threads)
        return totals[self.layout.trainable_positions]

    def predictor(
        self, params: Array, constants: Normalization, clip: float | None, threads: int
    ) -> Predictor:
        x_mean, x_std, y_mean, y_std = constants
        parts = (input_limit(clip, params.dtype), x_mean, 1 / x_std, y_mean, y_std, np.log(y_std))
        joined = np.concatenate(parts, axis=None)
        plan, packed, outputs = self.layout.plan, self.layout.pack(params), self.network.outputs
        no_rows = np.zeros((0, outputs))
        chunk = max(TILE, min(3 * self.chunk_rows, 2**20 // self.network.inputs))

        def predict(xs: Array, with_std: bool) -> Prediction:
            means = np.empty((len(xs), outputs))
            log_stds = np.empty_like(means) if with_std else no_rows
            if len(xs) <= chunk:
                bad_rows = kernels.predict(plan, packed, joined, kernel_ready(xs), means, log_stds)
                return Prediction(means, log_stds, bad_rows)
            counts = [0] * math.ceil(len(xs) / chunk)

            def work(k: int) -> None:
                rows = slice(k * chunk, (k + 1) * chunk)
                arrays = (kernel_ready(xs[rows]), means[rows], log_stds[rows])
                counts[k] = kernels.predict(plan, packed, joined, *arrays)

            run_tasks(lambda: work, len(counts), min(threads, len(counts) // _CHUNKS_PER_THREAD))
            return Prediction(means, log_stds, sum(counts))

        return predict

    def descent(
        self, start: tuple[Array, Array, Array], head: Head, max_norm: float, threads: int
    ) -> "FusedDescent":
        return FusedDescent(self, start, head, max_norm, threads)


class FusedDescent:
    """Adam on packed vectors. Padding has no gradient, so it stays 0."""

    def __init__(
        self,
        engine: FusedEngine,
        start: tuple[Array, Array, Array],
        head: Head,
        max_norm: float,
        threads: int,
    ) -> None:
        self.engine, self.head, self.max_norm, self.threads = engine, int(head), max_norm, threads
        layout = engine.layout
        self.packed, self.buffers = engine.pack(start[0]), engine.buffers()
        self.moments = aligned_zeros(2 * layout.header.trainable, layout.dtype).reshape(2, -1)
        self.moments[:, layout.trainable_positions] = start[1:]

    def run(self, minibatches: Minibatches, reduce: Reduce | None) -> None:
        engine, (block, order, edges, schedule) = self.engine, minibatches
        order, sizes = frozen(order), np.diff(edges)
        fixed: tuple[Any, ...] = (
            engine.layout.plan,
            self.packed,
            self.buffers,
            engine.arrays(block),
            order,
        )
        fixed += (frozen(edges), frozen(schedule), self.moments, self.head, self.max_norm)
        largest, steps = int(sizes.max()), kernels.adam_steps
        chunked = largest >= 2 * _CHUNKS_PER_THREAD * engine.chunk_rows
        if reduce is None and not chunked:
            stride = math.ceil(_CALL_FLOP / engine.row_flop / max(largest, TILE))
            for step in range(0, len(sizes), stride):
                steps(*fixed, step, min(step + stride, len(sizes)), True, True)
            return
        gradient = self.buffers[-1]
        for step, size in enumerate(sizes.tolist()):
            if size == 0:
                gradient[:] = 0
            elif chunked:
                rows, width = order[edges[step] : edges[step + 1]], 2 + len(gradient)
                gradient[:] = engine.add_up(
                    kernels.add_sums,
                    self.packed,
                    block,
                    rows,
                    (self.head, 0.0),
                    width,
                    self.threads,
                )[2:]
            else:
                steps(*fixed, step, step + 1, True, False)
            if reduce is not None:
                gradient[:] = reduce(gradient)
            steps(*fixed, step, step + 1, False, True)

    def result(self) -> tuple[Array, Array, Array]:
        layout = self.engine.layout
        first, second = (moment[layout.trainable_positions] for moment in self.moments)
        return self.packed[layout.positions], first, second
