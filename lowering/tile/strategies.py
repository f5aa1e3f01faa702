"""How the blocks of a kernel share its positions, and how each strategy reduces and scans along a row."""

from collections.abc import Callable
from dataclasses import dataclass, field

from xdsl.dialects import scf
from xdsl.ir import Block, Region, SSAValue

from ...dialects import kernel, prim, scalar
from ...ir.builder import erase_unused
from ...ir.dtypes import DType
from ...ir.errors import StepwellError
from ...ir.op import name_value, source_of
from ...ir.ranges import exact_quotient, linear_terms
from ...ir.symbolic import Size, ceildiv, mod, multiply, substitute
from ...ir.types import dtype_of, scalar_type
from ..accesses import ALONG, ROW, accesses_of
from ..heuristics import VECTOR_BYTES
from .indices import Indices, variables_in
from .lookback import Lookback, Partial, join
from .writer import Values, Writer, named


class Strategy:
    """Defines the variables of one block: `row`, and `along(phase)` for each time that it passes along its rows."""

    grid: Size
    row: Size
    workspace: Size | None = None  # in words

    def __init__(self, op: prim.KernelOp, indices: Indices, workspace: SSAValue) -> None:
        self.op, self.indices, self.writer = op, indices, indices.writer
        self.workspace_buffer = workspace
        self.tile_rows, self.tile_length = op.tile
        self.start()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tile_rows, self.tile_length

    def start(self) -> None:
        raise NotImplementedError

    def along(self, phase: int) -> Size:
        return 0

    def aligned(self, offset: Size) -> SSAValue | None:
        """An offset in a form that shows its alignment, where the plain form would not."""
        return None

    def finish(self) -> Block:
        return self.writer.stages[0]

    def _program_id(self) -> SSAValue:
        return self.writer.value(kernel.ProgramIdOp.make([], [scalar_type(DType.i32)]), "block")

    def _axis(self, name: str, block: SSAValue, shape: tuple[int, ...], extent: Size) -> Size:
        """The variable for the `block`th tile of an axis."""
        count = max(shape)
        origin = self.writer.apply("mul", self.writer.cast(block, self.indices.dtype_for(extent)), count)
        if count == 1:
            return self.indices.bind(name, origin, extent)
        variable = self.indices.bind_lanes(name, origin, shape, extent)
        if not self.indices.ranges.is_multiple(extent, count):
            self.indices.require(variable, extent)
        return variable

    def _split_id(self, number: SSAValue, fast_count: Size) -> tuple[SSAValue, SSAValue]:
        """(slow, fast) for a grid of two axes that is launched as one."""
        if fast_count == 1:
            return number, self.writer.constant(0, DType.i32)
        count = self.writer.cast(self.indices.value(fast_count), DType.i32)
        return self.writer.apply("quot", number, count), self.writer.apply("rem", number, count)


class Flat(Strategy):
    @property
    def shape(self) -> tuple[int, ...]:
        return (self.tile_rows,)

    def start(self) -> None:
        self.grid = ceildiv(self.op.rows, self.tile_rows)
        self.row = self._axis("index", self._program_id(), (self.tile_rows,), self.op.rows)


class Grid(Strategy):
    def start(self) -> None:
        width, height = self.op.width, exact_quotient(self.op.rows, self.op.width)
        if height is None:
            raise StepwellError(f"the width of @{self.op.sym_name} does not divide its rows", source_of(self.op))
        across = ceildiv(width, self.tile_length)
        self.grid = multiply(ceildiv(height, self.tile_rows), across)
        slow, fast = self._split_id(self._program_id(), across)
        row = self._axis("row", slow, (self.tile_rows, 1), height)
        self.row = multiply(row, width) + self._axis("column", fast, (1, self.tile_length), width)


