"""Symbolic integers: sizes, index expressions and conditions on them.

A size is a plain `int` when static and a sympy expression when not. Symbols named `s0`, `s1`, ... are sizes read
from the inputs, and `u0`, `u1`, ... are sizes that depend on data. Every other symbol is an index variable.
"""

import operator
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache, lru_cache, reduce
from typing import Any, TypeAlias

import sympy

from . import limits

# sympy's own annotations do not describe its arithmetic, so naming `sympy.Expr` here would check nothing.
Size: TypeAlias = Any
Condition: TypeAlias = Any
Shape: TypeAlias = tuple[Size, ...]
Index: TypeAlias = tuple[Size, ...]


class _IntegerFunction(sympy.Function):
    """A function of two integers that folds constants and leaves all else to `Ranges.simplify`."""

    is_integer = True
    spelling: str
    compute: Callable[[int, int], int]

    @classmethod
    def eval(cls, *args: Size) -> Size:
        left, right = args
        if left.is_Integer and right.is_Integer and (right != 0 or cls in (Min, Max)):
            return sympy.Integer(cls.compute(int(left), int(right)))
        return None


class FloorDiv(_IntegerFunction):
    spelling, compute = "floordiv", staticmethod(operator.floordiv)


class Mod(_IntegerFunction):
    spelling, compute = "mod", staticmethod(operator.mod)


class Min(_IntegerFunction):
    spelling, compute = "min", staticmethod(min)


class Max(_IntegerFunction):
    spelling, compute = "max", staticmethod(max)


# Each function's name in IR text, its class, and its Python operator where it has one.
FUNCTIONS: dict[str, tuple[Any, str | None]] = {
    "floordiv": (FloorDiv, "//"),
    "mod": (Mod, "%"),
    "min": (Min, None),
    "max": (Max, None),
    "eq": (sympy.Eq, "=="),
    "ne": (sympy.Ne, "!="),
    "lt": (sympy.Lt, "<"),
    "le": (sympy.Le, "<="),
    "gt": (sympy.Gt, ">"),
    "ge": (sympy.Ge, ">="),
    "and": (sympy.And, "and"),
    "or": (sympy.Or, "or"),
}
_SPELLINGS = {function: (name, infix) for name, (function, infix) in FUNCTIONS.items()}
SYMBOL_NAME = re.compile(r"[sudg][0-9]+")


@cache
def symbol(name: str) -> Size:
    return sympy.Symbol(name, integer=True)


@cache
def dims(rank: int) -> Index:
    """The variables `d0`, `d1`, ... that stand for a position in a tensor."""
    return tuple(symbol(f"d{dim}") for dim in range(rank))


@cache
def gathered(count: int) -> Index:
    """The variables `g0`, `g1`, ... that stand for the values of a gather's index tensors."""
    return tuple(symbol(f"g{position}") for position in range(count))


def is_size_symbol(variable: Size) -> bool:
    return variable.name[0] in "su"


def is_symbolic(value: object) -> bool:
    return isinstance(value, sympy.Basic)


def plain(value: Size) -> Size:
    """A Python `int` or `bool` for a constant, and otherwise the expression itself."""
    if isinstance(value, sympy.Integer):
        return int(value)
    if value is sympy.true or value is sympy.false:
        return bool(value)
    return value


def free_symbols(*values: Size) -> set[Size]:
    return {found for value in values if is_symbolic(value) for found in value.free_symbols}


def depends_on_data(*values: Size) -> bool:
    return any(found.name[0] == "u" for found in free_symbols(*values))


def divisors_in(value: Size) -> list[Size]:
    """What an expression or a condition divides by, each before those whose values need it."""
    if not is_symbolic(value):
        return []
    return [plain(part.args[1]) for part in sympy.postorder_traversal(value) if isinstance(part, FloorDiv | Mod)]


def substitute(value: Size, replacements: Mapping[Size, Size]) -> Size:
    if not is_symbolic(value):
        return value
    return plain(value.xreplace({old: sympy.sympify(new) for old, new in replacements.items()}))


@lru_cache(maxsize=4096)
def length_of(value: Size) -> int:
    """How many symbols and numbers its text holds. Shared parts make that far more than it takes in memory."""
    if not is_symbolic(value) or not value.args:
        return 1
    is_repeated = value.is_Pow and value.exp.is_Integer
    return abs(int(value.exp)) * length_of(value.base) if is_repeated else sum(map(length_of, value.args))


