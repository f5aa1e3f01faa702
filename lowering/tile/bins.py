"""The `bins` strategy: a few blocks share all positions, and each scatters into its shared memory first."""

import math
from collections.abc import Callable
from typing import cast

from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from ...dialects import kernel, prim
from ...dialects.program import target_of
from ...ir.dtypes import DType, signed_int
from ...ir.errors import StepwellError
from ...ir.layout import span
from ...ir.op import source_of
from ...ir.symbolic import Size, maximum, minimum, substitute
from ...ir.types import common_shape, dtype_of, shape_of, type_of
from ..heuristics import BANKS, bins_held, padded
from .indices import variables_in
from .strategy import Flat, Grid, Strategy
from .writer import Values, named

_LOOP, _FLUSH = 1, 2  # the stages after the one that clears the bins


class Bins(Strategy):
    """The bins hold `copies` of as much of the target as fits. Writes to the rest go straight to memory."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self._tiles.shape

    def start(self) -> None:
        op, writer = self.op, self.writer
        scatters = [store for store in op.stores if isinstance(store, prim.ScatterOp) and store.strategy == "bins"]
        if len(scatters) != 1 or not kernel.has_atomic(scatters[0].combine, dtype_of(scatters[0].result)):
            raise StepwellError(f"@{op.sym_name} needs exactly one scatter whose strategy is bins", source_of(op))
        self.scatter, self.target = scatters[0], type_of(scatters[0].result)
        self.reach = span(self.target.shape, self.target.strides)
        capability = target_of(cast(ModuleOp, op.parent_op())).capability
        self.held = bins_held(self.indices.ranges, self.target, op.copies, capability)
        self._first = self._program_id()
        self._body = writer.stages[_LOOP] = Block(arg_types=[self._first.type])
        tile = writer.define(named(self._body.args[0], "tile"), _LOOP)
        self._tiles = self._at(tile)
        # A hint past the end of a tensor is harmless, but slow where no memory is mapped.
        last_whole = writer.cast(self.indices.value(maximum(self._tiles.grid - 2, 0)), DType.i32)
        later = writer.apply("min", writer.apply("add", tile, op.prefetch * op.blocks), last_whole)
        self._later = dict(zip(self._tiles.axes, self._at(named(later, "later_tile")).axes))
        self.row, self.grid = self._tiles.row, minimum(self._tiles.grid, op.blocks)
        self._stop = writer.cast(self.indices.value(self._tiles.grid), DType.i32)

        self._stride = self.held if self._interleaves else padded(self.held)
        size = op.copies * self._stride
        self.bins = writer.value(kernel.SharedOp.make([], [kernel.BufferType(self.target.dtype)], size=size), "bins")
        self.identity = writer.constant(self.scatter.identity, self.target.dtype)
        self._for_each(writer.constant(size, DType.i32), 0, self._clear)
        writer.add(kernel.BarrierOp.make())

    def _at(self, tile: SSAValue) -> Flat | Grid:
        return (Flat if self.op.width is None else Grid)(self.op, self.indices, self.workspace_buffer, tile)

    def prefetch(self, buffer: SSAValue, offset: Size) -> None:
        """A float atomic on shared memory is a loop, and no load can be moved ahead of one."""
        if self.op.prefetch and frozenset() < variables_in(offset) <= self._later.keys():
            self.writer.add(kernel.PrefetchOp.make([buffer, self.indices.value(substitute(offset, self._later))]))

    @property
    def _interleaves(self) -> bool:
        """Whether the threads of a warp go to different rows. A copy for each then gives each a bank of its own."""
        return self.op.width is None and self.op.copies > 1

    def _place(self, element: SSAValue, copy: SSAValue | int) -> SSAValue:
        apply = self.writer.apply
        if self._interleaves:
            return apply("add", apply("mul", element, self.op.copies), copy)
        start = copy * self._stride if isinstance(copy, int) else apply("mul", copy, self._stride)
        return apply("add", self._skewed(element), start)

    def _skewed(self, number: SSAValue) -> SSAValue:
        """Threads hold vectors, so their numbers are 2, 4 or 8 apart. This spreads them over all banks again."""
        return self.writer.apply("add", number, self.writer.apply("shr", number, BANKS.bit_length() - 1))

    def combine(self, op: prim.ScatterOp, buffer: SSAValue, offset: SSAValue, value: SSAValue, *mask: SSAValue) -> None:
        if op is not self.scatter:
            return super().combine(op, buffer, offset, value, *mask)
        writer = self.writer
        self._output = buffer  # for the flush
        if not self.indices.ranges.proves_le(self.reach, self.held):
            is_held = named(writer.apply("lt", offset, self.held), "is_held")
            beyond, within = (writer.all_of([*mask, test]) for test in (writer.apply("not", is_held), is_held))
            assert beyond is not None and within is not None
            super().combine(op, buffer, offset, value, beyond)
            mask = (within,)
        lanes = self._row_lanes()
        copy = writer.apply("and", self._skewed(lanes) if self._interleaves else lanes, self.op.copies - 1)
        place = self._place(writer.cast(offset, DType.i32), copy if self.op.copies > 1 else 0)
        place = writer.broadcast(place, common_shape(map(shape_of, [place, offset])))
        return super().combine(op, self.bins, named(place, "bin"), value, *mask)

    def _row_lanes(self) -> SSAValue:
        return self.writer.lanes((self.tile_rows,) if self.op.width is None else (self.tile_rows, 1), "lanes")

    def _for_each(self, count: SSAValue, stage: int, action: Callable[[SSAValue, SSAValue], None]) -> None:
        """Calls `action(number, mask)` for tiles of all numbers below `count`. Neighbouring threads get neighbours."""
        writer, size = self.writer, math.prod(self.shape)
        lanes = self._row_lanes()
        if len(self.shape) == 2:
            columns = writer.lanes((1, self.tile_length), "lanes")
            lanes = writer.apply("add", writer.apply("mul", lanes, self.tile_length), columns)
        spread = writer.apply("mul", writer.apply("and", lanes, 3), size // 4)
        lanes = named(writer.apply("add", spread, writer.apply("shr", lanes, 2)), "spread") if size >= 4 else lanes

        def body(start: SSAValue, _: Values) -> Values:
            number = named(writer.apply("add", start, lanes), "element")
            action(number, writer.apply("lt", number, count))
            return []

        writer.repeat(count, size, [], body, stage)

    def _clear(self, place: SSAValue, mask: SSAValue) -> None:
        self.writer.add(kernel.StoreOp.make([self.bins, place, self.identity, mask]))

    def _flush(self, element: SSAValue, mask: SSAValue) -> None:
        writer, copies, total = self.writer, self.op.copies, None
        for number in range(copies):
            # Each thread starts at another copy, and so at another bank.
            copy = (
                writer.apply("and", writer.apply("add", element, number), copies - 1) if self._interleaves else number
            )
            part = writer.load(self.bins, self._place(element, copy), mask)
            total = part if total is None else writer.apply(self.scatter.combine, total, part)
        assert total is not None
        bits = [writer.bitcast(value, signed_int(self.target.dtype.bits)) for value in (total, self.identity)]
        is_hit = writer.apply("and", mask, writer.apply("ne", *bits))
        super().combine(self.scatter, self._output, element, named(total, "total"), is_hit)

    def finish(self) -> Block:
        writer, body = self.writer, self.writer.stages[0]
        writer.add(kernel.BarrierOp.make(), _FLUSH)
        count = writer.cast(self.indices.value(minimum(self.reach, self.held)), DType.i32)
        self._for_each(count, _FLUSH, self._flush)
        self._body.add_op(scf.YieldOp())
        body.add_op(scf.ForOp(self._first, self._stop, writer.constant(self.op.blocks, DType.i32), [], self._body))
        after = writer.stages[_FLUSH]
        body.add_ops([after.detach_op(op) for op in after.ops])
        return body
