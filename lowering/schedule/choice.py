"""What a schedule is chosen from, and what is chosen."""

from dataclasses import dataclass, field
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ...dialects import host, prim
from ...dialects.program import target_of
from ...ir.ranges import Ranges
from ...ir.symbolic import Condition, Size
from ..accesses import Access, accesses_of


class Workload:
    """A kernel at the sizes that its hints suggest."""

    def __init__(self, kernel: prim.KernelOp, ranges: Ranges, processors: int) -> None:
        self.kernel, self.ranges, self.processors = kernel, ranges, processors
        self.rows, self.length = max(ranges.hint(kernel.rows), 1), max(ranges.hint(kernel.length or 1), 1)
        self.accesses = accesses_of(kernel, ranges)
        largest = max((access.bytes(ranges) for access in self.accesses), default=0)
        self.main = [access for access in self.accesses if 8 * access.bytes(ranges) >= largest]

    @property
    def target(self) -> host.TargetOp:
        module = self.kernel.parent_op()
        assert isinstance(module, ModuleOp)
        return target_of(module)

    def is_contiguous(self, access: Access, variable: Size, step: int = 1) -> bool:
        return abs(access.step(self.ranges, variable, step)) == 1


@dataclass(frozen=True)
class Choice:
    """A schedule, the reason for it, and the sizes for which it is taken."""

    strategy: str
    tile: tuple[int, int]
    warps: int
    reason: str
    extras: dict[str, Any] = field(default_factory=dict)  # the other settings of `prim.kernel`
    when: Condition = True

    def write_to(self, kernel: prim.KernelOp) -> None:
        settings = {"strategy": self.strategy, "tile": list(self.tile), "warps": self.warps}
        for key, value in (settings | self.extras).items():
            kernel.set(key, value)


def clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))


def warps_for(elements: int, per_thread: int) -> int:
    return clamp(elements // (32 * per_thread), 1, 16)
