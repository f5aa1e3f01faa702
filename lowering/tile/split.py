"""The `split` strategy: a scan in a single pass, with a block for each tile of a row."""

from xdsl.ir import Block, SSAValue

from ...dialects import kernel, prim
from ...ir.dtypes import DType
from ...ir.symbolic import Size, ceildiv, multiply, substitute
from ...ir.types import scalar_type
from .lookback import Lookback, Partial, join
from .sweep import Sweep
from .writer import Values, named

_WITH_TICKET = 1  # the stage after the one for what a block can do before it knows its tile


class Split(Sweep):
    """A block for each tile. It takes its tile from a counter, so all that it waits for has already started."""

    def start(self) -> None:
        writer = self.writer
        counter = [self.workspace_buffer, writer.constant(0, DType.i32), writer.constant(1, DType.i64)]
        (ticket,) = writer.add(kernel.AtomicOp.make(counter, [scalar_type(DType.i64)], combine="add"), _WITH_TICKET)
        # Rows vary fastest, so that a tile's predecessor has had the longest time to publish its total.
        tile, row_block = self._split_id(named(writer.cast(ticket, DType.i32), "ticket"), self.row_blocks)
        self._start_rows(named(row_block, "row_block"))
        self._align_tiles()
        tiles = self.indices.ranges.simplify(ceildiv(self.covered, self.tile_length))
        self.grid = multiply(self.row_blocks, tiles)
        walked = writer.apply(
            "mul", writer.cast(named(tile, "tile"), self.indices.dtype_for(self.covered)), self.tile_length
        )
        self._along = self._position(walked)
        self._tree = Lookback(
            self.indices, self.workspace_buffer, self.op.window, self.tile_rows, self.row_blocks, row_block, tiles, tile
        )

    def along(self, phase: int) -> Size:
        return self._along

    def prefetch(self, buffer: SSAValue, offset: Size) -> None:
        """While it waits for its ticket, a block asks for the tile with its own number, which some block will get."""
        start = self._row_start(offset, self._along, self.row)
        if self.op.prefetch and self.tile_rows == 1 and start is not None:
            writer, dtype = self.writer, self.indices.dtype_for(self.covered)
            tile, row_block = self._split_id(self._program_id(), self.row_blocks)
            row = 0 if self.op.rows == 1 else self.indices.bind("own_row", row_block, self.op.rows)
            first = writer.apply("mul", writer.cast(tile, dtype), self.tile_length)
            if self.reverse:
                first = writer.apply("sub", self.indices.value(self.op.length - self.tile_length), first)
            self._prefetch_tile(buffer, substitute(start, {self.row: row}), first, self.indices.dtype_for(offset))

    def finish(self) -> Block:
        body = self.writer.stages[0]
        later = self.writer.stages[_WITH_TICKET]
        body.add_ops([later.detach_op(op) for op in later.ops])
        return body

    def scan(self, op: prim.ScanOp, inputs: Values, phase: int) -> Values:
        values = self._scan_input(op, inputs, self._along)
        if op.commutes and op.identity:
            # A reduction is quicker than the scan, and later tiles are waiting for this total.
            total = self.writer.sweep(kernel.ReduceOp, values, op.combine)
            self._tree.publish_total(total)
            scanned = self._scan_tile(op, values, self._along)
        else:
            scanned = self._scan_tile(op, values, self._along)
            self._tree.publish_total(total := self._last(scanned))
        earlier = self._tree.earlier_tiles(op, total)
        self.workspace = self._tree.words
        return join(self.writer, op, earlier, Partial(scanned)).values
