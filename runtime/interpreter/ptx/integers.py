"""Integer arithmetic. Results wrap when they are written, so only 64-bit operands need care."""

import torch
from torch import Tensor

from .table import Form, Type, instruction, on_each_half

INTEGERS = "{s16,s32,s64,u16,u32,u64}"
_TOP_BIT = -(2**63)
_WORD = 2**32 - 1


def in_order(value: Tensor, type_: Type) -> Tensor:
    """A key that compares as the type does, where an int64 holds an unsigned value."""
    return value if type_.is_signed else value ^ _TOP_BIT


def shift_in_zeros(value: Tensor, count: Tensor | int) -> Tensor:
    return value >> count & ~(torch.tensor(_TOP_BIT) >> count << 1)


def _saturated(form: Form, value: Tensor) -> Tensor:
    return value.clamp(-(2**31), 2**31 - 1) if form.has("sat") else value


@instruction("T T T", "{add,sub}." + INTEGERS, "{add,sub}.sat.s32", "add.{s16x2,u16x2}")
@on_each_half
def _add(form: Form, a: Tensor, b: Tensor) -> Tensor:
    return _saturated(form, a + b if form.name == "add" else a - b)


def _high_product(type_: Type, a: Tensor, b: Tensor) -> Tensor:
    if type_.bits < 64:
        return a * b >> type_.bits
    a_low, a_high, b_low, b_high = a & _WORD, shift_in_zeros(a, 32), b & _WORD, shift_in_zeros(b, 32)
    middle = a_high * b_low + shift_in_zeros(a_low * b_low, 32)
    high = a_high * b_high + shift_in_zeros(middle, 32) + shift_in_zeros(a_low * b_high + (middle & _WORD), 32)
    return high - (a < 0) * b - (b < 0) * a if type_.is_signed else high


@instruction("T T T", "mul.{lo,hi}." + INTEGERS)
@instruction("W T T", "mul.wide.{s16,s32,u16,u32}")
@instruction("T T T T", "mad.{lo,hi}." + INTEGERS, "mad.hi.sat.s32")
@instruction("W T T W", "mad.wide.{s16,s32,u16,u32}")
def _multiply(form: Form, a: Tensor, b: Tensor, c: Tensor | int = 0) -> Tensor:
    return _saturated(form, (_high_product(form.type, a, b) if form.has("hi") else a * b) + c)


def _unsigned_quotient(a: Tensor, b: Tensor) -> Tensor:
    even = torch.where(b > 0, shift_in_zeros(a, 1) // b.clamp(min=1) << 1, 0)
    return even + ((a - even * b) ^ _TOP_BIT >= b ^ _TOP_BIT)


@instruction("T T T", "{div,rem}." + INTEGERS)
def _divide(form: Form, a: Tensor, b: Tensor) -> Tensor:
    """PTX leaves the result of a division by zero to the machine."""
    if form.type.is_signed:
        quotient = _unsigned_quotient(a.abs(), b.abs()) * a.sign() * b.sign()
    else:
        quotient = _unsigned_quotient(a, b)
    return torch.where(b == 0, -1, quotient if form.name == "div" else a - quotient * b)


@instruction("T T", "{abs,neg}.{s16,s32,s64}")
def _change_sign(form: Form, a: Tensor) -> Tensor:
    return a.abs() if form.name == "abs" else -a


@instruction("T T T", "{min,max}." + INTEGERS, "{min,max}.{s16x2,u16x2}", "{min,max}.relu.{s16x2,s32}")
@on_each_half
def _extreme(form: Form, a: Tensor, b: Tensor) -> Tensor:
    chosen = torch.where((in_order(a, form.type) < in_order(b, form.type)) == (form.name == "min"), a, b)
    return chosen.clamp(min=0) if form.has("relu") else chosen


@instruction("T T T T", "sad." + INTEGERS)
def _add_distance(form: Form, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return c + torch.where(in_order(a, form.type) < in_order(b, form.type), b - a, a - b)


@instruction("b32 D T b32", "dp4a.{s32,u32}.{s32,u32}", "dp2a.{lo,hi}.{s32,u32}.{s32,u32}")
def _dot_product(form: Form, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    count = 4 if form.name == "dp4a" else 2
    left, right = Type(f"{form.types[0].name[0]}{32 // count}"), Type(f"{form.type.name[0]}8")
    b = b >> 16 * form.has("hi")
    return c + sum(left.wrap(a >> left.bits * part) * right.wrap(b >> 8 * part) for part in range(count))
