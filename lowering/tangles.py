"""Cutting chains of views whose indices would grow without bound. Each reshape of a transpose can double them."""

from xdsl.ir import Block, SSAValue

from ..dialects import prim, scalar
from ..ir.builder import Builder
from ..ir.layout import compose
from ..ir.op import name_value, source_of
from ..ir.ranges import Ranges
from ..ir.remarks import remark
from ..ir.symbolic import Index, length_of
from ..ir.types import shape_of

_LONGEST = 256  # symbols and numbers in an index; a kernel would spend longer on it than on a trip through memory


def store_tangled_values(block: Block, sizes: Ranges) -> None:
    longest: dict[SSAValue, Index] = {}  # of the indices at which a value's elements read stored tensors
    for op in block.ops:
        if not isinstance(op, scalar.ElementwiseOp | prim.IndexedOp):
            continue
        reads = [longest.get(operand, ()) for operand in op.operands]
        if isinstance(op, prim.IndexedOp):
            own = tuple(op.index)
            reads[0] = sizes.over(shape_of(op.result)).simplify_all(compose(reads[0], own)) or own
            if _length(reads[0]) > _LONGEST and longest.get(op.source):
                remark("simplify", "a value is stored, since its indices would grow too long", source_of(op))
                store = prim.MaterializeOp.make([op.source], [op.source.type])
                op.operands[0], reads[0] = name_value(Builder.before(op).value(store), op.source.name_hint), own
        longest[op.result] = max(reads, key=_length, default=())


def _length(index: Index) -> int:
    return sum(map(length_of, index))
