"""What it takes to get an operand of a product: which tensors are read, how, and how much is computed."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

from xdsl.ir import Operation, SSAValue

from ...dialects import prim, scalar
from ...ir.layout import offset_of
from ...ir.ranges import Ranges, linear_terms
from ...ir.symbolic import Size, dims, free_symbols, gathered, is_symbolic, substitute
from ...ir.types import TensorType, dtype_of, shape_of, tensor_type, type_of
from ..accesses import cost_of, is_linear_in, is_sweep_or_stored, ops_behind, trace_reads
from ..heuristics import VECTOR_BYTES
from .storing import matrix_strides

PACKINGS = (1, 2, 4, 8)


@dataclass(frozen=True)
class Read:
    type: TensorType
    offset: Size  # over the operand's dimensions


class Operand:
    """The left (`side` 0) or right (1) operand of a product. `depth` is the dimension that is summed over."""

    def __init__(self, op: prim.MatmulOp, side: int, sizes: Ranges, stored_by_columns: bool | None = None) -> None:
        self._op, self._side, self._stored_by_columns = op, side, stored_by_columns
        self.value: SSAValue = op.operands[side]
        self.shape, self.dtype = shape_of(self.value), dtype_of(self.value)
        self.ranges, self.index = sizes.over(self.shape), dims(len(self.shape))
        self.depth, self.across = (self.index[-1], self.index[-2]) if side == 0 else self.index[-2:]
        self.depth_size = self.shape[-1 - side]

    @cached_property
    def as_stored(self) -> "Operand":
        """The same operand, once a kernel of its own has computed it."""
        return Operand(self._op, self._side, self.ranges, self.by_columns) if self.prologue else self

    @cached_property
    def reads(self) -> list[Read]:
        if self._stored_by_columns is not None:
            type_ = tensor_type(self.shape, self.dtype, matrix_strides(self.shape, self._stored_by_columns))
            return [Read(type_, self.ranges.simplify(offset_of(self.index, type_.strides)))]
        found = trace_reads([(self.value, self.index)], self.ranges, is_sweep_or_stored)
        offsets = [self.ranges.simplify(offset_of(at, type_of(value).strides)) for value, at in found]
        return list(dict.fromkeys(Read(type_of(value), offset) for (value, _), offset in zip(found, offsets)))

    @cached_property
    def prologue(self) -> list[Operation]:
        """The ops that compute the operand from stored tensors, other than views."""
        return [op for op in self._ops if not isinstance(op, prim.ViewOp)]

    @cached_property
    def _ops(self) -> list[Operation]:
        return ops_behind(self.value, is_sweep_or_stored) if self._stored_by_columns is None else []

    @cached_property
    def follows_sweep(self) -> bool:
        """Whether the prologue ends a norm or its like, whose kernel stores the operand for next to nothing."""
        read = (value.owner for op in self._ops for value in op.operands)
        return bool(self.prologue) and any(isinstance(op, prim.SweepOp) for op in read)

    @cached_property
    def in_registers(self) -> bool:
        """Whether elements are computed, rather than only copied. A gather computes its positions alone."""

        def is_copy(value: SSAValue) -> bool:
            op = value.owner
            return is_sweep_or_stored(value) or (isinstance(op, prim.ViewOp | prim.GatherOp) and is_copy(op.source))

        return bool(self.prologue) and not is_copy(self.value)

    @cached_property
    def instructions(self) -> float:
        """Roughly, for each element. Integers are unpacked and converted two at a time."""
        if not self.in_registers:
            return 0
        count = sum(cost_of(op) for op in self.prologue if not isinstance(op, scalar.CastOp))
        return 1.5 + count / 3 if self.main is None or self.main.type.dtype.is_int else 2 + count

    @cached_property
    def elements(self) -> int:
        return self.ranges.hint(type_of(self.value).numel)

    @cached_property
    def bytes_read(self) -> int:
        return sum(map(self._bytes_of, self.reads))

    def _bytes_of(self, read: Read) -> int:
        return min(self.ranges.hint(read.type.numel), self.elements) * read.type.dtype.itemsize

    @cached_property
    def main(self) -> Read | None:
        return max(self.reads, key=self._bytes_of, default=None)

    @cached_property
    def packing(self) -> int:
        """How many consecutive elements along the depth come from one stored element."""
        for count in PACKINGS if self.main else ():
            step = self.ranges.simplify(substitute(self.main.offset, {self.depth: count * self.depth}))  # type: ignore[union-attr]
            if _moves_by_one(step, self.depth) and self.ranges.is_multiple(self.depth_size, count):
                return count
            if is_linear_in(step, self.depth):
                return count if self.ranges.is_multiple(self.depth_size, count) else 1
        return 1

    @cached_property
    def by_columns(self) -> bool:
        """Whether the largest tensor's memory runs down the operand's columns."""
        is_across = self.main is not None and _moves_by_one(self.main.offset, self.across)
        return is_across == (self.across == self.index[-2])

    @cached_property
    def is_vectorised(self) -> bool:
        """Whether the back end can see that the largest tensor is read in whole, aligned vectors."""
        if self.main is None:
            return True
        offset = self.ranges.simplify(substitute(self.main.offset, {self.depth: self.packing * self.depth}))
        width = VECTOR_BYTES // max(self.main.type.dtype.itemsize, 2)  # eight bytes at a time are still enough
        for variable, size in zip(self.index, self.shape):
            if _moves_by_one(offset, variable) and not is_symbolic(size) and size % width == 0:
                steps = linear_terms(offset - variable).values()
                return all(not is_symbolic(step) and step % width == 0 for step in steps)
        return False

    def tile_bytes(self, across: int, depth: int) -> int:
        """What is loaded for one tile."""

        def count(read: Read) -> int:
            used = free_symbols(read.offset)
            is_gathered = not used.isdisjoint(gathered(1))
            reach = _reach(self.ranges, read.offset, self.depth, depth)
            return (across if self.across in used or is_gathered else 1) * (depth if is_gathered else min(reach, depth))

        return sum(count(read) * read.type.dtype.itemsize for read in self.reads)


@lru_cache(maxsize=4096)
def _reach(ranges: Ranges, offset: Size, variable: Size, steps: int) -> int:
    return max(ranges.hint(substitute(offset, {variable: steps})) - ranges.hint(offset), 1)


def _moves_by_one(offset: Size, variable: Size) -> bool:
    return is_linear_in(offset, variable) and linear_terms(offset)[variable] == 1


def operands_of(op: prim.MatmulOp, sizes: Ranges) -> tuple[Operand, Operand]:
    return Operand(op, 0, sizes), Operand(op, 1, sizes)
