"""Arithmetic, comparison and selection."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from .... import torch_api
from ....ir.dtypes import DType
from ..registry import Call, rule
from ..tensors import Tensor, apply, where
from .promotion import promote


def pointwise(names: str, formula: Callable[..., Tensor], **promotion: bool) -> None:
    """Registers a formula over promoted operands under each of the space-separated `names`."""

    def lower(call: Call, *operands: Any) -> Tensor:
        return formula(*promote(call, *operands, **promotion))

    rule(*names.split(), pointwise=True)(lower)


def unary(names: str, formula: Callable[..., Tensor]) -> None:
    """Registers a formula over one tensor, in the type that the result is computed in, and the op's other arguments."""

    def lower(call: Call, x: Tensor, *settings: Any) -> Tensor:
        return formula(x.to(call.dtype).widen(), *settings)

    rule(*names.split(), pointwise=True)(lower)


def _table_op(name: str) -> Callable[..., Tensor]:
    return lambda *operands: apply(name, *operands)


for _name in ("exp", "log", "log2", "log10", "sqrt", "rsqrt", "hypot", "copysign"):
    pointwise(_name, _table_op(_name), to_float=True)
for _name in ("exp2", "expm1", "log1p", "erf", "erfc", "erfinv"):
    pointwise(f"{_name} special_{_name}", _table_op(_name), to_float=True)
pointwise("lgamma special_gammaln", _table_op("lgamma"), to_float=True)
for _name in ("sin", "cos", "tan", "sinh", "cosh", "tanh"):
    pointwise(_name, _table_op(_name), to_float=True)
    pointwise(f"a{_name} arc{_name}", _table_op(f"a{_name}"), to_float=True)
pointwise("atan2 arctan2", _table_op("atan2"), to_float=True)
pointwise("reciprocal", lambda x: 1.0 / x, to_float=True)

pointwise("mul multiply", _table_op("mul"))
pointwise("neg negative", _table_op("neg"))
pointwise("square", lambda x: x * x)
pointwise("abs absolute", lambda x: x if x.dtype is DType.i1 or x.dtype.is_unsigned else abs(x))
pointwise("relu", lambda x: x.maximum(0))
pointwise("maximum max.other", _table_op("max"))
pointwise("minimum min.other", _table_op("min"))
pointwise("fmod", _table_op("rem"))
for _name in ("and", "or", "xor"):
    pointwise(f"bitwise_{_name} __{_name}__", _table_op(_name))
pointwise("bitwise_not", _table_op("not"))
for _name, _also in {"floor": "", "ceil": "", "trunc": "fix", "round.default": ""}.items():
    pointwise(f"{_name} {_also}", lambda x, op=_name: apply(op.partition(".")[0], x) if x.dtype.is_float else x)

_COMPARISONS = {"eq": "", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}
for _name, _also in _COMPARISONS.items():
    pointwise(f"{_name} {_also}", _table_op(_name), round_numbers=True)
pointwise("isnan", Tensor.isnan)


def _logical(name: str) -> None:
    @rule(f"logical_{name}", pointwise=True)
    def lower(call: Call, *operands: Tensor) -> Tensor:
        return apply(name, *(operand.to(DType.i1) for operand in operands))


for _name in ("and", "or", "xor", "not"):
    _logical(_name)


@rule("add", pointwise=True)
def _add(call: Call, x: Any, y: Any, alpha: Any = 1) -> Tensor:
    x, y = promote(call, x, y)
    return x + (y if alpha == 1 else y * alpha)


@rule("sub", "subtract", pointwise=True)
def _sub(call: Call, x: Any, y: Any, alpha: Any = 1) -> Tensor:
    x, y = promote(call, x, y)
    return x - (y if alpha == 1 else y * alpha)


@rule("rsub", pointwise=True)
def _rsub(call: Call, x: Any, y: Any, alpha: Any = 1) -> Tensor:
    return _sub(call, y, x, alpha)


def _overshoots(rest: Tensor, divisor: Tensor) -> Tensor:
    """Whether a quotient that was rounded towards zero, leaving `rest`, lies above the floor."""
    return rest.ne(0) & ((rest < 0) ^ (divisor < 0))


def remainder(x: Tensor, y: Tensor) -> Tensor:
    rest = apply("rem", x, y)
    return where(_overshoots(rest, y), rest + y, rest)


