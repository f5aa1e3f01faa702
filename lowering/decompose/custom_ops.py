"""Putting each registered lowering, which the importer has traced into a region, in the place of its op."""

from xdsl.ir import Block

from ...dialects.aten import AtenCallOp
from ...ir.builder import replace, terminator
from ...ir.op import source_of
from ...ir.remarks import remark


def inline_lowerings(block: Block) -> None:
    for op in [op for op in block.walk(region_first=True) if isinstance(op, AtenCallOp) and op.lowering]:
        assert op.parent is not None
        body = op.regions[0].block
        for argument, operand in zip(body.args, op.operands):
            argument.replace_all_uses_with(operand)
        for inner in list(body.ops)[:-1]:
            op.parent.insert_op_before(body.detach_op(inner), op)
        remark("decompose", f"{op.callee} is replaced by its registered lowering", source_of(op))
        replace(op, *terminator(body).operands)
