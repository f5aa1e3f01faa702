"""The `analyze-prologues` and `narrow-prologues` passes."""

from collections.abc import Iterator
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ...dialects import prim
from ...dialects.program import ranges_of
from ...ir.builder import erase_unused
from ...ir.op import source_of
from ...ir.ranges import Ranges
from ...ir.remarks import remark
from ...ir.types import dtype_of
from .narrow import Prologue
from .zeros import keeps_identity, past_the_sum


def _fused(module: ModuleOp) -> Iterator[prim.FusedOp]:
    return (op for op in module.walk() if isinstance(op, prim.FusedOp))


@dataclass(frozen=True)
class AnalyzePrologues(ModulePass):
    """Finds which inputs of products, reductions and scans need no second mask, and which operands no upcast."""

    name = "analyze-prologues"

    disallow_fp32_ops: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        sizes = ranges_of(op)
        for inner in [inner for fusion in _fused(op) for inner in fusion.block.ops]:
            if isinstance(inner, prim.MatmulOp):
                self._product(inner, sizes)
            elif isinstance(inner, prim.ReduceOp | prim.ScanOp):
                self._sweep(inner, sizes)

    def _sweep(self, op: prim.ReduceOp | prim.ScanOp, sizes: Ranges) -> None:
        op.keeps_identity = keeps_identity(op, sizes)
        if op.keeps_identity:
            message = f"loads of zero give {op.name} its identity, so its input needs no second mask"
            remark(self.name, message, source_of(op))

    def _product(self, op: prim.MatmulOp, sizes: Ranges) -> None:
        zeros, upcasts = [], []
        for side, operand in enumerate(op.operands):
            found = past_the_sum(op, side, sizes)
            obstacle = Prologue(operand).obstacle(self.disallow_fp32_ops) if dtype_of(operand).bits == 16 else None
            zeros.append(found == 0)  # of either sign, since a sum starts at +0
            upcasts.append(obstacle is not None)
            mask = f"gives {'an unknown value' if found is None else found} for loads of zero, so it is masked again"
            width = f"; {obstacle.name} keeps it in f32" if obstacle else "; it needs no upcast"
            finding = ("keeps zero" if found == 0 else mask) + width * (dtype_of(operand).bits == 16)
            remark(self.name, f"the {op.SIDES[side]} operand {finding}", source_of(obstacle or op))
        op.keeps_zero, op.needs_upcast = zeros, upcasts


@dataclass(frozen=True)
class NarrowPrologues(ModulePass):
    """Computes in 16 bits each operand of a product that was found to need no upcast."""

    name = "narrow-prologues"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for fusion in list(_fused(op)):
            if (product := fusion.product) is not None and dtype_of(product.left).bits == 16:
                for side, needs_upcast in enumerate(product.needs_upcast or []):
                    if not needs_upcast:
                        Prologue(product.operands[side]).narrow()
                erase_unused(fusion.block)
