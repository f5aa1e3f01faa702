"""Moves, logic, shifts, bit fields and byte permutations."""

import operator

import torch
from torch import Tensor

from .integers import INTEGERS, shift_in_zeros
from .table import Form, instruction

LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}

# For each mode of `prmt`, the selector that each value of the last operand's low two bits stands for.
_SELECTORS = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


@instruction("T T", "mov.{pred,b16,b32,b64,f32,f64}", "mov." + INTEGERS)
def _move(form: Form, a: Tensor) -> Tensor:
    return a


@instruction("T T T", "{and,or,xor}.{pred,b16,b32,b64}")
def _logic(form: Form, a: Tensor, b: Tensor) -> Tensor:
    return LOGIC[form.name](a, b)


@instruction("T T", "not.{pred,b16,b32,b64}", "cnot.{b16,b32,b64}")
def _not(form: Form, a: Tensor) -> Tensor:
    return ~a if form.name == "not" else (a == 0).long()


@instruction("T T T T b8", "lop3.b32")
def _truth_table(form: Form, a: Tensor, b: Tensor, c: Tensor, table: Tensor) -> Tensor:
    result = torch.zeros_like(a)
    for row in range(8):
        matches = (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        result = result | matches & -(table >> row & 1)
    return result


@instruction("T T u32", "shl.{b16,b32,b64}", "shr.{b16,b32,b64}", "shr." + INTEGERS)
def _shift(form: Form, a: Tensor, count: Tensor) -> Tensor:
    most = count.clamp(max=63)
    if form.type.is_signed:
        return a >> most
    return torch.where(count > 63, 0, a << most if form.name == "shl" else shift_in_zeros(a, most))


@instruction("T T T u32", "shf.{l,r}.{clamp,wrap}.b32")
def _funnel_shift(form: Form, low: Tensor, high: Tensor, count: Tensor) -> Tensor:
    count = count.clamp(max=32) if form.has("clamp") else count & 31
    return (high << 32 | low) >> (32 - count if form.has("l") else count)


@instruction("T T T T", "prmt.b32{,.f4e,.b4e,.rc8,.ecl,.ecr,.rc16}")
def _permute(form: Form, low: Tensor, high: Tensor, selector: Tensor) -> Tensor:
    if mode := form.choice(_SELECTORS):
        selector = torch.tensor(mode)[selector & 3]
    result = torch.zeros_like(low)
    for position in range(4):
        choice = selector >> 4 * position
        byte = (high << 32 | low) >> 8 * (choice & 7) & 255
        result = result | torch.where(choice & 8 != 0, 255 * (byte >> 7), byte) << 8 * position
    return result


def _each_bit(form: Form, a: Tensor) -> Tensor:
    return a[:, None] >> torch.arange(form.type.bits) & 1


def _length(form: Form, a: Tensor) -> Tensor:
    """The number of bits up to the highest that is set."""
    return (_each_bit(form, a) * torch.arange(1, form.type.bits + 1)).amax(1)


@instruction("u32 T", "{popc,clz}.{b32,b64}")
def _count(form: Form, a: Tensor) -> Tensor:
    return _each_bit(form, a).sum(1) if form.name == "popc" else form.type.bits - _length(form, a)


@instruction("u32 T", "bfind{,.shiftamt}.{s32,s64,u32,u64}")
def _find_highest(form: Form, a: Tensor) -> Tensor:
    length = _length(form, a ^ a >> 63 if form.type.is_signed else a)
    return torch.where(length == 0, -1, form.type.bits - length if form.has("shiftamt") else length - 1)


@instruction("T T", "brev.{b32,b64}")
def _reverse(form: Form, a: Tensor) -> Tensor:
    return (_each_bit(form, a).flip(1) << torch.arange(form.type.bits)).sum(1)


def _ones(count: Tensor) -> Tensor:
    return torch.where(count > 63, -1, (1 << count.clamp(0, 63)) - 1)


def _position(form: Form, value: Tensor) -> Tensor:
    """PTX asks for one below 256. Of a larger one, only the 32-bit instructions ignore the rest."""
    return value & 255 if form.type.bits == 32 else value


@instruction("T T u32 u32", "bfe.{s32,s64,u32,u64}")
def _extract_field(form: Form, a: Tensor, start: Tensor, length: Tensor) -> Tensor:
    start, length, width = _position(form, start), _position(form, length), form.type.bits
    inside = _ones(torch.minimum(length, width - start))
    sign = a >> (start + length - 1).clamp(0, width - 1) & (length > 0) & form.type.is_signed
    return a >> start.clamp(max=63) & inside | -sign & ~inside


@instruction("T T T u32 u32", "bfi.{b32,b64}")
def _insert_field(form: Form, field: Tensor, base: Tensor, start: Tensor, length: Tensor) -> Tensor:
    start, length = _position(form, start), _position(form, length)
    inside = _ones(start + length) & ~_ones(start)
    return field << start.clamp(max=63) & inside | base & ~inside
