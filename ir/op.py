"""The base of all ops: IRDL definitions with plain Python settings, and one syntax that reads like a call.

    %results = dialect.op @label(%operands, setting=value) : result types (%region arguments) { ... } loc(...)

Operand types are not written, so a value must be defined before it is used.
"""

import re
import types
import typing
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, Self, TypeVar

from xdsl.dialects.builtin import FileLineColLoc
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.irdl import IRDLOperation, irdl_op_definition, opt_prop_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from .literals import Literal, LiteralAttr, LiteralParser, Ref, format_literal

_REQUIRED: Any = object()


class _Setting:
    def __init__(self, default: Any) -> None:
        self.default = default


def setting(default: Any = _REQUIRED) -> Any:
    """Declares a property that reads and writes as a plain value. One that has its default is left out of the text."""
    return _Setting(default)


class Op(IRDLOperation):
    SETTINGS: ClassVar[dict[str, tuple[Any, Any]]] = {}  # name: (annotation, default)
    LABEL: ClassVar[str | None] = None  # the setting that is written `@label`
    UNNAMED: ClassVar[str | None] = None  # the setting that is written without its name
    SEPARATOR: ClassVar[str] = ", "
    REMOVABLE: ClassVar[bool] = False

    @property
    def is_removable(self) -> bool:
        """Whether the op can go when nothing uses its results."""
        return self.REMOVABLE

    @classmethod
    def make(
        cls,
        operands: Sequence[SSAValue] = (),
        results: Sequence[Attribute] = (),
        blocks: Sequence[Block] = (),
        **settings: Any,
    ) -> Self:
        op = cls.create(operands=operands, result_types=results, regions=[Region(block) for block in blocks])
        for key, value in settings.items():
            op.set(key, value)
        return op

    def set(self, key: str, value: Any) -> None:
        default = self.SETTINGS[key][1]
        if type(value) is type(default) and value == default:
            self.properties.pop(key, None)
        else:
            self.properties[key] = LiteralAttr(Literal(value))

    def settings(self) -> dict[str, Any]:
        """The settings that differ from their defaults."""
        return {key: getattr(self, key) for key in self.SETTINGS if key in self.properties}

    def check(self) -> None:
        """The op's own rules, which may rely on its operands, results and settings being of the declared kinds."""

    def verify_(self) -> None:
        for key, (annotation, default) in self.SETTINGS.items():
            require(key in self.properties or default is not _REQUIRED, f"the setting '{key}' is missing")
            if not _conforms(getattr(self, key), annotation):
                choices = ", ".join(map(format_literal, _choices(annotation)))
                advice = f"; choose from {choices}" if choices else ""
                raise VerifyException(f"the setting '{key}' has a value of the wrong kind{advice}")
        self.check()

    def argument_texts(self, operands: list[str]) -> list[str]:
        settings = {key: format_literal(value) for key, value in self.settings().items() if key != self.LABEL}
        return operands + [text if key == self.UNNAMED else f"{key}={text}" for key, text in settings.items()]

    @classmethod
    def settings_from(cls, positional: list[Any], named: dict[str, Any]) -> dict[str, Any]:
        """The inverse of `argument_texts`. Operands arrive as `Ref`s."""
        literals = [value for value in positional if not isinstance(value, Ref)]
        if len(literals) > (cls.UNNAMED is not None):
            raise ValueError(f"{cls.name} takes values and named settings")
        return named | ({cls.UNNAMED: literals[0]} if cls.UNNAMED and literals else {})

    def print(self, printer: Printer) -> None:
        if self.LABEL:
            printer.print_string(" ")
            printer.print_symbol_name(getattr(self, self.LABEL))
        printer.print_string("(")
        # Operands are named by the printer as it meets them, so the text is cut at marks that stand for them.
        text = self.SEPARATOR.join(self.argument_texts([f"\0{position}\0" for position in range(len(self.operands))]))
        for count, piece in enumerate(text.split("\0")):
            printer.print_ssa_value(self.operands[int(piece)]) if count % 2 else printer.print_string(piece)
        printer.print_string(")")
        printer.print_op_attributes(self.attributes, print_keyword=True)
        if self.results:
            printer.print_string(" : ")
            printer.print_list(self.result_types, printer.print_attribute)
        for region in self.regions:
            printer.print_string(" (")
            printer.print_list(region.block.args, printer.print_block_argument)
            printer.print_string(") ")
            printer.print_region(region, print_entry_block_args=False)
        if isinstance(self.location, FileLineColLoc) and not printer.print_debuginfo:
            printer.print_string(" ")
            printer.print_attribute(self.location)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start = parser.pos
        label = {cls.LABEL: parser.parse_symbol_name().data} if cls.LABEL else {}
        operands, positional, named = _parse_arguments(parser)
        attributes = parser.parse_optional_attr_dict_with_keyword()
        results = []
        if parser.parse_optional_punctuation(":"):
            results = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
        regions = []
        while parser._current_token.text == "(":
            regions.append(parser.parse_region(_parse_region_arguments(parser)))
        try:
            settings = cls.settings_from(positional, named) | label
        except ValueError as error:
            parser.raise_error(str(error), start)
        op = cls.create(operands=operands, result_types=results, regions=regions)
        op.attributes.update(attributes.data if attributes else {})
        for key, value in settings.items():
            if key not in cls.SETTINGS:
                parser.raise_error(f"{cls.name} has no setting '{key}' (it has: {', '.join(cls.SETTINGS)})", start)
            op.set(key, value)
        return op


