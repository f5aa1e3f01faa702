"""What the two forms of an attention kernel share: a block's job, which is one tile of queries, and its scores."""

import math
from dataclasses import dataclass

from xdsl.ir import Block, Operation, SSAValue

from ...dialects import kernel, scalar
from ...dialects.attention import QUERY, AttentionOp
from ...ir.builder import erase_unused
from ...ir.dtypes import DType
from ...ir.layout import offset_of, unflatten
from ...ir.op import name_value
from ...ir.ranges import Ranges
from ...ir.symbolic import Index, Size, ceildiv, floordiv, minimum, mod, product, substitute
from ...ir.types import dtype_of, scalar_type, shape_of, type_of
from ..heuristics import next_power_of_two
from ..tile.indices import Lanes, variables_in
from ..tile.writer import Writer, named
from .scores import KeyIndices, Scores
from .walk import Run, share_of, walk_lists, walk_window

LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class AttentionKernel:
    """It takes the operands, the `outputs`, then a counter and a fault flag where it has them, and the sizes."""

    function: kernel.FuncOp
    grid: Size
    sizes: list[Size]
    outputs: list[SSAValue]
    has_counter: bool
    fault: Operation | None


def padded(width: int) -> int:
    return max(next_power_of_two(width), 16)


def can_group(op: AttentionOp, ranges: Ranges) -> bool:
    """Whether all the queries that share keys see the same tiles of them."""
    is_one_row = op.block is None or ranges.proves_le(op.shape[2], op.block[0])
    return is_one_row and all(shape_of(counts)[1] == 1 for counts, _ in op.block_lists)


