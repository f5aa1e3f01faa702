"""The `cluster` strategy: a row too long for one block is held by several, and so is still read only once."""

from ...dialects import kernel, prim
from ...ir.errors import StepwellError
from ...ir.op import source_of
from ...ir.symbolic import multiply
from ..heuristics import VECTOR_BYTES
from .sweep import InBlock
from .writer import Values, named


class Cluster(InBlock):
    def start(self) -> None:
        op, writer = self.op, self.writer
        if any(isinstance(inner, prim.ScanOp | prim.SortOp | prim.ScatterOp) for inner in op.block.ops):
            raise StepwellError(f"a cluster can only reduce, and @{op.sym_name} does more", source_of(op))
        self.grid = multiply(self.row_blocks, op.cluster)
        row_block, rank = self._split_id(self._program_id(), op.cluster)
        self._start_rows(named(row_block, "row_block"))
        held = op.cluster * self.tile_length
        if self.indices.ranges.bounds(op.length)[0] <= held - VECTOR_BYTES:  # else a shift could leave no room
            self._align_tiles()
        self.longest = held if self.vector == 1 else held - VECTOR_BYTES
        self._along = self._position(writer.apply("mul", named(rank, "rank"), self.tile_length))

    def reduce(self, op: prim.ReduceOp, inputs: Values, phase: int) -> Values:
        values = self._full(self._masked(op, inputs, self._along))
        return self.writer.sweep(kernel.ReduceOp, values, op.combine, cluster=True)
