"""Every value that an element can have, where there are few. A quantised weight has at most 256."""

import itertools
import math

from xdsl.ir import SSAValue

from ...dialects import prim, scalar
from ...ir.dtypes import DType, Number
from ...ir.types import dtype_of
from ..accesses import is_sweep_or_stored, ops_behind
from ..evaluate import bits_of, evaluate

_MOST_COMBINATIONS = 4096


def all_values_of(dtype: DType) -> list[Number] | None:
    if dtype is DType.i1:
        return [False, True]
    return list(range(int(dtype.lowest), int(dtype.highest) + 1)) if dtype.is_int and dtype.bits == 8 else None


def masked_byte(value: SSAValue) -> int | None:
    """The mask, if a value is a wider integer's low bits."""
    op = value.owner
    masks = list(map(scalar.constant_of, op.operands)) if isinstance(op, scalar.TABLE_OPS["and"]) else []
    return next((mask for mask in masks if type(mask) is int and 0 <= mask < 256), None)


def is_exact_in(number: Number, dtype: DType) -> bool:
    return dtype.convert(number) == number or math.isnan(number)


class Values:
    def __init__(self) -> None:
        self._known: dict[SSAValue, list[Number] | None] = {}

    def of(self, value: SSAValue) -> list[Number] | None:
        """A list that holds at least the possible values, or None if there are too many."""
        for op in ops_behind(value, lambda item: item in self._known or is_sweep_or_stored(item)):
            self._known[op.results[0]] = self._compute(op.results[0])
        return self._known.get(value) or all_values_of(dtype_of(value))

    def fit(self, value: SSAValue, dtype: DType, largest: float = math.inf) -> bool:
        """Whether `dtype` holds each possible value exactly, and no finite one is beyond the `largest`."""
        numbers = self.of(value)
        return bool(numbers) and all(is_exact_in(x, dtype) and not largest < abs(x) < math.inf for x in numbers)

    def _compute(self, value: SSAValue) -> list[Number] | None:
        op = value.owner
        if isinstance(op, prim.ViewOp | prim.GatherOp):
            return self.of(op.source)
        if isinstance(op, prim.PadOp | scalar.SelectOp):
            first, second = map(self.of, op.operands[-2:])
            return _distinct([*first, *second]) if first and second else None
        if not isinstance(op, scalar.ElementwiseOp):
            return None
        operands = [self.of(operand) or [] for operand in op.operands]
        if 0 < math.prod(map(len, operands)) <= _MOST_COMBINATIONS:
            return _distinct([evaluate(op, *numbers) for numbers in itertools.product(*operands)])
        return None if (mask := masked_byte(value)) is None else list(range(mask + 1))


def _distinct(numbers: list[Number | None]) -> list[Number] | None:
    return None if None in numbers else list({bits_of(x): x for x in numbers if x is not None}.values())
