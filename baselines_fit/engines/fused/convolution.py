"""A tile's way through the convolutions: forwards, backwards, and along a direction.

Each is a few matrix products that read and write through tables, so no patch is ever copied.
"""

from typing import NamedTuple

from ...compiling.jit import device
from .elementwise import apply_epilogue, begin_nonlinearity, finish_sigmoid
from .images import Images, read_image
from .layers import ADDING, ONE, STORING
from .memory import Memory, header_of
from .plan import (
    ADD,
    BACKWARD_EPILOGUES,
    INPUTS,
    RECTIFIER,
    RELU,
    SIGMOID,
    STORE,
    TANH,
    Convolution,
    Stem,
)
from .products import IndexedMatrix, IndexedRows, Multiplier, Size, multiply
from .vectors import Pointer, at, record_at

_STEM_SIZE = len(Stem._fields)
_CONVOLUTION_SIZE = len(Convolution._fields)


class _Stage(NamedTuple):
    """One convolution of one bundle, with its source and target as offsets into the workspace."""

    convolution: Convolution
    tables: Pointer
    source: int
    target: int
    images: int


@device
def _tables_of(plan: Pointer) -> Pointer:
    return at(plan, _STEM_SIZE + record_at(Stem, plan).convolutions * _CONVOLUTION_SIZE)


@device
def _slot_of(stem: Stem, first_image: int) -> int:
    return stem.slots + first_image // stem.bundle * stem.slot_size


@device
def _stage(plan: Pointer, number: int, slot: int, first_image: int, rows: int) -> _Stage:
    convolution = record_at(Convolution, at(plan, _STEM_SIZE + number * _CONVOLUTION_SIZE))
    base = first_image * convolution.target_size if convolution.is_last else slot
    return _Stage(
        convolution=convolution,
        tables=_tables_of(plan),
        source=slot + convolution.source,
        target=base + convolution.target,
        images=min(record_at(Stem, plan).bundle, rows - first_image),
    )


@device
def _convolve(
    stage: _Stage,
    packed: Pointer,
    bias: Pointer,
    source_work: Pointer,
    target_work: Pointer,
    epilogue: int,
    multiplier: Multiplier,
) -> None:
    """Compute ``target = epilogue(patches @ weights + bias)``."""
    convolution = stage.convolution
    tables = stage.tables
    multiply(
        IndexedRows(at(target_work, stage.target), at(tables, convolution.output_starts)),
        IndexedMatrix(
            at(source_work, stage.source),
            at(tables, convolution.patch_starts),
            at(tables, convolution.tap_offsets),
        ),
        IndexedRows(at(packed, convolution.weights), at(tables, convolution.weight_rows)),
        bias,
        Size(
            rows=stage.images * convolution.positions,
            columns=convolution.filters,
            depth=convolution.taps,
        ),
        epilogue,
        multiplier,
    )


@device
def _tanh_or_sigmoid(stage: _Stage, work: Pointer) -> None:
    """Apply the nonlinearity in place."""
    convolution = stage.convolution
    h = at(work, stage.target)
    begin_nonlinearity(convolution.activation, h, stage.images * convolution.target_size)
    if convolution.activation == SIGMOID:
        # This goes position by position, since the padding must stay 0.
        output_starts = at(stage.tables, convolution.output_starts)
        for position in range(stage.images * convolution.positions):
            finish_sigmoid(at(h, output_starts[position]), convolution.filters)


@device
def forward_stem(memory: Memory, images: Images, indices: Pointer, rows: int, keep: bool) -> None:
    """Fill the dense layers' source from the images at these indices.

    Unless the activations are to be kept for a backward pass, every bundle uses the first slot.
    """
    plan = at(images.plan, 0)
    stem = record_at(Stem, plan)
    packed, work = memory.packed, memory.work
    multiplier = Multiplier(stem.product, memory.queue)
    run_starts = at(_tables_of(plan), stem.run_starts)
    for first_image in range(0, rows, stem.bundle):
        slot = _slot_of(stem, first_image) if keep else stem.slots
        for image in range(min(stem.bundle, rows - first_image)):
            out = at(work, slot + image * stem.image_size)
            read_image(out, images, indices[first_image + image], stem, run_starts)
        for number in range(stem.convolutions):
            stage = _stage(plan, number, slot, first_image, rows)
            activation = stage.convolution.activation
            bias = at(packed, stage.convolution.bias)
            epilogue = RELU if activation == RECTIFIER else STORE
            _convolve(stage, packed, bias, work, work, epilogue, multiplier)
            if activation in (TANH, SIGMOID):
                _tanh_or_sigmoid(stage, work)


@device
def backward_stem(memory: Memory, images: Images, rows: int, first: bool, of_params: bool) -> None:
    """Go on from the dense layers' `backward`, which left delta in their source."""
    plan = at(images.plan, 0)
    stem = record_at(Stem, plan)
    for first_image in range(0, rows, stem.bundle):
        slot = _slot_of(stem, first_image)
        store_or_add = STORE if first and first_image == 0 else ADD
        for number in range(stem.convolutions - 1, -1, -1):
            stage = _stage(plan, number, slot, first_image, rows)
            if of_params:
                _filters_gradient(memory, stem, stage, store_or_add)
            if stage.convolution.source_activation != INPUTS:
                below = _stage(plan, number - 1, slot, first_image, rows)
                _pass_delta_down(memory, stem, stage, below)


