"""PTX that turns two bytes into two 16-bit floats.

A float from 2^m to 2^(m+1), where m is the number of its stored digits, counts in ones. So an integer that is put into
those digits becomes 2^m plus itself, with no conversion, and one exact subtraction leaves the integer.
"""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...ir.dtypes import DType, Number
from ..evaluate import bits_of
from .values import is_exact_in

_DIGITS = {DType.bf16: 7, DType.f16: 10}
_FIRST_WITH_FP8 = 89
_FROM_E4M3 = "{ .reg .b16 pair; cvt.u16.u32 pair, x; cvt.rn.f16x2.e4m3x2 x, pair; }"
_SPREADS = ("0x4140", "0x4342")  # for `prmt`: the first or second two bytes, each in the low half of a float


@dataclass(frozen=True)
class Decoder:
    name: str
    steps: str  # from two bytes in `x` to two floats in `x`
    dtype: DType
    spreads: tuple[str, str] = _SPREADS

    def settings(self, pack: int) -> dict[str, Any]:
        """For an inline asm on 2 or 4 bytes."""
        pairs = pack // 2
        asm = f".reg .b32 bytes, x, y, z; {'cvt.u32.u16' if pack == 2 else 'mov.b32'} bytes, ${pairs};"
        for pair in range(pairs):
            asm += f"\nprmt.b32 x, bytes, 0, {self.spreads[pair]}; {self.steps} mov.b32 ${pair}, x;"
        return {"asm": asm, "constraints": "=r,h" if pack == 2 else "=r,=r,r", "pack": pack}


def find_decoder(table: Sequence[Number], dtype: DType, capability: int) -> Decoder | None:
    """Instructions that give `table[byte]`, which are in `dtype` if they can be and else in f16."""
    if dtype not in _DIGITS or not all(is_exact_in(value, dtype) for value in table):
        return None
    wanted = list(map(bits_of, table))
    if capability >= _FIRST_WITH_FP8 and wanted == [bits_of(_e4m3(byte)) for byte in range(256)]:
        return Decoder("e4m3 floats", _FROM_E4M3, DType.f16, ("0x4410", "0x4432"))
    if wanted == [bits_of(struct.unpack("<e", bytes([0, byte]))[0]) for byte in range(256)]:
        return Decoder("e5m2 floats", "", DType.f16, ("0x1404", "0x3424"))  # which are the high halves of f16s
    if not all(math.isfinite(value) and value == int(value) and abs(value) <= 512 for value in table):
        return None
    least, width = int(min(table)), int(max(table) - min(table)).bit_length()
    for shift in range(9 - width) if width else ():
        for sign in (0, 1 << width - 1):
            if wanted == [bits_of(float(least + (byte >> shift & 2**width - 1 ^ sign))) for byte in range(len(table))]:
                return _integers(shift, width, sign, least, dtype)
    return None


def _integers(shift: int, width: int, sign: int, least: int, dtype: DType) -> Decoder | None:
    """`least + (field ^ sign)`, for the field of `width` bits that starts `shift` bits up."""
    unit = 2 ** _DIGITS[dtype]
    steps = [f"shr.u32 x, x, {shift};"] * (shift > 0)

    def into_digits(target: str, mask: int, flips: int = 0) -> str:
        return f"lop3.b32 {target}, x, {_twice(mask)}, {_twice(_bits(unit, dtype) | flips)}, 0x6a;"  # (a & b) ^ c

    def plus(target: str, first: str, factor: int, second: str) -> str:  # sm_80 has no other arithmetic on bf16
        return f"mov.b32 z, {_twice(_bits(factor, dtype))}; fma.rn.{dtype}x2 {target}, {first}, z, {second};"

    if width <= _DIGITS[dtype]:
        offset = least - unit
        steps.append(into_digits("x", 2**width - 1, sign))
    else:  # the eighth bit lands in the exponent, where it doubles 128
        offset = least + 128
        steps += [into_digits("y", 0x80, sign ^ 0x80), into_digits("x", 0x7F), plus("x", "y", -1, "x")]
    if not is_exact_in(offset, dtype):
        return None
    steps += [f"mov.b32 y, {_twice(_bits(offset, dtype))};", plus("x", "x", 1, "y")] if offset else []
    return Decoder(f"{width}-bit integers", " ".join(steps), dtype)


def _bits(value: int, dtype: DType) -> int:
    raw = struct.pack("<e", value) if dtype is DType.f16 else struct.pack("<f", value)[2:]
    return int.from_bytes(raw, "little")


def _twice(half: int) -> str:
    return f"0x{half:04x}{half:04x}"


def _e4m3(byte: int) -> float:
    exponent, digits = byte >> 3 & 15, byte & 7
    magnitude = math.nan if byte & 0x7F == 0x7F else (digits + 8 * (exponent > 0)) * 2.0 ** (max(exponent, 1) - 10)
    return -magnitude if byte & 0x80 else magnitude
