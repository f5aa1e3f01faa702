"""Integer and boolean tensors that depend only on positions and sizes, as formulas over `d0`, `d1`, ..."""

import operator
from dataclasses import dataclass
from typing import Any, TypeAlias

from xdsl.ir import Operation, SSAValue

from ..dialects import host, prim, scalar
from ..ir.dtypes import DType
from ..ir.layout import compose
from ..ir.ranges import Ranges, linear_terms
from ..ir.symbolic import Index, Size, dims, gathered, is_symbolic, multiply, plain, substitute
from ..ir.types import TensorType, dtype_of, shape_of

_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": multiply}
_MOST_PADS = 5  # that are looked through at once
_LONGEST = 40  # parts of a formula


@dataclass(frozen=True)
class AtLeastZero:
    """The formula of a boolean that varies: it holds where `gap >= 0`."""

    gap: Size


Formula: TypeAlias = Any  # a size expression, a bool, an `AtLeastZero` or None


class Positions:
    """Ops are shown to `visit` in order. A value whose formula is unknown, or could overflow, has None."""

    def __init__(self, sizes: Ranges) -> None:
        self._sizes = sizes
        self._formulas: dict[SSAValue, Formula] = {}

    def __getitem__(self, value: SSAValue) -> Formula:
        return self._formulas.get(value)

    def visit(self, op: Operation) -> Formula:
        if len(op.results) != 1 or not isinstance(op.results[0].type, TensorType):
            return None
        result = op.results[0]
        dtype = dtype_of(result)
        if dtype not in (DType.i1, DType.i32, DType.i64):
            return None
        ranges = self._sizes.over(shape_of(result))
        formula = _settled(self._derive(op, ranges), ranges)
        if _is_integer(formula):
            low, high = ranges.bounds(formula)
            # A size is far below 2^63 though its range may be open, so a sum of a few of them is too.
            is_modest = dtype is DType.i64 and _is_small_sum(formula)
            fits = is_modest or dtype.lowest <= low <= high <= dtype.highest
            formula = formula if fits and (not is_symbolic(formula) or formula.count_ops() <= _LONGEST) else None
        self._formulas[result] = formula
        return formula

    def _derive(self, op: Operation, ranges: Ranges) -> Formula:
        known = [self[operand] for operand in op.operands]
        match op:
            case scalar.ConstantOp():
                return bool(op.value) if dtype_of(op.result) is DType.i1 else int(op.value)
            case prim.IotaOp():
                return op.expression
            case prim.MaterializeOp():
                return known[0]
            case host.ViewOp():
                return known[0] if isinstance(known[0], bool) else self._broadcast(op)
            case prim.ViewOp() | prim.PadOp():
                return self._at(op.result, dims(len(shape_of(op.result))), ranges, _MOST_PADS)
            case prim.GatherOp() if all(map(_is_integer, known[1:])):
                index = tuple(substitute(at, dict(zip(gathered(len(known) - 1), known[1:]))) for at in op.index)
                is_inside = all(map(ranges.proves_within, index, shape_of(op.source)))
                return _taken_at(known[0], index) if is_inside else None
            case prim.ScanOp() if type(known[0]) is int and scalar.single_op_of(op.combine.block) == "add":
                position = dims(op.dim + 1)[-1]
                return known[0] * (shape_of(op.inputs[0])[op.dim] - position if op.reverse else position + 1)
            case scalar.CastOp() if dtype_of(op.result) is not DType.i1 and not isinstance(known[0], AtLeastZero):
                return int(known[0]) if isinstance(known[0], bool) else known[0]
            case scalar.SelectOp() if isinstance(known[0], bool):
                return known[1] if known[0] else known[2]
            case scalar.TableOp():
                return _of_scalar(op.SPEC.name, known, ranges)
            case _:
                return None

    def _broadcast(self, op: host.ViewOp) -> Formula:
        """A view that only repeats its source along dimensions of size 1."""
        old, new = op.source.type, op.result.type
        assert isinstance(old, TensorType) and isinstance(new, TensorType)
        layouts = list(zip(old.shape, old.strides, new.shape, new.strides))
        repeats = all((size, stride) == (wide, step) or (size, step) == (1, 0) for size, stride, wide, step in layouts)
        index = tuple(0 if size == 1 else position for size, position in zip(old.shape, dims(old.rank)))
        return _taken_at(self[op.source], index) if repeats and old.rank == new.rank and op.offset == 0 else None

    def _at(self, value: SSAValue, index: Index, ranges: Ranges, pads: int) -> Formula:
        """A pad can have a formula at some positions and none as a whole."""
        op = value.owner
        if self[value] is not None or not pads or not isinstance(op, prim.ViewOp | prim.PadOp):
            return _taken_at(self[value], index)
        inner = ranges.simplify_all(compose(tuple(op.index), index))
        if isinstance(op, prim.ViewOp):
            return self._at(op.source, inner, ranges, pads)
        sizes = shape_of(op.source)
        if any(ranges.proves_le(at, -1) or ranges.proves_le(size, at) for at, size in zip(inner, sizes)):
            return self._at(op.fill, index, ranges, pads - 1)
        if doubtful := [at for at, size in zip(inner, sizes) if not ranges.proves_within(at, size)]:
            return self._across_first(value, index, doubtful, ranges, pads - 1)
        return self._at(op.source, inner, ranges, pads - 1)

    def _across_first(self, value: SSAValue, index: Index, doubtful: list[Size], ranges: Ranges, pads: int) -> Formula:
        """Where one element stands before the rest, and continues their formula, as in `diff(x, prepend=x[0] - 1)`."""
        extents = dict(ranges.variables)
        varying = {atom for at in doubtful for atom in linear_terms(at)} - {1}
        if (
            len(varying) != 1
            or (position := varying.pop()) not in extents
            or not ranges.proves_le(2, extents[position])
        ):
            return None

        def moved(to: Size, ranges: Ranges) -> Formula:
            return self._at(value, tuple(substitute(at, {position: to}) for at in index), ranges, pads)

        first, rest = moved(0, ranges), moved(position + 1, ranges.with_variables({position: extents[position] - 1}))
        if not (_is_integer(first) and _is_integer(rest)):
            return None
        formula = substitute(rest, {position: position - 1})
        is_linear = all(atom == 1 or atom in extents for atom in linear_terms(rest))
        return formula if is_linear and ranges.proves_equal(substitute(formula, {position: 0}), first) else None