@device
def _filters_gradient(memory: Memory, stem: Stem, stage: _Stage, epilogue: int) -> None:
    """The weights' gradient is patchesᵀ delta, and the bias's is the sum of delta."""
    header = header_of(memory.plan)
    multiplier = Multiplier(stem.product, memory.queue)
    convolution = stage.convolution
    tables = stage.tables
    no_bias = at(memory.packed, header.zeros)
    zeros = at(tables, stem.zeros)
    positions = stage.images * convolution.positions
    delta = IndexedRows(at(memory.work, stage.target), at(tables, convolution.output_starts))
    multiply(
        IndexedRows(at(memory.gradient, convolution.weights), at(tables, convolution.weight_rows)),
        IndexedMatrix(
            at(memory.work, stage.source),
            at(tables, convolution.tap_offsets),
            at(tables, convolution.patch_starts),
        ),
        delta,
        no_bias,
        Size(rows=convolution.taps, columns=convolution.filters, depth=positions),
        epilogue,
        multiplier,
    )
    multiply(
        IndexedRows(at(memory.gradient, convolution.bias), zeros),
        IndexedMatrix(at(memory.packed, header.ones), zeros, zeros),
        delta,
        no_bias,
        Size(rows=ONE, columns=convolution.filters, depth=positions),
        epilogue,
        multiplier,
    )


@device
def _pass_delta_down(memory: Memory, stem: Stem, stage: _Stage, below: _Stage) -> None:
    """Replace the activations that the stage read with their delta.

    Each position adds delta Wᵀ to its patch. One row of a patch is a run of memory, so there is a
    product for each row of the filter.
    """
    convolution = stage.convolution
    tables = stage.tables
    work = memory.work
    total = at(work, stem.scratch)
    for i in range(stage.images * convolution.source_size):
        total[i] = 0
    taps_per_row = convolution.taps // convolution.filter_height
    for row in range(convolution.filter_height):
        transposed = at(memory.packed, convolution.transposed + row * taps_per_row)
        multiply(
            IndexedRows(
                at(total, row * convolution.source_pitch), at(tables, convolution.patch_starts)
            ),
            IndexedMatrix(
                at(work, stage.target),
                at(tables, convolution.output_starts),
                at(tables, stem.counting),
            ),
            IndexedRows(transposed, at(tables, convolution.transposed_rows)),
            at(memory.packed, header_of(memory.plan).zeros),
            Size(
                rows=stage.images * convolution.positions,
                columns=taps_per_row,
                depth=convolution.filters,
            ),
            ADDING,
            Multiplier(stem.product, memory.queue),
        )

    # This goes one row of the map at a time, since the padding must stay 0.
    lower = below.convolution
    output_starts = at(tables, lower.output_starts)
    run = lower.out_width * lower.padded_filters
    epilogue = BACKWARD_EPILOGUES[lower.activation]
    for position in range(0, below.images * lower.positions, lower.out_width):
        h = at(work, below.target + output_starts[position])
        apply_epilogue((h, at(total, output_starts[position]), h, run, epilogue))


@device
def image_gradients(memory: Memory, images: Images, rows: int, out: Pointer) -> None:
    """Add the gradient in each normalised image to its row of ``out``, after `backward_stem`.

    An image's channels are not padded to whole vectors, so this cannot be a matrix product.
    """
    plan = at(images.plan, 0)
    stem = record_at(Stem, plan)
    tables = _tables_of(plan)
    for image in range(rows):
        for number in range(stem.convolutions):
            stage = _stage(plan, number, _slot_of(stem, image), image, rows)
            layer = stage.convolution
            if layer.source_activation != INPUTS:
                continue
            within = image % stem.bundle
            # The image itself has served its purpose, so its buffer takes the sums.
            total = at(memory.work, stage.source + within * stem.image_size)
            for i in range(stem.image_size):
                total[i] = 0
            deltas = at(memory.work, stage.target)
            if not layer.is_last:
                deltas = at(deltas, within * layer.target_size)
            for position in range(layer.positions):
                delta = at(deltas, tables[layer.output_starts + position])
                patch = at(total, tables[layer.patch_starts + position])
                for tap in range(layer.taps):
                    weights = at(memory.packed, layer.weights + tap * layer.padded_filters)
                    for i in range(layer.filters):
                        patch[tables[layer.tap_offsets + tap]] += delta[i] * weights[i]
            for run in range(stem.runs):
                start = (image * stem.runs + run) * stem.run_length
                for i in range(stem.run_length):
                    out[start + i] += total[tables[stem.run_starts + run] + i]


@device
def stem_tangents(memory: Memory, images: Images, rows: int, direction: Pointer) -> None:
    """Do for the convolutions what the dense layers' `tangents` does next."""
    plan = at(images.plan, 0)
    stem = record_at(Stem, plan)
    packed, work = memory.packed, memory.work
    multiplier = Multiplier(stem.product, memory.queue)
    header = header_of(memory.plan)
    tangent_work = at(work, header.workspace)
    no_bias = at(packed, header.zeros)
    for first_image in range(0, rows, stem.bundle):
        for number in range(stem.convolutions):
            stage = _stage(plan, number, _slot_of(stem, first_image), first_image, rows)
            convolution = stage.convolution
            bias_direction = at(direction, convolution.bias)
            _convolve(stage, direction, bias_direction, work, tangent_work, STORING, multiplier)
            if convolution.source_activation != INPUTS:
                _convolve(stage, packed, no_bias, tangent_work, tangent_work, ADDING, multiplier)
            out = at(tangent_work, stage.target)
            count = stage.images * convolution.target_size
            epilogue = BACKWARD_EPILOGUES[convolution.activation]
            apply_epilogue((out, out, at(work, stage.target), count, epilogue))
