"""LLVM vector instructions for the CPU that Numba compiles for, and raw pointers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

# A numba.types.CPointer is indexed like a vector, but has no bounds and no reference count.
Pointer = Any
# An LLVM value stands for the result of an instruction that has been emitted.
Value = Any

INT32 = ir.IntType(32)
INT64 = ir.IntType(64)


def _geometry() -> tuple[int, int]:
    """Return the bytes in a vector, and how many rows of two vectors fit in the registers."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    enabled = features.split(",")
    if "+avx512f" in enabled:
        return 64, 8
    if "+avx" in enabled:
        return 32, 6
    if triple.startswith(("aarch64", "arm64")):
        return 16, 8
    return 16, 5


VECTOR_BYTES, BLOCK_ROWS = _geometry()


def _as_value(number: Value | int) -> Value:
    return INT64(number) if isinstance(number, int) else number


class Vectors:
    """Emits instructions on vectors of one float type."""

    def __init__(self, context: Any, builder: Any, dtype: Any) -> None:
        self.builder = builder
        self.bits = dtype.bitwidth
        self.lanes = VECTOR_BYTES * 8 // self.bits
        self.type = ir.VectorType(context.get_value_type(dtype), self.lanes)

    def offset(self, pointer: Value, count: Value, stride: Value = 1) -> Value:
        """Return the pointer that lies ``count × stride`` elements further on.

        The stride may also point to a table, whose entry number ``count`` is then the distance.
        """
        if isinstance(_as_value(stride).type, ir.PointerType):
            entry = self.builder.gep(stride, [_as_value(count)])
            return self.builder.gep(pointer, [self.builder.load(entry)])
        distance = self.builder.mul(_as_value(count), _as_value(stride))
        return self.builder.gep(pointer, [distance])

    def _address(self, pointer: Value, vector: int) -> Value:
        start = self.offset(pointer, vector, self.lanes)
        return self.builder.bitcast(start, self.type.as_pointer())

    def load(self, pointer: Value, vector: int = 0) -> Value:
        return self.builder.load(self._address(pointer, vector), align=self.bits // 8)

    def store(self, value: Value, pointer: Value, vector: int = 0) -> None:
        self.builder.store(value, self._address(pointer, vector), align=self.bits // 8)

    def constant(self, number: float) -> Value:
        return self.type([number] * self.lanes)

    def shuffle(self, first: Value, second: Value, lanes: Sequence[int]) -> Value:
        return self.builder.shuffle_vector(first, second, ir.VectorType(INT32, len(lanes))(lanes))

    def splat(self, scalar: Value) -> Value:
        """Return a vector with this scalar in every lane."""
        empty = ir.VectorType(scalar.type, self.lanes)(ir.Undefined)
        single = self.builder.insert_element(empty, scalar, INT32(0))
        return self.shuffle(single, empty, [0] * self.lanes)

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        """Return a × b + c, as one instruction where the CPU has it."""
        signature = ir.FunctionType(self.type, [self.type] * 3)
        name = f"llvm.fmuladd.v{self.lanes}f{self.bits}"
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, [a, b, c])

    def bound(self, value: Value, comparison: str, limit: float) -> Value:
        """Put ``limit`` where ``value comparison limit`` holds. NaN compares false, and is kept."""
        beyond = self.builder.fcmp_ordered(comparison, value, self.constant(limit))
        return self.builder.select(beyond, self.constant(limit), value)

    def interleave(self, first: Value, second: Value, distance: int) -> tuple[Value, Value]:
        """Swap the upper runs of ``first`` with the lower ones of ``second``: a butterfly step."""
        lanes = range(self.lanes)
        low = [self.lanes + i - distance if i & distance else i for i in lanes]
        high = [self.lanes + i if i & distance else i + distance for i in lanes]
        return self.shuffle(first, second, low), self.shuffle(first, second, high)

    def steps(self, stop: Value, step: int, start: Value = None) -> Any:
        """Emit a loop, as a context that gives its index and the number of turns so far."""
        start = INT64(0) if start is None else start
        return cgutils.for_range_slice(self.builder, start, stop, INT64(step))


def cases(builder: Any, selector: Value, values: Iterable[int]) -> Iterator[int]:
    """Emit a switch statement. The body of the caller's loop fills each case."""
    end = builder.append_basic_block()
    switch = builder.switch(selector, end)
    for value in values:
        block = builder.append_basic_block()
        switch.add_case(INT64(value), block)
        builder.position_at_end(block)
        yield value
        builder.branch(end)
    builder.position_at_end(end)


@contextmanager
def rolled_loop(builder: Any, count: Value) -> Iterator[Value]:
    """Emit a loop of at least one turn that LLVM leaves rolled. Unrolling only slows compiling."""
    entry = builder.block
    body = builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(INT64)
    index.add_incoming(INT64(0), entry)
    yield index
    following = builder.add(index, INT64(1))
    index.add_incoming(following, builder.block)
    end = builder.append_basic_block()
    branch = builder.cbranch(builder.icmp_signed("<", following, count), body, end)
    module = builder.module
    hint = module.add_metadata(["llvm.loop.unroll.disable"])
    loop = module.add_metadata([f"loop {len(module.metadata)}"])
    loop.operands = (loop, hint)  # A loop's metadata must refer to itself.
    branch.set_metadata("llvm.loop", loop)
    builder.position_at_end(end)


def vector_routine(emit: Callable[..., None]) -> Any:
    """Make ``emit(vectors, *values)`` callable from Numba, on one tuple of pointers and integers.

    The first must be a pointer, and gives the float type.
    """

    def typer(typing_context: Any, arguments: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            unpacked = cgutils.unpack_tuple(builder, values[0])
            emit(Vectors(context, builder, arguments[0].dtype), *unpacked)
            return context.get_dummy_value()

        return types.void(arguments), generate

    return intrinsic(typer)


@intrinsic
def at(typing_context: Any, base: Any, offset: Any) -> Any:
    """Return a pointer to element ``offset`` of a pointer or a C-ordered array."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = values[0]
        if isinstance(base, types.Array):
            pointer = context.make_array(base)(context, builder, pointer).data
        return builder.gep(pointer, [values[1]])

    return types.CPointer(base.dtype)(base, types.int64), generate


@intrinsic
def call_routine(typing_context: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at an address on a tuple, which must have exactly its types."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        unpacked = cgutils.unpack_tuple(builder, values[1])
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in unpacked])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), unpacked)
        return context.get_dummy_value()

    return types.void(types.int64, arguments), generate


@intrinsic
def pointer_as(typing_context: Any, pointer: Any, dtype: Any) -> Any:
    """Return a pointer to the same bytes, which reads them as a NumPy scalar type."""
    result = types.CPointer(dtype.instance_type)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(result))

    return result(pointer, dtype), generate


@intrinsic
def record_at(typing_context: Any, kind: Any, pointer: Any) -> Any:
    """Read a named tuple of this class, all of whose fields are integers."""
    record = types.NamedUniTuple(types.int64, len(kind.instance_class._fields), kind.instance_class)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(builder.bitcast(values[1], context.get_value_type(record).as_pointer()))

    return record(kind, pointer), generate


@intrinsic
def cast_like(typing_context: Any, value: Any, like: Any) -> Any:
    """Cast a number to the float type of a pointer, so that arithmetic stays in that type."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.cast(builder, values[0], value, like.dtype)

    return like.dtype(value, like), generate
