"""Which accesses of a kernel can be vectors: what is known of each value within aligned groups of lanes."""

from collections.abc import Mapping
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from ...dialects import kernel, scalar
from ...ir.dtypes import DType
from ...ir.types import dtype_of, shape_of
from ..heuristics import VECTOR_BYTES

Access = kernel.LoadOp | kernel.StoreOp | kernel.AtomicOp

WIDEST = VECTOR_BYTES  # lanes, of one byte each


@dataclass(frozen=True)
class Pattern:
    step: int | None = None  # from one lane of a group to the next: 0, 1 or unknown
    multiple: int = 1  # a power of two that divides the first lane of each group
    is_natural: bool = False  # no lane is negative


class Groups:
    """The pattern of each value in groups of `width` lanes along `axis`. `multiples` says what divides each size."""

    def __init__(self, function: kernel.FuncOp, multiples: Mapping[SSAValue, int], axis: int, width: int) -> None:
        self.axis, self.width = axis, width
        self.patterns = {size: Pattern(0, multiple, True) for size, multiple in multiples.items()}
        for op in function.body.walk():
            if isinstance(op, scf.ForOp):
                start, step = self[op.lb], self[op.operands[2]]
                self.patterns[op.body.block.args[0]] = Pattern(0, min(start.multiple, step.multiple), start.is_natural)
            elif len(op.results) == 1 and (found := self._pattern_of(op)):
                self.patterns[op.results[0]] = found

    def __getitem__(self, value: SSAValue) -> Pattern:
        known = self.patterns.get(value, Pattern())
        if known.step is None and not self.spans(value):
            return Pattern(0, known.multiple, known.is_natural)
        return known

    def spans(self, value: SSAValue) -> bool:
        shape = shape_of(value)
        return len(shape) > self.axis and shape[self.axis] > 1

    def is_contiguous(self, access: Access) -> bool:
        return self[access.offset].step == 1

    def is_vector(self, access: Access) -> bool:
        return self._is_aligned_run(self[access.offset])

    def is_ragged(self, access: Access) -> bool:
        return access.mask is not None and self[access.mask].step != 0

    def _is_aligned_run(self, pattern: Pattern) -> bool:
        return pattern.step == 1 and pattern.multiple >= self.width

    def _cuts_between_groups(self, run: Pattern, edge: Pattern) -> bool:
        return self._is_aligned_run(run) and edge.step == 0 and edge.multiple >= self.width

    def _pattern_of(self, op: Operation) -> Pattern | None:
        match op:
            case kernel.RangeOp() if self.spans(op.result):
                return Pattern(1, self.width, True) if shape_of(op.result)[self.axis] >= self.width else None
            case kernel.RangeOp() | kernel.ProgramIdOp():
                return Pattern(0, 1, True)
            case scalar.ConstantOp(value=int(value)):
                return Pattern(0, min(value & -value or WIDEST, WIDEST), value >= 0)
            case kernel.BroadcastOp():
                return self[op.source]
            case scalar.CastOp() if _is_index(op.source) and _is_index(op.result):
                return self[op.source]
            case scalar.TableOp() if _is_index(op.operands[0]) and len(op.operands) == 2:
                return self._of_arithmetic(op.SPEC.name, *(self[operand] for operand in op.operands))
            case scalar.TableOp() | scalar.CastOp() | scalar.BitcastOp() | scalar.SelectOp() | scalar.ConstantOp():
                return Pattern(0) if all(self[operand].step == 0 for operand in op.operands) else None
            case kernel.LoadOp():
                return Pattern(0) if all(self[operand].step == 0 for operand in op.operands[1:]) else None
        return None

    def _of_arithmetic(self, name: str, left: Pattern, right: Pattern) -> Pattern:
        steps, is_natural = (left.step, right.step), left.is_natural and right.is_natural
        shared, step = min(left.multiple, right.multiple), 0 if steps == (0, 0) else None
        match name:
            case "add":
                return Pattern(1 if steps in ((0, 1), (1, 0)) else step, shared, is_natural)
            case "sub":
                return Pattern(left.step if right.step == 0 else None, shared)
            case "mul":
                return Pattern(step, min(left.multiple * right.multiple, WIDEST), is_natural)
            case "min" | "max":
                return Pattern(step, shared, is_natural)
            case "quot" | "rem":
                # These round towards zero, so below it their results change inside a group.
                is_tidy = is_natural and self._cuts_between_groups(left, right)
                if name == "quot":
                    return Pattern(0 if is_tidy else step, 1, is_natural)
                return Pattern(1 if is_tidy else step, shared, is_natural)
            case "lt" | "ge" if self._cuts_between_groups(left, right):
                return Pattern(0)
            case "gt" | "le" if self._cuts_between_groups(right, left):
                return Pattern(0)
        return Pattern(step)


def _is_index(value: SSAValue) -> bool:
    return dtype_of(value) in (DType.i32, DType.i64)
