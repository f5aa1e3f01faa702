"""The `choose-matmul` pass."""

from collections.abc import Iterator
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ...dialects import host, prim
from ...dialects.program import compiled_blocks, ranges_of, target_of
from ...ir.builder import Builder, erase_unused
from ...ir.dtypes import DType
from ...ir.errors import StepwellError
from ...ir.op import source_of
from ...ir.ranges import Ranges
from ...ir.remarks import remark
from ...ir.types import dtype_of
from .library import call_library
from .plans import PARTS, Plan, Plans
from .rewrites import keep_narrow_result, move_scale, split_sum
from .storing import in_memory

_STRATEGIES = ("auto", "fused", "library")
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
        if self.parts not in (None, *PARTS):
            raise StepwellError(f"a sum cannot be cut in {self.parts} parts; choose from {', '.join(map(str, PARTS))}")

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        sizes, target = ranges_of(op), target_of(op)
        for block in compiled_blocks(op):
            products = [inner for inner in block.ops if isinstance(inner, prim.MatmulOp) and not inner.fused]
            for product in products:
                remark(self.name, self._choose(product, sizes, target), source_of(product))
            if products:
                erase_unused(block)
                assert all(inner.fused for inner in block.ops if isinstance(inner, prim.MatmulOp)), (
                    "a call stands for each"
                )

    def _choose(self, op: prim.MatmulOp, sizes: Ranges, target: host.TargetOp) -> str:
        plans, is_free = Plans(op, sizes, target), self.strategy == "auto"
        if not (reason := self._objection(plans)):
            plan, library = plans.best(self.parts, may_store=is_free), plans.library_time()
            reason = f"about {plan.time:.0f} µs fused, and {library:.0f} µs with cuBLAS"
            if plan.time * _LEAST_GAIN < library or not is_free:
                uncut = [f"its sum does not divide into {self.parts} parts"] * (self.parts not in (None, plan.parts))
                return "; ".join([f"the product is fused: {reason}", *uncut, *_fuse(plans, plan, sizes)])
        return f"{call_library(op, plans.library_epilogue, sizes)} runs the product: {reason}"

    def _objection(self, plans: Plans) -> str | None:
        if self.strategy == "library":
            return "that was asked for"
        if dtype_of(plans.op.left) is DType.f64 or plans.target.capability < _OLDEST_CAPABILITY:
            return f"our kernels multiply at most 32 bits, on sm_{_OLDEST_CAPABILITY} or later"
        is_plain = not plans.leaves_a_kernel and all(each.follows_sweep or not each.prologue for each in plans.operands)
        return "there is nothing to fuse that it cannot" if is_plain and self.strategy == "auto" else None


def _fuse(plans: Plans, plan: Plan, sizes: Ranges) -> Iterator[str]:
    """Readies a product for `fuse`, and says what it does."""
    op = plans.op
    op.fused = True
    keep_narrow_result(plans.epilogue)
    for side, (name, operand) in enumerate(zip(op.SIDES, plans.operands)):
        if plan.stored[side]:
            op.operands[side] = in_memory(operand.value, Builder.before(op), sizes, operand.by_columns)
            yield f"the {name} operand is stored first, which costs less than loading and computing it tile by tile"
        elif move_scale(op, side, sizes):
            yield f"the scale of the {name} operand moves after the sum"
    if plan.parts > 1:
        split_sum(op, plan.parts)
        yield f"the sum is cut in {plan.parts}, to spread it over the GPU"
