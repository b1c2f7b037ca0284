"""The fused engine's Python side: packing, chunks and threads."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ...checks import Array, frozen
from ...data.batch import Batch
from ...networks.network import Network
from ...parallel.group import Group
from ...parallel.threads import run_tasks
from ...stats.normalization import Normalization, identity
from ..adam import AdamState, Minibatches
from ..base import Engine, Gradients, Predictor, Sums
from ..inputs import Inputs, RawImages
from ..losses import Loss
from . import kernels
from .allocator import aligned_zeros
from .images import Images, images_of
from .layout import Layout
from .losses import CompiledLoss, compiled_loss
from .memory import pack_parameters, unpack_parameters
from .outputs import SCRATCH_SIZE
from .plan import TILE
from .prediction import CHUNKS_PER_THREAD, constants_for, make_predictor, predict_rows
from .prefetch import QUEUE_SIZE
from .stepping import CALL_FLOP, pool_size, take_steps
from .steps import AdamSteps
from .tapes import backward_rows, forward_rows
from .task_queue import QUEUE_WORDS, YIELD_ADDRESS

_CHUNK_FLOP = 4e7  # This takes about half a millisecond, which hides the cost of a call.
_MAX_PARTIAL_SUMS = 2**22  # The totals of all chunks together hold at most this many values.
_MAX_CHUNKS = 256
_FEW_ROWS = 2048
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
        self._no_loss = kernels.LossOperands(0, np.zeros(0), layout.plan, *np.zeros((2, 0), dtype))
        self._as_they_are = constants_for(
            identity(network.inputs, network.outputs), self.input_limit
        )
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
        return make_predictor(self.layout, self.pack(params), constants, limit, chunk, threads)

    def outputs(self, params: Array, inputs: Inputs, threads: int) -> Array:
        """A few rows need no predictor, whose making would take longer than they do."""
        if self.layout.stem is not None or len(inputs) > _FEW_ROWS:
            return super().outputs(params, inputs, threads)
        outputs = np.empty((len(inputs), self.network.width))
        x, _ = self._readable(inputs)
        predict_rows(self.layout.plan, self.pack(params), self._as_they_are, x, None, outputs)
        return outputs.astype(self.dtype)

    def sums(
        self, params: Array, batch: Batch, loss: Loss, threads: int, *, with_gradient: bool
    ) -> Sums:
        compiled = compiled_loss(loss, self)
        if compiled is None or compiled.is_only_gradient:
            return super().sums(params, batch, loss, threads, with_gradient=with_gradient)
        width = 2 + self.layout.header.size if with_gradient else 2
        packed = self.pack(params, with_transposes=with_gradient)
        totals = self._add_up(kernels.add_sums, packed, batch, compiled, width, threads)
        gradient = totals[2:][self.layout.trainable_positions] if with_gradient else None
        return Sums(loss=totals[0], kl=totals[1], gradient=gradient)

    def fisher_product(self, params: Array, batch: Batch, vector: Array, threads: int) -> Array:
        packed = self.pack(params, with_transposes=True)
        direction = self.pack(vector)

        def add_product(*arguments: Any) -> None:
            kernels.add_fisher_product(*arguments, direction)

        totals = self._add_up(add_product, packed, batch, None, self.layout.header.size, threads)
        return totals[self.layout.trainable_positions]

    def descend(
        self,
        start: AdamState,
        pieces: Iterable[Minibatches],
        loss: Loss,
        max_norm: float,
        group: Group,
        threads: int,
    ) -> AdamState:
        """Adam works on packed vectors here. Padding has no gradient, so it stays 0."""
        if (compiled := compiled_loss(loss, self)) is None:
            return super().descend(start, pieces, loss, max_norm, group, threads)
        layout = self.layout
        packed = self.pack(start.params, with_transposes=True)
        first, second = (self.pack(moment)[: layout.header.trainable] for moment in start[1:])
        needs_sum = bool(max_norm < math.inf or group.size > 1)
        for batch, edges, schedule in pieces:
            steps = AdamSteps(
                frozen(edges),
                frozen(schedule),
                first,
                second,
                float(max_norm),
                needs_sum,
                factor=np.zeros(1),
                queue=aligned_zeros(QUEUE_WORDS, np.int64),
                yield_address=YIELD_ADDRESS,
            )
            self._take_steps(packed, batch, steps, compiled, group, threads)

        result = AdamState(*(np.empty(len(flat), self.dtype) for flat in start))
        for vector, flat in zip((packed, first, second), result, strict=True):
            unpack_parameters(layout.runs, vector, flat)
        return result

    def _take_steps(
        self,
        packed: Array,
        batch: Batch,
        steps: AdamSteps,
        loss: CompiledLoss,
        group: Group,
        threads: int,
    ) -> None:
        """Threads share a minibatch by its tiles. The largest ones are added up in chunks."""
        size, sizes = self.layout.header.size, np.diff(steps.edges)
        largest = int(sizes.max())
        row_flop = self.layout.row_flop + 2 * loss.constants.size

        def added_in_chunks(step: int) -> Array:
            rows = batch.select(slice(*steps.edges[step : step + 2]))
            return self._add_up(kernels.add_sums, packed, rows, loss, 2 + size, threads)[2:]

        is_chunked = largest >= 2 * CHUNKS_PER_THREAD * self._fused_rows
        # Convolutions add to the gradient several times in a tile, so a pool would change its bits.
        is_alone = is_chunked or self.layout.stem is not None
        threads_used = 1 if is_alone else pool_size(sizes, row_flop, size, threads)
        copies = math.ceil(largest / TILE) if threads_used > 1 else 1
        gradients = aligned_zeros(size * copies, self.dtype)
        members = [self._operands(packed, batch, loss, gradients) for _ in range(threads_used)]
        differentiate = added_in_chunks if is_chunked else None
        step_flop = row_flop * max(largest, TILE)
        take_steps(members, steps, gradients[:size], group, step_flop, differentiate)

    def pack(self, flat: Array, with_transposes: bool = False) -> Array:
        """Pack parameters, or any prefix of them. A backward pass needs the transposes."""
        layout = self.layout
        packed = aligned_zeros(layout.packed_size, self.dtype)
        flat = frozen(np.ascontiguousarray(flat, self.dtype))
        transposes = layout.header.inner_transposes if with_transposes else 0
        pack_parameters(layout.plan, layout.runs, flat, packed, transposes)
        packed[layout.header.ones] = 1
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
        self, packed: Array, batch: Batch, loss: CompiledLoss | None, gradient: Array
    ) -> tuple[kernels.Operands, Images | None]:
        """Columns become read-only matrices, so that one compilation serves every batch.

        Without a loss, they are for a Fisher product.
        """
        is_in_order = isinstance(batch.index, range)
        columns = batch.with_columns().columns if is_in_order else batch.columns
        x, images = self._readable(columns["inputs"])
        header = self.layout.header
        widths = {
            "y": header.outputs,
            "weights": 1,
            "advantages": 1,
            "old_outputs": self.network.width,
        }
        names = {name: name for name in ("weights", "old_outputs") if name in columns}
        targets = dict.fromkeys(widths, self._no_rows)
        for target, name in {**names, **(loss.columns if loss else {})}.items():
            # The kernels check no bounds, so a column of another shape must fail here.
            column = np.ascontiguousarray(columns[name], self.dtype)
            targets[target] = frozen(column.reshape(len(columns["inputs"]), widths[target]))

        # A Fisher product needs room for the activations, their tangents and a partial product.
        work = header.workspace * (1 if loss else 3)
        operands = kernels.Operands(
            plan=self.layout.plan,
            packed=packed,
            x=x,
            **targets,
            loss=loss.operands(self.dtype) if loss else self._no_loss,
            order=_UNSHUFFLED if is_in_order else frozen(batch.index[:]),
            work=aligned_zeros(work if len(gradient) else header.forward_workspace, self.dtype),
            gradient=gradient,
            queue=np.zeros(QUEUE_SIZE, np.int64),
            indices=np.zeros(TILE, np.int64),
            scratch=np.zeros(SCRATCH_SIZE),
        )
        return operands, images

    def _add_up(
        self,
        kernel: Any,
        packed: Array,
        batch: Batch,
        loss: CompiledLoss | None,
        width: int,
        threads: int,
    ) -> Array:
        """Run a kernel over chunks of rows, and add the chunks' ``width`` totals in order.

        The chunks depend on the shapes alone, so the number of threads cannot change a bit.
        """
        rows = len(batch)
        max_chunks = max(1, min(_MAX_CHUNKS, _MAX_PARTIAL_SUMS // self.layout.header.size))
        chunk = self._fused_rows * max(1, math.ceil(rows / self._fused_rows / max_chunks))
        chunks = math.ceil(rows / chunk)
        totals = np.zeros((chunks, width))
        threads = min(threads, chunks // CHUNKS_PER_THREAD)
        # Threads take a chunk at a time, to stay level. One thread alone saves the calls.
        chunks_per_call = math.ceil(CALL_FLOP / self.layout.row_flop / chunk) if threads < 2 else 1
        rows_per_call = chunks_per_call * chunk

        def make_worker() -> Callable[[int], None]:
            gradient = aligned_zeros(self.layout.header.size if width > 2 else 0, self.dtype)
            operands = self._operands(packed, batch, loss, gradient)

            def add_chunks(number: int) -> None:
                start = number * rows_per_call
                kernel(*operands, start, min(start + rows_per_call, rows), chunk, totals)

            return add_chunks

        run_tasks(make_worker, math.ceil(rows / rows_per_call), threads)
        return totals.sum(axis=0)
