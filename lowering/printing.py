"""What the two kernel emitters share: printing IR as a Python function that reads as a person would write it.

Expressions are syntax trees, so that parentheses fall only where they are needed.
"""

import ast
import builtins
import keyword
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from xdsl.ir import Operation, SSAValue

from ..dialects import scalar
from ..dialects.inline_asm import InlineAsmOp
from ..ir.dtypes import DType
from ..ir.types import dtype_of

_RESULT_NAMES = {"add": "summed", "sub": "difference", "mul": "product", "select": "chosen"}
_RESULT_NAMES |= {"div": "ratio", "quot": "quotient", "rem": "remainder", "max": "larger", "min": "smaller"}
_LONGEST_INLINED, _LONGEST_LINE = 56, 120  # characters


class _Filler(ast.NodeTransformer):
    def __init__(self, parts: dict[str, ast.expr]) -> None:
        self.parts = parts

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self.parts.get(node.id, node)


def fill(template: str, *operands: ast.expr) -> ast.expr:
    """`template` with `a`, `b`, `c`, ... replaced by the operands."""
    return _Filler(dict(zip("abcdefgh", operands))).visit(ast.parse(template, mode="eval").body)


def listed(opening: str, items: Sequence[str], closing: str, depth: int = 0) -> list[str]:
    """The lines of a call or a definition: one if that fits, and else one for each item."""
    line = f"{opening}({', '.join(items)}){closing}"
    if 4 * depth + len(line) <= _LONGEST_LINE:
        return [line]
    return [f"{opening}(", *(f"    {item}," for item in items), f"){closing}"]


def describe(op: scalar.ElementwiseOp) -> str:
    """A name for a value that the program did not name."""
    if isinstance(op, scalar.CastOp | scalar.BitcastOp):
        return f"{op.source.name_hint or 'as'}_{dtype_of(op.result)}"
    kind = op.name.removeprefix("scalar.")
    return "holds" if dtype_of(op.result) is DType.i1 else _RESULT_NAMES.get(kind, kind)


class Names:
    def __init__(self, taken: Iterable[str]) -> None:
        self.taken = {*taken, *keyword.kwlist, *dir(builtins)}

    def fresh(self, hint: str | None) -> str:
        stem = re.sub(r"[^A-Za-z0-9_]", "_", hint or "").lstrip("_0123456789") or "t"
        name, count = stem, 1
        while name in self.taken:
            count += 1
            name = f"{stem}_{count}"
        self.taken.add(name)
        return name


class FunctionPrinter:
    def __init__(self, outer: Names) -> None:
        self.names = Names(outer.taken)
        self.lines: list[str] = []
        self.depth = 1
        self.expressions: dict[SSAValue, ast.expr] = {}

    def definition(self, name: str, parameters: Sequence[str]) -> str:
        return "\n".join([*listed(f"def {name}", parameters, ":"), *(self.lines or ["    pass"])])

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    @contextmanager
    def indented(self, header: str) -> Iterator[None]:
        self.line(header)
        self.depth += 1
        start = len(self.lines)
        yield
        if len(self.lines) == start:
            self.line("pass")
        self.depth -= 1

    def fresh(self, hint: str | None) -> str:
        return self.names.fresh("value" if hint and hint.startswith("combine") else hint)

    def declare(self, value: SSAValue, hint: str | None = None) -> str:
        name = self.fresh(value.name_hint or hint)
        self.expressions[value] = ast.Name(name)
        return name

    def assign(self, targets: Sequence[str], expression: ast.expr) -> None:
        parts = expression.elts if isinstance(expression, ast.Tuple) else [expression]
        self.line(f"{', '.join(targets)} = {', '.join(map(ast.unparse, parts))}")

    def define(self, value: SSAValue, expression: ast.expr, hint: str | None = None) -> None:
        """Gives a value a line of its own if it has a name, several uses or a long expression."""
        uses = [use.operation for use in value.uses]
        is_local = len(uses) == 1 and uses[0].parent is value.owner.parent and not self.repeats_operands(uses[0])  # type: ignore[union-attr]
        is_anonymous = value.name_hint in (None, "offset", "mask", "lanes", "origin", "to")
        if is_local and is_anonymous and len(ast.unparse(expression)) <= _LONGEST_INLINED:
            self.expressions[value] = expression
        else:
            self.assign([self.declare(value, hint)], expression)

    def declare_outputs(self, op: InlineAsmOp) -> list[str]:
        """A name for each output of an asm, by which `op` and its siblings are known from here on."""
        users = {sibling.output: sibling.result.name_hint for sibling in op.siblings}
        hints = [users.get(output, "unused") for output in range(len(op.signature.outputs))]
        names = [self.fresh("asm" if hint in (None, "inline_asm_elementwise") else hint) for hint in hints]
        self.expressions |= {sibling.result: ast.Name(names[sibling.output]) for sibling in op.siblings}
        return names

    def repeats_operands(self, op: Operation) -> bool:
        """Whether the text of an op holds its operands more than once."""
        raise NotImplementedError

    def of(self, value: SSAValue) -> ast.expr:
        """An expression that has the value's own dtype."""
        raise NotImplementedError

    def tuple_of(self, values: Sequence[SSAValue]) -> ast.expr:
        return self.of(values[0]) if len(values) == 1 else ast.Tuple([self.of(value) for value in values])
