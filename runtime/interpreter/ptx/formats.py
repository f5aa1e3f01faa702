"""Floats of each width to and from f64, in every rounding mode."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .table import Form, Type

QUIET = 1 << 51  # the bit that makes a NaN of f64 quiet

# How each mode rounds to a whole number.
ROUNDINGS = {"rn": torch.round, "rz": torch.trunc, "rm": torch.floor, "rp": torch.ceil}
ROUNDINGS["rna"] = lambda value: (value.abs() + 0.5).floor().copysign(value)


def _power_of_two(exponent: Tensor) -> Tensor:
    return (exponent + 1023 << 52).view(torch.float64)


@dataclass(frozen=True)
class Format:
    """A format that is narrower than f64."""

    exponent_bits: int
    fraction_bits: int
    has_infinity: bool = True

    @property
    def bias(self) -> int:
        return 2 ** (self.exponent_bits - 1) - 1

    @property
    def nan(self) -> int:
        """The one NaN that arithmetic gives: all bits but the sign."""
        return 2 ** (self.exponent_bits + self.fraction_bits) - 1

    @property
    def largest(self) -> int:
        return self.nan - (2**self.fraction_bits if self.has_infinity else 1)

    def decode(self, bits: Tensor) -> Tensor:
        magnitude = bits & self.nan
        exponent = (magnitude >> self.fraction_bits).clamp(min=1)
        digits = magnitude - (exponent - 1 << self.fraction_bits)
        value = digits * _power_of_two(exponent - self.bias - self.fraction_bits)
        value = torch.where(magnitude > self.largest, math.inf, value)
        value = torch.where(magnitude > self.largest + self.has_infinity, math.nan, value)
        return torch.where(bits > self.nan, -value, value)

    def encode(self, value: Tensor, rounding: str, stays_finite: bool) -> Tensor:
        exponent = ((value.abs().view(torch.int64) >> 52) - 1023).clamp(1 - self.bias, self.bias + 2)
        digits = ROUNDINGS[rounding](value * _power_of_two(self.fraction_bits - exponent)).abs()
        magnitude = (exponent + self.bias - 1 << self.fraction_bits) + digits.nan_to_num().clamp(max=2**32).long()
        overflows = (value.isinf() | ~_rounds_inwards(value, rounding)) & (not stays_finite)
        magnitude = torch.minimum(magnitude, self.largest + overflows.long())
        return torch.where(value.isnan(), self.nan, magnitude + value.signbit() * (self.nan + 1))


FORMATS = {"f32": Format(8, 23), "tf32": Format(8, 10), "f16": Format(5, 10), "bf16": Format(8, 7)}
FORMATS |= {"e5m2": Format(5, 2), "e4m3": Format(4, 3, has_infinity=False)}


def _rounds_inwards(value: Tensor, rounding: str) -> Tensor:
    if rounding in ("rm", "rp"):
        return value.signbit() == (rounding == "rp")
    return torch.full_like(value, rounding == "rz", dtype=torch.bool)


def rounding_of(form: Form) -> str:
    return next((mode for mode in ROUNDINGS if form.has(mode)), "rn")


def _flushed(form: Form, type_: Type, value: Tensor) -> Tensor:
    """`.ftz` makes subnormals zero. In a conversion it does so only to those of f32, and not on their way to f16."""
    if not form.has("ftz") or (form.name == "cvt" and (type_.name != "f32" or form.result.name == "f16")):
        return value
    return torch.where(value.abs() < 2.0 ** (1 - FORMATS[type_.name].bias), value * 0, value)


def decode(form: Form, bits: Tensor) -> Tensor:
    """A source of the instruction as an f64."""
    if form.type.name == "f64":
        return bits.view(torch.float64)
    return _flushed(form, form.type, FORMATS[form.type.name].decode(bits))


def encode(form: Form, value: Tensor, excess: Tensor | None = None) -> Tensor:
    """The instruction's result. `value` is the f64 nearest to the exact one, which lies on the side of `excess`."""
    type_, rounding = form.result.element, rounding_of(form)
    if excess is not None:
        neighbour = value.nextafter(excess * math.inf)
        if type_.name != "f64":  # an odd last bit stands for the digits that were lost, so that none is rounded twice
            moves = value.view(torch.int64) & 1 == 0
        else:
            moves = (rounding != "rn") & (_rounds_inwards(value, rounding) == (neighbour.abs() < value.abs()))
        value = torch.where(moves & (excess.abs() > 0), neighbour, value)
    if form.has("sat"):
        value = torch.where(value > 0, value.clamp(max=1), 0)
    if form.has("relu"):
        value = torch.where(value <= 0, 0, value)
    if type_.name == "f64":
        return value.view(torch.int64)
    format_ = FORMATS[type_.name]
    bits = format_.encode(value, rounding, form.has("satfinite"))
    if form.has("ftz"):  # a result is subnormal if it is so with all its digits, as twice it would have them
        is_flushed = _flushed(form, type_, format_.decode(format_.encode(2 * value, rounding, False)) / 2) == 0
        bits = torch.where(is_flushed, bits & format_.nan + 1, bits)
    return bits << 13 if type_.name == "tf32" else bits


def with_payloads(form: Form, result: Tensor, *sources: Tensor) -> Tensor:
    """Only f64 arithmetic keeps the bits of a NaN: it gives the first of `sources` that is one, made quiet."""
    if form.type.name == "f64":
        for source in reversed(sources):
            result = torch.where(
                result.view(torch.float64).isnan() & decode(form, source).isnan(), source | QUIET, result
            )
    return result


def exact_sum(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest f64 to the sum, and what that leaves out."""
    total = a + b
    part_of_b = total - a
    return total, (a - (total - part_of_b)) + (b - part_of_b)
