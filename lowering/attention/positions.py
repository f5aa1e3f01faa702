"""Integer arithmetic on positions as index expressions, whose ranges show where 32 bits do and no check is needed."""

import operator
from collections.abc import Callable

from xdsl.ir import Block, Operation, SSAValue

from ...dialects import prim, scalar
from ...ir.builder import Builder, replace
from ...ir.dtypes import DType
from ...ir.ranges import Ranges
from ...ir.symbolic import (
    Size,
    floordiv,
    free_symbols,
    gathered,
    is_symbolic,
    maximum,
    minimum,
    mod,
    multiply,
    plain,
    substitute,
)
from ...ir.types import dtype_of, shape_of, tensor_type
from .regions import expression_of, name_of, operands_of

_ARITHMETIC: dict[str | None, Callable[..., Size]] = {
    "add": operator.add,
    "sub": operator.sub,
    "neg": operator.neg,
    "mul": multiply,
    "min": minimum,
    "max": maximum,
    "abs": lambda value: maximum(value, -value),
    "cast": lambda value: value,
}
# Each comparison as an expression that is at least 0 just where it holds.
_MARGINS: dict[str | None, Callable[[Size, Size], Size]] = {
    "ge": lambda left, right: left - right,
    "gt": lambda left, right: left - right - 1,
    "le": lambda left, right: right - left,
    "lt": lambda left, right: right - left - 1,
}
_KEEP_RANGE = ("select", "min", "max", "eq", "ne", *_MARGINS)
_INDICES = DType.i32, DType.i64
_DEEPEST = 4  # levels of a condition that a negation goes through


def fold_positions(block: Block, ranges: Ranges) -> None:
    """Leaves each comparison of positions as `iota >= 0`, and each gather that is sure to be in range as a view."""
    for op in list(block.ops)[:-1]:
        folder = _Folder(op, ranges.over(shape_of(op.results[0])))
        folded = folder.gather(op) if isinstance(op, prim.GatherOp) else folder.scalar_op()
        if folded is not None:
            replace(op, folded)


def margin_of(condition: SSAValue) -> Size | None:
    """The expression in a condition of the form `iota >= 0`."""
    if name_of(condition) != "ge" or expression_of(operands_of(condition)[1]) != 0:
        return None
    return expression_of(operands_of(condition)[0])


