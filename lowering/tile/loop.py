"""The `loop` strategy: a block walks along its rows, once for each reduction that needs another's result."""

from collections.abc import Callable
from dataclasses import dataclass, field

from xdsl.dialects import scf
from xdsl.ir import Block, SSAValue

from ...dialects import kernel, prim
from ...ir.symbolic import Shape, Size
from ...ir.types import common_shape, dtype_of, shape_of
from .lookback import Partial, join
from .sweep import Sweep
from .writer import Values, named


@dataclass
class Pass:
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
        self._stop, self._step = self.indices.value(self.covered), self.tile_length
        self._passes: dict[int, Pass] = {}

    def along(self, phase: int) -> Size:
        if phase not in self._passes:
            stage = 2 * phase + 1
            body = self.writer.stages[stage] = Block(arg_types=[self._stop.type])
            walked = self.writer.define(named(body.args[0], "start"), stage)
            self._passes[phase] = Pass(stage, body, self._position(walked))
        return self._passes[phase].along

    def phase_of(self, position: Size) -> int | None:
        return next((phase for phase, loop in self._passes.items() if loop.along == position), None)

    def prefetch(self, buffer: SSAValue, offset: Size) -> None:
        """The loads of one tile alone keep too few bytes in flight, and more of them would take registers."""
        writer, indices, loop = self.writer, self.indices, self._passes.get(0)
        start = loop and self._row_start(offset, loop.along, self.row)
        if loop is None or start is None or self.tile_rows > 1 or not self.op.prefetch:
            return
        distance = self.op.prefetch * self.tile_length * (-1 if self.reverse else 1)
        first = writer.apply("add", indices.value(indices.lanes[loop.along].origin), distance)
        self._prefetch_tile(buffer, start, first, indices.dtype_for(offset))

    def _carry(
        self, phase: int, op: prim.ReduceOp | prim.ScanOp, shapes: list[Shape], update: Callable[[Values], Values]
    ) -> Values:
        """Carries values for `op` through a loop, and returns what they are after it."""
        writer, loop = self.writer, self._passes[phase]
        starts = zip(op.identity or [0] * len(op.inputs), map(dtype_of, op.inputs), shapes)
        initial = [writer.broadcast(writer.constant(value, dtype), shape) for value, dtype, shape in starts]
        current = [loop.body.insert_arg(value.type, len(loop.body.args)) for value in initial]
        updated = update([writer.define(named(value, "carried"), loop.stage) for value in current])
        loop.initial += initial
        loop.next += map(writer.broadcast, updated, shapes)
        results = [loop.results.insert_arg(value.type, len(loop.results.args)) for value in initial]
        return [writer.define(value, loop.stage + 1) for value in results]

    def reduce(self, op: prim.ReduceOp, inputs: Values, phase: int) -> Values:
        writer, values = self.writer, self._masked(op, inputs, self.along(phase))
        shapes = carried_shapes(op.combine.block, [shape_of(value) for value in values])
        by_lane = self._carry(phase, op, shapes, lambda carried: writer.combine(op.combine, carried, values))
        return writer.sweep(kernel.ReduceOp, self._full(by_lane), op.combine)

    def scan(self, op: prim.ScanOp, inputs: Values, phase: int) -> Values:
        along = self.along(phase)
        scanned = self._scan_tile(op, self._scan_input(op, inputs, along), along)
        has_earlier = None if op.identity else self.writer.apply("gt", self._passes[phase].body.args[0], 0)
        results: Values = []

        def update(carried: Values) -> Values:
            earlier = Partial(carried, has_earlier)
            results.extend(join(self.writer, op, earlier, Partial(scanned)).values)
            return join(self.writer, op, earlier, Partial(self._last(scanned))).values

        self._carry(phase, op, [self.row_shape] * len(inputs), update)
        return results

    def finish(self) -> Block:
        writer, dtype = self.writer, dtype_of(self._stop)
        bounds = writer.constant(0, dtype), self._stop, writer.constant(self._step, dtype)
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


def carried_shapes(combine: Block, inputs: list[Shape]) -> list[Shape]:
    """The least shapes that the running values need. A count that is the same in every lane stays one number."""
    carried = inputs
    while True:
        shapes: dict[SSAValue, Shape] = dict(zip(combine.args, (*carried, *inputs)))
        *ops, last = combine.ops
        for op in ops:
            shapes[op.results[0]] = common_shape(shapes[operand] for operand in op.operands)
        grown = [common_shape([shape, shapes[value]]) for shape, value in zip(carried, last.operands)]
        if grown == carried:
            return carried
        carried = grown
