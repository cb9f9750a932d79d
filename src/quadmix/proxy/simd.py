"""A vector type for Numba, which by itself keeps no running sums in vector registers. LLVM maps it to any processor."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, njit, types
from numba.core.cgutils import get_or_insert_function
from numba.core.codegen import get_host_cpu_features
from numpy.typing import NDArray

Singles = NDArray[np.float32]
intrinsic: Any = extending.intrinsic  # its type hints keep the first parameter, which callers leave out

_REGISTER = 16 if "+avx512f" in get_host_cpu_features() else 8  # floats
_PARTS = 2
LANES = _PARTS * _REGISTER  # it divides a head's width
STEP = 4  # running sums in `products`; their eight registers keep two multipliers busy

_FLOATS, _INTEGERS = (ir.VectorType(kind, _REGISTER) for kind in (ir.FloatType(), ir.IntType(32)))
# 2^x on [−½, ½] to 2e-7, highest power first
_EXP2 = (1.5353362e-4, 1.3398874e-3, 9.618437e-3, 5.5503324e-2, 0.24022648, 0.6931472, 1.0)


class _Vector(types.Type):
    """LANES float32 values."""


_VECTOR = _Vector("quadmix_vector")


@extending.register_model(_Vector)
class _Model(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, ir.ArrayType(_FLOATS, _PARTS))


def _join(builder: Any, parts: list[Any]) -> Any:
    whole = ir.Constant(ir.ArrayType(_FLOATS, _PARTS), None)
    for number, part in enumerate(parts):
        whole = builder.insert_value(whole, part, number)
    return whole


def _addresses(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    first = builder.gep(context.make_array(signature.args[0])(context, builder, arguments[0]).data, [arguments[1]])
    return [builder.gep(builder.bitcast(first, _FLOATS.as_pointer()), [ir.IntType(32)(n)]) for n in range(_PARTS)]


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    """From a contiguous array, at an index into it as if it were flat. Bounds are not checked."""
    return _VECTOR(array, types.intp), lambda context, builder, *call: _join(
        builder, [builder.load(address, align=4) for address in _addresses(context, builder, *call)]
    )


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for number, address in enumerate(_addresses(context, builder, signature, arguments)):
            builder.store(builder.extract_value(arguments[2], number), address, align=4)

    return types.void(array, types.intp, _VECTOR), emit


@intrinsic
def splat(typing: Any, value: Any) -> Any:
    """The value in every lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(_FLOATS(None), arguments[0], ir.IntType(32)(0))
        return _join(builder, [builder.shuffle_vector(first, first, _INTEGERS(None))] * _PARTS)

    return _VECTOR(types.float32), emit


def _lanewise(operands: int, operation: Callable[..., Any]) -> Any:
    """The signature and code of `operation(builder, *registers)` on whole vectors."""
    return _VECTOR(*[_VECTOR] * operands), lambda context, builder, signature, vectors: _join(
        builder, [operation(builder, *(builder.extract_value(v, n) for v in vectors)) for n in range(_PARTS)]
    )


def _call(builder: Any, name: str, *registers: Any) -> Any:
    kind = ir.FunctionType(_FLOATS, [_FLOATS] * len(registers))
    return builder.call(get_or_insert_function(builder.module, kind, f"llvm.{name}.v{_REGISTER}f32"), registers)


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _exp2(builder: Any, x: Any) -> Any:
    x = _larger(builder, _FLOATS(-127.0), x)  # whose power has all bits 0
    x = builder.select(builder.fcmp_ordered("<", _FLOATS(127.0), x), _FLOATS(127.0), x)
    whole = _call(builder, "rint", x)
    fraction, power = builder.fsub(x, whole), _FLOATS(_EXP2[0])
    for coefficient in _EXP2[1:]:
        power = _call(builder, "fmuladd", power, fraction, _FLOATS(coefficient))
    exponent = builder.shl(builder.add(builder.fptosi(whole, _INTEGERS), _INTEGERS(127)), _INTEGERS(23))
    return builder.fmul(power, builder.bitcast(exponent, _FLOATS))


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """a × b + c"""
    return _lanewise(3, lambda builder, *registers: _call(builder, "fmuladd", *registers))


@intrinsic
def exp2(typing: Any, x: Any) -> Any:
    """It is 0 from −127 down, and grows no more from 127 up."""
    return _lanewise(1, _exp2)


def _binary(operation: Callable[..., Any]) -> Any:
    return intrinsic(lambda typing, a, b: _lanewise(2, operation))


add, subtract, maximum = _binary(ir.IRBuilder.fadd), _binary(ir.IRBuilder.fsub), _binary(_larger)
multiply, divide = _binary(ir.IRBuilder.fmul), _binary(ir.IRBuilder.fdiv)


@njit(forceinline=True)
def products(
    a: Singles, at: int, down: int, across: int, b: Singles, b_at: int, b_step: int, depth: int
) -> tuple[object, ...]:
    """For each i < STEP, Σ over k < depth of a[at + i × down + k × across] × the vector at b_at + k × b_step."""
    c0 = c1 = c2 = c3 = splat(0)
    for k in range(depth):
        lanes, index = load(b, b_at + k * b_step), at + k * across
        # Unsigned, so that Numba does not test for an index from the end.
        c0 = fma(splat(a[np.uintp(index)]), lanes, c0)
        c1 = fma(splat(a[np.uintp(index + down)]), lanes, c1)
        c2 = fma(splat(a[np.uintp(index + 2 * down)]), lanes, c2)
        c3 = fma(splat(a[np.uintp(index + 3 * down)]), lanes, c3)
    return c0, c1, c2, c3
