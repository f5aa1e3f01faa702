"""How Triton spells types and constants."""

import ast
import math
import struct
from functools import cache

from ...ir.dtypes import DType, Number
from ..printing import fill

_SPECIAL_NAMES = {DType.i1: "int1", DType.ui8: "uint8"}
_POINTER_NAMES = {"i1": "u1", "ui8": "u8", "f16": "fp16", "f32": "fp32", "f64": "fp64"}


def type_name(dtype: DType) -> str:
    return f"tl.{_SPECIAL_NAMES.get(dtype, dtype.torch_name)}"


def pointer_name(dtype: DType) -> str:
    return f"*{_POINTER_NAMES.get(dtype.name, dtype.name)}"


@cache
def is_infix(template: str) -> bool:
    return isinstance(ast.parse(template, mode="eval").body, ast.BinOp | ast.Compare)


def has_literal(value: Number, dtype: DType) -> bool:
    """Whether a Python literal survives beside a tensor of `dtype`. Triton drops the sign of -0.0."""
    return dtype is not DType.i1 and not (value == 0 and math.copysign(1, value) < 0)


def literal(value: Number) -> ast.expr:
    return fill(f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else repr(value))


def is_typed_as(value: Number, dtype: DType) -> bool:
    """Whether Triton gives a Python literal this very dtype when it stands alone."""
    is_single = dtype is DType.f32 and (value == 0 or not math.isfinite(value) or abs(value) >= 2**-126)
    return has_literal(value, dtype) and (is_single or dtype is DType.i32)


def constant(value: Number, dtype: DType, shape: tuple[int, ...] = ()) -> ast.expr:
    sizes = list(shape)
    if dtype.is_float and not has_literal(value, dtype):
        (bits,) = struct.unpack("<i", struct.pack("<f", value))
        zero = f"tl.full({sizes}, {bits}, tl.int32).to(tl.float32, bitcast=True)"
        return fill(zero if dtype is DType.f32 else f"{zero}.to({type_name(dtype)})")
    return fill(f"tl.full({sizes}, a, {type_name(dtype)})", literal(value))