class Sweep(Strategy):
    """The strategies for kernels that reduce or scan. With one row to a block, tiles have one axis."""

    reverse = False
    vector = 1  # if more, tiles are shifted so that they start at a multiple of it in memory

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.tile_rows, self.tile_length)[self.tile_rows == 1 :]

    @property
    def row_shape(self) -> tuple[int, ...]:
        return () if self.tile_rows == 1 else (self.tile_rows, 1)

    @property
    def row_blocks(self) -> Size:
        return ceildiv(self.op.rows, self.tile_rows)

    def _start_rows(self, block: SSAValue) -> None:
        self.row = self._axis("row", block, (self.tile_rows, 1), self.op.rows)
        directions = {op.reverse for op in self.op.block.ops if isinstance(op, prim.ScanOp)}
        if len(directions) > 1:
            raise StepwellError("the scans of one kernel must run in one direction", source_of(self.op))
        self.reverse = True in directions

    def _align_tiles(self) -> None:
        """Rows of odd length start anywhere. Tiles that start a little earlier can still use 16-byte accesses."""
        ranges = self.indices.ranges
        rows = [
            access for access in accesses_of(self.op, ranges) if self._row_start(access.offset, ALONG, ROW) is not None
        ]
        if self.tile_rows > 1 or not rows:
            return
        largest = max(rows, key=lambda access: access.bytes(ranges))
        self.base = substitute(largest.offset - ALONG, {ROW: self.row})
        vector = min(VECTOR_BYTES // min(access.type.dtype.itemsize for access in rows), self.tile_length)
        edge = -self.base - self.op.length if self.reverse else self.base
        if not ranges.is_multiple(edge, vector):
            self.vector, self.shift = vector, named(self.indices.value(ranges.simplify(mod(edge, vector))), "shift")

    @staticmethod
    def _row_start(offset: Size, along: Size, row: Size) -> Size | None:
        is_contiguous = linear_terms(offset).get(along) == 1 and variables_in(offset - along) <= {row}
        return offset - along if is_contiguous else None

    def aligned(self, offset: Size) -> SSAValue | None:
        writer = self.writer
        for along, lanes in self.indices.lanes.items() if self.vector > 1 else ():
            start = self._row_start(offset, along, self.row)
            if start is not None and self.indices.ranges.is_multiple(start - self.base, self.vector):
                first = writer.cast(self.indices.value(start), self.indices.dtype_for(offset))
                first = writer.apply("add", first, self.indices.value(lanes.origin))
                # The division is exact. It is there for the back end, which cannot know that.
                first = writer.apply("mul", writer.apply("quot", first, self.vector), self.vector)
                return writer.apply("add", named(first, "aligned"), lanes.steps)
        return None

    @property
    def covered(self) -> Size:
        return self.op.length + self.vector - 1

    def _position(self, walked: SSAValue) -> Size:
        """The variable for the tile that comes after `walked` positions, in the direction of the sweep."""
        writer, indices, length = self.writer, self.indices, self.op.length
        origin = writer.apply("sub", walked, self.shift) if self.vector > 1 else walked
        if self.reverse:
            origin = writer.apply("sub", indices.value(length - self.tile_length), origin)
        lanes = (1, self.tile_length)[self.tile_rows == 1 :]
        variable = indices.bind_lanes("index", origin, lanes, length)
        overhangs = not indices.ranges.is_multiple(length, self.tile_length)
        if isinstance(self, InBlock):
            overhangs = length != self.tile_length
        if self.vector > 1 or (overhangs and self.reverse):
            indices.require(variable, None)
        if self.vector > 1 or (overhangs and not self.reverse):
            indices.require(variable, length)
        return variable

    def _or_identity(self, values: Values, identity: list | None, along: Size) -> Values:
        """Full tiles of `values`, with the identity, if there is one, in the lanes outside the row."""
        writer, bounds = self.writer, self.indices.relevant(frozenset([along]))
        values = [writer.broadcast(value, self.shape) for value in values]
        if identity is None or not bounds:
            return values

        def select() -> Values:
            mask = self.indices.mask(bounds)
            assert mask is not None
            return [writer.apply("select", mask, value, fill) for value, fill in zip(values, identity)]

        whole = None if isinstance(self, InBlock) else self.indices.everywhere(bounds)
        return select() if whole is None else writer.branch(whole, lambda: values, select)

    def phase_of(self, position: Size) -> int | None:
        """The pass along the row whose variable is `position`."""
        return 0 if position == self.along(0) else None

    def reduce(self, op: prim.ReduceOp, inputs: Values, phase: int) -> Values:
        raise StepwellError("a kernel that holds a reduction cannot be split", source_of(op))

    def scan(self, op: prim.ScanOp, inputs: Values, phase: int) -> Values:
        raise NotImplementedError

    def _scan_input(self, op: prim.ScanOp, inputs: Values, along: Size) -> Values:
        # Lanes past the end of the row reach no valid result, but those that a shift puts before its start would.
        return self._or_identity(inputs, op.identity if self.vector > 1 else None, along)

    def _scan_tile(self, op: prim.ScanOp, values: Values, along: Size) -> Values:
        def plain() -> Values:
            return self.writer.sweep(kernel.ScanOp, values, op.combine, reverse=op.reverse)

        if self.vector == 1 or op.identity is not None:
            return plain()
        bounds = self.indices.relevant(frozenset([along]))
        whole = self.indices.everywhere(bounds)
        assert whole is not None

        def skipping_absent() -> Values:
            mask = self.indices.mask(bounds)
            assert mask is not None
            present = self.writer.cast(mask, DType.i32)
            return self.writer.sweep(kernel.ScanOp, [*values, present], _skipping_absent(op), reverse=op.reverse)[:-1]

        return self.writer.branch(whole, plain, skipping_absent)

    def _last(self, scanned: Values) -> Values:
        return self.writer.extract(scanned, 0 if self.reverse else self.tile_length - 1)


def _skipping_absent(op: prim.ScanOp) -> Region:
    """The scan's combine, on values that each come with a flag that says whether they exist."""
    count, writer = len(op.inputs), Writer()
    block = writer.stages[0]
    for position, type_ in enumerate([*op.combine.block.arg_types[:count], scalar_type(DType.i32)] * 2):
        name_value(block.insert_arg(type_, position), "left" if position <= count else "right")
    left, right = (
        Partial(list(side[:-1]), writer.apply("ne", side[-1], 0))
        for side in (block.args[: count + 1], block.args[count + 1 :])
    )
    joined = join(writer, op, left, right)
    block.add_op(scalar.YieldOp.make([*joined.values, writer.apply("or", block.args[count], block.args[-1])]))
    erase_unused(block)
    return Region(block)


class InBlock(Sweep):
    def start(self) -> None:
        self.grid = self.row_blocks
        self._start_rows(self._program_id())
        self._along = self._position(self.writer.constant(0, DType.i32))

    def along(self, phase: int) -> Size:
        return self._along

    def reduce(self, op: prim.ReduceOp, inputs: Values, phase: int) -> Values:
        return self.writer.sweep(kernel.ReduceOp, self._or_identity(inputs, op.identity, self._along), op.combine)

    def scan(self, op: prim.ScanOp, inputs: Values, phase: int) -> Values:
        return self._scan_tile(op, self._scan_input(op, inputs, self._along), self._along)


@dataclass
class _Pass:
    """One loop along the rows, while it is being written."""

    stage: int
    body: Block
    along: Size
    initial: Values = field(default_factory=list)
    next: Values = field(default_factory=list)
    results: Block = field(default_factory=Block)  # its arguments stand in for the loop's results


class Loop(Sweep):
    def start(self) -> None:
        self.grid = self.row_blocks
        self._start_rows(self._program_id())
        self._align_tiles()
        self._stop = self.indices.value(self.covered)
        self._passes: dict[int, _Pass] = {}

    def along(self, phase: int) -> Size:
        if phase not in self._passes:
            stage = 2 * phase + 1
            body = self.writer.stages[stage] = Block(arg_types=[self._stop.type])
            walked = self.writer.define(named(body.args[0], "start"), stage)
            self._passes[phase] = _Pass(stage, body, self._position(walked))
        return self._passes[phase].along

    def phase_of(self, position: Size) -> int | None:
        return next((phase for phase, loop in self._passes.items() if loop.along == position), None)

    def _carry(
        self, phase: int, op: prim.ReduceOp | prim.ScanOp, shape: tuple[int, ...], update: Callable[[Values], Values]
    ) -> Values:
        """Carries values for `op` through a loop, and returns what they are after it."""
        writer, loop = self.writer, self._passes[phase]
        starts = zip(op.identity or [0] * len(op.inputs), map(dtype_of, op.inputs))
        initial = [writer.broadcast(writer.constant(value, dtype), shape) for value, dtype in starts]
        current = [loop.body.insert_arg(value.type, len(loop.body.args)) for value in initial]
        updated = update([writer.define(named(value, "carried"), loop.stage) for value in current])
        loop.initial += initial
        loop.next += [writer.broadcast(value, shape) for value in updated]
        return [
            writer.define(loop.results.insert_arg(value.type, len(loop.results.args)), loop.stage + 1)
            for value in initial
        ]

    def reduce(self, op: prim.ReduceOp, inputs: Values, phase: int) -> Values:
        values = self._or_identity(inputs, op.identity, self.along(phase))
        by_lane = self._carry(phase, op, self.shape, lambda carried: self.writer.combine(op.combine, carried, values))
        return self.writer.sweep(kernel.ReduceOp, by_lane, op.combine)

    def scan(self, op: prim.ScanOp, inputs: Values, phase: int) -> Values:
        along = self.along(phase)
        scanned = self._scan_tile(op, self._scan_input(op, inputs, along), along)
        has_earlier = None if op.identity else self.writer.apply("gt", self._passes[phase].body.args[0], 0)
        results: Values = []

        def update(carried: Values) -> Values:
            earlier = Partial(carried, has_earlier)
            results.extend(join(self.writer, op, earlier, Partial(scanned)).values)
            return join(self.writer, op, earlier, Partial(self._last(scanned))).values

        self._carry(phase, op, self.row_shape, update)
        return results

    def finish(self) -> Block:
        writer, dtype = self.writer, dtype_of(self._stop)
        bounds = writer.constant(0, dtype), self._stop, writer.constant(self.tile_length, dtype)
        body, loops = writer.stages[0], {loop.stage: loop for loop in self._passes.values()}
        for stage, block in sorted(writer.stages.items())[1:]:
            if loop := loops.get(stage):
                block.add_op(scf.YieldOp(*loop.next))
                body.add_op(op := scf.ForOp(*bounds, loop.initial, block))
                for stand_in, result in zip(loop.results.args, op.results):
                    stand_in.replace_all_uses_with(result)
            else:
                body.add_ops([block.detach_op(op) for op in block.ops])
        return body


class Split(Sweep):
    """A block for each tile. It takes its tile from a counter, so all that it waits for has already started."""

    def start(self) -> None:
        writer = self.writer
        counter = [self.workspace_buffer, writer.constant(0, DType.i32), writer.constant(1, DType.i64)]
        ticket = writer.value(kernel.AtomicOp.make(counter, [scalar_type(DType.i64)], combine="add"))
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


STRATEGIES: dict[str, type[Strategy]] = {"flat": Flat, "grid": Grid, "block": InBlock, "loop": Loop, "split": Split}
