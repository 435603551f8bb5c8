"""A few portable vector instructions for Numba, which cannot vectorise a resize's horizontal pass by itself.

Vectors are float32. Addresses are plain integers, in bytes, and nothing here checks a bound.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from datamodules.core.runtime.jit import pointer as pointer

Pointer = Any
PIXELS = 16
LINE = 64
"""The bytes of a cache line."""
_FLOAT, _INT = ir.FloatType(), ir.IntType(32)


class Vector(types.Type):
    """Numba's type for `lanes` floats in registers."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"Vector{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(_FLOAT, vector.lanes))


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT, len(lanes)), lanes))


def _splat(builder: Any, scalar: Any, lanes: int) -> Any:
    one = builder.insert_element(ir.Constant(ir.VectorType(_FLOAT, 1), None), scalar, _INT(0))
    return _shuffle(builder, one, one, [0] * lanes)


def _read(builder: Any, values: Any, at: Any, lanes: int) -> Any:
    vector = ir.VectorType(values.type.pointee, lanes)
    return builder.load(builder.bitcast(builder.gep(values, [at]), vector.as_pointer()), align=1)


def _to_floats(builder: Any, loaded: Any, source: Any) -> Any:
    if not isinstance(source.dtype, types.Integer):
        return loaded
    return (builder.sitofp if source.dtype.signed else builder.uitofp)(loaded, ir.VectorType(_FLOAT, loaded.type.count))


@intrinsic
def copy(_: Any, source: Any, target: Any, size: Any) -> Any:
    """Copy `size` bytes between two addresses that do not overlap."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        old, new = (builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2])
        cgutils.raw_memcpy(builder, new, old, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start loading a cache line. Any address is safe."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(args[0], cgutils.voidptr_t), _INT(0), _INT(3), _INT(1)])

    return types.void(types.int64), emit


@intrinsic(prefer_literal=True)
def splat(_: Any, value: Any, lanes: Any) -> Any:
    """`value` in every lane."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return _splat(builder, args[0], lanes.literal_value)

    return Vector(lanes.literal_value)(types.float32, lanes), emit


@intrinsic
def add_scaled(_: Any, total: Any, values: Any, at: Any, weight: Any) -> Any:
    """`total + weight * values[at : at + lanes]`, for a pointer `values` to any number type."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        floats = args[0].type
        loaded = _read(builder, args[1], args[2], total.lanes)
        fused = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(floats, [floats] * 3), f"llvm.fmuladd.v{total.lanes}f32"
        )
        return builder.call(
            fused, [_to_floats(builder, loaded, values), _splat(builder, args[3], total.lanes), args[0]]
        )

    return total(total, values, types.int64, types.float32), emit


@intrinsic
def join(_: Any, low: Any, high: Any) -> Any:
    """Two vectors as one of twice the length."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return _shuffle(builder, args[0], args[1], list(range(2 * low.lanes)))

    return Vector(2 * low.lanes)(low, high), emit


@intrinsic
def backwards(_: Any, vector: Any) -> Any:
    """The lanes in reverse order."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return _shuffle(builder, args[0], args[0], list(reversed(range(vector.lanes))))

    return vector(vector), emit


def _from_floats(context: Any, builder: Any, value: Any, target: Any) -> Any:
    """Integers round and saturate."""
    if not isinstance(target.dtype, types.Integer):
        return value
    low, high, lanes = target.dtype.minval, target.dtype.maxval, value.type.count
    whole = ir.VectorType(_INT, lanes)
    # Truncation rounds down only above zero, so signed values are lifted there and back.
    value = builder.fptosi(builder.fadd(value, _splat(builder, _FLOAT(0.5 - low), lanes)), whole)
    for comparison, limit in (("<", 0), (">", high - low)):
        bound = ir.Constant(whole, [limit] * lanes)
        value = builder.select(builder.icmp_signed(comparison, value, bound), bound, value)
    value = builder.add(value, ir.Constant(whole, [low] * lanes))
    return builder.trunc(value, ir.VectorType(context.get_value_type(target.dtype), lanes))


def _write(builder: Any, value: Any, target: Any, at: Any) -> None:
    builder.store(value, builder.bitcast(builder.gep(target, [at]), value.type.as_pointer()), align=1)


@intrinsic
def store(_: Any, vector: Any, target: Any, at: Any) -> Any:
    """Write a vector from `target[at]`."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        _write(builder, _from_floats(context, builder, args[0], target), args[1], args[2])

    return types.void(vector, target, types.int64), emit


@intrinsic
def stream(_: Any, vector: Any, target: Any, at: Any) -> Any:
    """Write floats from `target[at]`, which is on a cache line, past the processor's cache. `fence` must follow."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        address = builder.bitcast(builder.gep(args[1], [args[2]]), args[0].type.as_pointer())
        builder.store(args[0], address, align=LINE).set_metadata("nontemporal", builder.module.add_metadata([_INT(1)]))

    return types.void(vector, target, types.int64), emit


@intrinsic
def fence(_: Any) -> Any:
    """Make what was streamed visible to other threads."""
    return types.void(), lambda context, builder, *_: builder.fence("seq_cst") and None


@intrinsic
def store_quarters(_: Any, vector: Any, target: Any, at: Any, gap: Any) -> Any:
    """Write a vector's four quarters `gap` elements apart, from `target[at]`."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        value, each = _from_floats(context, builder, args[0], target), vector.lanes // 4
        for quarter in range(4):
            part = _shuffle(builder, value, value, list(range(quarter * each, (quarter + 1) * each)))
            _write(builder, part, args[1], builder.add(args[2], builder.mul(args[3], args[3].type(quarter))))

    return types.void(vector, target, types.int64, types.int64), emit


@intrinsic
def load_rgb(_: Any, values: Any, at: Any) -> Any:
    """The red, green and blue vectors of the `PIXELS` interleaved pixels from `values[at]`."""
    result = types.UniTuple(Vector(PIXELS), 3)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        loaded = _read(builder, args[0], args[1], 3 * PIXELS)
        channels = (_shuffle(builder, loaded, loaded, list(range(c, 3 * PIXELS, 3))) for c in range(3))
        return context.make_tuple(builder, result, [_to_floats(builder, channel, values) for channel in channels])

    return result(values, types.int64), emit


@intrinsic
def store_rgb(_: Any, red: Any, green: Any, blue: Any, target: Any, at: Any) -> Any:
    """The reverse of `load_rgb`."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        r, g, b = (_from_floats(context, builder, channel, target) for channel in args[:3])
        both = list(range(2 * PIXELS))
        order = [c * PIXELS + x for x in range(PIXELS) for c in range(3)]
        woven = _shuffle(builder, _shuffle(builder, r, g, both), _shuffle(builder, b, b, both), order)
        _write(builder, woven, args[3], args[4])

    return types.void(red, green, blue, target, types.int64), emit


@intrinsic
def affine(_: Any, vector: Any, scale: Any, shift: Any) -> Any:
    """`vector * scale + shift`, rounded after each step as torch does. `shift` is a number or a vector."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        added = args[2] if isinstance(shift, Vector) else _splat(builder, args[2], vector.lanes)
        return builder.fadd(builder.fmul(args[0], _splat(builder, args[1], vector.lanes)), added)

    return vector(vector, types.float32, shift if isinstance(shift, Vector) else types.float32), emit
