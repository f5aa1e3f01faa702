"""Element types."""

import math
import struct
from enum import Enum
from typing import Literal

Kind = Literal["bool", "int", "float", "complex"]
Number = bool | int | float


class DType(Enum):
    """An element type. A member's name is its spelling in IR text."""

    i1 = ("bool", "bool", 8)
    i8 = ("int8", "int", 8)
    i16 = ("int16", "int", 16)
    i32 = ("int32", "int", 32)
    i64 = ("int64", "int", 64)
    ui8 = ("uint8", "int", 8)
    ui16 = ("uint16", "int", 16)
    ui32 = ("uint32", "int", 32)
    ui64 = ("uint64", "int", 64)
    f16 = ("float16", "float", 16)
    bf16 = ("bfloat16", "float", 16)
    f32 = ("float32", "float", 32)
    f64 = ("float64", "float", 64)
    f8E4M3FN = ("float8_e4m3fn", "float", 8)
    f8E4M3FNUZ = ("float8_e4m3fnuz", "float", 8)
    f8E5M2 = ("float8_e5m2", "float", 8)
    f8E5M2FNUZ = ("float8_e5m2fnuz", "float", 8)
    f8E8M0FNU = ("float8_e8m0fnu", "float", 8)
    f4E2M1FNx2 = ("float4_e2m1fn_x2", "float", 8)
    c32 = ("complex32", "complex", 32)
    c64 = ("complex64", "complex", 64)
    c128 = ("complex128", "complex", 128)

    def __init__(self, torch_name: str, kind: Kind, bits: int) -> None:
        self.torch_name = torch_name
        self.kind: Kind = kind
        self.bits = bits
        self.itemsize = bits // 8
        self.is_float = kind == "float"
        self.is_int = kind == "int"
        self.is_unsigned = torch_name.startswith("uint")

    def __str__(self) -> str:
        return self.name

    @property
    def is_computable(self) -> bool:
        """Whether kernels work on this type. Ops on the others are left to eager PyTorch."""
        return self in _COMPUTABLE

    @property
    def math_type(self) -> "DType":
        """The type that arithmetic on this one is done in."""
        return DType.f32 if self.is_float and self.bits < 32 else self

    @property
    def lowest(self) -> Number:
        if self.is_int:
            return 0 if self.is_unsigned else -(2 ** (self.bits - 1))
        return -math.inf if self.is_float else False

    @property
    def highest(self) -> Number:
        if self.is_int:
            return int(self.lowest) + 2**self.bits - 1
        return math.inf if self.is_float else True

    def convert(self, value: Number) -> Number:
        """`value` as a cast to this type leaves it: floats round to nearest even, integers wrap."""
        if self.kind == "bool":
            return bool(value)
        if self.is_int:
            return (int(value) - int(self.lowest)) % 2**self.bits + int(self.lowest)
        if self is DType.f64 or not math.isfinite(value):
            return float(value)
        single = _round_through("<f", value)
        if self is DType.bf16:
            (bits,) = struct.unpack("<I", struct.pack("<f", single))
            bits = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
            return struct.unpack("<f", struct.pack("<I", bits))[0]
        return _round_through("<e", single) if self is DType.f16 else single


def _round_through(struct_format: str, value: float) -> float:
    try:
        return struct.unpack(struct_format, struct.pack(struct_format, value))[0]
    except OverflowError:
        return math.copysign(math.inf, value)


_COMPUTABLE = frozenset(DType[name] for name in ("i1", "i8", "i16", "i32", "i64", "ui8", "f16", "bf16", "f32", "f64"))
BY_TORCH_NAME = {dtype.torch_name: dtype for dtype in DType}


def signed_int(bits: int) -> DType:
    return DType[f"i{bits}"]
