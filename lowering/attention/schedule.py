"""The `schedule-attention` pass: the template or tiles, of which size, and how the work is shared out."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ...dialects import host, prim
from ...dialects.attention import TEMPLATE_ROWS, AttentionOp
from ...dialects.program import ranges_of, target_of
from ...ir.builder import Builder, erase_unused
from ...ir.dtypes import DType
from ...ir.hardware import WITH_TENSOR_MEMORY, shared_bytes_of
from ...ir.op import source_of
from ...ir.ranges import Ranges
from ...ir.remarks import remark
from ...ir.symbolic import is_symbolic, multiply
from ...ir.types import dtype_of, shape_of, tensor_type, type_of
from ..heuristics import next_power_of_two
from .jobs import can_group, padded
from .parts import PARTS
from .regions import attentions_in, bounded, reads_by_score, streamed_by
from .split import split_keys
from .template import can_be_copied, template_keys, why_no_template

FEW_QUERIES = 64  # up to which half of the template's warps would have none
_CACHED_BYTES = 24 * 2**20  # of keys and values, that the heads which run together may have
_SPARSE_BYTES, _MOST_SPARSE_HEADS = 128 * 2**20, 32
_KEYS_IN_SPLIT, _MOST_SPLITS = 256, 64


@dataclass(frozen=True)
class ScheduleAttention(ModulePass):
    """Picks a schedule for each attention that has none, and splits the keys where queries alone leave the GPU idle."""

    name = "schedule-attention"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for attention in attentions_in(op):
            if attention.strategy is None:
                where = source_of(attention)
                remark(self.name, _schedule(attention, bounded(ranges_of(op), attention), target_of(op)), where)


def _schedule(op: AttentionOp, ranges: Ranges, target: host.TargetOp) -> str:
    """Gives the reason for its choice."""
    batches, heads, queries, keys = (max(ranges.hint(size), 1) for size in op.shape)
    refusal = why_no_template(op, ranges, target)
    if not refusal and target.backend == "auto":
        if queries <= FEW_QUERIES:
            refusal = "it has few queries"
        elif max(op.widths) <= 64 and streamed_by(op, needs_mask=not op.lists):
            refusal = "its products are too short to hide the reading of a matrix"
    if not refusal:
        op.strategy, op.tile = "template", [TEMPLATE_ROWS, template_keys(op)]
        op.heads = _heads_together(op, keys)
        _copy_odd_layouts(op, ranges)
        return "attention goes to the Hopper template"

    is_grouped = op.group > 1 and queries <= FEW_QUERIES and can_group(op, ranges)
    rows = queries * op.group if is_grouped else queries
    op.strategy = "grouped" if is_grouped else "tiles"
    _choose_tile(op, rows, ranges, target)
    op.heads = 1 if is_grouped else _heads_together(op, keys)
    jobs = batches * heads * queries // rows * -(-rows // op.tile[0])
    splits = min(2 * target.processors // jobs, keys // _KEYS_IN_SPLIT, _MOST_SPLITS)
    if splits > 1 and op.splits == 1:
        block = op.parent
        assert block is not None
        split_keys(op, splits, ranges)
        erase_unused(block)
        return f"attention goes to Triton, in {splits} splits of its keys: {refusal}"
    return f"attention goes to Triton: {refusal}"


def _choose_tile(op: AttentionOp, rows: int, ranges: Ranges, target: host.TargetOp) -> None:
    key_width, value_width = map(padded, op.widths)
    widest, keys = max(key_width, value_width), ranges.hint(op.shape[3])
    has_edges = not op.lists and (op.window is not None or not ranges.is_multiple(op.shape[3], 128))
    is_plain = not (op.lists or has_edges or len(op.body.block.ops) > 2)
    is_f32, stages = op.dtype is DType.f32, 3
    read_bytes = sum(dtype_of(value).itemsize for value in reads_by_score(op))
    if is_f32 or widest > 256:
        tile, stages = [128, 64] if widest <= 128 else [64, 16], 1 if widest == 128 else 2
    elif widest == 128 and not read_bytes:  # two small blocks on a processor hide each other's work on scores
        tile = [128, 128] if is_plain else [64, 64]
    else:
        tile = [128, 64]
    if is_f32 and target.capability in WITH_TENSOR_MEMORY:
        tile[0] = 32  # from 64 rows on, Triton 3.6 would keep the products of all parts there, which do not fit
    tile = [min(size, max(next_power_of_two(extent), 16)) for size, extent in zip(tile, (rows, keys))]
    tile = [min(size, block & -block) for size, block in zip(tile, op.block or tile)]

    def shared_bytes() -> int:
        """Triton loads ahead into shared memory, and passes tiles through it to multiply or rearrange them."""
        each_stage = tile[1] * ((key_width + value_width) * op.dtype.itemsize + tile[0] * read_bytes)
        scratch = 0 if is_plain and not is_f32 else tile[0] * tile[1] * 4
        operands = tile[0] * key_width * (2 * PARTS if is_f32 else 2) + tile[1] * widest * 2 * PARTS * is_f32
        # A loop of one turn over an edge is unrolled, and its tiles then lie beside those of the next loop.
        copies = stages - 1 if is_f32 else stages + has_edges
        return max(operands + copies * each_stage + scratch, tile[0] * value_width * 4)

    while shared_bytes() > shared_bytes_of(target.capability) and (stages > 1 or max(tile) > 16):
        if stages > 2 or max(tile) == 16:
            stages -= 1
        else:
            tile[2 * tile[1] >= tile[0] and tile[1] > 16] //= 2
    op.tile, op.stages = tile, stages
    op.warps = 8 if tile[0] * value_width * (1 + is_f32) >= 128 * 128 else 4


def _heads_together(op: AttentionOp, keys: int) -> int:
    """Where jobs differ in length, the longest of several heads go first, so that no long one is left for the end."""
    batches, heads = op.shape[:2]
    if not (op.lists or op.window) or is_symbolic(heads):
        return 1
    total = heads if is_symbolic(batches) else multiply(batches, heads)
    head_bytes = keys * sum(op.widths) * op.dtype.itemsize
    most = max(_CACHED_BYTES // head_bytes, 1) * op.group
    if op.lists:  # which may be sparse, so that it takes more heads to keep all processors busy to the end
        most = max(most, min(_SPARSE_BYTES // head_bytes, _MOST_SPARSE_HEADS))
    return next(count for count in range(min(most, total), 0, -1) if total % count == 0)


def _copy_odd_layouts(op: AttentionOp, ranges: Ranges) -> None:
    for position, operand in enumerate(op.operands[:3]):
        if not can_be_copied(type_of(operand), ranges):
            dense = tensor_type(shape_of(operand), op.dtype)
            op.operands[position] = Builder.before(op).value(prim.MaterializeOp.make([operand], [dense]))