def floor_divide(x: Tensor, y: Tensor) -> Tensor:
    rest = apply("rem", x, y)
    if not x.dtype.is_float:
        return apply("quot", x, y) - _overshoots(rest, y).to(x.dtype)
    # `x / y` can round up to a whole number, but `x - rest` is a multiple of `y`.
    whole = apply("round", (x - rest) / y) - _overshoots(rest, y).to(x.dtype)
    return where(y.eq(0), x / y, where(whole.eq(0), apply("copysign", whole, x / y), whole))


pointwise("remainder", remainder)
pointwise("floor_divide", floor_divide)


@rule("div", "divide", "true_divide", pointwise=True)
def _div(call: Call, x: Any, y: Any, *, rounding_mode: str | None = None) -> Tensor:
    x, y = promote(call, x, y, to_float=rounding_mode is None)
    if rounding_mode == "floor":
        return floor_divide(x, y)
    if rounding_mode is None:
        return x / y
    return apply("trunc", (x / y).to(call.dtype).widen()) if x.dtype.is_float else apply("quot", x, y)


def power(x: Tensor, exponent: Any) -> Tensor:
    """`x` to a tensor or a number. The numbers that eager singles out get the same products and roots as there."""
    if isinstance(exponent, int | float):
        if exponent in (range(-2, 4) if x.dtype.is_float else range(65)):
            result, square, bits = x.like(1), x, abs(int(exponent))
            while bits:
                result, square, bits = square * result if bits & 1 else result, square * square, bits >> 1
            return 1.0 / result if exponent < 0 else result
        if abs(exponent) == 0.5:
            return apply("sqrt" if exponent > 0 else "rsqrt", x)
    if x.dtype.is_float:
        return apply("pow", x, exponent)
    return _integer_power(x, exponent if isinstance(exponent, Tensor) else x.like(exponent))


def _integer_power(x: Tensor, exponent: Tensor) -> Tensor:
    """Squares once for each bit. Every bit counts, since the product wraps around."""
    result, square = x.like(1), x
    for bit in range(int(x.dtype.highest).bit_length()):
        result, square = where((exponent & (1 << bit)).ne(0), result * square, result), square * square
    return where((exponent < 0) & x.ne(1) & x.ne(-1), 0, result)


@rule("pow", pointwise=True)
def _pow(call: Call, base: Any, exponent: Any) -> Tensor:
    x, y = promote(call, base, exponent)
    return power(x, y if isinstance(exponent, Tensor) else exponent)


@rule("float_power", pointwise=True)
def _float_power(call: Call, base: Any, exponent: Any) -> Tensor:
    return power(as_tensor(call, base), exponent.to(call.dtype) if isinstance(exponent, Tensor) else exponent)


@rule("clamp", "clip", pointwise=True)
def clamp(call: Call, x: Tensor, low: Any, high: Any) -> Tensor:
    if call.dtype.kind == "int" and any(_may_lie_outside(call, bound) for bound in (low, high)):
        x = x.to(DType.i64)  # or the bound would wrap
    x, low, high = promote(call, x, low, high)
    x = x if low is None else x.maximum(low)
    return (x if high is None else x.minimum(high)).to(call.dtype.math_type)


rule("clamp_min", pointwise=True)(lambda call, x, low: clamp(call, x, low, None))
rule("clamp_max", pointwise=True)(lambda call, x, high: clamp(call, x, None, high))


def _may_lie_outside(call: Call, bound: Any) -> bool:
    dtype, proves_le = call.dtype, call.graph.ranges.proves_le
    if bound is None or isinstance(bound, Tensor | bool) or (dtype.is_unsigned and _eager_wraps_bounds()):
        return False
    return not (proves_le(int(dtype.lowest), bound) and proves_le(bound, int(dtype.highest)))


@cache
def _eager_wraps_bounds() -> bool:
    """Earlier versions of PyTorch take -1 for 255, and refuse any other bound that the dtype cannot hold."""
    with torch_api.for_real():
        return bool(torch.zeros((), dtype=torch.uint8, device="cpu").clamp(min=-1))


def as_tensor(call: Call, value: Any) -> Tensor:
    """A tensor or a Python number, in the result's dtype."""
    return value.to(call.dtype) if isinstance(value, Tensor) else call.full(value)


@rule("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar", pointwise=True)
def _where(call: Call, condition: Tensor, if_true: Any, if_false: Any) -> Tensor:
    return where(condition.to(DType.i1), as_tensor(call, if_true), as_tensor(call, if_false))


@rule("masked_fill", pointwise=True)
def _masked_fill(call: Call, x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return _where(call, mask, value, x)
