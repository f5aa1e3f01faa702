"""Which of the sizes in a `.pt2`, written as sympy prints them, are plain arithmetic that is quick to evaluate."""

import ast
import math
import re

from ...ir import limits
from ...ir.errors import StepwellError

_POWERS = {"Pow", "PowByNatural", "LShift", "RShift", "RoundDecimal"}  # exact, and so without a bound on their results
_FUNCTIONS = {
    *("Integer", "Rational", "Add", "Mul", "Abs", "Max", "Min", "floor", "ceiling", "And", "Or", "Not", "Identity"),
    *("Eq", "Ne", "Equality", "Unequality", "LessThan", "GreaterThan", "StrictLessThan", "StrictGreaterThan"),
    *("FloorDiv", "CleanDiv", "CeilDiv", "Mod", "PythonMod", "ModularIndexing", "Where", "Piecewise", "ExprCondPair"),
    *("IntTrueDiv", "FloatTrueDiv", "ToFloat", "TruncToFloat", "TruncToInt", "FloorToInt", "CeilToInt", "RoundToInt"),
    *("IsNonOverlappingAndDenseIndicator", "FloatPow", "OpaqueUnaryFn_sqrt", "OpaqueUnaryFn_log2"),
    *(f"BitwiseFn_bitwise_{name}" for name in ("and", "or", "xor")),
}
_ATOM = re.compile(r"[a-z]{1,3}[0-9]{1,9}|true|false|oo|int_oo")
_FLOAT = re.compile(r"-?[0-9]{1,40}(\.[0-9]{0,40})?(e[-+]?[0-9]{1,3})?")
_NUMBER = re.compile(r"(?:Integer\(|Float\(')?-?([0-9]{1,9}(?:\.[0-9]+)?)(?:', precision=53)?\)?")
_FLAGS = {"True", "False", "53"}  # as in `integer=True` and `precision=53`
_LONGEST = 2**16  # characters


def is_arithmetic(text: str) -> bool:
    """Raises for arithmetic that is over a limit."""
    limits.within(_LONGEST, len(text), "the characters of a size")
    try:
        return text.isascii() and text.isprintable() and _is_arithmetic(ast.parse(text, mode="eval").body, 1)
    except SyntaxError:
        return False


def _is_arithmetic(node: ast.expr, raised_to: int) -> bool:
    """No string may reach sympy, which evaluates those. `raised_to` is the product of the exponents around `node`."""
    match node:
        case ast.Constant(value=int() | float()):
            return True
        case ast.Name(id=name):
            return bool(_ATOM.fullmatch(name))
        case ast.Call(func=ast.Name(id="Symbol" | "Float" as kind), args=[ast.Constant(value=str(text))]):
            flags = {ast.unparse(keyword.value) if keyword.arg else "" for keyword in node.keywords}
            return bool((_ATOM if kind == "Symbol" else _FLOAT).fullmatch(text)) and flags <= _FLAGS
        case ast.Call(func=ast.Name(id=name), args=[base, exponent], keywords=[]) if name in _POWERS:
            return _is_power(base, exponent, raised_to)
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in _FUNCTIONS:
            if name in ("Min", "Max"):  # which compare each pair
                limits.within(limits.OPERANDS, len(arguments), f"the operands of a {name}")
            return all(_is_arithmetic(argument, raised_to) for argument in arguments)
        case ast.BinOp(left=base, op=ast.Pow(), right=exponent):
            return _is_power(base, exponent, raised_to)
        case ast.BinOp(left=left, op=ast.Add() | ast.Sub() | ast.Mult() | ast.FloorDiv(), right=right):
            return _is_arithmetic(left, raised_to) and _is_arithmetic(right, raised_to)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return _is_arithmetic(operand, raised_to)
    return False


def _is_power(base: ast.expr, exponent: ast.expr, raised_to: int) -> bool:
    if not _is_arithmetic(exponent, 1):
        return False
    if (number := _NUMBER.fullmatch(ast.unparse(exponent))) is None:
        raise StepwellError("a size is an integer power whose exponent is no small number, which only --trust allows")
    raised_to *= max(math.ceil(float(number[1])), 1)
    limits.within(limits.EXPONENT, raised_to, "the exponent of a size, which only --trust lifts")
    return _is_arithmetic(base, raised_to)