class _Folder:
    def __init__(self, op: Operation, ranges: Ranges) -> None:
        self.op, self.ranges, self.builder = op, ranges, Builder.before(op)
        self.name, self.shape, self.dtype = name_of(op.results[0]), shape_of(op.results[0]), dtype_of(op.results[0])

    def _fits(self, expression: Size, dtype: DType) -> bool:
        low, high = self.ranges.bounds(expression)
        return dtype.lowest < low and high < dtype.highest

    def _constant(self, value: float, dtype: DType) -> SSAValue:
        return self.builder.value(scalar.constant(value, dtype, tensor_type(self.shape, dtype)))

    def _integer(self, expression: Size, dtype: DType) -> SSAValue:
        if not is_symbolic(expression):
            return self._constant(expression, dtype)
        return self.builder.value(prim.IotaOp.make([], [tensor_type(self.shape, dtype)], expression=expression))

    def _at_least_zero(self, margin: Size) -> SSAValue | None:
        margin = self.ranges.simplify(plain(margin))
        if self.ranges.proves_le(0, margin) or self.ranges.proves_le(margin, -1):
            return self._constant(self.ranges.proves_le(0, margin), DType.i1)
        dtype = next((dtype for dtype in _INDICES if self._fits(margin, dtype)), None)
        return dtype and self.builder.value(scalar.apply("ge", self._integer(margin, dtype), self._constant(0, dtype)))

    def scalar_op(self) -> SSAValue | None:
        if self.name is None or not self.op.operands:
            return None
        known = list(map(expression_of, self.op.operands))
        is_known = all(each is not None for each in known) and dtype_of(self.op.operands[0]) in _INDICES
        return (
            (self._of_expressions(known) if is_known else None)
            or self._logic()
            or self._test_of_choice()
            or self._narrowed()
        )

    def _of_expressions(self, known: list[Size]) -> SSAValue | None:
        if self.name in _MARGINS:
            return self._at_least_zero(_MARGINS[self.name](*known))
        function = _ARITHMETIC.get(self.name)
        if self.name in ("quot", "rem") and self.ranges.proves_le(0, known[0]) and self.ranges.proves_le(1, known[1]):
            function = floordiv if self.name == "quot" else mod
        if function is None or self.dtype not in _INDICES:
            return None
        expression = self.ranges.simplify(plain(function(*known)))
        return self._integer(expression, self.dtype) if self._fits(expression, self.dtype) else None

    def _logic(self) -> SSAValue | None:
        first, *others = self.op.operands
        if dtype_of(first) is not DType.i1:
            return None
        if self.name == "not":
            return self._negated(first)
        known = list(map(scalar.constant_of, self.op.operands))
        if self.name in ("and", "or"):
            decides = self.name == "or"
            pairs = zip(known, self.op.operands, self.op.operands[::-1])
            return next((own if value == decides else other for value, own, other in pairs if value is not None), None)
        if self.name == "select" and known[0] is not None:
            return others[not known[0]]
        if self.name == "select" and self.dtype is DType.i1 and known[2] is False:
            return first if known[1] else self.builder.value(scalar.apply("and", first, others[0]))
        if self.name in ("ne", "xor") and known[0] is not None and known[1] is not None:
            return self._constant(known[0] != known[1], DType.i1)
        return self._constant(known[0], self.dtype) if self.name == "cast" and known[0] is not None else None

    def _negated(self, condition: SSAValue, depth: int = _DEEPEST) -> SSAValue:
        """Negations go down to the comparisons, where they vanish."""
        name, operands = name_of(condition), operands_of(condition)
        if (margin := margin_of(condition)) is not None and (opposite := self._at_least_zero(-margin - 1)):
            return opposite
        if (known := scalar.constant_of(condition)) is not None:
            return self._constant(not known, DType.i1)
        if name in ("and", "or") and depth:
            parts = (self._negated(operand, depth - 1) for operand in operands)
            return self.builder.value(scalar.apply("or" if name == "and" else "and", *parts))
        return operands[0] if name == "not" else self.builder.value(scalar.apply("not", condition))

    def _test_of_choice(self) -> SSAValue | None:
        """Programs make masks as numbers and then test those, as in `ones.tril() == 0`."""
        choice, *others = self.op.operands
        other = 0 if self.name == "cast" else scalar.constant_of(others[0]) if self.name in ("eq", "ne") else None
        if other is None or self.dtype is not DType.i1 or name_of(choice) != "select":
            return None
        condition, *numbers = operands_of(choice)
        known = [scalar.constant_of(number) for number in numbers]
        outcomes = [
            (dtype_of(choice).convert(each) == dtype_of(choice).convert(other)) == (self.name == "eq")
            for each in known
            if each is not None
        ]
        if outcomes == [False, True]:
            return self._negated(condition)
        return condition if outcomes == [True, False] else None

    def _in_32_bits(self, value: SSAValue) -> SSAValue | None:
        if dtype_of(value) is not DType.i64:
            return value
        if (expression := expression_of(value)) is not None:
            return self._integer(expression, DType.i32) if self._fits(expression, DType.i32) else None
        is_widened = name_of(value) == "cast" and dtype_of(operands_of(value)[0]) is DType.i32
        return operands_of(value)[0] if is_widened else None

    def _narrowed(self) -> SSAValue | None:
        if self.name not in _KEEP_RANGE or dtype_of(self.op.operands[-1]) is not DType.i64:
            return None
        narrow = list(filter(None, map(self._in_32_bits, self.op.operands)))
        if len(narrow) < len(self.op.operands):
            return None
        result = self.builder.value(scalar.apply(self.name or "", *narrow))
        return result if self.dtype is DType.i1 else self.builder.value(scalar.cast(result, DType.i64))

    def gather(self, op: prim.GatherOp) -> SSAValue:
        loaded = dict(zip(gathered(len(op.indices)), op.indices))
        known = {name: found for name, value in loaded.items() if (found := expression_of(value)) is not None}
        index = []
        for at, size in zip(op.index, shape_of(op.source)):
            direct = substitute(at, known)
            is_safe = free_symbols(direct).isdisjoint(loaded) and self.ranges.proves_within(direct, size)
            index.append(self.ranges.simplify(direct) if is_safe else at)
        needed = [name for name in loaded if name in free_symbols(*index)]
        indices = [self._in_32_bits(loaded[name]) or loaded[name] for name in needed]
        index = [substitute(at, dict(zip(needed, gathered(len(needed))))) for at in index]
        kind = prim.GatherOp if indices else prim.ViewOp
        return self.builder.value(kind.make([op.source, *indices], op.result_types, index=index))
