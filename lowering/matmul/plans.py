"""The ways to run one product, each with its estimated time."""

import itertools
from dataclasses import dataclass

from xdsl.ir import Operation

from ...dialects import host, prim, scalar
from ...ir.ranges import Ranges
from ...ir.types import dtype_of
from ..accesses import cost_of
from .costs import Costs
from .epilogues import library_epilogue, pointwise_after
from .operands import operands_of
from .tiles import choose_tile

PARTS = (1, 2, 4, 8, 16)
_SHORTEST_PART = 256
_LEAST_GAIN_OF_PARTS = 1.15


@dataclass(frozen=True)
class Plan:
    """A kernel of ours."""

    time: float
    stored: tuple[bool, ...]  # for each operand, whether its prologue gets a kernel of its own
    parts: int  # that the sum is cut in


class Plans:
    def __init__(self, op: prim.MatmulOp, sizes: Ranges, target: host.TargetOp) -> None:
        self.op, self.target, self.operands = op, target, operands_of(op, sizes)
        self.epilogue, self.library_epilogue = pointwise_after(op.result), library_epilogue(op, sizes)

    @property
    def leaves_a_kernel(self) -> bool:
        """Whether a call would leave pointwise ops that need a kernel of their own, rather than join a reduction's."""
        last = self.library_epilogue.result.owner
        rest = self.epilogue[self.epilogue.index(last) + 1 :] if last in self.epilogue else self.epilogue  # type: ignore[arg-type]
        return not all(isinstance(op, prim.ViewOp) for op in rest) and not _is_swept(rest[-1], depth=6)

    def library_time(self) -> float:
        left, right = self.operands
        costs = Costs(left.as_stored, right.as_stored, self.target, self.op.tf32)
        time = costs.of_storing(left) + costs.of_storing(right) + costs.of_library()
        return time + self.leaves_a_kernel * costs.of_pass(2 * costs.results * left.dtype.itemsize)

    def best(self, parts: int | None, may_store: bool) -> Plan:
        """With these `parts`, if the sum can be cut in so many equal ones."""
        depth, shortest = self.op.depth, 1 if parts else _SHORTEST_PART
        counts = [
            count for count in PARTS if count == 1 or (isinstance(depth, int) and depth % (count * shortest) == 0)
        ]
        choices = [(True, False) if operand.prologue and may_store else (False,) for operand in self.operands]
        options = itertools.product(itertools.product(*choices), [parts] if parts and parts in counts else counts)
        plans = itertools.starmap(self._plan, options)
        return min(plans, key=lambda plan: plan.time * (_LEAST_GAIN_OF_PARTS if plan.parts > 1 else 1))

    def _plan(self, stored: tuple[bool, ...], parts: int) -> Plan:
        op, target = self.op, self.target
        left, right = (operand.as_stored if flag else operand for operand, flag in zip(self.operands, stored))
        costs = Costs(left, right, target, op.tf32)
        tile, _ = choose_tile(left, right, costs.size.cut_in(parts), target, op.tf32)
        written = costs.results * dtype_of((self.epilogue or [op])[-1].results[0]).itemsize
        time = costs.of_kernel(tile, parts, written, sum(map(cost_of, self.epilogue)) * (parts == 1))
        time += sum(costs.of_storing(operand) for operand, flag in zip(self.operands, stored) if flag)
        return Plan(time, stored, parts)


def _is_swept(op: Operation, depth: int) -> bool:
    """Whether an op's result reaches a reduction, scan or scatter through at most `depth` pointwise ops."""
    users = [use.operation for use in op.results[0].uses]
    if any(isinstance(user, prim.SweepOp | prim.ScatterOp) for user in users):
        return True
    return any(
        _is_swept(user, depth - 1) for user in users if depth and isinstance(user, scalar.ElementwiseOp | prim.ViewOp)
    )