class Job:
    """With the strategy `grouped`, its rows run over the queries of all the heads that share keys."""

    def __init__(self, op: AttentionOp, ranges: Ranges) -> None:
        self.op, self.writer, self.arguments = op, Writer(), Block()
        self.writer.location = op.location
        self.indices = KeyIndices(self.writer, ranges)
        names = ["queries", "keys", "values", *["counts", "numbers"] * op.lists]
        names += [argument.name_hint or "captured" for argument in op.body.block.args[1:]]
        self.buffers = [self._buffer(dtype_of(operand), name) for operand, name in zip(op.operands, names)]
        wanted = [
            pair
            for pair in zip(op.results, ("output", "log_sums" if op.splits == 1 else "totals", "peaks"))
            if pair[0].uses or not pair[0].index
        ]
        self.outputs: dict[SSAValue, SSAValue] = {
            result: self._buffer(dtype_of(result), name) for result, name in wanted
        }
        self.counter, fault_flag = self._buffer(DType.i64, "counter"), self._buffer(DType.i32, "fault")
        captured = dict(zip(op.body.block.args[1:], self.buffers[3 + 2 * op.lists :]))
        self.scores = Scores(op, self.indices, captured, fault_flag)
        self._find_place()

    def _buffer(self, dtype: DType, name: str) -> SSAValue:
        argument = self.arguments.insert_arg(kernel.BufferType(dtype), len(self.arguments.args))
        return name_value(argument, f"{name}_ptr")

    def number(self, expression: Size) -> SSAValue:
        return self.writer.cast(self.indices.value(self.indices.ranges.simplify(expression)), DType.i32)

    def _variable(self, name: str, expression: Size, extent: Size) -> Size:
        return 0 if extent == 1 else self.indices.bind(name, self.number(expression), extent)

    def _find_place(self) -> None:
        op, writer, indices = self.op, self.writer, self.indices
        (batches, heads, queries, _), size = op.shape, op.tile[0]
        group = op.group if op.strategy == "grouped" else 1
        rows, units = product([queries, group]), floordiv(heads, group)
        tiles = indices.ranges.simplify(ceildiv(rows, size))
        shape = floordiv(product([batches, units]), op.heads), tiles, op.heads, op.splits
        self.grid = indices.ranges.simplify(product(shape))
        block = indices.bind("block", writer.value(kernel.ProgramIdOp.make([], [scalar_type(DType.i32)])), self.grid)
        section, tile, within, split = unflatten(block, shape)
        pair = self._variable("pair", section * op.heads + within, product([batches, units]))
        self.batch = self._variable("batch", floordiv(pair, units), batches)
        unit = self._variable("head", mod(pair, units), units)
        self.split = self._variable("split", split, op.splits)
        self.key_batch = 0 if shape_of(op.operands[1])[0] == 1 else self.batch
        self.key_head = indices.ranges.simplify(floordiv(unit, op.group // group))
        # Later queries tend to see more keys, so they go first.
        self.first_row = self._variable("tile", tiles - 1 - tile, tiles) * size
        self.row = indices.bind_lanes("row", self.number(self.first_row), (size, 1), rows)
        if not indices.ranges.is_multiple(rows, size):
            indices.require(self.row, rows)
        self.head = unit * group + floordiv(self.row, queries) if group > 1 else unit
        self.query = indices.ranges.simplify(mod(self.row, queries)) if group > 1 else self.row

        first, last = (0, queries - 1) if group > 1 else (self.first_row, minimum(self.first_row + size, queries) - 1)
        if op.lists:
            self.runs = walk_lists(op, indices, self.buffers[3:], self.batch, unit, first)
        else:
            self.runs = walk_window(op, indices, first, last)
        if op.splits > 1:
            self.runs = [share_of(run, writer, self.number(self.split), op.splits) for run in self.runs]

    def bind_keys(self, origin: SSAValue, steps: SSAValue, may_overhang: bool) -> Size:
        indices, keys = self.indices, self.op.shape[3]
        key = indices.bind("key", self.writer.apply("add", origin, steps), keys)
        indices.lanes[key] = Lanes(
            indices.bind("first_key", origin, keys + 2 * self.op.tile[1]), steps, self.op.tile[1]
        )
        indices.keys.append(key)
        if may_overhang:
            indices.require(key, keys)
        return key

    def index_of(self, key: Size) -> Index:
        return self.indices.ranges.simplify_all((self.batch, self.head, self.query, key))

    def score(self, given: dict[SSAValue, SSAValue], origin: SSAValue, steps: SSAValue, run: Run) -> SSAValue:
        """The scores of the keys `origin + steps`, with -inf for those that a query does not see.

        `given` holds the tiles of the products, and of any other value of the region that is at hand.
        """
        op, writer, indices = self.op, self.writer, self.indices
        key = self.bind_keys(origin, steps, run.may_overhang)
        index = self.index_of(key)
        self.scores.given = {(value, index): tile for value, tile in given.items()}
        scores, conditions = self.scores.at(op.scores, index, ()), []
        if run.is_cut:
            first, end = (substitute(each, {QUERY: self.query}) for each in op.window or (0, op.shape[3]))
            margins = [margin for margin in (key - first, end - 1 - key) if not indices.ranges.proves_le(0, margin)]
            conditions = list(map(indices.at_least_zero, margins))
            mask = self.scores.at(op.mask, index, ())
            conditions += [mask] * (scalar.constant_of(mask) is not True)
        conditions += filter(None, [indices.mask(indices.relevant(variables_in(key)))])
        self.scores.raise_flags()
        if is_seen := writer.all_of(conditions):
            scores = named(writer.apply("select", named(is_seen, "is_seen"), scores, -math.inf), "masked")
        return writer.broadcast(scores, op.tile)

    def store(self, result: SSAValue, value: SSAValue, *column: Size) -> None:
        index: Index = (*[self.split] * (self.op.splits > 1), self.batch, self.head, self.query, *column)
        offset = self.indices.ranges.simplify(offset_of(index, type_of(result).strides))

        def write(place: SSAValue, *mask: SSAValue) -> list[SSAValue]:
            operands = [self.outputs[result], self.writer.broadcast(place, shape_of(value)), value, *mask]
            return self.writer.add(kernel.StoreOp.make(operands))

        self.scores.access(offset, self.indices.relevant(variables_in(self.row, *column)), write)

    def store_statistics(self, peak: SSAValue, total: SSAValue) -> None:
        writer, (_, sums, peaks) = self.writer, self.op.results
        if self.op.splits == 1:
            peak = writer.apply("mul", peak, self.op.factor * LOG2_E)
            total = named(writer.apply("add", peak, writer.apply("log2", total)), "log_sum")
        for result, value in ((sums, total), (peaks, peak)):
            if result in self.outputs:
                self.store(result, value)

    def finish(self, outermost: list[int], **settings: object) -> AttentionKernel:
        """The kernel whose body is the `outermost` stages, one after another."""
        body = Block()
        for op in [op for stage in outermost for op in self.writer.stages.get(stage, Block()).ops]:
            op.detach()
            body.add_op(op)
        erase_unused(body)
        has_counter = self.op.strategy == "template"
        optional = {self.counter: has_counter, self.scores.fault_flag: self.scores.fault}
        for stand_in in (*self.arguments.args, *self.indices.size_arguments.args):
            if optional.get(stand_in, True):
                stand_in.replace_all_uses_with(body.insert_arg(stand_in.type, len(body.args)))
        function = kernel.FuncOp.make([], [], [body], **settings)
        return AttentionKernel(
            function, self.grid, self.indices.sizes, list(self.outputs), has_counter, self.scores.fault
        )
