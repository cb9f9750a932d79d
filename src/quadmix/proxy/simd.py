"""A vector type for Numba, which by itself keeps no running sums in vector registers. LLVM maps it to any processor.

Vectors are float32. An array of uint16 holds bf16 values, which are widened by a load and rounded by a store.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, extending, njit, types
from numba.core.cgutils import get_or_insert_function
from numba.core.codegen import get_host_cpu_features
from numpy.typing import NDArray

Singles = NDArray[np.float32]
Values = NDArray[Any]  # float32, or bf16 as uint16
intrinsic: Any = extending.intrinsic  # its type hints keep the first parameter, which callers leave out


_GIVEN = vars(config)["CPU_FEATURES"]  # by NUMBA_CPU_NAME or NUMBA_CPU_FEATURES
_FEATURES = get_host_cpu_features() if _GIVEN is None else _GIVEN
_REGISTER = 16 if "+avx512f" in _FEATURES else 8  # floats
_HAS_BF16 = "+avx512bf16" in _FEATURES
_PARTS = 2
LANES = _PARTS * _REGISTER  # it divides a head's width
STEP = 4  # running sums in `products`; their eight registers keep two multipliers busy

_FLOATS, _INTEGERS, _SHORTS = (ir.VectorType(k, _REGISTER) for k in (ir.FloatType(), ir.IntType(32), ir.IntType(16)))
# 2^x on [−½, ½] to 2e-7, highest power first
_EXP2 = (1.5353362e-4, 1.3398874e-3, 9.618437e-3, 5.5503324e-2, 0.24022648, 0.6931472, 1.0)


class _BFloat(ir.Type):
    """LLVM's own type, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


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


def _parts(builder: Any, vector: Any) -> list[Any]:
    return [builder.extract_value(vector, number) for number in range(_PARTS)]


def _is_bf16(array: Any) -> bool:
    return array.dtype == types.uint16


def _addresses(context: Any, builder: Any, kind: Any, place: Any, unit: Any) -> list[Any]:
    """Of `_PARTS` consecutive values of the type `unit`. `place` is an array of that `kind`, and an index."""
    first = builder.gep(context.make_array(kind)(context, builder, place[0]).data, [place[1]])
    return [builder.gep(builder.bitcast(first, unit.as_pointer()), [ir.IntType(32)(n)]) for n in range(_PARTS)]


def _rounded(builder: Any, floats: Any) -> Any:
    """Integers whose upper halves are the nearest bf16 values."""
    return builder.add(builder.bitcast(floats, _INTEGERS), _INTEGERS(0x8000))


def _lower(builder: Any, integers: Any) -> Any:
    return builder.bitcast(builder.shl(integers, _INTEGERS(16)), _FLOATS)


def _upper(builder: Any, integers: Any) -> Any:
    return builder.bitcast(builder.and_(integers, _INTEGERS(-0x10000)), _FLOATS)


def _everywhere(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_FLOATS(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _INTEGERS(None))


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    """From a contiguous array, at an index into it as if it were flat. Bounds are not checked."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        addresses = _addresses(context, builder, array, arguments, _SHORTS if _is_bf16(array) else _FLOATS)
        parts = [builder.load(address, align=array.dtype.bitwidth // 8) for address in addresses]
        return _join(builder, [_lower(builder, builder.zext(p, _INTEGERS)) if _is_bf16(array) else p for p in parts])

    return _VECTOR(array, types.intp), emit


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        parts = _parts(builder, arguments[2])
        if _is_bf16(array):
            parts = [builder.trunc(builder.lshr(_rounded(builder, part), _INTEGERS(16)), _SHORTS) for part in parts]
        for part, address in zip(parts, _addresses(context, builder, array, arguments[:2], parts[0].type), strict=True):
            builder.store(part, address, align=array.dtype.bitwidth // 8)

    return types.void(array, types.intp, _VECTOR), emit


@intrinsic
def store_rows(typing: Any, array: Any, index: Any, first: Any, second: Any) -> Any:
    """Two rows of a right factor of `products`, in 2 × LANES places. In bf16, their values alternate."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data, index, *vectors = arguments
        rows = [_parts(builder, vector) for vector in vectors]
        if _is_bf16(array):
            evens = (builder.lshr(_rounded(builder, part), _INTEGERS(16)) for part in rows[0])
            odds = (builder.and_(_rounded(builder, part), _INTEGERS(-0x10000)) for part in rows[1])
            rows = [list(map(builder.or_, evens, odds))]
        for number, row in enumerate(rows):
            at = builder.add(index, index.type(number * LANES))
            for part, address in zip(row, _addresses(context, builder, array, (data, at), row[0].type), strict=True):
                builder.store(part, address, align=4)

    return types.void(array, types.intp, _VECTOR, _VECTOR), emit


@intrinsic
def splat(typing: Any, value: Any) -> Any:
    """The value in every lane."""
    return _VECTOR(types.float32), lambda context, builder, signature, arguments: _join(
        builder, [_everywhere(builder, arguments[0])] * _PARTS
    )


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


def _add_pairs(builder: Any, a: Any, b: Any, total: Any) -> Any:
    """Each lane of `a` and `b` holds two bf16 values. Both of their products are added to the lane's total."""
    if _HAS_BF16:
        pairs = ir.VectorType(_BFloat(), 2 * _REGISTER)
        kind = ir.FunctionType(_FLOATS, [_FLOATS, pairs, pairs])
        function = get_or_insert_function(builder.module, kind, "llvm.x86.avx512bf16.dpbf16ps.512")
        return builder.call(function, [total, *(builder.bitcast(each, function.args[1].type) for each in (a, b))])
    for half in (_lower, _upper):
        total = _call(builder, "fmuladd", *(half(builder, builder.bitcast(x, _INTEGERS)) for x in (a, b)), total)
    return total


@intrinsic
def _add_terms(typing: Any, a: Any, at: Any, b: Any, b_at: Any, total: Any) -> Any:
    """`total` plus the next `_terms` terms of a sum in `products`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        left = _addresses(context, builder, a, arguments[:2], ir.FloatType())[0]
        left = _everywhere(builder, builder.load(left, align=4))
        rights = [builder.load(each, align=4) for each in _addresses(context, builder, b, arguments[2:4], _FLOATS)]
        add_to = _add_pairs if _is_bf16(a) else lambda builder, *registers: _call(builder, "fmuladd", *registers)
        pairs = zip(rights, _parts(builder, arguments[4]), strict=True)
        return _join(builder, [add_to(builder, left, *pair) for pair in pairs])

    return (_VECTOR(a, types.intp, b, types.intp, _VECTOR), emit) if a.dtype == b.dtype else None


@intrinsic
def _terms(typing: Any, array: Any) -> Any:
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, 2 if _is_bf16(array) else 1)


@njit(forceinline=True)
def products(
    a: Values, at: int, down: int, across: int, b: Values, b_at: int, b_step: int, depth: int
) -> tuple[object, ...]:
    """For each i < STEP, Σ over k < depth of a[at + i × down + k × across] × the vector at b_at + k × b_step.

    In bf16, `across` must be 1, and `b` be written by `store_rows`.
    """
    c0 = c1 = c2 = c3 = splat(0)
    for step in range(depth // _terms(a)):
        k = step * _terms(a)
        index, b_index = at + k * across, b_at + k * b_step
        c0 = _add_terms(a, index, b, b_index, c0)
        c1 = _add_terms(a, index + down, b, b_index, c1)
        c2 = _add_terms(a, index + 2 * down, b, b_index, c2)
        c3 = _add_terms(a, index + 3 * down, b, b_index, c3)
    return c0, c1, c2, c3
