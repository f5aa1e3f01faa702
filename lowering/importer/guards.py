"""The conditions on input sizes that tracing assumed.

An export keeps them as Python text, such as `L['x'].size()[0] % 4 == 0`. That may come from a file, so it is parsed
and translated, never run.
"""

import ast
import math
import re
from functools import reduce
from typing import Any

import sympy
from xdsl.ir import SSAValue

from ... import torch_api
from ...ir import symbolic
from ...ir.errors import StepwellError
from ...ir.symbolic import compare, is_symbolic, plain
from ...ir.types import NumberType, type_of
from .graph import GraphImporter
from .sizes import is_size

# Each by its name among `torch_api.NUMBER_FUNCTIONS`.
_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod"},
    **{ast.Pow: "pow", ast.LShift: "lshift", ast.RShift: "rshift", ast.BitXor: "xor"},
    **{ast.BitAnd: "and_", ast.BitOr: "or_", ast.And: "and_", ast.Or: "or_"},
    **{ast.USub: "neg", ast.UAdd: "pos", ast.Not: "not_"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
}
_RENAMED = {"min": "sym_min", "max": "sym_max", "float": "sym_float", "int": "sym_int", "sqrt": "sym_sqrt"}
_ON_SIZES = {
    "add": lambda left, right: plain(left + right),
    "sub": lambda left, right: plain(left - right),
    "neg": lambda value: plain(-value),
    "mul": symbolic.multiply,
    "floordiv": symbolic.floordiv,
    "mod": symbolic.mod,
    "sym_min": symbolic.minimum,
    "sym_max": symbolic.maximum,
}
_ON_CONDITIONS = {"and_": sympy.And, "or_": sympy.Or, "not_": lambda condition: sympy.to_nnf(sympy.Not(condition))}
_LONGEST_BASE = 64  # of a power that is multiplied out
_ABOUT_LAYOUT = re.compile(r"\.(stride\(|storage_offset\(|_base\b)")


def import_guard(code: str, parameters: dict[str, Any], importer: GraphImporter) -> None:
    """`parameters` holds what stands for each input in the IR, nested as the traced function received it."""
    if _ABOUT_LAYOUT.search(code):
        return  # the types of the inputs state their layout
    readable = re.sub(r"\bL\['(\w+)'\]", r"\1", code)
    message = f"the program was traced assuming {readable}"
    try:
        condition = _Translator(parameters, importer, message).visit(ast.parse(code.strip(), mode="eval").body)
        if isinstance(condition, dict | tuple | list | str):
            raise ValueError(code)
    except (SyntaxError, LookupError, TypeError, ValueError, AssertionError, RecursionError, MemoryError):
        raise StepwellError(f"the program was traced assuming {readable:.500}, which cannot be checked") from None
    importer.sizes.note_guard(condition)
    importer.guard(condition, message)


class _Translator:
    """Gives a size or a condition where one can say it, and otherwise emits calls that compute the number."""

    def __init__(self, parameters: dict[str, Any], importer: GraphImporter, message: str) -> None:
        self.parameters = parameters
        self.importer = importer
        self.message = message

    def visit(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=int() | float() | str() as value):
                return value
            case ast.Name(id="L"):
                return self.parameters
            case ast.Attribute(value=ast.Name(id="math"), attr="inf"):
                return math.inf
            case ast.Subscript(value=container, slice=key):
                return self._member(self.visit(container), self.visit(key))
            case ast.Attribute(value=container, attr=name):
                return self._member(self.visit(container), name)
            case ast.Call(func=ast.Attribute(value=tensor, attr="size"), args=[]):
                value = self.visit(tensor)
                if isinstance(value, SSAValue):
                    return type_of(value).shape
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(value=ast.Name(id="math" | "torch"), attr=name)):
                arguments = [self.visit(argument) for argument in node.args]
                name = _RENAMED.get(name, name)
                return self._chain(name, arguments) if name in _ON_SIZES else self._apply(name, *arguments)
            case ast.BinOp(left=left, op=op, right=right) | ast.Compare(left=left, ops=[op], comparators=[right]):
                return self._apply(_OPERATORS[type(op)], self.visit(left), self.visit(right))
            case ast.UnaryOp(op=op, operand=operand):
                return self._apply(_OPERATORS[type(op)], self.visit(operand))
            case ast.BoolOp(op=op, values=values):
                return self._chain(_OPERATORS[type(op)], [self.visit(value) for value in values])
            case ast.IfExp(test=test, body=body, orelse=other):
                return self._apply("sym_ite", *map(self.visit, (test, body, other)))
        raise ValueError(ast.dump(node))

    def _member(self, container: Any, key: Any) -> Any:
        if container is self.parameters and key not in container:
            return container  # the name of **kwargs, whose members stand among the parameters
        return container[key]

    def _chain(self, name: str, arguments: list[Any]) -> Any:
        return reduce(lambda left, right: self._apply(name, left, right), arguments)

    def _apply(self, name: str, *arguments: Any) -> Any:
        if name not in torch_api.NUMBER_FUNCTIONS or any(isinstance(item, dict | tuple | list) for item in arguments):
            raise ValueError(name)
        for size in filter(is_size, arguments):
            symbolic.check_integers(size)
        if name in ("floordiv", "mod") and is_size(arguments[1]):
            self.importer.guard_divisors([arguments[1]], self.message)
        if all(map(is_size, arguments)):
            if name in _ON_SIZES:
                return _ON_SIZES[name](*arguments)
            if name in symbolic.FUNCTIONS:
                return compare(name, *arguments)
            if name == "pow" and arguments[1] in range(8) and symbolic.length_of(arguments[0]) <= _LONGEST_BASE:
                return symbolic.product([arguments[0]] * arguments[1])
        elif name in _ON_CONDITIONS and all(
            isinstance(item, bool) or (is_symbolic(item) and not is_size(item)) for item in arguments
        ):
            return plain(_ON_CONDITIONS[name](*arguments))
        return self.importer.call(f"number.{name}", arguments, {}, [NumberType(None)])[0]
