"""The operands of an instruction: registers, numbers, and vectors of those."""

import ast
import operator
import re
import struct
from dataclasses import dataclass
from fractions import Fraction

import torch
from torch import Tensor

from ....ir.dtypes import DType
from ....ir.errors import StepwellError
from .table import Type

_FLOAT_BITS = re.compile(r"(?P<minus>-?)0(?:[fF](?P<single>[0-9a-fA-F]{8})|[dD](?P<double>[0-9a-fA-F]{16}))")
_DECIMAL = re.compile(r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?")
_MAY_BE_UNSIGNED = re.compile(r"[U~%&|^]|[0-9a-fA-F]{16}")
_OPERATORS = {ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert, ast.Mult: operator.mul}
_OPERATORS |= {ast.Add: operator.add, ast.Sub: operator.sub, ast.BitAnd: operator.and_, ast.BitOr: operator.or_}
_OPERATORS |= {ast.BitXor: operator.xor, ast.LShift: lambda a, b: a << b % 64, ast.RShift: lambda a, b: a >> b % 64}
# The assembler's division rounds towards zero, and its remainder is of unsigned numbers.
_OPERATORS |= {ast.Div: lambda a, b: int(Fraction(a, b)), ast.Mod: lambda a, b: a % 2**64 % (b % 2**64)}


@dataclass(frozen=True, eq=False)
class Register:
    bits: int

    def read(self, state: "State") -> Tensor:
        return state[self]

    def write(self, state: "State", value: Tensor, where: Tensor | None) -> None:
        state[self] = value if where is None else torch.where(where, value, self.read(state))


class State(dict[Register, Tensor]):
    """One int64 for each register and run of the asm. Bits beyond a register's width mean nothing."""

    def __init__(self, inputs: dict[Register, Tensor], filler: int) -> None:
        super().__init__(inputs)
        self.filler = filler  # what a register holds until it is written
        self.has_read_filler = False

    def __missing__(self, register: Register) -> Tensor:
        self.has_read_filler = True
        return torch.tensor([self.filler])


@dataclass(frozen=True)
class Constant:
    value: int

    def read(self, state: State) -> Tensor:
        return torch.tensor([DType.i64.convert(self.value)])


@dataclass(frozen=True)
class Negated:
    predicate: Register

    def read(self, state: State) -> Tensor:
        return ~self.predicate.read(state)


@dataclass(frozen=True)
class Vector:
    """`{low, high}` in a `mov`."""

    parts: tuple[Register | Constant, ...]
    part_type: Type

    def read(self, state: State) -> Tensor:
        total = torch.tensor([0])
        for position, part in enumerate(self.parts):
            total = total | self.part_type.wrap(part.read(state)) << position * self.part_type.bits
        return total

    def write(self, state: State, value: Tensor, where: Tensor | None) -> None:
        for position, part in enumerate(self.parts):
            assert isinstance(part, Register)
            part.write(state, value >> position * self.part_type.bits, where)


def read_constant(text: str, type_: Type) -> Constant:
    """A float, or an integer expression, as an operand of `type_`."""
    exact = _FLOAT_BITS.fullmatch(text)
    if not exact and not _DECIMAL.fullmatch(text):
        if type_.is_float:
            raise StepwellError(f"'{text}' is no .{type_.name} operand")
        value = _integer(text)
        return Constant(value != 0 if type_.bits == 1 else value)
    if type_.name not in ("f32", "b32", "f64", "b64"):
        raise StepwellError(f"'{text}' is no .{type_.name} operand")
    if exact:
        digits = exact["single"] or exact["double"]
        if 4 * len(digits) == type_.bits:
            return Constant(int(digits, 16) ^ bool(exact["minus"]) << type_.bits - 1)
        (number,) = struct.unpack(">f" if exact["single"] else ">d", bytes.fromhex(digits))
        number = -number if exact["minus"] else number
    else:
        number = float(text)
    packed = struct.pack(">f", DType.f32.convert(number)) if type_.bits == 32 else struct.pack(">d", number)
    return Constant(int.from_bytes(packed))


def _integer(text: str) -> int:
    def value_of(node: ast.expr) -> int:
        match node:
            case ast.Constant(value=int(value)):
                return value
            case ast.UnaryOp() if type(node.op) in _OPERATORS:
                return _OPERATORS[type(node.op)](value_of(node.operand))
            case ast.BinOp() if type(node.op) in _OPERATORS:
                return int(DType.i64.convert(_OPERATORS[type(node.op)](value_of(node.left), value_of(node.right))))
        raise SyntaxError

    if re.search(r"/|>>", text) and _MAY_BE_UNSIGNED.search(text):
        raise StepwellError(f"it divides and shifts right only signed constants, and '{text}' may hold others")
    python = re.sub(r"\b0(?=[0-7])", "0o", re.sub(r"(?<=[0-9a-fA-F])U\b", "", text))
    try:
        return value_of(ast.parse(python, mode="eval").body)
    except ZeroDivisionError:
        raise StepwellError(f"'{text}' divides by zero") from None
    except (SyntaxError, RecursionError, MemoryError):  # the last two are how Python's parser gives up
        raise StepwellError(f"'{text}' is neither a declared register nor a number") from None
