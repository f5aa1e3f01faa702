"""How the blocks of a kernel share its positions, and the two strategies for kernels that neither reduce nor scan."""

from collections.abc import Callable

from xdsl.ir import Block, SSAValue

from ...dialects import kernel, prim
from ...ir.dtypes import DType
from ...ir.errors import StepwellError
from ...ir.op import source_of
from ...ir.ranges import exact_quotient
from ...ir.symbolic import Index, Size, ceildiv, multiply
from ...ir.types import dtype_of, scalar_type, shape_of, tile_type
from .indices import Bound, Indices


class Strategy:
    """Defines the variables of one block: `row`, and `along(phase)` for each time that it passes along its rows."""

    grid: Size
    row: Size
    workspace: Size | None = None  # in words
    zeroes_loads = False  # whether masked lanes must load zero
    longest: int | None = None  # of the rows, where a strategy holds them whole

    def __init__(self, op: prim.KernelOp, indices: Indices, workspace: SSAValue, block: SSAValue | None = None) -> None:
        """`block` stands in for the block's own number, where a block takes several tiles."""
        self._block = block
        self.op, self.indices, self.writer = op, indices, indices.writer
        self.workspace_buffer = workspace
        self.tile_rows, self.tile_length = op.tile
        self.start()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tile_rows, self.tile_length

    def start(self) -> None:
        raise NotImplementedError

    def prepare(self, at: Callable[[SSAValue, Index], SSAValue]) -> None:
        """Called before any store is built, with the function that gives a value at an index."""

    def load(self, buffer: SSAValue, offset: Size, bounds: list[Bound]) -> SSAValue | None:
        """A load in a form of the strategy's own, or None for the usual one."""
        return None

    def phases(self, first: int) -> range:
        """The phases in which to store a result that is known from the phase `first` on."""
        return range(first, first + 1)

    def along(self, phase: int) -> Size:
        return 0

    def aligned(self, offset: Size) -> SSAValue | None:
        """An offset in a form that shows its alignment, where the plain form would not."""
        return None

    def prefetch(self, buffer: SSAValue, offset: Size) -> None:
        """Called for each load, so that a strategy that knows what comes next can ask for it early."""

    def combine(self, op: prim.ScatterOp, buffer: SSAValue, offset: SSAValue, value: SSAValue, *mask: SSAValue) -> None:
        """Does the writes of a scatter that does more than store."""
        writer, dtype = self.writer, dtype_of(value)
        if op.unique:
            combined = writer.apply(op.combine, writer.load(buffer, offset, *mask), value)
            writer.add(kernel.StoreOp.make([buffer, offset, combined, *mask]))
        elif kernel.has_atomic(op.combine, dtype):
            previous = tile_type(shape_of(offset), dtype)
            writer.add(kernel.AtomicOp.make([buffer, offset, value, *mask], [previous], combine=op.combine))
        else:
            message = f"there is no atomic {op.combine} of {dtype}; run the pass 'lower-scatter' before 'fuse'"
            raise StepwellError(message, source_of(op))

    def finish(self) -> Block:
        return self.writer.stages[0]

    def _program_id(self) -> SSAValue:
        return self._block or self.writer.value(kernel.ProgramIdOp.make([], [scalar_type(DType.i32)]), "block")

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
        self.axes = [self.row]


class Grid(Strategy):
    def start(self) -> None:
        width, height = self.op.width, exact_quotient(self.op.rows, self.op.width)
        if height is None:
            raise StepwellError(f"the width of @{self.op.sym_name} does not divide its rows", source_of(self.op))
        across = ceildiv(width, self.tile_length)
        self.grid = multiply(ceildiv(height, self.tile_rows), across)
        slow, fast = self._split_id(self._program_id(), across)
        row = self._axis("row", slow, (self.tile_rows, 1), height)
        column = self._axis("column", fast, (1, self.tile_length), width)
        self.row, self.axes = multiply(row, width) + column, [row, column]
