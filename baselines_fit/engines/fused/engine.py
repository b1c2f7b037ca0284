"""The fused engine's Python side: packing, chunks and threads."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ...checks import Array, frozen
from ...jit import compiled_for
from ...networks.network import Network
from ...parallel.threads import run_tasks
from ...stats.normalization import Normalization
from ..aligned import aligned_matrix
from ..base import AdamState, Block, Minibatches, Predictor, Reduce, Sums
from ..losses import Loss
from . import kernels
from .images import Images
from .kernels import BlockArrays, Buffers
from .layout import Layout
from .outputs import SCRATCH_SIZE, settings_of
from .plan import TILE
from .predictors import CHUNKS_PER_THREAD, images_of, make_predictor
from .prefetch import QUEUE_SIZE

_CHUNK_FLOP = 4e7  # This takes about half a millisecond, which hides the cost of a call.
_CALL_FLOP = 2e9  # A kernel returns to Python this often, so that Ctrl-C is heard.
_MAX_PARTIAL_SUMS = 2**22  # The totals of all chunks together hold at most this many values.
_MAX_CHUNKS = 256
_UNSHUFFLED = frozen(np.zeros(0, np.int64))  # An empty order reads all rows as they lie.


class FusedEngine:
    """An engine for the library's own MLPs and convolutions, with named nonlinearities."""

    def __init__(self, network: Network, dtype: str) -> None:
        self.network = network
        self.layout = Layout(network, np.dtype(dtype))
        spans = round(_CHUNK_FLOP / self.layout.row_flop / kernels.SPAN)
        self.chunk_rows = kernels.SPAN * min(max(spans, 1), 4)
        self._no_rows = frozen(np.zeros((0, 0), dtype))

    def sums(
        self, params: Array, block: Block, loss: Loss, threads: int, *, with_gradient: bool
    ) -> Sums:
        totals = self.add_up(
            kernels.add_sums,
            self.pack(params),
            block,
            settings_of(loss),
            width=2 + self.layout.size if with_gradient else 2,
            threads=threads,
        )
        gradient = totals[2:][self.layout.trainable_positions] if with_gradient else None
        return Sums(loss=totals[0], kl=totals[1], gradient=gradient)

    def fisher_product(self, params: Array, block: Block, vector: Array, threads: int) -> Array:
        totals = self.add_up(
            kernels.add_fisher_product,
            self.pack(params),
            block,
            self.layout.pack(vector),
            width=self.layout.size,
            threads=threads,
            workspaces=3,  # They hold the activations, their tangents and a partial product.
        )
        return totals[self.layout.trainable_positions]

    def predictor(
        self, params: Array, constants: Normalization, clip: float | None, threads: int
    ) -> Predictor:
        # A forward pass alone is a third of the work that `chunk_rows` is measured for.
        return make_predictor(self.layout, params, constants, clip, 3 * self.chunk_rows, threads)

    def descent(
        self, start: AdamState, loss: Loss, max_norm: float, threads: int
    ) -> "FusedDescent":
        return FusedDescent(self, start, loss, max_norm, threads)

    def buffers(self, workspaces: int = 1) -> Buffers:
        """Allocate what one thread writes to."""
        return Buffers(
            work=self.layout.workspace(workspaces),
            scratch=np.zeros(SCRATCH_SIZE),
            indices=np.zeros(TILE, np.int64),
            queue=np.zeros(QUEUE_SIZE, np.int64),
            gradient=self.layout.gradient(),
        )

    def arrays(self, block: Block) -> BlockArrays:
        """Return the block as read-only matrices, so that one compilation serves every block."""
        return BlockArrays(
            x=self._matrix(block.x if self.layout.stem is None else None),
            y=self._matrix(block.y),
            weights=self._matrix(block.weights),
            advantages=self._matrix(block.advantages),
            old_mean=self._matrix(block.old_mean),
            old_log_std=self._matrix(block.old_log_std),
        )

    def images(self, block: Block) -> Images | None:
        """Return the block's inputs if convolutions read them, and else None."""
        if self.layout.stem is None:
            return None
        return images_of(self.layout.stem, block.x, block.scaling)

    def _matrix(self, array: Array | None) -> Array:
        if array is None:
            return self._no_rows
        return frozen(array if array.ndim == 2 else array[:, None])

    def pack(self, params: Array) -> Array:
        """Pack the parameters, with the transposed weights that the backward pass needs."""
        packed = self.layout.pack(params)
        kernels.refresh_transposes(self.layout.plan, packed)
        return packed

    def add_up(
        self,
        kernel: Any,
        packed: Array,
        block: Block,
        argument: Any,
        *,
        width: int,
        threads: int,
        order: Array = _UNSHUFFLED,
        workspaces: int = 1,
    ) -> Array:
        """Run a kernel over chunks of rows, and add the chunks' ``width`` totals in order.

        ``argument`` is the one that is the kernel's own: a loss's settings, or a direction. The
        chunks depend on the shapes alone, so the number of threads cannot change a bit.
        """
        plan = self.layout.plan
        arrays = self.arrays(block)
        images = self.images(block)
        rows = len(order) or len(block.x)
        max_chunks = max(1, min(_MAX_CHUNKS, _MAX_PARTIAL_SUMS // self.layout.size))
        chunk = self.chunk_rows * max(1, math.ceil(rows / self.chunk_rows / max_chunks))
        chunks = math.ceil(rows / chunk)
        totals = np.zeros((chunks, width))

        threads = min(threads, chunks // CHUNKS_PER_THREAD)
        # Threads take a chunk at a time, to stay level. One thread alone saves the calls.
        chunks_per_call = math.ceil(_CALL_FLOP / self.layout.row_flop / chunk) if threads < 2 else 1
        rows_per_call = chunks_per_call * chunk

        def make_worker() -> Callable[[int], None]:
            operands = (plan, packed, self.buffers(workspaces), arrays, images, order)

            def add_chunks(number: int) -> None:
                start = number * rows_per_call
                kernel(*operands, start, min(start + rows_per_call, rows), chunk, argument, totals)

            return add_chunks

        run_tasks(make_worker, math.ceil(rows / rows_per_call), threads)
        return totals.sum(axis=0)


class FusedDescent:
    """Adam on packed vectors. Padding has no gradient, so it stays 0."""

    def __init__(
        self, engine: FusedEngine, start: AdamState, loss: Loss, max_norm: float, threads: int
    ) -> None:
        layout = engine.layout
        self.engine = engine
        self.settings = settings_of(loss)
        self.max_norm = max_norm
        self.threads = threads
        self.packed = engine.pack(start.params)
        self.buffers = engine.buffers()
        self.moments = aligned_matrix(2, layout.header.trainable, layout.dtype)
        self.moments[0, layout.trainable_positions] = start.first_moment
        self.moments[1, layout.trainable_positions] = start.second_moment

    def run(self, minibatches: Minibatches, reduce: Reduce | None) -> None:
        engine = self.engine
        arguments = (
            engine.layout.plan,
            self.packed,
            self.buffers,
            engine.arrays(minibatches.block),
            engine.images(minibatches.block),
            frozen(minibatches.order),
            frozen(minibatches.edges),
            frozen(minibatches.schedule),
            self.moments,
            self.settings,
            self.max_norm,
        )
        sizes = np.diff(minibatches.edges)
        largest = int(sizes.max())
        # A minibatch with enough work for two threads is added up in chunks.
        chunked = largest >= 2 * CHUNKS_PER_THREAD * engine.chunk_rows

        if reduce is None and not chunked:
            steps_per_call = math.ceil(_CALL_FLOP / engine.layout.row_flop / max(largest, TILE))
            for start in range(0, len(sizes), steps_per_call):
                stop = min(start + steps_per_call, len(sizes))
                kernels.adam_steps(*arguments, 2 * start, 2 * stop)
            return

        # With a call for each step, finding the arguments' types each time would be too slow.
        half_steps = partial(compiled_for(kernels.adam_steps, *arguments, 0, 0), *arguments)
        gradient = self.buffers.gradient
        for step, size in enumerate(sizes.tolist()):
            # One call makes the update of the step before, and finds this step's gradient.
            half_steps(max(0, 2 * step - 1), 2 * step if chunked else 2 * step + 1)
            if size == 0:
                gradient[:] = 0
            elif chunked:
                gradient[:] = self._gradient_in_chunks(minibatches, step)
            if reduce is not None:
                gradient[:] = reduce(gradient)
        half_steps(2 * len(sizes) - 1, 2 * len(sizes))

    def _gradient_in_chunks(self, minibatches: Minibatches, step: int) -> Array:
        totals = self.engine.add_up(
            kernels.add_sums,
            self.packed,
            minibatches.block,
            self.settings,
            width=2 + self.engine.layout.size,
            threads=self.threads,
            order=frozen(minibatches.positions(step)),
        )
        return totals[2:]

    def result(self) -> AdamState:
        layout = self.engine.layout
        return AdamState(
            params=self.packed[layout.positions],
            first_moment=self.moments[0][layout.trainable_positions],
            second_moment=self.moments[1][layout.trainable_positions],
        )
