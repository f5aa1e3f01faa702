"""What a prologue gives in the lanes past the end of a sum, if the loads there give zero."""

import math
import operator
from dataclasses import dataclass

from xdsl.ir import BlockArgument, Operation, SSAValue

from ...dialects import prim, scalar
from ...ir.dtypes import Number
from ...ir.layout import compose, offset_of
from ...ir.ranges import Ranges
from ...ir.symbolic import Index, dims
from ...ir.types import dtype_of, shape_of, type_of
from ..accesses import is_linear_in
from ..evaluate import bits_of, evaluate

_DEEPEST = 200  # ops behind a value that are looked through
_ESTIMATES = {"mul": lambda a, b: a * b, "div": lambda a, b: a / b, "sqrt": math.sqrt, "rsqrt": lambda a: a**-0.5}


@dataclass(frozen=True)
class _Near:
    """A float that rounding may move a little, but not to zero or infinity. Zero times it is still zero."""

    estimate: float


_Lane = Number | _Near | None  # None is any value at all, a NaN included


def past_the_sum(op: prim.MatmulOp, side: int, sizes: Ranges) -> Number | None:
    return _past_the_end(op.operands[side], [type_of(op.result).rank - 1 - side], sizes)


def keeps_identity(op: prim.ReduceOp | prim.ScanOp, sizes: Ranges) -> bool:
    """Bit for bit: a sum of negative zeros would notice a positive one."""
    found = (repr(_past_the_end(value, op.swept, sizes)) for value in op.inputs)
    wanted = [bits_of(dtype_of(value).convert(number)) for value, number in zip(op.inputs, op.identity or [])]
    return bool(wanted) and all(map(operator.eq, found, wanted))


def withdraw_stale_findings(kernel: prim.KernelOp, sizes: Ranges) -> None:
    """A prologue may have been edited since it was analysed."""
    for op in kernel.block.ops:
        if isinstance(op, prim.ReduceOp | prim.ScanOp) and op.keeps_identity:
            op.keeps_identity = keeps_identity(op, sizes)
        elif isinstance(op, prim.MatmulOp) and op.keeps_zero:
            op.keeps_zero = [found and past_the_sum(op, side, sizes) == 0 for side, found in enumerate(op.keeps_zero)]


def _past_the_end(value: SSAValue, summed: list[int], sizes: Ranges) -> Number | None:
    """The one value that a tensor of a fusion has beyond its `summed` dimensions, or None if that is not known."""
    shape = shape_of(value)
    ranges, index = sizes.over(shape), dims(len(shape))
    known: dict[tuple[SSAValue, Index], _Lane] = {}

    def at(value: SSAValue, position: Index, depth: int) -> _Lane:
        if (value, position) not in known:
            known[value, position] = compute(value, position, depth + 1) if depth < _DEEPEST else None
        return known[value, position]

    def compute(value: SSAValue, position: Index, depth: int) -> _Lane:
        op = value.owner
        if isinstance(value, BlockArgument):  # a load whose place does not move with the sum has no such mask
            offset = ranges.simplify(offset_of(position, type_of(value).strides))
            return dtype_of(value).convert(0) if any(is_linear_in(offset, index[dim]) for dim in summed) else None
        if isinstance(op, prim.IndexedOp):
            inside = at(op.source, ranges.simplify_all(compose(tuple(op.index), position)), depth)
            return _either(inside, at(op.fill, position, depth)) if isinstance(op, prim.PadOp) else inside
        if isinstance(op, scalar.ElementwiseOp):
            return _apply(op, [at(operand, position, depth) for operand in op.operands])
        return None

    result = at(value, index, 0)
    return None if isinstance(result, _Near) else result


def _either(first: _Lane, second: _Lane) -> _Lane:
    return first if repr(first) == repr(second) else None


def _apply(op: Operation, lanes: list[_Lane]) -> _Lane:
    dtype, name = dtype_of(op.results[0]), op.name.removeprefix("scalar.")
    if isinstance(op, scalar.SelectOp):
        return _either(*lanes[1:]) if lanes[0] is None else lanes[1] if lanes[0] else lanes[2]
    if not dtype.is_float and name in ("mul", "and") and 0 in lanes:
        return dtype.convert(0)
    if None in lanes:  # zero times an unknown float is unknown
        return None
    numbers = [lane.estimate if isinstance(lane, _Near) else lane for lane in lanes if lane is not None]
    is_exact = not any(isinstance(lane, _Near) for lane in lanes) or (name in ("mul", "div") and 0 in numbers)
    if is_exact and (result := evaluate(op, *numbers)) is not None:
        return result
    if not dtype.is_float or not all(0 < number < math.inf for number in numbers):
        return None
    estimate = numbers[0] if name == "cast" else _ESTIMATES[name](*numbers) if name in _ESTIMATES else 0
    return _Near(estimate) if 2**-14 < estimate < 2**15 else None  # which even an f16 holds
