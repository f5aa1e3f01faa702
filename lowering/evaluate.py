"""Scalar ops on Python numbers, wherever every GPU is sure to give the same bits."""

import math
import operator
import struct
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from xdsl.ir import Operation, SSAValue

from ..dialects import scalar
from ..ir.dtypes import DType, Number
from ..ir.types import dtype_of

_PLAIN: dict[str, Callable[..., Any]] = {
    name: getattr(operator, name)
    for name in ("add", "sub", "mul", "neg", "abs", "xor", "eq", "ne", "lt", "le", "gt", "ge")
} | {"and": operator.and_, "or": operator.or_}
_ROUNDINGS = {"floor": math.floor, "ceil": math.ceil, "trunc": math.trunc, "round": round}

# Library functions may be an ulp or two off, except at the points that IEEE 754 and CUDA both fix.
_KEEP_ZERO = ("sqrt", "expm1", "log1p", "erf", "erfinv", "sin", "tan", "asin", "atan", "sinh", "tanh", "asinh", "atanh")
_FIXED_POINTS = {(name, 0.0): 1.0 for name in ("exp", "exp2", "exp2_flushed", "cos", "cosh")}
_FIXED_POINTS |= {
    (name, at): value for name in ("log", "log2", "log10") for at, value in ((0.0, -math.inf), (1.0, 0.0))
}


def bits_of(number: Number) -> str:
    """A key that keeps the two zeros apart, and under which a NaN equals itself."""
    return repr(number)


def evaluate(op: Operation, *operands: Number) -> Number | None:
    """The op's result, or None if approximation or an FMA could change it."""
    dtype = dtype_of(op.results[0])
    if isinstance(op, scalar.ConstantOp):
        return dtype.convert(op.value)
    if isinstance(op, scalar.SelectOp):
        return operands[1] if operands[0] else operands[2]
    if isinstance(op, scalar.CastOp):
        (value,) = operands
        is_undefined = isinstance(value, float) and dtype.is_int and not dtype.lowest <= value <= dtype.highest
        is_rounded_twice = dtype.is_float and (abs(value) > 2**24 if isinstance(value, int) else dtype.bits == 16
                                               and bits_of(DType.f32.convert(value)) != bits_of(value))  # fmt: skip
        return None if is_undefined or is_rounded_twice else dtype.convert(value)
    if isinstance(op, scalar.BitcastOp):
        return _from_bits(operands[0], dtype) if dtype_of(op.source).is_int else None
    if not isinstance(op, scalar.TableOp):
        return None
    on = _on_floats if dtype_of(op.operands[0]).is_float else _on_integers
    result = on(op.SPEC.name, dtype_of(op.operands[0]), *operands)
    return None if result is None else dtype.convert(result)


def constant_behind(value: SSAValue, depth: int = 1) -> Number | None:
    """What a value is, if it comes from constants by at most `depth` ops."""
    op = value.owner
    if not isinstance(op, scalar.ElementwiseOp) or (op.operands and depth == 0):
        return None
    numbers = [number for operand in op.operands if (number := constant_behind(operand, depth - 1)) is not None]
    return evaluate(op, *numbers) if len(numbers) == len(op.operands) else None


def _from_bits(bits: Any, dtype: DType) -> Number:
    if dtype.is_int:
        return dtype.convert(bits)
    raw = (bits % 2**dtype.bits).to_bytes(dtype.itemsize, "little")
    return (
        struct.unpack("<f", bytes(2) + raw)[0]
        if dtype is DType.bf16
        else struct.unpack(f"<{'efd'[dtype.bits // 32]}", raw)[0]
    )


def _on_integers(name: str, dtype: DType, a: Any, b: Any = None) -> Number | None:
    if name in _PLAIN:
        return _PLAIN[name](a) if b is None else _PLAIN[name](a, b)
    if name in ("shl", "shr"):
        return (a << b if name == "shl" else a >> b) if 0 <= b < dtype.bits else None
    if name in ("quot", "rem"):
        return None if b == 0 else math.trunc(Fraction(a, b)) if name == "quot" else a - b * math.trunc(Fraction(a, b))
    if name == "not":
        return not a if dtype is DType.i1 else ~a
    return {"max": max, "min": min}[name](a, b)


def _on_floats(name: str, dtype: DType, a: Any, b: Any = None) -> Number | None:
    if name == "mul" and math.isfinite(a) and math.isfinite(b):
        rounded = dtype.convert(a * b)
        return rounded if math.isfinite(rounded) and Fraction(rounded) == Fraction(a) * Fraction(b) else None
    if name in _PLAIN:
        return _PLAIN[name](a) if b is None else _PLAIN[name](a, b)
    if name in ("max", "min"):
        if math.isnan(a) or math.isnan(b):
            return math.nan
        return None if a == b and bits_of(a) != bits_of(b) else max(a, b) if name == "max" else min(a, b)
    if name in _ROUNDINGS:
        return math.copysign(_ROUNDINGS[name](a), a) if math.isfinite(a) else a
    if name == "div":
        return a / b if a == 0 and 2**-126 <= abs(b) <= 2**126 else None
    return a if a == 0 and name in _KEEP_ZERO else _FIXED_POINTS.get((name, a))
