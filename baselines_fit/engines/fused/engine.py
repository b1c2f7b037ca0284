"""The fused engine's Python side: packing, chunks and threads."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from ...batch import Batch
from ...checks import Array, frozen
from ...jit import compiled_for
from ...networks.network import Network
from ...parallel.threads import run_tasks
from ...stats.normalization import Normalization
from ..aligned import aligned_zeros
from ..base import AdamState, Engine, Gradients, Minibatches, Predictor, Reduce, Sums
from ..inputs import Inputs, RawImages
from ..losses import Loss, NegativeLogLikelihood, Surrogate
from . import kernels
from .images import Images, images_of
from .layout import Layout
from .outputs import SCRATCH_SIZE, LossSettings
from .plan import TILE
from .prediction import CHUNKS_PER_THREAD, make_predictor
from .prefetch import QUEUE_SIZE
from .tapes import backward_rows, forward_rows

_CHUNK_FLOP = 4e7  # This takes about half a millisecond, which hides the cost of a call.
_CALL_FLOP = 2e9  # A kernel returns to Python this often, so that Ctrl-C is heard.
_MAX_PARTIAL_SUMS = 2**22  # The totals of all chunks together hold at most this many values.
_MAX_CHUNKS = 256
_MAX_TAPE_VALUES = 2**22
_UNSHUFFLED = frozen(np.zeros(0, np.int64))


class FusedEngine(Engine):
    """An engine for the library's own layers, with named nonlinearities."""

    def __init__(self, network: Network, dtype: str) -> None:
        super().__init__(network, dtype)
        self.layout = layout = Layout(network, self.dtype)
        spans = round(_CHUNK_FLOP / layout.row_flop / kernels.SPAN)
        self._fused_rows = kernels.SPAN * min(max(spans, 1), 4)
        self._no_rows = frozen(np.zeros((0, 0), dtype))
        self._tile_values = layout.header.workspace + layout.input_values
        self.chunk_rows = min(TILE * max(1, _MAX_TAPE_VALUES // self._tile_values), kernels.SPAN)
        self._tape_format = (layout.plan, layout.runs, layout.open_packed_size, self._tile_values)
        # Making a tape would take a tenth of a small step, so the last ones are used again.
        # Convolutions are left out, since they need zeros in their padding.
        self._spare_tapes: deque[Array] = deque(maxlen=2 if layout.stem is None else 0)

    def forward(self, params: Array, inputs: Inputs) -> tuple[Array, Any]:
        if params.shape != (self.network.size,):
            raise ValueError(f"params must have shape ({self.network.size},), got {params.shape}")
        x, images = self._readable(inputs)
        size = self.layout.open_packed_size + self.layout.header.size
        size += math.ceil(len(inputs) / TILE) * self._tile_values
        try:
            tape = self._spare_tapes.pop()
        except IndexError:
            tape = self._no_rows
        if tape.size < size:
            tape = aligned_zeros(size, self.dtype)
        params = frozen(np.ascontiguousarray(params, self.dtype))
        outputs = np.empty((len(inputs), self.network.width), self.dtype)
        forward_rows(*self._tape_format, tape, images, params, x, outputs)
        return outputs, [(tape, images, outputs.shape)]

    def backward(
        self, tape: Any, output_gradients: Array, *, params: bool = True, inputs: bool = False
    ) -> Gradients:
        if not tape:
            raise ValueError("a tape serves one backward pass, which overwrites its activations")
        values, images, shape = tape.pop()
        if output_gradients.shape != shape:
            raise ValueError(f"the gradients must have shape {shape}, got {output_gradients.shape}")
        given = output_gradients.astype(self.dtype, order="C")
        of_params = np.empty(self.network.trainable if params else 0, self.dtype)
        of_inputs = np.zeros((shape[0] if inputs else 0, self.network.inputs), self.dtype)
        backward_rows(*self._tape_format, values, images, given, of_params, of_inputs)
        self._spare_tapes.append(values)
        if shape[0] == 0:
            of_params[:] = 0
        return Gradients(of_params if params else None, of_inputs if inputs else None)

    def predictor(
        self, params: Array, constants: Normalization, clip: float | None, threads: int
    ) -> Predictor:
        limit = min(clip or math.inf, self.input_limit)
        chunk = 3 * self._fused_rows  # A forward pass alone is a third of the work.
        return make_predictor(self.layout, self._pack(params), constants, limit, chunk, threads)

    def sums(
        self, params: Array, batch: Batch, loss: Loss, threads: int, *, with_gradient: bool
    ) -> Sums:
        if (settings := _settings_of(loss)) is None:
            return super().sums(params, batch, loss, threads, with_gradient=with_gradient)
        width = 2 + self.layout.header.size if with_gradient else 2
        packed = self._pack(params, with_transposes=True)
        totals = self._add_up(kernels.add_sums, packed, batch, settings, width, threads)
        gradient = totals[2:][self.layout.trainable_positions] if with_gradient else None
        return Sums(loss=totals[0], kl=totals[1], gradient=gradient)

    def fisher_product(self, params: Array, batch: Batch, vector: Array, threads: int) -> Array:
        packed = self._pack(params, with_transposes=True)
        width = self.layout.header.size
        direction = self._pack(vector)
        totals = self._add_up(kernels.add_fisher_product, packed, batch, direction, width, threads)
        return totals[self.layout.trainable_positions]

    def descend(
        self,
        start: AdamState,
        pieces: Iterable[Minibatches],
        loss: Loss,
        max_norm: float,
        reduce: Reduce | None,
        threads: int,
    ) -> AdamState:
        """Adam works on packed vectors here. Padding has no gradient, so it stays 0."""
        if (settings := _settings_of(loss)) is None:
            return super().descend(start, pieces, loss, max_norm, reduce, threads)
        layout = self.layout
        packed = self._pack(start.params, with_transposes=True)
        first, second = (self._pack(moment)[: layout.header.trainable] for moment in start[1:])
        for batch, edges, schedule in pieces:
            operands, images = self._operands(packed, batch, settings)
            plan = (operands, images, frozen(edges), frozen(schedule))
            arguments = (*plan, first, second, settings, max_norm)
            sizes = np.diff(edges)
            largest = int(sizes.max())
            # A minibatch with enough work for two threads is added up in chunks.
            chunked = largest >= 2 * CHUNKS_PER_THREAD * self._fused_rows
            if reduce is None and not chunked:
                steps_per_call = math.ceil(_CALL_FLOP / layout.row_flop / max(largest, TILE))
                for step in range(0, len(sizes), steps_per_call):
                    stop = min(step + steps_per_call, len(sizes))
                    kernels.adam_steps(*arguments, 2 * step, 2 * stop)
                continue
            # With a call for each step, finding the arguments' types each time would be too slow.
            half_steps = partial(compiled_for(kernels.adam_steps, *arguments, 0, 0), *arguments)
            gradient = operands.gradient
            for step, size in enumerate(sizes.tolist()):
                # One call makes the update of the step before, and finds this step's gradient.
                half_steps(max(0, 2 * step - 1), 2 * step if chunked else 2 * step + 1)
                if size == 0:
                    gradient[:] = 0
                elif chunked:
                    rows = batch.select(slice(edges[step], edges[step + 1]))
                    width = 2 + len(gradient)
                    totals = self._add_up(kernels.add_sums, packed, rows, settings, width, threads)
                    gradient[:] = totals[2:]
                if reduce is not None:
                    gradient[:] = reduce(gradient)
            half_steps(2 * len(sizes) - 1, 2 * len(sizes))
        trainable = layout.trainable_positions
        return AdamState(packed[layout.positions], first[trainable], second[trainable])

    def _pack(self, flat: Array, with_transposes: bool = False) -> Array:
        """Pack parameters, or any prefix of them. A backward pass needs the transposes."""
        layout = self.layout
        packed = aligned_zeros(layout.packed_size, self.dtype)
        packed[layout.positions[: len(flat)]] = flat
        packed[layout.header.ones] = 1
        if with_transposes:
            kernels.refresh_transposes(layout.plan, packed)
        return packed

    def _readable(self, inputs: Inputs) -> tuple[Array, Images | None]:
        """Return inputs as rows or as images, whichever the network's first layer reads."""
        shape = (inputs.pixels if isinstance(inputs, RawImages) else inputs).shape
        if shape[1:] != (self.network.inputs,):
            raise ValueError(f"inputs must have shape (N, {self.network.inputs}), got {shape}")
        if self.layout.stem is None:
            return frozen(np.ascontiguousarray(inputs, self.dtype)), None
        return self._no_rows, images_of(self.layout.stem.plan, inputs)

    def _operands(
        self, packed: Array, batch: Batch, argument: LossSettings | Array
    ) -> tuple[kernels.Operands, Images | None]:
        """Columns become read-only matrices, so that one compilation serves every batch."""
        is_in_order = isinstance(batch.index, range)
        columns = batch.with_columns().columns if is_in_order else batch.columns
        x, images = self._readable(columns["inputs"])
        header = self.layout.header
        widths = {"weights": 1, "old_outputs": self.network.width}
        widths = {name: width for name, width in widths.items() if name in columns}
        if isinstance(argument, LossSettings) and argument.surrogate:
            widths |= {"actions": header.outputs, "advantages": 1}
            widths["old_outputs"] = self.network.width
        elif isinstance(argument, LossSettings):
            widths["targets"] = header.outputs
        given = dict.fromkeys(("targets", "weights", "advantages", "old_outputs"), self._no_rows)
        for name, width in widths.items():
            # The kernels check no bounds, so a column of another shape must fail here.
            column = np.ascontiguousarray(columns[name], self.dtype)
            given[name] = frozen(column.reshape(len(columns["inputs"]), width))
        # A Fisher product needs room for the activations, their tangents and a partial product.
        workspaces = 1 if isinstance(argument, LossSettings) else 3
        operands = kernels.Operands(
            plan=self.layout.plan,
            packed=packed,
            x=x,
            y=given.get("actions", given["targets"]),
            weights=given["weights"],
            advantages=given["advantages"],
            old_outputs=given["old_outputs"],
            order=_UNSHUFFLED if is_in_order else frozen(batch.index[:]),
            work=aligned_zeros(workspaces * header.workspace, self.dtype),
            gradient=aligned_zeros(header.size, self.dtype),
            queue=np.zeros(QUEUE_SIZE, np.int64),
            indices=np.zeros(TILE, np.int64),
            scratch=np.zeros(SCRATCH_SIZE),
        )
        return operands, images

    def _add_up(
        self, kernel: Any, packed: Array, batch: Batch, argument: Any, width: int, threads: int
    ) -> Array:
        """Run a kernel over chunks of rows, and add the chunks' ``width`` totals in order.

        ``argument`` is the one that is the kernel's own: a loss's settings, or a direction. The
        chunks depend on the shapes alone, so the number of threads cannot change a bit.
        """
        rows = len(batch)
        max_chunks = max(1, min(_MAX_CHUNKS, _MAX_PARTIAL_SUMS // self.layout.header.size))
        chunk = self._fused_rows * max(1, math.ceil(rows / self._fused_rows / max_chunks))
        chunks = math.ceil(rows / chunk)
        totals = np.zeros((chunks, width))
        threads = min(threads, chunks // CHUNKS_PER_THREAD)
        # Threads take a chunk at a time, to stay level. One thread alone saves the calls.
        chunks_per_call = math.ceil(_CALL_FLOP / self.layout.row_flop / chunk) if threads < 2 else 1
        rows_per_call = chunks_per_call * chunk

        def make_worker() -> Callable[[int], None]:
            operands = self._operands(packed, batch, argument)

            def add_chunks(number: int) -> None:
                start = number * rows_per_call
                kernel(*operands, start, min(start + rows_per_call, rows), chunk, argument, totals)

            return add_chunks

        run_tasks(make_worker, math.ceil(rows / rows_per_call), threads)
        return totals.sum(axis=0)


def _settings_of(loss: Loss) -> LossSettings | None:
    """Return a loss as the fused loops take it, or None if they do not have it."""
    if type(loss) is Surrogate:
        return LossSettings(True, float(loss.kl_penalty), float(loss.clip), float(loss.entropy))
    if type(loss) is NegativeLogLikelihood:
        return LossSettings(False, float(loss.kl_penalty), math.inf, 0.0)
    return None
