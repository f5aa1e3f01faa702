"""The `choose-matmul` pass."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from ...dialects import host, prim, scalar
from ...dialects.program import compiled_blocks, ranges_of, target_of
from ...ir.builder import Builder, erase_unused
from ...ir.dtypes import DType
from ...ir.errors import StepwellError
from ...ir.op import name_value, source_of
from ...ir.ranges import Ranges
from ...ir.remarks import remark
from ...ir.types import dtype_of, shape_of, tensor_type
from ..accesses import cost_of
from .costs import Costs
from .epilogues import LibraryEpilogue, library_epilogue, pointwise_after
from .library import call_library
from .operands import Operand, operands_of
from .rewrites import move_scale, split_sum
from .storing import in_memory
from .tiles import choose_tile

_STRATEGIES = ("auto", "fused", "library")
_SIDES = ("left", "right")
_PARTS = (1, 2, 4, 8, 16)
_SHORTEST_PART = 256
_LEAST_GAIN = 1.1  # estimates are rough, and cuBLAS has fewer bad cases
_OLDEST_CAPABILITY = 80  # whose tensor cores take bf16


@dataclass(frozen=True)
class ChooseMatmul(ModulePass):
    """Leaves each product to cuBLAS, or keeps it for `fuse` where that should be faster, its sum cut in `parts`."""

    name = "choose-matmul"

    strategy: str = "auto"
    parts: int | None = None

    def __post_init__(self) -> None:
        if self.strategy not in _STRATEGIES:
            raise StepwellError(f"unknown matmul strategy '{self.strategy}'; choose from {', '.join(_STRATEGIES)}")
        if self.parts not in (None, *_PARTS):
            raise StepwellError(f"a sum cannot be cut in {self.parts} parts; choose from {', '.join(map(str, _PARTS))}")

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        sizes, target = ranges_of(op), target_of(op)
        for block in compiled_blocks(op):
            products = [inner for inner in block.ops if isinstance(inner, prim.MatmulOp) and not inner.fused]
            for product in products:
                remark(self.name, self._choose(product, sizes, target), source_of(product))
            if products:
                erase_unused(block)

    def _choose(self, op: prim.MatmulOp, sizes: Ranges, target: host.TargetOp) -> str:
        theirs, ours = library_epilogue(op, sizes), pointwise_after(op.result, sizes)
        operands = operands_of(op, sizes)
        if reason := self._objection(op, operands, ours, theirs, target):
            return f"{call_library(op, theirs, sizes)} runs the product: {reason}"
        plan, library = (
            _Plans(op, operands, ours, target).best(self.parts),
            _library_time(op, ours, theirs, sizes, target),
        )
        figures = f"about {plan.time:.0f} µs fused, and {library:.0f} µs with cuBLAS"
        if self.strategy == "auto" and plan.time * _LEAST_GAIN > library:
            return f"{call_library(op, theirs, sizes)} runs the product: {figures}"
        return "; ".join([f"the product is fused: {figures}", *self._fuse(op, plan, ours, sizes)])

    def _objection(
        self,
        op: prim.MatmulOp,
        operands: tuple[Operand, Operand],
        ours: list[Operation],
        theirs: LibraryEpilogue,
        target: host.TargetOp,
    ) -> str | None:
        if self.strategy == "library":
            return "that was asked for"
        if dtype_of(op.left) is DType.f64 or target.capability < _OLDEST_CAPABILITY:
            return f"our kernels multiply at most 32 bits, on sm_{_OLDEST_CAPABILITY} or later"
        is_plain = not any(operand.prologue for operand in operands) and not _left_over(ours, theirs)
        return "there is nothing to fuse that it cannot" if is_plain and self.strategy == "auto" else None

    def _fuse(self, op: prim.MatmulOp, plan: "_Plan", epilogue: list[Operation], sizes: Ranges) -> list[str]:
        op.fused, notes = True, []
        _end_epilogue(epilogue)
        for side, operand in enumerate(operands_of(op, sizes)):
            if plan.stored[side] and self.strategy == "auto":
                op.operands[side] = in_memory(operand.value, Builder.before(op), sizes, operand.by_columns)
                notes.append(f"the {_SIDES[side]} operand is stored first, since each tile would compute it again")
            elif move_scale(op, side, sizes):
                notes.append(f"the scale of the {_SIDES[side]} operand moves after the sum")
        if plan.parts > 1:
            split_sum(op, plan.parts, sizes)
            notes.append(f"too few tiles to fill the GPU: the sum is cut in {plan.parts}")
        return notes


@dataclass(frozen=True)
class _Plan:
    time: float
    stored: tuple[bool, bool]  # which operands' prologues get kernels of their own
    parts: int


class _Plans:
    """The ways to run a product in a kernel of ours."""

    def __init__(
        self, op: prim.MatmulOp, operands: tuple[Operand, Operand], epilogue: list[Operation], target: host.TargetOp
    ) -> None:
        self.op, self.operands, self.epilogue, self.target = op, operands, epilogue, target

    def best(self, parts: int | None) -> _Plan:
        depth = self.op.depth
        shortest = 1 if parts else _SHORTEST_PART
        counts = [
            count for count in _PARTS if count == 1 or (isinstance(depth, int) and depth % (count * shortest) == 0)
        ]
        left, right = ((False, True) if operand.prologue else (False,) for operand in self.operands)
        choices = [(first, second) for first in left for second in right]
        plans = (self._plan(stored, count) for stored in choices for count in ([parts] if parts in counts else counts))
        return min(plans, key=lambda plan: plan.time)

    def _plan(self, stored: tuple[bool, bool], parts: int) -> _Plan:
        op, target = self.op, self.target
        left, right = (operand.as_stored() if flag else operand for operand, flag in zip(self.operands, stored))
        costs = Costs(left, right, target, op.tf32)
        tile, _ = choose_tile(left, right, costs.size.cut_in(parts), target, op.tf32)
        written = costs.results * dtype_of((self.epilogue or [op])[-1].results[0]).itemsize
        time = costs.of_kernel(tile, parts, written, sum(map(cost_of, self.epilogue)) * (parts == 1))
        time += sum(costs.of_storing(operand) for operand, flag in zip(self.operands, stored) if flag)
        return _Plan(time, stored, parts)


def _left_over(ours: list[Operation], theirs: LibraryEpilogue) -> bool:
    """Whether a call would leave pointwise ops that need a kernel of their own, rather than join a reduction's."""
    rest = ours[ours.index(theirs.result.owner) + 1 :] if theirs.result.owner in ours else ours
    if all(isinstance(op, prim.ViewOp) for op in rest):
        return False
    return not _is_swept(rest[-1], depth=8)


