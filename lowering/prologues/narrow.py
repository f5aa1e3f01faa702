"""Which of a prologue's f32 ops give the same bits in 16, and the same prologue with those ops in 16 bits.

`decompose` widens each 16-bit operand and rounds each result. Such a stretch of f32 ops can be narrow if every value
inside it fits in 16 bits. The last op need not: a sum or product that is rounded to f32 and then to 16 bits comes out
as if it had been rounded once, since f32 has more than twice the digits.
"""

from xdsl.ir import Operation, SSAValue

from ...dialects import prim, scalar
from ...ir.builder import Builder, replace
from ...ir.dtypes import DType
from ...ir.op import name_value
from ...ir.types import dtype_of, shape_of, tensor_type
from ..accesses import is_sweep_or_stored, ops_behind
from .values import Values

_ARITHMETIC = ("add", "sub", "mul")


class Prologue:
    def __init__(self, operand: SSAValue) -> None:
        self.dtype, self.values = dtype_of(operand), Values()
        self.ops = ops_behind(operand, is_sweep_or_stored)
        self._exact: set[SSAValue] = set()  # f32 values that a 16-bit op can give
        for op in self.ops:
            if dtype_of(op.results[0]) is DType.f32 and self._is_exact(op):
                self._exact.add(op.results[0])
        self.roundings = [
            op
            for op in self.ops
            if isinstance(op, scalar.CastOp) and (dtype_of(op.source), dtype_of(op.result).bits) == (DType.f32, 16)
            if dtype_of(op.result).is_float
        ]

    def obstacle(self, disallow_fp32_ops: bool) -> Operation | None:
        """An op that keeps the prologue from staying in 16 bits. One that the program wrote in f32 is no upcast."""
        wide = [rounding for rounding in self.roundings if not self._can_narrow(rounding)]
        found = [rounding.source.owner for rounding in wide if rounding.implicit and _is_computed(rounding.source)]
        if disallow_fp32_ops:
            narrowed = {rounding.source for rounding in self.roundings if rounding.implicit and rounding not in wide}
            written = [rounding.source for rounding in self.roundings if not rounding.implicit]
            found += [value.owner for value in written if _is_computed(value) and value not in narrowed]
            found += [op for op in self.ops if _is_computed(op.results[0]) and dtype_of(op.results[0]) is DType.f64]
        return next((op for op in found if isinstance(op, Operation)), None)

    def narrow(self) -> None:
        made: dict[SSAValue, SSAValue] = {}
        for rounding in filter(self._can_narrow, self.roundings):
            builder = Builder.before(rounding)
            if _is_rebuilt(rounding.source.owner):
                replace(rounding, name_value(self._narrowed(rounding.source, builder, made), rounding.result.name_hint))

    def _has_narrow_operands(self, op: object) -> bool:
        floats = [item for item in op.operands if dtype_of(item).is_float] if isinstance(op, Operation) else []
        return _is_rebuilt(op) and self._exact.issuperset(floats)

    def _is_exact(self, op: Operation) -> bool:
        if isinstance(op, scalar.CastOp) and dtype_of(op.source) is self.dtype:
            return True
        if _is_rebuilt(op) and not _is_arithmetic(op):
            return self._has_narrow_operands(op)
        is_source = isinstance(op, scalar.CastOp | scalar.ConstantOp)
        return (is_source or self._has_narrow_operands(op)) and self.values.fit(op.results[0], self.dtype)

    def _can_narrow(self, rounding: scalar.CastOp) -> bool:
        is_last = _is_arithmetic(rounding.source.owner) and self._has_narrow_operands(rounding.source.owner)
        return dtype_of(rounding.result) is self.dtype and (rounding.source in self._exact or is_last)

    def _narrowed(self, value: SSAValue, builder: Builder, made: dict[SSAValue, SSAValue]) -> SSAValue:
        op, type_ = value.owner, tensor_type(shape_of(value), self.dtype)
        if dtype_of(value) is not DType.f32:  # a condition or an index
            return value
        if value in made:
            return made[value]
        if isinstance(op, scalar.ConstantOp):
            made[value] = builder.value(scalar.constant(DType.f32.convert(op.value), self.dtype, type_))
        elif isinstance(op, scalar.CastOp):
            is_widening = dtype_of(op.source) is self.dtype
            made[value] = op.source if is_widening else builder.value(scalar.cast(value, self.dtype))
        else:
            assert isinstance(op, Operation)
            operands = [self._narrowed(operand, builder, made) for operand in op.operands]
            made[value] = builder.value(op.create(operands=operands, result_types=[type_], properties=op.properties))
            if op.name == "scalar.mul" and value not in self._exact and self._feeds_arithmetic(op):
                made[value].owner.exact = True  # type: ignore[union-attr]  # or an FMA would skip its rounding
        return made[value]

    def _feeds_arithmetic(self, op: Operation) -> bool:
        return any(map(_is_arithmetic, self.ops[self.ops.index(op) + 1 :]))


def _is_arithmetic(op: object) -> bool:
    return isinstance(op, scalar.TableOp) and op.SPEC.name in _ARITHMETIC and dtype_of(op.result).is_float


def _is_rebuilt(op: object) -> bool:
    """Whether an op has a 16-bit form."""
    return isinstance(op, prim.IndexedOp | scalar.SelectOp) or (isinstance(op, scalar.TableOp) and op.SPEC.narrow)


def _is_computed(value: SSAValue) -> bool:
    """Whether a value comes from arithmetic in its own dtype, rather than from casts, selects and indexing alone."""
    ops = ops_behind(value, lambda item: is_sweep_or_stored(item) or dtype_of(item) is not dtype_of(value))
    return any(isinstance(op, scalar.TableOp) for op in ops)
