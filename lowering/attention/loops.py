"""Attention as ordinary kernel IR: for each run of tiles, a loop of two products around an online softmax."""

import math

from xdsl.dialects import scf
from xdsl.ir import Block, Region, SSAValue

from ...dialects import kernel, scalar
from ...dialects.attention import AttentionOp
from ...ir.dtypes import DType
from ...ir.layout import offset_of
from ...ir.op import name_value
from ...ir.ranges import Ranges
from ...ir.symbolic import Index, Size
from ...ir.types import scalar_type, type_of
from ..tile.indices import variables_in
from ..tile.writer import Values, named
from .jobs import LOG2_E, AttentionKernel, Job, padded
from .parts import in_parts, multiply_parts
from .walk import Run


def build_loops(op: AttentionOp, ranges: Ranges) -> AttentionKernel:
    return _Loops(op, ranges).build()


class _Loops(Job):
    def build(self) -> AttentionKernel:
        op, writer, rows = self.op, self.writer, self.op.tile[0]
        self.columns = list(map(self._columns, op.widths))
        self.queries = self._load(0, (self.batch, self.head, self.query, self.columns[0]), self.row, "queries")
        state = [self._filled(-math.inf, rows, 1), self._filled(0.0, rows, 1)]
        state.append(self._filled(0.0, rows, padded(op.widths[1])))
        # Even stages lie between the loops, and odd ones are their bodies.
        for number, run in enumerate(self.runs):
            state = self._loop(run, state, 2 * number + 1)
        peak, total, sums = state
        share = writer.apply("div", writer.constant(1.0, DType.f32), total)
        share = writer.apply("select", writer.apply("eq", total, 0.0), math.nan if op.empty == "nan" else 0.0, share)
        output = writer.cast(writer.apply("mul", sums, share), type_of(op.results[0]).dtype)
        self.store(op.results[0], named(output, "output"), self.columns[1])
        self.store_statistics(peak, total)
        between = list(range(0, 2 * len(self.runs) + 1, 2))
        return self.finish(between, strategy=op.strategy, warps=op.warps, stages=op.stages)

    def _filled(self, value: float, *shape: int) -> SSAValue:
        return self.writer.broadcast(self.writer.constant(value, DType.f32), shape)

    def _columns(self, width: int) -> Size:
        column = self.indices.bind("column", self.writer.lanes((1, padded(width)), "column"), width)
        if padded(width) != width:
            self.indices.require(column, width)
        return column

    def _load(self, which: int, index: Index, row: Size, name: str) -> Values:
        offset = self.indices.ranges.simplify(offset_of(index, type_of(self.op.operands[which]).strides))
        shape = self.op.tile[which > 0], padded(self.op.widths[which > 1])

        def load(place: SSAValue, *mask: SSAValue) -> Values:
            return [self.writer.load(self.buffers[which], self.writer.broadcast(place, shape), *mask, zeroed=True)]

        (tile,) = self.scores.access(offset, self.indices.relevant(variables_in(row, index[3])), load)
        return in_parts(self.writer, named(tile, name))

    def _loop(self, run: Run, state: Values, stage: int) -> Values:
        """The number of the next tile is carried, so that no load of keys has to wait for that of its address."""
        writer = self.writer
        zero, one = (writer.constant(value, DType.i32) for value in (0, 1))
        initial = [run.tile(zero), *state]
        body = writer.stages[stage] = Block(arg_types=[scalar_type(DType.i32), *(value.type for value in initial)])
        names = "turn", "tile", "peak", "total", "sums"
        turn, tile, *carried = (writer.define(name_value(*pair), stage) for pair in zip(body.args, names))
        results = self._step(run, named(writer.apply("mul", tile, self.op.tile[1]), "first_key"), *carried)
        body.add_op(scf.YieldOp(run.tile(writer.apply("add", turn, 1)), *results))
        return writer.add(scf.ForOp(zero, run.count, one, initial, body), stage + 1)[1:]

    def _step(self, run: Run, first: SSAValue, peak: SSAValue, total: SSAValue, sums: SSAValue) -> Values:
        op, writer, size = self.op, self.writer, self.op.tile[1]
        key = self.bind_keys(first, writer.lanes((size, 1), "lanes"), run.may_overhang)
        keys = self._load(1, (self.key_batch, self.key_head, key, self.columns[0]), key, "keys")
        products = named(multiply_parts(writer, self.queries, list(map(writer.transpose, keys))), "products")
        scores = self.score({op.body.block.args[0]: products}, first, writer.lanes((1, size), "lanes"), run)

        def power(exponent: SSAValue, name: str) -> SSAValue:
            difference = writer.apply("mul", writer.apply("sub", exponent, origin), op.factor * LOG2_E)
            return named(writer.apply("exp2_flushed", difference), name)

        new_peak = named(writer.apply("max", peak, self._along_rows("max", scores)), "new_peak")
        origin = named(writer.apply("select", writer.apply("eq", new_peak, -math.inf), 0.0, new_peak), "reference")
        weights, fading = power(scores, "weights"), power(peak, "fading")
        total = writer.apply("add", writer.apply("mul", total, fading), self._along_rows("add", weights))
        values = self._load(2, (self.key_batch, self.key_head, key, self.columns[1]), key, "values")
        rounded = in_parts(writer, writer.cast(weights, op.dtype))
        return [new_peak, total, multiply_parts(writer, rounded, values, writer.apply("mul", sums, fading))]

    def _along_rows(self, name: str, tile: SSAValue) -> SSAValue:
        block = Block(arg_types=[scalar_type(DType.f32)] * 2)
        combined = scalar.apply(name, *map(name_value, block.args, ("left", "right")))
        block.add_ops([combined, scalar.YieldOp.make([combined.result])])
        return self.writer.sweep(kernel.ReduceOp, [tile], Region(block))[0]
