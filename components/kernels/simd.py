"""A vector of sixteen floats for numba, which LLVM maps onto whatever vector registers the CPU has.

numba does not vectorise the short rows of these networks on its own, nor any loop that calls `exp`.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import float32, njit, types, uint64
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
FLOATS, INTEGERS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)

# Not `fastmath=True`: a diverged network's NaN must survive.
kernel = njit(cache=True, error_model="numpy")
inlined = njit(inline="always", error_model="numpy")


class Vector(types.Type):
    pass


vector = Vector("metacog.vector")
register_model(Vector)(lambda manager, value_type: models.PrimitiveModel(manager, value_type, FLOATS))


def emit_broadcast(context: Any, builder: Any, value: Any, value_type: Any) -> Any:
    """A vector unchanged, or a scalar broadcast to every lane."""
    if value_type == vector:
        return value
    number = context.cast(builder, value, value_type, float32)
    first = builder.insert_element(FLOATS(ir.Undefined), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, INTEGERS(None))


def define_lanewise(emit: Callable[..., Any]) -> Any:
    """A function of two vectors or numbers, from the LLVM instructions that compute it."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(
            builder, *(emit_broadcast(context, builder, *pair) for pair in zip(values, signature.args, strict=True))
        )

    return intrinsic(lambda _, a, b: (vector(a, b), generate_code))


def define_operator(symbol: Callable[..., Any], instruction: str) -> None:
    apply = define_lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]))
    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if vector in (a, b) else None)


define_operator(operator.add, "fadd")
define_operator(operator.sub, "fsub")
define_operator(operator.mul, "fmul")
define_operator(operator.truediv, "fdiv")

# Both keep a NaN in their first argument.
maximum = define_lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", b, a), b, a))
minimum = define_lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", b, a), b, a))
# 1 or 0 in each lane.
is_greater = define_lanewise(
    lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), FLOATS([1.0] * LANES), FLOATS(None))
)
# The low bits of each lane, shifted into a float's exponent field.
shift_bits = define_lanewise(
    lambda builder, a, bits: builder.bitcast(
        builder.shl(builder.bitcast(a, INTEGERS), builder.fptoui(bits, INTEGERS)), FLOATS
    )
)


def emit_address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    return builder.gep(builder.bitcast(data, FLOATS.as_pointer()), [values[1]], source_etype=FLOATS)


@intrinsic
def load_vector(_: Any, array: Any, index: Any) -> Any:
    """The `index`-th vector of a contiguous float32 array."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(emit_address(context, builder, signature, values), align=4, typ=FLOATS)

    return vector(array, types.int64), generate_code


@intrinsic
def store_vector(_: Any, array: Any, index: Any, value: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], emit_address(context, builder, signature, values), align=4)

    return types.void(array, types.int64, vector), generate_code


@intrinsic
def broadcast_scalar(_: Any, number: Any) -> Any:
    return vector(number), lambda context, builder, _, values: emit_broadcast(context, builder, values[0], number)


@intrinsic
def sum_lanes(_: Any, value: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function_type = ir.FunctionType(ir.FloatType(), [ir.FloatType(), FLOATS])
        reduce = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.vector.reduce.fadd.v{LANES}f32")
        return builder.call(reduce, [ir.FloatType()(-0.0), values[0]], fastmath=["reassoc"])

    return float32(vector), generate_code


@intrinsic
def count_trailing_zeros(_: Any, word: Any) -> Any:
    return types.int64(uint64), lambda _, builder, __, values: builder.cttz(values[0], cgutils.false_bit)
