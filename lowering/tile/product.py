"""The `product` strategy: a block makes one tile of a matrix product, in a loop over the sum."""

from collections.abc import Callable

from xdsl.dialects import scf
from xdsl.ir import Attribute, Block, SSAValue

from ...dialects import kernel
from ...ir.dtypes import DType
from ...ir.errors import StepwellError
from ...ir.layout import flatten, unflatten
from ...ir.op import source_of
from ...ir.symbolic import (
    FloorDiv,
    Index,
    Size,
    ceildiv,
    free_symbols,
    is_symbolic,
    multiply,
    plain,
    product,
    substitute,
)
from ...ir.types import common_shape, dtype_of, shape_of, tile_type
from ..matmul.operands import operands_of
from ..matmul.tiles import SHORTEST
from .indices import Bound, variables_in
from .strategy import Strategy
from .writer import Values, named

_LOOP, _EPILOGUE = 1, 2  # the writer's stages


class Product(Strategy):
    """The first operand of a `dot` has the sum along its axis 1, and the second along its axis 0."""

    @property
    def shape(self) -> tuple[int, ...]:
        return super().shape[:: -1 if self.op.transposed else 1]

    def start(self) -> None:
        assert self.op.product is not None
        self.product = self.op.product
        self.operands = operands_of(self.product, self.indices.ranges)
        *batch, rows, columns = shape = shape_of(self.product.result)
        counts = ceildiv(rows, self.tile_rows), ceildiv(columns, self.tile_length)
        self.grid = multiply(product(batch), product(counts))
        matrix, tile = None, self._program_id()
        if product(batch) != 1:
            number, tile = self._split_id(tile, product(counts))
            matrix = self.indices.bind("matrix", number, product(batch))
        # Blocks that run together share a tile of the larger operand, and find the smaller one in the cache.
        if self.operands[0].bytes_read < self.operands[1].bytes_read:
            across, down = self._split_id(tile, counts[0])
        else:
            down, across = self._split_id(tile, counts[1])
        row = self._axis("row", down, self._along_axis(self.op.transposed, self.tile_rows), rows)
        column = self._axis("column", across, self._along_axis(not self.op.transposed, self.tile_length), columns)
        self.index = (*self.indices.ranges.simplify_all(unflatten(matrix or 0, tuple(batch))), row, column)
        self.row = flatten(self.index, shape)
        self._steps: dict[Size, tuple[int, int]] = {}  # for each variable along the sum: its axis, and its packing
        self._total: SSAValue | None = None

    @staticmethod
    def _along_axis(axis: int, count: int) -> tuple[int, int]:
        return (1, count) if axis else (count, 1)

    def prepare(self, at: Callable[[SSAValue, Index], SSAValue]) -> None:
        op, writer = self.product, self.writer
        stop = self.indices.value(ceildiv(op.depth, self.op.depth))
        zero = writer.broadcast(writer.constant(0.0, DType.f32), self.shape)
        self._body = writer.stages[_LOOP] = Block(arg_types=[stop.type, zero.type])
        self._step, total = (writer.define(named(*pair), _LOOP) for pair in zip(self._body.args, ("step", "total")))
        packed = max((0, 1), key=lambda side: self.operands[side].packing)
        packing = self.operands[packed].packing
        if self.op.depth < SHORTEST * packing:
            raise StepwellError(f"@{self.op.sym_name} needs a depth of at least {SHORTEST * packing}", source_of(op))
        tiles = {side: self._operand(side, packing if side == packed else 1, at) for side in (packed, 1 - packed)}
        if self.op.interleaved:
            tiles[packed] = [self._interleave(tiles[packed], self._axis_of(packed))]
        else:
            tiles[1 - packed] = self._deal(tiles[1 - packed][0], packing, self._axis_of(1 - packed))
        writer.location = op.location
        for pair in zip(tiles[self.op.transposed], tiles[not self.op.transposed]):
            total = writer.dot(*pair, total, op.tf32)
        self._next_total = total
        bounds = writer.constant(0, dtype_of(stop)), stop, writer.constant(1, dtype_of(stop))
        self._loop = scf.ForOp(*bounds, [zero], self._body)
        self._total = writer.define(named(self._loop.results[0], op.result.name_hint or "total"), _EPILOGUE)
        writer.earliest = _EPILOGUE  # or the epilogue's loads would hold registers all through the loop

    def _axis_of(self, side: int) -> int:
        return int(side == self.op.transposed)

    def _steps_of(self, axis: int, packing: int) -> Size:
        """A variable that counts this turn's packs of so many steps."""
        indices, count, extent = self.indices, self.op.depth // packing, ceildiv(self.product.depth, packing)
        extent = indices.ranges.simplify(extent)
        origin = self.writer.apply("mul", self.writer.cast(self._step, indices.dtype_for(extent)), count)
        variable = indices.bind_lanes("depth", origin, self._along_axis(axis, count), extent)
        if not indices.ranges.is_multiple(self.product.depth, self.op.depth):
            indices.require(variable, extent)
        self._steps[variable] = axis, packing
        return variable

    def _operand(self, side: int, packing: int, at: Callable[[SSAValue, Index], SSAValue]) -> Values:
        """A tile for each place in a pack. With the place known, unpacking it needs no arithmetic on indices."""
        op, writer, axis = self.product, self.writer, self._axis_of(side)
        packs, (*batch, row, column) = self._steps_of(axis, packing), self.index
        shape = [size if dim != axis else self.op.depth // packing for dim, size in enumerate(self.shape)]
        keeps_zero = op.keeps_zero is not None and op.keeps_zero[side]
        mask = None if keeps_zero else self.indices.mask(self.indices.relevant(frozenset([packs])))
        tiles = []
        for step in (packing * packs + place for place in range(packing)):
            tile = at(op.operands[side], (*batch, step, column) if side else (*batch, row, step))
            tile = writer.apply("select", mask, tile, 0.0) if mask else tile
            tiles.append(named(writer.broadcast(tile, shape), op.SIDES[side]))
        return tiles

    def _interleave(self, tiles: Values, axis: int) -> SSAValue:
        if len(tiles) == 1:
            return tiles[0]
        halves = [self._interleave(tiles[start::2], axis) for start in (0, 1)]
        return self.writer.value(kernel.InterleaveOp.make(halves, [_scaled(halves[0], axis, 2)], axis=axis))

    def _deal(self, tile: SSAValue, ways: int, axis: int) -> Values:
        if ways == 1:
            return [tile]
        halves = self.writer.add(kernel.DealOp.make([tile], [_scaled(tile, axis, 1, 2)] * 2, axis=axis))
        return [part for pair in zip(*(self._deal(half, ways // 2, axis) for half in halves)) for part in pair]

    def load(self, buffer: SSAValue, offset: Size, bounds: list[Bound]) -> SSAValue | None:
        """A load in the loop. It has no branch around it, which would keep the back end from starting it early."""
        if self._total is not None:
            return None
        for steps in self._steps.keys() & variables_in(offset):
            if (group := self._group_of(offset, steps)) and set(bounds) <= set(self.indices.bounds):
                return self._load_groups(buffer, offset, steps, group)
        writer, place = self.writer, self.indices.value(offset)
        mask = list(filter(None, [self.indices.mask(bounds)]))
        place = named(writer.broadcast(place, common_shape(map(shape_of, [place, *mask]))), "offset")
        return writer.load(buffer, place, *mask, zeroed=any(self.product.keeps_zero or []))

    def _group_of(self, offset: Size, steps: Size) -> int | None:
        """How many consecutive steps read the same element, as those of one quantisation group read its scale."""
        count = self.indices.lanes[steps].count
        for part in offset.atoms(FloorDiv):
            if part.args[0] == steps and not is_symbolic(group := plain(part.args[1])):
                is_aligned = group % count == 0 or count % group == 0
                return group if is_aligned and steps not in free_symbols(offset.xreplace({part: 0})) else None
        return None

    def _load_groups(self, buffer: SSAValue, offset: Size, steps: Size, group: int) -> SSAValue:
        indices, (axis, packing), lanes = self.indices, self._steps[steps], self.indices.lanes[steps]
        if group >= lanes.count:
            groups = indices.bind("group", self.writer.apply("quot", indices.value(lanes.origin), group))
        else:
            groups = self._steps_of(axis, packing * group)
        offset = offset.xreplace({FloorDiv(steps, group): groups})
        tile = self.load(buffer, offset, indices.relevant(variables_in(offset)))
        assert tile is not None
        if group >= lanes.count:
            return tile
        return self.writer.value(kernel.RepeatOp.make([tile], [_scaled(tile, axis, group)], axis=axis, times=group))

    def result_at(self, index: Index) -> SSAValue:
        """Fusions can be edited by hand, and the epilogue must ask for each element at the place where it is made."""
        ranges, shape = self.indices.ranges, shape_of(self.product.result)
        distance = flatten(index, shape) - self.row
        extents = {variable: ranges.hint(extent) for variable, extent in ranges.variables}
        samples = [{variable: extent * part // 7 for variable, extent in extents.items()} for part in (0, 2, 3, 6)]
        if self._total is None or any(ranges.hint(substitute(distance, sample)) for sample in samples):
            raise StepwellError(
                f"the product is used at other positions of @{self.op.sym_name}", source_of(self.product)
            )
        return self._total

    def finish(self) -> Block:
        self._body.add_op(scf.YieldOp(self._next_total))
        body, after = self.writer.stages[0], self.writer.stages[_EPILOGUE]
        body.add_ops([self._loop, *(after.detach_op(op) for op in after.ops)])
        return body


def _scaled(tile: SSAValue, axis: int, times: int, divisor: int = 1) -> Attribute:
    shape = [size * times // divisor if dim == axis else size for dim, size in enumerate(shape_of(tile))]
    return tile_type(shape, dtype_of(tile))
