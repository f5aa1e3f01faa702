"""The `decompose` pass: from `aten` to `prim`."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument, SSAValue
from xdsl.passes import ModulePass

from ...dialects import host
from ...dialects.program import is_eager, main_of, ranges_of, top_level
from ...ir.builder import terminator


@dataclass(frozen=True)
class Decompose(ModulePass):
    """Rewrites PyTorch ops as pure tensor ops, resolving views and mutation. An op without a rule stays a call."""

    name = "decompose"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        main = main_of(op)
        block = main.body.block
        depends_on_layout = False
        if is_eager(block):
            from .translate import translate_block  # needs torch, for the schemas of ops

            depends_on_layout = translate_block(block, ranges_of(op))
            main.update_function_type()
        for signature in top_level(op, host.SignatureOp):
            fixed = range(len(block.args)) if depends_on_layout else _written_or_returned(main)
            signature.fixed_layout = sorted({*signature.fixed_layout, *fixed})


def _written_or_returned(main: func.FuncOp) -> list[int]:
    """The arguments that a copy cannot stand in for."""
    block = main.body.block
    values: list[SSAValue] = [op.target for op in block.ops if isinstance(op, host.WriteOp)]
    for result in terminator(block).operands:
        values.append(result.owner.source if isinstance(result.owner, host.ViewOp) else result)
    return [value.index for value in values if isinstance(value, BlockArgument)]
