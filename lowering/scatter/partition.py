"""The `partition-scatter` pass."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ...dialects import host
from ...dialects.program import target_of
from ...ir.errors import StepwellError
from ...ir.op import name_value, source_of
from ...ir.remarks import remark
from ...ir.symbolic import Size, floordiv, is_symbolic, maximum, minimum, multiply
from ..decompose.tensors import apply, reduce
from .costs import DEFAULT_BUDGET, Costs, budget_of
from .writes import Writes, scatters_in


@dataclass(frozen=True)
class PartitionScatter(ModulePass):
    """Spreads contended writes over copies of their target, which a reduction then combines with the original."""

    name = "partition-scatter"

    partitions: int | None = None
    min_partitions: int = 2
    max_partitions: int = 128
    min_index_size: int = 4096
    memory_budget: float | int = DEFAULT_BUDGET

    def __post_init__(self) -> None:
        if self.partitions is not None and (
            self.partitions is True or self.partitions < 1 or self.partitions.bit_count() != 1
        ):
            raise StepwellError(f"partitions must be a power of two, not {self.partitions}")
        if not 1 <= self.min_partitions <= self.max_partitions or not self._counts():
            raise StepwellError("no power of two lies between min_partitions and max_partitions")
        if self.min_index_size < 0:
            raise StepwellError(f"min_index_size is a number of writes, not {self.min_index_size}")
        if not 0 <= self.memory_budget <= 1:
            raise StepwellError(f"memory_budget is a share of the GPU's memory, from 0 to 1, not {self.memory_budget}")

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for writes in scatters_in(op):
            is_open = writes.op.strategy in (None, "partition") or self.partitions is not None
            if is_open and writes.op.strategy != "deterministic" and writes.op.combine in ("add", "max", "min"):
                self.rewrite(writes, target_of(op))

    def _counts(self) -> list[int]:
        powers = (2**power for power in range(self.max_partitions.bit_length()))
        return [count for count in powers if count >= self.min_partitions]

    def best_count(self, costs: Costs) -> int | None:
        """The fastest number of copies that the options allow."""
        budget = budget_of(costs.target, self.memory_budget)
        counts = [count for count in self._counts() if count * costs.target_bytes <= budget]
        return min(counts, key=costs.partition, default=None)

    def rewrite(self, writes: Writes, target: host.TargetOp) -> None:
        costs, budget = Costs(writes, target), budget_of(target, self.memory_budget)
        count, atomics = self.partitions or self.best_count(costs), costs.atomics()
        is_asked_for = self.partitions is not None or writes.op.strategy == "partition"
        if not is_asked_for and costs.count < self.min_index_size:
            refusal = f"there are fewer writes than min_index_size={self.min_index_size}"
        elif count is None or count * costs.target_bytes > budget:
            refusal = f"{count or self._counts()[0]} copies would pass the budget of {budget:,} bytes"
        elif not is_asked_for and costs.partition(count) >= atomics:
            refusal = f"{count} copies would take about {costs.partition(count):.0f} µs, and one takes {atomics:.0f}"
        else:
            gain = f"about {costs.partition(count):.0f} µs instead of {atomics:.0f}"
            message = f"{count} partitions, {count * costs.target_bytes:,} of {budget:,} bytes allowed: {gain}"
            remark(self.name, f"{message} ({costs})", source_of(writes.op))
            return _partition(writes, _within_budget(writes, count, budget))
        writes.op.strategy = None
        return remark(self.name, f"not partitioned: {refusal} ({costs})", source_of(writes.op))


def _within_budget(writes: Writes, count: int, budget: int) -> Size:
    """Where the target may be larger than its hint, the number of copies shrinks as it grows."""
    size = multiply(writes.target.numel, writes.dtype.itemsize)
    if not is_symbolic(size) or count * writes.ranges.bounds(size)[1] <= budget:
        return count
    return maximum(minimum(floordiv(budget, maximum(size, 1)), count), 1)


def _partition(writes: Writes, count: Size) -> None:
    """The copy is an index of its own, so a position past the end of one is an error, and never lands in the next."""
    op = writes.op
    copies = writes.graph.full((count, *writes.target_shape), op.identity, writes.dtype)
    index = [writes.partition_of(count), *op.index]
    copies = copies.scatter(
        writes.source, index, *writes.indices, mask=writes.mask, combine=op.combine, strategy="atomics"
    )
    name_value(copies.value, "partitions")
    (total,) = reduce([copies], [0], op.combine, [op.identity])
    writes.replace_by(apply(op.combine, writes.target, total.reshape(writes.target_shape)))
