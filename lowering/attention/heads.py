"""Keys and values that a program repeats for each head of a group, as Transformers does, are read only once."""

from xdsl.ir import SSAValue

from ...dialects import prim
from ...dialects.attention import HEAD, AttentionOp
from ...ir.builder import Builder
from ...ir.layout import compose
from ...ir.ranges import Ranges
from ...ir.symbolic import Index, dims, free_symbols
from ...ir.types import dtype_of, shape_of, tensor_type
from ..matmul.storing import in_memory, seen_through_views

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


def _by_groups(operand: SSAValue, count: int, ranges: Ranges) -> tuple[SSAValue, Index]:
    """What an operand is a copy of, and the index in that of the head `_MEMBER` in the group `HEAD`."""
    batches, heads, *others = shape_of(operand)
    copied = operand.owner.source if isinstance(operand.owner, prim.MaterializeOp) else operand
    source, index = seen_through_views(copied, ranges)
    grouped = tuple(count * HEAD + _MEMBER if at == HEAD else at for at in dims(4))
    return source, ranges.over((batches, heads // count, *others, count)).simplify_all(compose(index, grouped))
