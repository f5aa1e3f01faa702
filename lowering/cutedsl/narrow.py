"""Keeping a row in its 16-bit form while a cluster reduces it, so that twice as many rows fit in the registers."""

from functools import cache

from xdsl.ir import Operation, SSAValue

from ...dialects import kernel, scalar
from ...dialects.inline_asm import InlineAsmOp
from ...ir.builder import Builder, erase_unused
from ...ir.dtypes import DType
from ...ir.types import dtype_of, shape_of

_LONGEST_CHAIN = 32  # ops that are worth running twice


def keep_rows_narrow(function: kernel.FuncOp) -> None:
    """After each reduction, computes wide tiles again from the narrow ones that they came from."""
    block = function.body.block
    phase: _Phase | None = None
    for op in list(block.ops):
        if phase is not None and not isinstance(op, kernel.StoreOp):
            op.operands = [phase.again(operand, Builder.before(op)) for operand in op.operands]
        if isinstance(op, kernel.ReduceOp) and op.cluster:
            phase = _Phase(op)
    erase_unused(block)


class _Phase:
    """What follows a reduction."""

    def __init__(self, reduction: kernel.ReduceOp) -> None:
        self.shape = shape_of(reduction.inputs[0])
        self.earlier: set[SSAValue] = set()
        op: Operation | None = reduction
        while op := op.prev_op:
            self.earlier.update(value for value in op.results if shape_of(value) == self.shape)
        self.copies: dict[SSAValue, SSAValue] = {}
        self.sources = cache(self._sources)

    def again(self, value: SSAValue, builder: Builder) -> SSAValue:
        sources = self.sources(value, _LONGEST_CHAIN)
        is_smaller = sources and sum(dtype_of(source).bits for source in sources) < dtype_of(value).bits
        return self._copy(value, builder) if is_smaller else value

    def _sources(self, value: SSAValue, depth: int) -> frozenset[SSAValue]:
        """The tiles that must be kept to compute `value`. Those that only depend on positions cost nothing."""
        op = value.owner
        if value not in self.earlier or isinstance(op, kernel.RangeOp | kernel.BroadcastOp):
            return frozenset()
        if _is_narrow(value) or not isinstance(op, scalar.ElementwiseOp) or isinstance(op, InlineAsmOp) or not depth:
            return frozenset([value])
        return frozenset().union(*(self.sources(operand, depth - 1) for operand in op.operands))

    def _copy(self, value: SSAValue, builder: Builder) -> SSAValue:
        op, sources = value.owner, self.sources(value, _LONGEST_CHAIN)
        if not sources or not isinstance(op, Operation) or (value in sources and not _is_narrow(value)):
            return value
        if value not in self.copies:
            if value in sources:
                copy = kernel.OpaqueOp.make([value], [value.type])
            else:
                copy = op.clone({operand: self._copy(operand, builder) for operand in op.operands})
            self.copies[value] = builder.value(copy)
        return self.copies[value]


def _is_narrow(value: SSAValue) -> bool:
    return dtype_of(value).bits < 32 and dtype_of(value) is not DType.i1