def _is_swept(op: Operation, depth: int) -> bool:
    users = [use.operation for use in op.results[0].uses]
    onward = [user for user in users if isinstance(user, scalar.ElementwiseOp | prim.ViewOp) and depth]
    return any(isinstance(user, prim.SweepOp | prim.ScatterOp) for user in users) or any(
        _is_swept(user, depth - 1) for user in onward
    )


def _library_time(
    op: prim.MatmulOp, ours: list[Operation], theirs: LibraryEpilogue, sizes: Ranges, target: host.TargetOp
) -> float:
    left, right = operands_of(op, sizes)
    costs = Costs(left.as_stored(), right.as_stored(), target, op.tf32)
    time = costs.of_storing(left) + costs.of_storing(right) + costs.of_library()
    return time + (costs.of_pass(2 * costs.results * left.dtype.itemsize) if _left_over(ours, theirs) else 0)


def _end_epilogue(epilogue: list[Operation]) -> None:
    """Marks its narrowest value as the one to keep, or a later kernel might read the sum in f32 and redo the rest."""
    values = [op.results[0] for op in epilogue if isinstance(op, scalar.CastOp) and dtype_of(op.result).bits < 32]
    if values and not any(isinstance(use.operation, prim.MaterializeOp) for use in epilogue[-1].results[0].uses):
        value, op = values[-1], values[-1].owner
        assert isinstance(op, Operation) and op.parent is not None
        store = prim.MaterializeOp.make([value], [tensor_type(shape_of(value), dtype_of(value))])
        name_value(Builder(op.parent, op.next_op, op.location).value(store), value.name_hint)
        value.replace_uses_with_if(store.result, lambda use: use.operation is not store)
