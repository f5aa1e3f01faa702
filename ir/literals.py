"""The values that ops hold as settings, and their text: Python-like literals, dtypes and symbolic integers."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from xdsl.ir import Data
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from . import limits
from .dtypes import DType
from .symbolic import FUNCTIONS, SYMBOL_NAME, check_integers, is_symbolic, plain, product, symbol, to_text, total


@dataclass(frozen=True)
class Ref:
    """Stands for the operand, argument or result at `position`, inside nested arguments. Written `#0`."""

    position: int


@dataclass(frozen=True)
class Named:
    """A constant that only its reader understands, such as `device("cpu")` or `memory_format("channels_last")`."""

    kind: str
    value: Any = None


PROGRAM_DEVICE = Named("device")
_NAMED_KINDS = ("device", "layout", "memory_format", "operator", "region", "complex")
_KEYWORDS: dict[str, Any] = {"none": None, "true": True, "false": False, "inf": math.inf, "nan": math.nan}
_KEYWORDS |= DType.__members__


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        items = [map_leaves(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    return function(value)


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def _float_text(value: float) -> str:
    if not math.isfinite(value):
        return repr(value)
    digits, marker, exponent = repr(value).partition("e")
    return f"{digits}{'' if '.' in digits else '.0'}{marker}{exponent}"  # MLIR's lexer wants the point


def _string_text(value: str) -> str:
    plain_bytes = set(range(0x20, 0x7F)) - set(b'"\\')
    return '"' + "".join(chr(byte) if byte in plain_bytes else f"\\{byte:02X}" for byte in value.encode()) + '"'


def format_literal(value: Any, format_ref: Callable[[Ref], str] = lambda ref: f"#{ref.position}") -> str:
    def text(item: Any) -> str:
        match item:
            case None | bool():
                return str(item).lower()
            case int() | DType():
                return str(item)
            case float():
                return _float_text(item)
            case str():
                return _string_text(item)
            case Ref():
                return format_ref(item)
            case Named(kind, inner):
                return kind if inner is None else f"{kind}({text(inner)})"
            case list():
                return f"[{', '.join(map(text, item))}]"
            case tuple():
                return f"({', '.join(map(text, item))}{',' if len(item) == 1 else ''})"
            case dict():
                return "{" + ", ".join(f"{text(key)}: {text(inner)}" for key, inner in item.items()) + "}"
            case _ if is_symbolic(item):
                return to_text(item)
            case _:
                raise TypeError(f"a {type(item).__name__} cannot be written in IR text")

    return text(value)


def _is_condition(value: Any) -> bool:
    return isinstance(value, bool) or (is_symbolic(value) and (value.is_Relational or value.is_Boolean))


class LiteralParser:
    """Reads one literal. `parse_ref` reads whatever stands for a `Ref`, and returns None at anything else."""

    def __init__(self, parser: AttrParser, parse_ref: Callable[[], Ref | None] | None = None) -> None:
        self.parser = parser
        self.parse_ref = parse_ref or self._parse_numbered_ref

    def parse(self) -> Any:
        terms = [self._parse_product()]
        while sign := self.parser.parse_optional_punctuation("+") or self.parser.parse_optional_punctuation("-"):
            self._integer(terms[0])
            term = self._integer(self._parse_product())
            terms.append(term if sign == "+" else -term)
        return terms[0] if len(terms) == 1 else total(terms)

    def _integer(self, value: Any) -> Any:
        if type(value) is not int and not getattr(value, "is_Expr", is_symbolic(value) and value.is_integer):
            self.parser.raise_error(f"expected an integer or a size, not {format_literal(value)}")
        return value

    def _parse_product(self) -> Any:
        factors = [self._parse_atom()]
        while self.parser.parse_optional_punctuation("*"):
            self._integer(factors[0])
            factors.append(self._integer(self._parse_atom()))
            limits.within(limits.OPERANDS, len(factors), "the factors of a size")
        if len(factors) == 1:
            return factors[0]
        check_integers(value := product(factors))
        return value

    def _parse_numbered_ref(self) -> Ref | None:
        text = self.parser._current_token.text
        return Ref(int(self.parser._consume_token().text[1:])) if text[:1] == "#" and text[1:].isdigit() else None

    def _parse_atom(self) -> Any:
        parser = self.parser
        if parser.parse_optional_punctuation("-"):
            value = self._parse_atom()
            return -value if isinstance(value, float) else -self._integer(value)
        if (ref := self.parse_ref()) is not None:
            return ref
        opening = parser._current_token.text
        if opening == "[":
            return parser.parse_comma_separated_list(parser.Delimiter.SQUARE, self.parse)
        if opening == "{":
            return dict(parser.parse_comma_separated_list(parser.Delimiter.BRACES, self._parse_entry))
        if opening == "(":
            return self._parse_parenthesised()
        if (string := parser.parse_optional_str_literal()) is not None:
            return string
        if (number := parser.parse_optional_number()) is not None:
            if isinstance(number, int):
                check_integers(number)
            return number
        return self._parse_name()

    def _parse_entry(self) -> tuple[Any, Any]:
        key = self.parse()
        if isinstance(key, list | dict):
            self.parser.raise_error("a key must be a string, a number or a tuple")
        self.parser.parse_punctuation(":")
        return key, self.parse()

    def _parse_parenthesised(self) -> Any:
        self.parser.parse_punctuation("(")
        items = []
        while not self.parser.parse_optional_punctuation(")"):
            items.append(self.parse())
            if not self.parser.parse_optional_punctuation(","):
                self.parser.parse_punctuation(")")
                return items[0] if len(items) == 1 else tuple(items)
        return tuple(items)

    def _parse_name(self) -> Any:
        parser = self.parser
        where = parser._current_token.span
        name = parser.parse_optional_identifier()
        if name in _KEYWORDS:
            return _KEYWORDS[name]
        if name in _NAMED_KINDS:
            return Named(name, self._parse_parenthesised() if parser._current_token.text == "(" else None)
        if name in FUNCTIONS:
            arguments = parser.parse_comma_separated_list(parser.Delimiter.PAREN, self.parse)
            joins_conditions = name in ("and", "or")
            if not joins_conditions and len([self._integer(argument) for argument in arguments]) != 2:
                parser.raise_error(f"{name} takes two arguments", where)
            if joins_conditions and not all(map(_is_condition, arguments)):
                parser.raise_error(f"{name} takes conditions", where)
            return plain(FUNCTIONS[name][0](*arguments))
        if name is None or not SYMBOL_NAME.fullmatch(name):
            parser.raise_error("expected a value" + (f", not the unknown name '{name}'" if name else ""), where)
        return symbol(name)


class Literal:
    """A value compared by its text, under which `1`, `1.0` and `true` differ and NaN equals itself."""

    def __init__(self, value: Any) -> None:
        self.value = value

    @cached_property
    def text(self) -> str:
        return format_literal(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Literal) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return self.text


@irdl_attr_definition
class LiteralAttr(Data[Literal]):
    name = "prim.literal"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Literal:
        with parser.in_angle_brackets():
            return Literal(LiteralParser(parser).parse())

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data.text}>")
