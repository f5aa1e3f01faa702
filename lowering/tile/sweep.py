"""What the strategies that reduce or scan along a row share, and the simplest of them: a whole row in one tile."""

from xdsl.ir import Region, SSAValue

from ...dialects import kernel, prim, scalar
from ...ir.builder import erase_unused
from ...ir.dtypes import DType
from ...ir.errors import StepwellError
from ...ir.op import name_value, source_of
from ...ir.ranges import linear_terms
from ...ir.symbolic import Size, ceildiv, mod, substitute
from ...ir.types import common_shape, dtype_of, scalar_type, shape_of
from ..accesses import ALONG, ROW, accesses_of
from ..heuristics import VECTOR_BYTES
from .indices import variables_in
from .lookback import Partial, join
from .strategy import Strategy
from .writer import Values, Writer, named

_CACHE_LINE = 128  # bytes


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

    @property
    def zeroes_loads(self) -> bool:  # type: ignore[override]
        return any(isinstance(op, prim.CombiningOp) and op.keeps_identity for op in self.op.block.ops)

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

    def _prefetch_tile(self, buffer: SSAValue, row_start: Size, first: SSAValue, dtype: DType) -> None:
        """Asks for the tile that begins `first` elements into a row, in parts of at most a cache line."""
        writer, value = self.writer, self.indices.value
        lines = self.tile_length * kernel.element_type(buffer).itemsize // _CACHE_LINE
        parts = min(max(32 * self.op.warps, lines), self.tile_length)
        spread = writer.apply("mul", writer.lanes([parts], "parts"), self.tile_length // parts)
        ahead = writer.apply("add", first, spread)
        ahead = writer.apply("max", ahead, 0) if self.reverse else writer.apply("min", ahead, value(self.op.length - 1))
        offset = writer.apply("add", writer.cast(value(row_start), dtype), named(ahead, "ahead"))
        writer.add(kernel.PrefetchOp.make([buffer, offset]))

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
        overhangs = length != self.longest if self.longest else not indices.ranges.is_multiple(length, self.tile_length)
        if self.vector > 1 or (overhangs and self.reverse):
            indices.require(variable, None)
        if self.vector > 1 or (overhangs and not self.reverse):
            indices.require(variable, length)
        return variable

    def _full(self, values: Values) -> Values:
        return [self.writer.broadcast(value, self.shape) for value in values]

    def _masked(self, op: prim.ReduceOp | prim.ScanOp, inputs: Values, along: Size) -> Values:
        """The inputs of a sweep, with its identity in the lanes outside the row."""
        return inputs if op.keeps_identity else self._or_identity(inputs, op.identity, along)

    def _or_identity(self, values: Values, identity: list | None, along: Size) -> Values:
        """`values`, with the identity, if there is one, in the lanes outside the row."""
        writer, bounds = self.writer, self.indices.relevant(frozenset([along]))
        if identity is None or not bounds:
            return values
        lanes = (1, self.tile_length)[self.tile_rows == 1 :]
        values = [writer.broadcast(value, common_shape([shape_of(value), lanes])) for value in values]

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

    def sort(self, op: prim.SortOp, values: SSAValue) -> SSAValue:
        raise StepwellError("a kernel that sorts needs the block strategy", source_of(op))

    def _scan_input(self, op: prim.ScanOp, inputs: Values, along: Size) -> Values:
        # Lanes past the end of the row reach no valid result, but those that a shift puts before its start would.
        return self._full(self._masked(op, inputs, along) if self.vector > 1 else inputs)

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
        self.grid, self.longest = self.row_blocks, self.tile_length
        self._start_rows(self._program_id())
        self._along = self._position(self.writer.constant(0, DType.i32))

    def along(self, phase: int) -> Size:
        return self._along

    def reduce(self, op: prim.ReduceOp, inputs: Values, phase: int) -> Values:
        values = self._full(self._masked(op, inputs, self._along))
        return self.writer.sweep(kernel.ReduceOp, values, op.combine)

    def scan(self, op: prim.ScanOp, inputs: Values, phase: int) -> Values:
        return self._scan_tile(op, self._scan_input(op, inputs, self._along), self._along)

    def sort(self, op: prim.SortOp, values: SSAValue) -> SSAValue:
        (full,) = self._full(self._or_identity([values], [dtype_of(values).highest], self._along))
        return self.writer.value(kernel.SortOp.make([full], [full.type]))
