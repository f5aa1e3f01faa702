"""The look-back of a split scan: how a tile learns the combination of all the tiles before it.

Totals form a fixed tree. Every tile publishes its own at level 0, and the last tile of each `window` publishes that
group's at the next level. A tile then needs only the totals before its own in its group, at each level. So the order
of combination, and with it every bit of the result, does not depend on timing, and no chain of waits is longer than
the tree is high.
"""

from dataclasses import dataclass

from xdsl.ir import SSAValue

from ...dialects import kernel, prim
from ...ir.dtypes import DType
from ...ir.symbolic import Size, ceildiv, multiply
from ...ir.types import dtype_of, shape_of, tile_type
from .indices import Indices
from .writer import Values, Writer, named

_COUNTER_WORDS = 2  # the tile counter, and padding that keeps the slots aligned


@dataclass(frozen=True)
class Partial:
    """A combination of elements. Without an identity there may be none, so `present` says whether there are."""

    values: Values
    present: SSAValue | None = None


def join(writer: Writer, op: prim.ScanOp, earlier: Partial, later: Partial) -> Partial:
    values = writer.combine(op.combine, earlier.values, later.values)
    for absent, other in ((earlier, later), (later, earlier)):
        if absent.present is not None:
            values = [writer.apply("select", absent.present, both, one) for both, one in zip(values, other.values)]
    if earlier.present is None or later.present is None:
        return Partial(values)
    return Partial(values, writer.apply("or", earlier.present, later.present))


class Lookback:
    def __init__(
        self,
        indices: Indices,
        workspace: SSAValue,
        window: int,
        tile_rows: int,
        row_blocks: Size,
        row_block: SSAValue,
        tiles: Size,
        tile: SSAValue,
    ) -> None:
        self.indices, self.writer, self.workspace = indices, indices.writer, workspace
        self.window, self.tile_rows, self.tile = window, tile_rows, tile
        self.row_blocks, self.row_block = row_blocks, row_block
        self.words: Size = _COUNTER_WORDS  # of the workspace, so far
        self.counts = [tiles]  # of the totals at each level
        fewest_levels = 1 if isinstance(tiles, int) else 2
        while indices.ranges.hint(self.counts[-1]) > 2 * window or len(self.counts) < fewest_levels:
            self.counts.append(indices.ranges.simplify(ceildiv(self.counts[-1], window)))

    def publish_total(self, total: Values) -> None:
        """Starts the tree of one scan, in the next free part of the workspace."""
        self._slot_words = kernel.words_in([dtype_of(value) for value in total])
        self._start = self.words
        self.words += multiply(multiply(self.row_blocks, sum(self.counts)), self.tile_rows * self._slot_words)
        self._publish(0, self.tile, total)

    def _offset(self, level: int, unit: SSAValue) -> SSAValue:
        writer, value = self.writer, self.indices.value
        first = writer.apply(
            "mul", writer.cast(self.row_block, self.indices.dtype_for(self.words)), value(sum(self.counts))
        )
        first = named(first, "first_slot") if self.row_blocks != 1 else writer.constant(0, dtype_of(first))
        slot = writer.apply("add", writer.apply("add", first, value(sum(self.counts[:level]))), unit)
        if self.tile_rows > 1:
            slot = writer.apply(
                "add", writer.apply("mul", slot, self.tile_rows), writer.lanes((self.tile_rows, 1), "lanes")
            )
        return named(writer.apply("add", writer.apply("mul", slot, self._slot_words), value(self._start)), "offset")

    def _publish(self, level: int, unit: SSAValue, values: Values) -> Values:
        return self.writer.add(kernel.PublishOp.make([self.workspace, self._offset(level, unit), *values]))

    def earlier_tiles(self, op: prim.ScanOp, total: Values) -> Partial:
        writer = self.writer
        unit, closes, found = self.tile, [], []
        for level in range(len(self.counts) - 1):
            place, group = (
                named(writer.apply("rem", unit, self.window), "place"),
                named(writer.apply("quot", unit, self.window), "group"),
            )
            found.append(self._read(op, level, writer.apply("sub", unit, place), place))
            # This must come before any wait at a higher level, or each group would wait for the one before it.
            closes.append(writer.apply("eq", place, self.window - 1))
            total = writer.combine(op.combine, found[-1].values, total)
            condition = writer.all_of(closes)
            assert condition is not None
            writer.branch(
                condition, lambda level=level, group=group, total=total: self._publish(level + 1, group, total)
            )
            unit = group
        earlier = self._read_top(op, unit)
        for nearer in reversed(found):
            earlier = join(writer, op, earlier, nearer)
        return Partial([named(value, "earlier") for value in earlier.values], earlier.present)

    def _read(self, op: prim.ScanOp, level: int, first: SSAValue, count: SSAValue) -> Partial:
        """The combination of `count` totals of one level, from `first` on. It takes at most one window of them."""
        writer = self.writer
        lanes = writer.lanes((1, self.window)[self.tile_rows == 1 :], "slots")
        offset, mask = self._offset(level, writer.apply("add", first, lanes)), writer.apply("lt", lanes, count)
        types = [tile_type(shape_of(offset), dtype_of(value)) for value in op.inputs]
        totals = [
            named(value, "totals")
            for value in writer.add(kernel.LookbackOp.make([self.workspace, offset, mask], types))
        ]
        if op.identity is None:
            last = writer.apply("sub", writer.apply("min", count, self.window), 1)
            return Partial(
                writer.extract(writer.sweep(kernel.ScanOp, totals, op.combine), last), writer.apply("gt", count, 0)
            )
        totals = [writer.apply("select", mask, value, fill) for value, fill in zip(totals, op.identity)]
        if op.commutes:
            return Partial(writer.sweep(kernel.ReduceOp, totals, op.combine))
        return Partial(writer.extract(writer.sweep(kernel.ScanOp, totals, op.combine), self.window - 1))

    def _read_top(self, op: prim.ScanOp, unit: SSAValue) -> Partial:
        """The top level has no bound on its length, so that a kernel is right for sizes far above their hints."""
        writer, level = self.writer, len(self.counts) - 1
        first = self._read(op, level, writer.constant(0, DType.i32), unit)
        if self.indices.ranges.proves_le(self.counts[-1], self.window + 1):
            return first

        def extend(start: SSAValue, carried: Values) -> Values:
            further = self._read(
                op, level, writer.apply("add", start, self.window), writer.apply("sub", remaining, start)
            )
            return writer.combine(op.combine, carried, further.values)

        remaining = writer.apply("sub", unit, self.window)
        return Partial(writer.repeat(remaining, self.window, first.values, extend), first.present)