def _is_integer(formula: Formula) -> bool:
    return type(formula) is int or is_symbolic(formula)


def _is_small_sum(formula: Size) -> bool:
    terms = formula.as_coefficients_dict().items() if is_symbolic(formula) else ()
    return bool(terms) and all(term.is_Atom and abs(factor) <= (2**31 if term == 1 else 1) for term, factor in terms)


def _taken_at(formula: Formula, index: Index) -> Formula:
    if isinstance(formula, AtLeastZero):
        return AtLeastZero(_taken_at(formula.gap, index))
    return compose((formula,), index)[0] if is_symbolic(formula) else formula


def _settled(formula: Formula, ranges: Ranges) -> Formula:
    if not isinstance(formula, AtLeastZero):
        return ranges.simplify(plain(formula)) if is_symbolic(formula) else formula
    gap = ranges.simplify(plain(formula.gap))
    return True if ranges.proves_le(0, gap) else False if ranges.proves_le(gap, -1) else AtLeastZero(gap)


def _of_scalar(name: str, operands: list[Formula], ranges: Ranges) -> Formula:
    if name in ("and", "or") and any(isinstance(operand, bool) for operand in operands):
        constant, other = sorted(operands, key=lambda operand: not isinstance(operand, bool))
        return other if constant == (name == "and") else constant
    if name == "not" and isinstance(operands[0], bool | AtLeastZero):
        return not operands[0] if isinstance(operands[0], bool) else AtLeastZero(-1 - operands[0].gap)
    if len(operands) != 2 or not all(map(_is_integer, operands)):
        return None
    left, right = operands
    if name in _ARITHMETIC:
        return _ARITHMETIC[name](left, right)
    if name in ("eq", "ne"):
        differ = ranges.proves_le(left + 1, right) or ranges.proves_le(right + 1, left)
        return (name == "ne") == differ if differ or ranges.proves_equal(left, right) else None
    gaps = {"le": right - left, "lt": right - left - 1, "ge": left - right, "gt": left - right - 1}
    return AtLeastZero(gaps[name]) if name in gaps else None
