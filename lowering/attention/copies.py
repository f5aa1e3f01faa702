"""The copies that programs make for attention, and that it can do without: repeated heads, and other layouts."""

from xdsl.ir import SSAValue

from ...dialects import prim
from ...dialects.attention import HEAD, AttentionOp
from ...ir.builder import Builder
from ...ir.layout import compose
from ...ir.ranges import Ranges
from ...ir.symbolic import Index, dims, free_symbols
from ...ir.types import dtype_of, shape_of, tensor_type, type_of
from ..matmul.storing import in_memory, seen_through_views
from .template import can_be_copied

_MEMBER = dims(5)[-1]  # of a group


def repeats_of(op: AttentionOp, ranges: Ranges) -> int:
    """How many consecutive heads have the same keys and the same values."""
    heads = shape_of(op.operands[1])[1]
    if not isinstance(heads, int) or heads != shape_of(op.operands[2])[1]:
        return 1
    for count in (count for count in range(heads, 1, -1) if heads % count == 0):
        if all(_MEMBER not in free_symbols(*_by_groups(operand, count, ranges)[1]) for operand in op.operands[1:3]):
            return count
    return 1


def share_heads(op: AttentionOp, count: int, ranges: Ranges) -> None:
    builder = Builder.before(op)
    for position in (1, 2):
        operand = op.operands[position]
        (source, index), (batches, heads, *others) = _by_groups(operand, count, ranges), shape_of(operand)
        type_ = tensor_type((batches, heads // count, *others), dtype_of(operand))
        shared = builder.value(prim.ViewOp.make([source], [type_], index=list(index)))
        op.operands[position] = in_memory(shared, builder, ranges)


def read_in_place(op: AttentionOp, ranges: Ranges) -> None:
    """As after `x.transpose(1, 2).contiguous()`. A computed `x` is stored instead, which a product can do."""
    for position, operand in enumerate(op.operands[:3]):
        copy = operand.owner if operand.has_one_use() else None
        if isinstance(copy, prim.MaterializeOp) and isinstance(copy.source.owner, prim.ViewOp):
            window = in_memory(copy.source, Builder.before(copy), ranges)
            op.operands[position] = window if can_be_copied(type_of(window), ranges) else operand


def _by_groups(operand: SSAValue, count: int, ranges: Ranges) -> tuple[SSAValue, Index]:
    """What an operand is a copy of, and the index in that of the head `_MEMBER` in the group `HEAD`."""
    batches, heads, *others = shape_of(operand)
    copied = operand.owner.source if isinstance(operand.owner, prim.MaterializeOp) else operand
    source, index = seen_through_views(copied, ranges)
    grouped = tuple(count * HEAD + _MEMBER if at == HEAD else at for at in dims(4))
    return source, ranges.over((batches, heads // count, *others, count)).simplify_all(compose(index, grouped))
