"""The `plan-memory` pass: how long each tensor lives."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.passes import ModulePass

from ..dialects import host
from ..dialects.program import compiled_blocks
from ..ir.builder import erase, terminator
from ..ir.types import TensorType


@dataclass(frozen=True)
class PlanMemory(ModulePass):
    """Frees each tensor after its last use. PyTorch's caching allocator then hands its memory to the next."""

    name = "plan-memory"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for block in compiled_blocks(op):
            _free_after_last_use(block, set(terminator(block).operands))


def _free_after_last_use(block: Block, live: set[SSAValue]) -> None:
    for op in reversed(block.ops):
        if isinstance(op, host.FreeOp):
            erase(op)
            continue
        if isinstance(op, host.WhenOp):
            _free_after_last_use(op.body.block, set())
        last_uses = [value for value in _touched_by(op) if value not in live and _is_owned(value, block)]
        live.update(last_uses)
        if last_uses:
            block.insert_op_after(host.FreeOp.make(last_uses), op)


def _touched_by(op: Operation) -> dict[SSAValue, None]:
    ops = op.walk() if isinstance(op, host.WhenOp) else [op]
    return dict.fromkeys([*(operand for inner in ops for operand in inner.operands), *op.results])


def _is_owned(value: SSAValue, block: Block) -> bool:
    is_local = isinstance(value, OpResult) and value.op.parent is block
    return is_local and isinstance(value.type, TensorType) and not isinstance(value.owner, host.FaultFlagOp)
