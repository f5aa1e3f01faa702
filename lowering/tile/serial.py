"""The `serial` strategy: each thread scans rows of its own, so no value ever passes between threads."""

from xdsl.ir import Block, Operation, SSAValue

from ...dialects import kernel, prim
from ...ir.errors import StepwellError
from ...ir.op import source_of
from ...ir.ranges import exact_quotient
from ...ir.symbolic import Size, ceildiv, multiply
from ...ir.types import shape_of, type_of
from ..heuristics import next_power_of_two
from .loop import Loop, Pass, carried_shapes
from .writer import Values, named


class Serial(Loop):
    """A tile is neighbouring rows at one step, from several groups if those are narrow.

    One turn of the loop takes `tile_length` steps, which are its phases.
    """

    @property
    def shape(self) -> tuple[int, ...]:
        columns = min(next_power_of_two(self.indices.ranges.hint(self.op.width)), self.tile_rows)
        return (columns,) if columns == self.tile_rows else (self.tile_rows // columns, columns)

    def start(self) -> None:
        op, indices = self.op, self.indices
        groups, turns = exact_quotient(op.rows, op.width), exact_quotient(op.length, self.tile_length)
        sweeps = [inner for inner in op.block.ops if isinstance(inner, prim.SweepOp)]
        if not all(isinstance(inner, prim.ScanOp) and inner.identity and not inner.reverse for inner in sweeps):
            raise StepwellError("the serial strategy takes only forward scans that have an identity", source_of(op))
        if groups is None or turns is None:
            raise StepwellError(f"the width and tile of @{op.sym_name} must divide its rows and length", source_of(op))
        if any(type_of(store.source).numel == op.rows for store in op.stores):
            raise StepwellError("the serial strategy stores only results that have every step", source_of(op))
        columns = self.shape[-1]
        height = self.tile_rows // columns
        across = ceildiv(op.width, columns)
        self.grid = multiply(ceildiv(groups, height), across)
        slow, fast = self._split_id(self._program_id(), across)
        self.row = multiply(self._axis("group", slow, (height, 1), groups), op.width)
        self.row += self._axis("column", fast, (columns,) if height == 1 else (1, columns), op.width)
        self._stop, self._step = indices.value(turns), 1
        body = self.writer.stages[1] = Block(arg_types=[self._stop.type])
        turn = indices.bind("turn", self.writer.define(named(body.args[0], "turn"), 1), turns)
        self._passes = {0: Pass(1, body, multiply(turn, self.tile_length))}
        self._running: dict[prim.ScanOp, tuple[int, list[Values]]] = {}  # its place in the loop, and its values so far

    def phases(self, first: int) -> range:
        return range(self.tile_length)

    def along(self, phase: int) -> Size:
        return self.indices.ranges.simplify(self._passes[0].along + phase)

    def phase_of(self, position: Size) -> int | None:
        return next((phase for phase in self.phases(0) if self.along(phase) == position), None)

    def prefetch(self, buffer: SSAValue, offset: Size) -> None:
        pass

    def scan(self, op: prim.ScanOp, inputs: Values, phase: int) -> Values:
        loop, writer = self._passes[0], self.writer
        if op not in self._running:
            slot = len(loop.next)
            self._carry(0, op, carried_shapes(op.combine.block, list(map(shape_of, inputs))), lambda carried: carried)
            self._running[op] = slot, [loop.next[slot:]]
        slot, history = self._running[op]
        if phase != len(history) - 1:
            raise StepwellError("a serial scan must be read at each step, in order", source_of(op))
        history.append(writer.combine(op.combine, history[-1], inputs))
        loop.next[slot : slot + len(inputs)] = map(writer.broadcast, history[-1], map(shape_of, history[0]))
        return history[-1]

    def finish(self) -> Block:
        _load_early(self._passes[0].body)
        return super().finish()


def _load_early(body: Block) -> None:
    """Orders ops by how many loads they must wait for, so that the loads of all steps are in flight together."""
    waits: dict[Operation | Block, int] = {}
    for op in body.ops:
        producers = [operand.owner for inner in op.walk() for operand in inner.operands]
        waits[op] = max((waits[item] + _loads(item) for item in producers if item in waits), default=0)
    for op in sorted(body.ops, key=lambda op: (not op.results or isinstance(op, kernel.AtomicOp), waits[op])):
        body.add_op(body.detach_op(op))


def _loads(op: Operation | Block) -> bool:
    return any(isinstance(inner, kernel.LoadOp) for inner in op.walk())
