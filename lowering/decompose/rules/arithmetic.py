"""Pointwise ops that take a few steps: signs, shifts, tests for special values, and fused arithmetic."""

import math
import sys
from typing import Any

import torch

from ....ir.dtypes import DType, signed_int
from ..registry import Call, rule
from ..tensors import Tensor, Unsupported, apply, reduce, where
from .pointwise import pointwise, unary
from .promotion import default_float, promote

_MOST_COMPARED = 256
_LARGEST_FINITE = {
    DType.f16: 65504.0,
    DType.bf16: (2 - 2**-7) * 2.0**127,
    DType.f32: (2 - 2**-23) * 2.0**127,
    DType.f64: sys.float_info.max,
}


def is_infinite(x: Tensor) -> Tensor:
    return abs(x).eq(math.inf) if x.dtype.is_float else x.like(False, DType.i1)


def is_finite(x: Tensor) -> Tensor:
    return abs(x) < math.inf if x.dtype.is_float else x.like(True, DType.i1)


pointwise("isinf", is_infinite)
pointwise("isfinite", is_finite)
pointwise("isposinf", lambda x: x.eq(math.inf) if x.dtype.is_float else is_infinite(x))
pointwise("isneginf", lambda x: x.eq(-math.inf) if x.dtype.is_float else is_infinite(x))
pointwise("isreal", lambda x: x.like(True, DType.i1))

unary("sign sgn", lambda x: x if x.dtype is DType.i1 else (x > 0).to(x.dtype) - (x < 0).to(x.dtype))
unary("angle", lambda x: where(x.isnan(), x, where(_points_left(x), math.pi, x.like(0))))
unary("frac", lambda x: x - apply("trunc", x))
unary("deg2rad", lambda x: x * (math.pi / 180))
unary("rad2deg", lambda x: x * (180 / math.pi))
pointwise("heaviside", lambda x, at_zero: where(x.eq(0), at_zero, (x > 0).to(x.dtype)))
pointwise("fmax", lambda x, y: where(x.isnan() | (x < y), y, x))
pointwise("fmin", lambda x, y: where(x.isnan() | (x > y), y, x))


@rule("ldexp", pointwise=True)
def _ldexp(call: Call, x: Tensor, exponent: Tensor) -> Tensor:
    is_exact = x.dtype.is_float and exponent.dtype.is_int
    x, exponent = promote(call, x, exponent, to_float=True)
    if not is_exact:
        return x * apply("pow", 2.0, exponent)
    # The power of two may be out of range where the product is not, but its cube root never is.
    limit = 2400 if x.dtype is DType.f64 else 300  # enough to take any float to zero or infinity
    exponent = exponent.maximum(-limit).minimum(limit)
    third = apply("trunc", exponent / 3)
    return x * apply("exp2", third) * apply("exp2", third) * apply("exp2", exponent - third * 2)


def _points_left(x: Tensor) -> Tensor:
    """Whether -0.0 does depends on the release of PyTorch."""
    counts_zero = bool(torch.tensor(-0.0, device="cpu").angle())
    return (x.bitcast(signed_int(x.dtype.bits)) if counts_zero else x) < 0


@rule("signbit", pointwise=True)
def _signbit(call: Call, x: Tensor) -> Tensor:
    return (x.bitcast(signed_int(x.dtype.bits)) if x.dtype.is_float else x) < 0


@rule("nextafter", pointwise=True)
def _nextafter(call: Call, start: Tensor, goal: Tensor) -> Tensor:
    x, y = promote(call, start, goal)
    if x.dtype is call.dtype:
        return apply("nextafter", x, y)
    # Floats of one sign are ordered as their bits are, and the bits 1 are the one nearest to zero.
    bits = start.to(call.dtype).bitcast(DType.i16)
    moved = where(x.eq(0), where(y < 0, 1 - 2**15, bits.like(1)), where((x < y).eq(x > 0), bits + 1, bits - 1))
    return where(x.ne(y), where(x.isnan() | y.isnan(), math.nan, moved.bitcast(call.dtype)), goal.to(call.dtype))


def _shift(name: str, x: Tensor, amount: Tensor) -> Tensor:
    """A shift by a negative amount, or by the width or more, moves every bit out."""
    is_defined = (amount >= 0) & (amount < x.dtype.bits)
    emptied = apply("shr", x, x.dtype.bits - 1) if name == "shr" and not x.dtype.is_unsigned else 0
    return where(is_defined, apply(name, x, amount & (x.dtype.bits - 1)), emptied)


pointwise("bitwise_left_shift __lshift__", lambda x, amount: _shift("shl", x, amount))
pointwise("bitwise_right_shift __rshift__", lambda x, amount: _shift("shr", x, amount))


@rule("round.decimals", "special_round", pointwise=True)
def _round(call: Call, x: Tensor, *, decimals: int = 0) -> Tensor:
    if not x.dtype.is_float:
        return x
    x, scale = x.widen(), 10.0 ** abs(decimals)
    return apply("round", x / scale) * scale if decimals < 0 else apply("round", x * scale) / scale


@rule("nan_to_num", pointwise=True)
def _nan_to_num(call: Call, x: Tensor, nan: float | None, high: float | None, low: float | None) -> Tensor:
    if not x.dtype.is_float:
        return x
    largest = _LARGEST_FINITE[x.dtype]
    result = where(x.widen().eq(math.inf), largest if high is None else high, x)
    result = where(x.widen().eq(-math.inf), -largest if low is None else low, result)
    return where(x.isnan(), nan or 0.0, result)


@rule("isclose", pointwise=True)
def _isclose(call: Call, x: Tensor, y: Tensor, relative: float, absolute: float, equal_nan: bool) -> Tensor:
    dtype = x.dtype if x.dtype.is_float else default_float()

    def rounded(value: Tensor) -> Tensor:
        return value.to(dtype).widen()

    distance = rounded(abs(rounded(x) - rounded(y)))
    is_near = is_finite(distance) & (distance <= rounded(abs(rounded(rounded(y) * relative)) + absolute))
    is_close = x.widen().eq(y.widen()) | is_near
    return is_close | (x.isnan() & y.isnan()) if equal_nan else is_close


@rule("isin")
def _isin(call: Call, x: Any, members: Any, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    count = members.numel if isinstance(members, Tensor) else 1
    if call.graph.ranges.hint(count) > _MOST_COMPARED:
        raise Unsupported("with so many members, sorting them is faster than comparing each")
    x, members = promote(call, x, members, round_numbers=True)
    matches = x.reshape([*x.shape, 1]).eq(members.reshape([count]))
    found = reduce([matches], [x.rank], "max", [False])[0].reshape(call.shape)
    return ~found if invert else found


def _lerp(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    """Measured from the nearer end, so that the weights 0 and 1 are exact."""
    return where(abs(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1.0 - weight))


pointwise("lerp", _lerp)
pointwise("prims.fma.default", lambda x, y, z: x * y + z)


@rule("addcmul", pointwise=True)
def _addcmul(call: Call, x: Tensor, y: Tensor, z: Tensor, *, value: Any = 1) -> Tensor:
    x, y, z = promote(call, x, y, z)
    return x + y * value * z


@rule("addcdiv", pointwise=True)
def _addcdiv(call: Call, x: Tensor, y: Tensor, z: Tensor, *, value: Any = 1) -> Tensor:
    x, y, z = promote(call, x, y, z, to_float=True)
    return x + y / z * value