def _parse_region_arguments(parser: Parser) -> list[Parser.Argument]:
    def parse_one() -> Parser.Argument:
        argument = parser.parse_argument()
        argument.location = parser.parse_optional_location()
        return argument

    return parser.parse_comma_separated_list(parser.Delimiter.PAREN, parse_one)


_SETTING_NAME = re.compile(r"\w+\s*=")


def _parse_arguments(parser: Parser) -> tuple[list[SSAValue], list[Any], dict[str, Any]]:
    operands: list[SSAValue] = []
    positional: list[Any] = []
    named: dict[str, Any] = {}

    def parse_operand() -> Ref | None:
        if (operand := parser._parse_optional_operand_without_type()) is None:
            return LiteralParser(parser).parse_ref()
        operands.append(operand)
        return Ref(len(operands) - 1)

    def parse_one() -> None:
        if _SETTING_NAME.match(parser.lexer.input.content, parser.pos):
            key = parser.parse_identifier()
            parser.parse_punctuation("=")
            named[key] = LiteralParser(parser, parse_operand).parse()
        else:
            positional.append(LiteralParser(parser, parse_operand).parse())

    parser.parse_comma_separated_list(parser.Delimiter.PAREN, parse_one)
    return operands, positional, named


def _choices(annotation: Any) -> list[Any]:
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [choice for inner in typing.get_args(annotation) for choice in _choices(inner)]


def _conforms(value: Any, annotation: Any) -> bool:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return any(_conforms(value, option) for option in arguments)
    if origin is typing.Literal:
        return value in arguments
    if origin is list:
        return isinstance(value, list) and all(_conforms(item, arguments[0]) for item in value)
    return annotation is Any or isinstance(value, origin or annotation)


OpT = TypeVar("OpT", bound=Op)


def define(cls: type[OpT]) -> type[OpT]:
    """`irdl_op_definition`, with each `setting()` made a property that unwraps its attribute."""
    for base in reversed(cls.__mro__):
        for key, field in list(vars(base).items()):
            if isinstance(field, _Setting):
                base.SETTINGS = base.SETTINGS | {key: (base.__annotations__[key], field.default)}
                base.__annotations__["SETTINGS"] = ClassVar[dict]  # or IRDL takes it for a field
                setattr(base, key, opt_prop_def(LiteralAttr))
    defined = irdl_op_definition(cls)
    for key, (_, default) in cls.SETTINGS.items():
        setattr(defined, key, _accessor(key, default))
    return defined


def _accessor(key: str, default: Any) -> property:
    def read(op: Any) -> Any:
        attribute = op.properties.get(key)
        return default if attribute is None else attribute.data.value

    return property(read, lambda op, value: op.set(key, value))


def require(holds: object, message: str) -> None:
    if not holds:
        raise VerifyException(message)


def source_of(op: Operation) -> str | None:
    """`file:line` of the code that an op came from."""
    return source_at(op.location)


def source_at(where: Attribute | None) -> str | None:
    return f"{where.filename.data}:{where.line.data}" if isinstance(where, FileLineColLoc) else None


def name_value(value: SSAValue, name: str | None) -> SSAValue:
    """Gives `value` a name for dumps and generated code, whatever characters `name` holds."""
    stem = re.sub(r"(_\d*)+$", "", re.sub(r"[^A-Za-z0-9_]", "_", name or "")).lstrip("_0123456789")
    value.name_hint = stem or None
    return value


def structural_key(op: Operation, numbering: dict[SSAValue, int] | None = None) -> Hashable:
    """Equal for ops that compute the same from the same operands. Unlike xDSL's comparison, it sees result types."""
    numbering = {} if numbering is None else numbering
    regions = []
    for block in (block for region in op.regions for block in region.blocks):
        for argument in block.args:
            numbering[argument] = len(numbering)
        regions.append((block.arg_types, tuple(structural_key(inner, numbering) for inner in block.ops)))
    operands = tuple(numbering.get(operand, operand) for operand in op.operands)
    for result in op.results:
        numbering[result] = len(numbering)
    settings = frozenset(op.properties.items()), frozenset(op.attributes.items())
    return op.name, operands, op.result_types, settings, tuple(regions)
