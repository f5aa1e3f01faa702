"""The table of instructions: each form that the evaluator runs, with the types of its operands."""

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

_TYPE = re.compile(r"pred|[bsu](8|16|32|64)|[su]16x2|f(16|32|64)|bf16|tf32|(f16|bf16|e4m3|e5m2)x2")
_ELEMENT_BITS = {"pred": 1, "e4m3": 8, "e5m2": 8}

# Takes the form and its sources, and gives the result. All are int64: integers by value, and floats as their bits.
Meaning = Callable[..., Any]
MeaningT = TypeVar("MeaningT", bound=Meaning)


@dataclass(frozen=True)
class Type:
    name: str

    @property
    def element(self) -> "Type":
        return Type(self.name.removesuffix("x2"))

    @property
    def is_pair(self) -> bool:
        return self.name.endswith("x2")

    @property
    def bits(self) -> int:
        element = self.element.name
        return (_ELEMENT_BITS.get(element) or int(element.lstrip("bsuft"))) << self.is_pair

    @property
    def is_signed(self) -> bool:
        return self.name[0] == "s" and not self.is_pair

    @property
    def is_float(self) -> bool:
        return "f" in self.name or self.name[0] == "e"

    def wrap(self, value: Tensor) -> Tensor:
        """The low bits of `value`, extended as this type asks."""
        spare = 64 - self.bits
        return value << spare >> spare if self.is_signed or not spare else value & (1 << self.bits) - 1

    def split(self, value: Tensor) -> list[Tensor]:
        """The elements of a register, from its low end."""
        element = self.element
        return [element.wrap(value >> shift) for shift in range(0, self.bits, element.bits)]

    def join(self, low: Tensor, high: Tensor) -> Tensor:
        return low & (1 << self.bits // 2) - 1 | high << self.bits // 2


@dataclass(frozen=True)
class Form:
    """An instruction with all its modifiers and types, such as `add.rn.f32`."""

    opcode: str
    name: str
    modifiers: frozenset[str]
    types: tuple[Type, ...]
    result: Type
    sources: tuple[Type, ...]
    meaning: Meaning

    @property
    def type(self) -> Type:
        """Of one element of the last type in the opcode."""
        return self.types[-1].element

    def has(self, modifier: str) -> bool:
        return modifier in self.modifiers

    def choice(self, options: dict[str, Any], default: Any = None) -> Any:
        """The option that one of the modifiers names."""
        return next((option for name, option in options.items() if name in self.modifiers), default)


Key = tuple[str, frozenset[str], tuple[Type, ...]]
FORMS: dict[Key, Form] = {}


def key_of(opcode: str) -> Key:
    """The assembler takes modifiers in any order."""
    name, *parts = opcode.split(".")
    types = tuple(Type(part) for part in parts if _TYPE.fullmatch(part))
    return name, frozenset(part for part in parts if not _TYPE.fullmatch(part)), types


def instruction(operands: str, *patterns: str) -> Callable[[MeaningT], MeaningT]:
    """Registers the meaning of the opcodes in `patterns`, whose braces expand as in a shell.

    `operands` has the type of the result and then of each source: `T` is the opcode's last type, `D` its first, and
    `W` is twice as wide as `T`.
    """

    def register(meaning: MeaningT) -> MeaningT:
        for pattern in patterns:
            pieces = [piece.split(",") for piece in re.split(r"[{}]", pattern)]
            for opcode in map("".join, itertools.product(*pieces)):
                key = key_of(opcode)
                first, last = key[2][0], key[2][-1]
                named = {"T": last, "D": first, "W": Type(f"{last.name[0]}{2 * last.bits}")}
                result, *sources = (named.get(word, Type(word)) for word in operands.split())
                assert key not in FORMS, f"two meanings for {opcode}"
                FORMS[key] = Form(opcode, *key, result, tuple(sources), meaning)
        return meaning

    return register


def on_each_half(meaning: Meaning) -> Meaning:
    """Extends a meaning to the types that pack two elements into a register."""

    def run(form: Form, *sources: Tensor) -> Tensor:
        if not form.result.is_pair:
            return meaning(form, *sources)
        halves = zip(*(type_.split(source) for type_, source in zip(form.sources, sources)))
        return form.result.join(*(meaning(form, *half) for half in halves))

    return run
