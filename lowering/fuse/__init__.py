"""The `fuse` pass: groups tensor ops into kernels.

It works in three steps, and changes the IR only in the last:

1. `nodes` picks the values that are worth keeping. All else is recomputed wherever it is used.
2. `groups` merges nodes that can run at the same positions of one kernel, the largest saving in bytes first.
3. `rewrite` replaces each group by a `prim.fusion`.
"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ...dialects.program import compiled_blocks, processors_of, ranges_of
from ..accesses import is_fusible
from .groups import plan
from .nodes import find_nodes, settle_stores
from .rewrite import rewrite


@dataclass(frozen=True)
class Fuse(ModulePass):
    """Groups pointwise ops, views, gathers, reductions and scans into `prim.fusion`s, each of which is one kernel."""

    name = "fuse"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        ranges = ranges_of(op)
        for block in compiled_blocks(op):
            if any(map(is_fusible, block.ops)):
                settle_stores(block)
                rewrite(block, plan(block, find_nodes(block, ranges), ranges, processors_of(op)))
