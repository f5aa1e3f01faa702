"""The `choose-scatter` pass."""

from dataclasses import dataclass
from typing import Any, get_args

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ...dialects import prim
from ...dialects.program import target_of
from ...ir.errors import StepwellError
from ...ir.op import source_of
from ...ir.remarks import remark
from ...ir.types import dtype_of
from .costs import DEFAULT_BUDGET, Costs, budget_of, can_use_bins
from .partition import PartitionScatter
from .profile import CHUNKS
from .writes import Writes, has_constant_keys, scatters_in

STRATEGIES: tuple[str, ...] = get_args(prim.ScatterStrategy)
_LEAST_GAIN = 1.15  # estimates are rough, and plain atomics depend least on the example being typical


@dataclass(frozen=True)
class ChooseScatter(ModulePass):
    """Gives each scatter that has no strategy the one that should be fastest, or gives all the `strategy` asked for."""

    name = "choose-scatter"

    strategy: str = "auto"
    deterministic: bool = False
    max_partitions: int = PartitionScatter.max_partitions
    memory_budget: float | int = DEFAULT_BUDGET

    def __post_init__(self) -> None:
        if self.strategy not in ("auto", *STRATEGIES):
            raise StepwellError(f"unknown scatter strategy '{self.strategy}'; choose from {', '.join(STRATEGIES)}")
        self._partitioning()

    def _partitioning(self) -> PartitionScatter:
        least = min(PartitionScatter.min_partitions, self.max_partitions)
        return PartitionScatter(None, least, self.max_partitions, memory_budget=self.memory_budget)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for writes in scatters_in(op):
            scatter = writes.op
            if self.strategy == "deterministic" or (self.deterministic and depends_on_order(scatter)):
                self._decide(writes, "deterministic", "its result would otherwise depend on the order of its writes")
            elif scatter.combine in ("add", "max", "min") and self._may_change(scatter.strategy):
                self._choose(writes, Costs(writes, target_of(op), has_constant_keys(writes, op)))

    def _may_change(self, strategy: str | None) -> bool:
        return strategy is None or (self.strategy != "auto" and strategy != "deterministic")

    def _choose(self, writes: Writes, costs: Costs) -> None:
        chunk = min(CHUNKS, key=costs.local_sort)
        if self.strategy != "auto":
            return self._decide(writes, self.strategy, f"that was asked for ({costs})", chunk)
        times = _estimates(costs, chunk, self._partitioning())
        best = min(times, key=lambda name: times[name] * (1 if name == "atomics" else _LEAST_GAIN))
        listed = ", ".join(f"{name} {time:.0f}" for name, time in sorted(times.items(), key=lambda item: item[1]))
        return self._decide(writes, best, f"estimated µs are {listed} ({costs})", chunk)

    def _decide(self, writes: Writes, strategy: Any, reason: str, chunk: int | None = None) -> None:
        writes.op.strategy, writes.op.chunk = strategy, (writes.op.chunk or chunk) if strategy == "local_sort" else None
        remark(self.name, f"the strategy is {strategy}: {reason}", source_of(writes.op))


def depends_on_order(op: prim.ScatterOp) -> bool:
    return not op.unique and (op.combine == "set" or (op.combine == "add" and dtype_of(op.result).is_float))


def _estimates(costs: Costs, chunk: int, partitioning: PartitionScatter) -> dict[str, float]:
    """The microseconds of each strategy that the target allows."""
    times = {"atomics": costs.atomics(), "runs": costs.runs()}
    if costs.count >= partitioning.min_index_size and (partitions := partitioning.best_count(costs)):
        times["partition"] = costs.partition(partitions)
    if can_use_bins(costs.target) and costs.fits_in_bins:
        times["bins"] = costs.bins()
    budget = budget_of(costs.target, partitioning.memory_budget)
    if costs.local_sort_bytes <= budget:
        times["local_sort"] = costs.local_sort(chunk)
    if costs.sort_bytes <= budget:
        times["sort"] = costs.sort()
    return times
