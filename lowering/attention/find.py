"""The `find-attention` pass: the other ways in which programs ask for attention."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ...dialects import prim
from ...dialects.program import compiled_blocks, ranges_of, target_of
from ...ir.op import source_of
from ...ir.remarks import remark
from ..simplify import simplify_block
from .sdpa import CALLEE, replace_sdpa
from .written_out import lay_out_result, replace_written_out


@dataclass(frozen=True)
class FindAttention(ModulePass):
    """Makes `prim.attention` of a product, softmax and product, and of `scaled_dot_product_attention`.

    The latter stays a library call where that is likely to be faster, unless `always` is set.
    """

    name = "find-attention"

    always: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        ranges, target = ranges_of(op), target_of(op)
        for block in compiled_blocks(op):
            has_changed, written_out = False, []
            for inner in list(block.ops):
                where = source_of(inner)
                if isinstance(inner, prim.MatmulOp) and (found := replace_written_out(inner, ranges)):
                    remark(self.name, "a product, a softmax and a product became one attention", where)
                    written_out.append(found)
                elif isinstance(inner, prim.PrimCallOp) and inner.callee == CALLEE:
                    if reason := replace_sdpa(inner, ranges, target, self.always):
                        remark(self.name, f"attention stays a library call: {reason}", where)
                    has_changed |= reason is None
            if has_changed or written_out:
                simplify_block(block, ranges)
            for found in written_out:
                lay_out_result(found, ranges)