def check_integers(value: Size) -> None:
    """For readers of files, in which a few products could make a number too long to print."""
    for number in value.atoms(sympy.Integer) if is_symbolic(value) else [value]:
        limits.within(limits.INTEGER_BITS, int(number).bit_length(), "the bits of an integer")


def multiply(left: Size, right: Size) -> Size:
    """The product, multiplied out, so that equal polynomials compare equal."""
    if isinstance(left, sympy.Add) or isinstance(right, sympy.Add):
        left_terms, right_terms = sympy.Add.make_args(left), sympy.Add.make_args(right)
        growth = (len(left_terms) - 1) * length_of(right) + (len(right_terms) - 1) * length_of(left)
        limits.within(limits.SIZE_GROWTH, growth, "the symbols and numbers that a size gains as it multiplies out")
        return plain(sympy.Add(*(a * b for a in left_terms for b in right_terms)))
    return plain(left * right)


def total(terms: Iterable[Size]) -> Size:
    """Adding one term at a time would take quadratic time."""
    return plain(sympy.Add(*terms))


def product(factors: Iterable[Size]) -> Size:
    return reduce(multiply, factors, 1)


def floordiv(dividend: Size, divisor: Size) -> Size:
    return dividend if divisor == 1 else plain(FloorDiv(dividend, divisor))


def mod(dividend: Size, divisor: Size) -> Size:
    return 0 if divisor == 1 else plain(Mod(dividend, divisor))


def ceildiv(dividend: Size, divisor: Size) -> Size:
    return floordiv(dividend + divisor - 1, divisor)


def minimum(left: Size, right: Size) -> Size:
    return plain(Min(left, right))


def maximum(left: Size, right: Size) -> Size:
    return plain(Max(left, right))


def compare(name: str, left: Size, right: Size) -> Condition:
    """The condition `left <name> right`, where `name` is `eq`, `le` and so on."""
    return plain(FUNCTIONS[name][0](left, right))


def solve(expression: Size, unknown: Size, value: Size) -> Size | None:
    """`unknown` in terms of `value`, given `expression == value`; None unless it occurs linearly."""
    rest = substitute(expression, {unknown: 0})
    slope = plain(sympy.expand((expression - rest) / unknown))
    return floordiv(value - rest, slope) if isinstance(slope, int) else None


def _is_negated(term: Size) -> bool:
    return bool(term.as_coeff_Mul()[0] < 0)


def to_text(value: Size, python: bool = False) -> str:
    """An expression as IR text or as Python. In IR text `%` and `//` are taken, so it spells functions out."""
    value = plain(value)
    if not is_symbolic(value):
        return str(value) if python else str(value).lower()
    if value.is_Symbol:
        return value.name

    def operand(inner: Size) -> str:
        infix = isinstance(inner, sympy.Add) or (python and isinstance(inner, FloorDiv | Mod))
        return f"({to_text(inner, python)})" if infix else to_text(inner, python)

    if value.is_Add:
        first, *terms = sorted(value.as_ordered_terms(), key=_is_negated)
        signed = (f" - {operand(-term)}" if _is_negated(term) else f" + {to_text(term, python)}" for term in terms)
        return to_text(first, python) + "".join(signed)
    if value.is_Mul:
        return f"-{operand(-value)}" if _is_negated(value) else " * ".join(map(operand, value.args))
    if value.is_Pow:
        return " * ".join([operand(value.base)] * int(value.exp))
    name, infix = _SPELLINGS[type(value)]
    if not python or infix is None:
        return f"{name}({', '.join(to_text(argument, python) for argument in value.args)})"
    parts = [to_text(argument, python) for argument in value.args]
    if name in ("floordiv", "mod", "and", "or"):
        parts = [text if argument.is_Atom else f"({text})" for text, argument in zip(parts, value.args)]
    return f" {infix} ".join(parts)


@cache
def _compiled(value: Size) -> Any:
    return compile(to_text(value, python=True), "<size>", "eval")


def evaluate(value: Size, bindings: Mapping[str, Any]) -> Any:
    """The value of an expression, given its symbols by name. `bindings` may hold tensors, and `min` and `max`."""
    return eval(_compiled(value), {}, bindings) if is_symbolic(value) else value
