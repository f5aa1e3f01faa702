"""Which tiles of keys a block's queries see: from the lists of a block mask, or else from the ends of the window."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from xdsl.ir import SSAValue

from ...dialects import scalar
from ...dialects.attention import QUERY, AttentionOp
from ...ir.dtypes import DType
from ...ir.layout import offset_of
from ...ir.symbolic import Size, ceildiv, floordiv, maximum, minimum, mod, substitute
from ...ir.types import shape_of, type_of
from ..tile.indices import Indices
from ..tile.writer import Writer, named


@dataclass(frozen=True)
class Run:
    """Tiles that are treated alike. `tile` takes any turn, also one beyond the `count`, without leaving its list."""

    count: SSAValue
    tile: Callable[[SSAValue], SSAValue]
    is_cut: bool  # so the mask and the window count
    may_overhang: bool  # the end of the keys


def walk_window(op: AttentionOp, indices: Indices, first_query: Size, last_query: Size) -> list[Run]:
    writer, keys, size = indices.writer, op.shape[3], op.tile[1]

    def named_tile(name: str, expression: Size) -> Size:
        expression = indices.ranges.simplify(expression)
        if isinstance(expression, int):
            return expression
        return indices.bind(name, writer.cast(indices.value(expression), DType.i32), ceildiv(keys, size) + 1)

    def ends(query: Size) -> list[Size]:
        return [minimum(maximum(substitute(end, {QUERY: query}), 0), keys) for end in op.window or (0, keys)]

    (first_start, first_end), (last_start, last_end) = ends(first_query), ends(last_query)
    start = named_tile("first_tile", floordiv(first_start, size))
    end = named_tile("end_tile", maximum(ceildiv(last_end, size), start))
    whole_start = whole_end = start
    if scalar.constant_of(op.mask) is True:
        whole_start = named_tile("first_whole", minimum(ceildiv(last_start, size), end))
        whole_end = named_tile("end_whole", maximum(floordiv(first_end, size), whole_start))

    def number(expression: Size) -> SSAValue:
        return writer.cast(indices.value(indices.ranges.simplify(expression)), DType.i32)

    def cut_tile(turn: SSAValue) -> SSAValue:
        tile = writer.apply("add", number(start), turn)
        beyond = writer.apply("add", tile, number(whole_end - whole_start))
        return (
            beyond
            if start == whole_start
            else writer.apply("select", writer.apply("lt", tile, number(whole_start)), tile, beyond)
        )

    is_ragged = not indices.ranges.is_multiple(keys, size)
    runs = [Run(number(whole_end - whole_start), partial(writer.apply, "add", number(whole_start)), False, False)]
    if op.window or is_ragged or whole_start == whole_end:
        runs.insert(0, Run(number(end - start - whole_end + whole_start), cut_tile, True, is_ragged))
    return [run for run in runs if scalar.constant_of(run.count) != 0] or runs[:1]


def walk_lists(
    op: AttentionOp, indices: Indices, buffers: list[SSAValue], batch: Size, head: Size, first_query: Size
) -> list[Run]:
    """The numbers come from memory, so they are clamped to what exists."""
    assert op.block is not None
    writer, keys, (block_rows, block_keys) = indices.writer, op.shape[3], op.block
    parts = block_keys // op.tile[1]

    def clamped(value: SSAValue, high: Size) -> SSAValue:
        return writer.cast(writer.apply("max", writer.apply("min", value, indices.value(high)), 0), DType.i32)

    def run(which: int, counts: SSAValue, numbers: SSAValue) -> Run:
        batches, heads, _, width = shape_of(numbers)
        row = indices.ranges.simplify_all((mod(batch, batches), mod(head, heads), floordiv(first_query, block_rows)))
        count = writer.load(buffers[2 * which], indices.value(offset_of(row, type_of(counts).strides)))

        def tile(turn: SSAValue) -> SSAValue:
            position = indices.bind("position", clamped(writer.apply("quot", turn, parts), width - 1), width)
            offset = indices.value(offset_of((*row, position), type_of(numbers).strides))
            block = clamped(writer.load(buffers[2 * which + 1], offset), ceildiv(keys, block_keys) - 1)
            first = writer.apply("mul", block, parts)
            return first if parts == 1 else writer.apply("add", first, writer.apply("rem", turn, parts))

        is_cut = which == 0 and scalar.constant_of(op.mask) is not True
        count = named(writer.apply("mul", clamped(count, width), parts), "count")
        return Run(count, tile, is_cut, not indices.ranges.is_multiple(keys, block_keys))

    return [run(which, *pair) for which, pair in enumerate(op.block_lists)]


def share_of(run: Run, writer: Writer, split: SSAValue, splits: int) -> Run:
    """Every `splits`th tile of a run."""
    count = writer.apply("quot", writer.apply("add", writer.apply("sub", run.count, split), splits - 1), splits)
    return replace(
        run, count=count, tile=lambda turn: run.tile(writer.apply("add", writer.apply("mul", turn, splits), split))
    )
