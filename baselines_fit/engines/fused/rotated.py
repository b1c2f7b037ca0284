"""The compiled step of SOAP: Adam on each matrix of weights, in bases for its rows and columns.

The products read and write whole vectors. So every matrix in the workspace has the same padded
stride, and the flat vectors are only copied from and to.
"""

import numpy as np

from ...checks import Array
from ...compiling.jit import device, kernel
from .adam import FLOOR
from .allocator import Allocator, aligned_zeros
from .memory import copy_values
from .plan import STORE
from .products import Matrix, Multiplier, Size, StridedMatrix, multiply, product_address
from .vectors import Pointer, at, cast_like

_UNROTATED = -1
# These are the columns of the table, which has a row for each matrix.
_START, _ROWS, _COLUMNS, _STRIDE, _LEFT, _LEFT_STRIDE, _RIGHT, _RIGHT_BACK, _ROOM, _ZEROS = range(
    10
)


class RotatedAdam:
    """It has the bases, as the products read them. A side without one is not rotated."""

    def __init__(
        self,
        shapes: list[tuple[int, int]],
        bases: list[tuple[Array | None, Array | None]],
        betas: tuple[float, float],
    ) -> None:
        room = Allocator(np.dtype(np.float32))
        copies: list[tuple[int, Array]] = []

        def placed(basis: Array | None) -> int:
            if basis is None:
                return _UNROTATED
            copies.append((room.take(len(basis) * room.stride(len(basis))), basis))
            return copies[-1][0]

        table, start = [], 0
        for (rows, columns), (left, right) in zip(shapes, bases, strict=True):
            stride = room.stride(columns)
            of_left = placed(left), room.stride(rows)
            of_right = placed(right), placed(None if right is None else right.T)
            own = room.take(2 * rows * stride), room.take(stride)
            table.append((start, rows, columns, stride, *of_left, *of_right, *own))
            start += rows * columns

        work = aligned_zeros(room.used, np.float32)
        for place, basis in copies:
            side, stride = len(basis), room.stride(len(basis))
            work[place : place + side * stride].reshape(side, stride)[:, :side] = basis
        self._constants = np.array(table), work, product_address(room.dtype, indexed=False), *betas

    def update(self, params: Array, moments: Array, gradient: Array, schedule: Array) -> None:
        """Take a step in place. ``moments`` has two rows, and ``schedule`` is as for Adam."""
        _update(params, moments, gradient, schedule, *self._constants)


@kernel
def _update(
    params: Array,
    moments: Array,
    gradient: Array,
    schedule: Array,
    table: Array,
    work: Array,
    product: int,
    beta1: float,
    beta2: float,
) -> None:
    no_prefetches = np.zeros(2, np.int64)
    multiplier = Multiplier(product, at(no_prefetches, 0))
    for number in range(len(table)):
        own = at(table, number * table.shape[1])
        start, rows, columns, stride = own[_START], own[_ROWS], own[_COLUMNS], own[_STRIDE]
        matrix = at(work, own[_ROOM])
        for row in range(rows):
            copy_values(at(matrix, row * stride), at(gradient, start + row * columns), columns)

        _rotate(at(work, 0), own, 1, own[_LEFT_STRIDE], own[_RIGHT], multiplier)
        for row in range(rows):
            first = at(moments, start + row * columns)
            second = at(first, moments.shape[1])
            _adam(at(matrix, row * stride), first, second, columns, at(schedule, 0), beta1, beta2)
        _rotate(at(work, 0), own, own[_LEFT_STRIDE], 1, own[_RIGHT_BACK], multiplier)

        for row in range(rows):
            weights, changes = at(params, start + row * columns), at(matrix, row * stride)
            for column in range(columns):
                weights[column] -= changes[column]
    no_prefetches[0] = 0  # Numba frees an array after its last use, and a pointer is none.


@device
def _rotate(
    work: Pointer, own: Pointer, row_step: int, column_step: int, right: int, multiplier: Multiplier
) -> None:
    """Replace a matrix M by L M R. The two steps say whether L is the left basis or its inverse."""
    rows, columns, stride = own[_ROWS], own[_COLUMNS], own[_STRIDE]
    matrix, zeros = at(work, own[_ROOM]), at(work, own[_ZEROS])
    half = at(matrix, rows * stride)
    if own[_LEFT] == _UNROTATED:
        copy_values(half, matrix, rows * stride)
    else:
        left = StridedMatrix(at(work, own[_LEFT]), row_step, column_step)
        size = Size(rows, columns, rows)
        multiply(Matrix(half, stride), left, Matrix(matrix, stride), zeros, size, STORE, multiplier)
    if right == _UNROTATED:
        copy_values(matrix, half, rows * stride)
    else:
        operands = StridedMatrix(half, stride, 1), Matrix(at(work, right), stride)
        size = Size(rows, columns, columns)
        multiply(Matrix(matrix, stride), operands[0], operands[1], zeros, size, STORE, multiplier)


@device
def _adam(
    values: Pointer,
    firsts: Pointer,
    seconds: Pointer,
    count: int,
    schedule: Pointer,
    beta1: float,
    beta2: float,
) -> None:
    """Replace sums of gradients by Adam's steps."""
    # One float64 among these would make the whole loop compute in float64.
    scale, rate = cast_like(1 / schedule[0], values), cast_like(schedule[1], values)
    epsilon, floor = cast_like(schedule[2], values), cast_like(FLOOR, values)
    share1, share2 = cast_like(1 - beta1, values), cast_like(1 - beta2, values)
    zero = cast_like(0, values)
    for i in range(count):
        gradient = values[i] * scale
        first = firsts[i] + share1 * (gradient - firsts[i])
        second = seconds[i] + share2 * (gradient * gradient - seconds[i])
        firsts[i] = zero if abs(first) < floor else first
        seconds[i] = zero if second < floor else second
        values[i] = rate * first / (np.sqrt(second) + epsilon)
