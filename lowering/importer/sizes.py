"""Turning PyTorch's symbolic sizes into ours, and keeping track of which symbols have a value so far."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import sympy
import torch

from ... import torch_api
from ...dialects import host
from ...ir import symbolic
from ...ir.layout import dense_strides
from ...ir.ranges import Ranges, SizeRange
from ...ir.symbolic import Condition, Shape, Size, depends_on_data, plain

_GUESSED_SIZE = 1024  # the hint for a size that no example shows
_NO_LIMIT = 2**62  # torch writes "unbounded" both as infinity and as numbers near the largest int64
# By the name of torch's class, since the classes themselves are private.
_FUNCTIONS = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), symbolic.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), symbolic.mod),
    "Min": symbolic.minimum,
    "Max": symbolic.maximum,
    "Mul": symbolic.multiply,
    "Add": lambda left, right: plain(left + right),
    "Identity": lambda value: value,
}
_RELATIONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}


def is_size(value: Any) -> bool:
    return type(value) is int or isinstance(value, sympy.Expr)


def expression_of(value: Any) -> Any:
    is_traced = isinstance(value, torch.SymInt | torch.SymBool | torch.SymFloat)
    return torch_api.size_node(value).expr if is_traced else sympy.sympify(value)


class Sizes:
    """A symbol is *bound* once an argument or a result has revealed its value; only then may an expression use it."""

    def __init__(self, ranges: dict[Any, Any]) -> None:
        self._torch_ranges = ranges
        self._bound: dict[Any, Size] = {}  # by torch's symbol, or by a whole expression that we cannot write
        self._declared: dict[Size, host.SymbolOp] = {}
        self._nonnegative: list[Size] = [0]  # as the guards on the inputs ensure
        self._clamped: dict[Any, Any] = {}  # each extent that torch wrote as max(0, x) or max(1, x), by its x

    def declarations(self) -> list[host.SymbolOp]:
        return list(self._declared.values())

    def ranges(self) -> Ranges:
        ops = self._declared.values()
        return Ranges(tuple((op.symbol, SizeRange(op.low, op.high, op.multiple_of, op.hint)) for op in ops))

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What a region binds is unknown outside it."""
        outer = dict(self._bound)
        yield
        self._bound = outer

    def known(self, value: int | torch.SymInt) -> Size | None:
        """`value` in terms of bound symbols, if it can be written so."""
        return value if isinstance(value, int) else self._size(expression_of(value))

    def _size(self, expression: Any) -> Size | None:
        if expression.is_Integer:
            return int(expression)
        if expression in self._bound:
            return self._bound[expression]
        kind = type(expression).__name__
        arguments = [self._size(argument) for argument in expression.args]
        if any(argument is None for argument in arguments):
            return None
        if kind in ("Pow", "PowByNatural") and isinstance(arguments[1], int) and arguments[1] >= 0:
            return symbolic.product([arguments[0]] * arguments[1])
        if kind not in _FUNCTIONS:
            return None
        size = reduce(_FUNCTIONS[kind], arguments)
        return 1 if self._is_one(size) else size

    def _is_one(self, size: Size) -> bool:
        """Torch keeps `s0 // 4` in a shape even after guarding it to be 1 and broadcasting it. Rules look for the 1."""
        ranges = self.ranges()
        if depends_on_data(size) or ranges.hint(size) != 1:
            return False
        return all(any(ranges.proves_le(known, gap) for known in self._nonnegative) for gap in (size - 1, 1 - size))

    def condition(self, expression: Any) -> Condition | None:
        """One of torch's conditions in terms of bound symbols, if it can be written so."""
        if isinstance(plain(expression), bool):
            return plain(expression)
        if isinstance(expression, sympy.Not):
            expression = expression.to_nnf()
        if isinstance(expression, sympy.And | sympy.Or):
            parts: list[Any] = [self.condition(part) for part in expression.args]
            return None if any(part is None for part in parts) else plain(type(expression)(*parts))
        if not getattr(expression, "is_Relational", False):
            return None
        left, right = map(self._size, expression.args)
        return None if left is None or right is None else symbolic.compare(_RELATIONS[expression.rel_op], left, right)

    def fold(self, example: Any) -> Any:
        """A traced number as a constant, a size or a condition, if it can be written so."""
        if isinstance(example, torch.SymBool):
            return self.condition(expression_of(example))
        if isinstance(example, torch.SymInt):
            return self.known(example)
        return example if isinstance(example, int | float) else None

    def symbols_in(self, expression: Any) -> list[Size]:
        """Ours for those of an expression's symbols that are bound."""
        return [self._bound[found] for found in expression.free_symbols if found in self._bound]

    def are_bound(self, expression: Any) -> bool:
        return all(found in self._bound for found in expression.free_symbols)

    def declare(self, prefix: str, low: int | None, high: int | None, hint: int | None) -> Size:
        if hint is None:
            hint = max(min(_GUESSED_SIZE, _GUESSED_SIZE if high is None else high), low or 0)
        symbol = symbolic.symbol(f"{prefix}{sum(other.name[0] == prefix for other in self._declared)}")
        self._declared[symbol] = host.SymbolOp.make(symbol=symbol, low=low, high=high, hint=hint)
        return symbol

    def _bind(self, expression: Any, origin: torch.SymInt, prefix: str, hint: int | None, is_extent: bool) -> Size:
        limits = self._torch_ranges.get(expression) or torch_api.size_range(origin, expression)
        low, high = (_limit(limits.lower), _limit(limits.upper)) if limits else (None, None)
        self._bound[expression] = self.declare(prefix, max(low or 0, 0) if is_extent else low, high, hint)
        return self._bound[expression]

    def reveal(self, value: int | torch.SymInt, is_extent: bool) -> Size:
        """The size of a result. If it is not known yet it gets a symbol, which that result binds at run time."""
        if isinstance(value, int):
            return value
        if is_extent and (inner := _inside_clamp(expression_of(value), (0, 1))) is not None:
            self._clamped[inner] = expression_of(value)
        if (size := self.known(value)) is not None:
            return size
        return self._bind(expression_of(value), value, "u", hint_of(value), is_extent)

    def bind_inputs(self, sizes: list[tuple[Any, int | None, bool]]) -> None:
        """Takes each size of the inputs with its value in an example, and whether it is the extent of a dimension."""
        traced = [entry for entry in sizes if isinstance(entry[0], torch.SymInt)]
        for value, example, is_extent in sorted(traced, key=lambda entry: not expression_of(entry[0]).is_Symbol):
            if self.known(value) is not None:
                continue
            expression, hint = expression_of(value), hint_of(value) if example is None else example
            unknown, *others = expression.free_symbols
            root = None if others or not expression.is_polynomial() else symbolic.solve(expression, unknown, hint or 0)
            if root is None:
                self._bind(expression, value, "s", hint, is_extent)
            else:  # a bare symbol, or a derived dimension such as 2 * s0 + 1
                self._bind(unknown, value, "s", None if hint is None else root, is_extent and expression.is_Symbol)

    def note_guard(self, condition: Condition) -> None:
        """Learns from a comparison. `s0 % 8 == 0` goes into the symbol's declaration, where passes look for it."""
        if getattr(condition, "is_Relational", False):
            gap = condition.lhs - condition.rhs
            facts = {"==": [gap, -gap], ">=": [gap], ">": [gap - 1], "<=": [-gap], "<": [-gap - 1], "!=": []}
            self._nonnegative += facts[condition.rel_op]
        if isinstance(condition, sympy.Eq) and isinstance(condition.lhs, symbolic.Mod) and condition.rhs == 0:
            size, factor = map(plain, condition.lhs.args)
            if size in self._declared and isinstance(factor, int):
                self._declared[size].multiple_of = math.lcm(self._declared[size].multiple_of, factor)

    def strides(self, tensor: torch.Tensor, shape: Shape) -> Shape:
        traced: tuple[Any, ...] = tensor.stride()
        if all(isinstance(stride, int) for stride in traced):
            return traced
        strides = tuple(self._size(self._in_extents(expression_of(stride))) for stride in traced)
        if all(stride is not None for stride in strides):
            return strides
        dense = dense_strides(shape, sorted(range(len(shape)), key=lambda dim: -_magnitude(traced[dim])))
        # A stride with a symbol of its own cannot be checked or computed: the tensor is taken as dense, and its
        # views follow suit.
        for stride, replacement in zip(map(expression_of, traced), dense):
            if stride.is_Symbol:
                self._bound.setdefault(stride, replacement)
        return dense

    def _in_extents(self, stride: Any) -> Any:
        """Torch writes an extent in a stride as max(1, extent), which differs only where there are no elements.

        That swallows the extent's own clamp, without which a stride could be negative.
        """

        def extent(part: Any) -> Any:
            inner = _inside_clamp(part, (1,))
            return part if inner is None else self._clamped.get(inner, inner)

        return sympy.bottom_up(stride, extent)


def _inside_clamp(expression: Any, floors: tuple[int, ...]) -> Any:
    """The x of max(floor, x)."""
    if type(expression).__name__ != "Max" or len(expression.args) != 2:
        return None
    floor, inner = sorted(expression.args, key=lambda argument: not argument.is_Integer)
    return inner if floor in floors else None


def _limit(bound: Any) -> int | None:
    return int(bound) if bound.is_Integer and abs(bound) < _NO_LIMIT else None


def hint_of(value: int | torch.SymInt) -> int | None:
    """A size's value in the example, which can be compared without adding a guard."""
    hint = torch_api.size_node(value).hint if isinstance(value, torch.SymInt) else value
    return None if hint is None else int(hint)


def _magnitude(stride: int | torch.SymInt) -> int:
    if isinstance(stride, int):
        return stride
    expression = expression_of(stride)
    guesses = dict.fromkeys(expression.free_symbols, sympy.Integer(_GUESSED_SIZE))
    return hint_of(stride) or int(expression.xreplace(guesses))
