"""The `simplify-attention` pass: less work for each score."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ...dialects.program import ranges_of, target_of
from ...ir.builder import erase_unused
from ...ir.op import source_of
from ...ir.remarks import remark
from ...ir.symbolic import to_text
from ..simplify import simplify_block
from .copies import read_in_place, repeats_of, share_heads
from .factors import approximate_tanh, merge_constants, move_factor_out
from .positions import fold_positions
from .regions import attentions_in, bounded
from .window import derive_window, move_masks_out

_MEASURED = 90  # the architecture on which the error of `tanh.approx` is known; PTX promises only 2^-11


@dataclass(frozen=True)
class SimplifyAttention(ModulePass):
    """Folds positions and constants in the modifications of attention, and turns affine masks into ranges of keys.

    Keys and values that are repeated for several heads become those of a group, and other copies are left out too.
    """

    name = "simplify-attention"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for attention in (attentions := attentions_in(op)):
            block, ranges, where = attention.body.block, bounded(ranges_of(op), attention), source_of(attention)
            if (count := repeats_of(attention, ranges)) > 1:
                remark(self.name, f"each {count} heads read the same keys and values, which are not repeated", where)
                share_heads(attention, count, ranges)
            read_in_place(attention, ranges)
            simplify_block(block, ranges)
            if not attention.lists:  # with them, the mask would not count in full blocks
                move_masks_out(attention)
            fold_positions(block, ranges)
            if not attention.lists and derive_window(attention, ranges):
                first, end = map(to_text, attention.window or ())
                remark(self.name, f"the query d2 sees keys from {first} up to {end}, so other tiles are skipped", where)
            merge_constants(attention)
            move_factor_out(attention)
            simplify_block(block, ranges)
            if approximate_tanh(attention, target_of(op).capability == _MEASURED):
                remark(self.name, "tanh is approximate, by too little to show in a result", where)
                merge_constants(attention)
                simplify_block(block, ranges)
        for outer in {attention.parent for attention in attentions if attention.parent}:
            erase_unused(outer)
