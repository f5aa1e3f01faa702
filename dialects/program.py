"""A module seen as a program: `@main`, its signature, its sizes and its kernels."""

from collections.abc import Iterator
from typing import TypeVar

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation

from ..ir.errors import StepwellError
from ..ir.literals import Ref
from ..ir.ranges import Ranges, SizeRange
from . import host, kernel, prim
from .aten import AtenCallOp

OpT = TypeVar("OpT", bound=Operation)

DEFAULT_PROCESSORS = 132  # an H100 or H200
CONTROL_FLOW = ("higher_order.cond", "higher_order.while_loop")


def top_level(module: ModuleOp, kind: type[OpT]) -> list[OpT]:
    return [op for op in module.ops if isinstance(op, kind)]


def main_of(module: ModuleOp) -> func.FuncOp:
    for function in top_level(module, func.FuncOp):
        if function.sym_name.data == "main" and function.body.blocks:
            return function
    raise StepwellError("the module has no function @main")


def signature_of(module: ModuleOp) -> host.SignatureOp:
    for signature in top_level(module, host.SignatureOp):
        return signature
    type_ = main_of(module).function_type
    results = tuple(map(Ref, range(len(type_.outputs))))
    inputs = tuple(map(Ref, range(len(type_.inputs))))
    return host.SignatureOp.make(inputs=(inputs, {}), outputs=results[0] if len(results) == 1 else results)


def ranges_of(module: ModuleOp) -> Ranges:
    symbols = top_level(module, host.SymbolOp)
    return Ranges(tuple((op.symbol, SizeRange(op.low, op.high, op.multiple_of, op.hint)) for op in symbols))


def target_of(module: ModuleOp) -> host.TargetOp:
    for target in top_level(module, host.TargetOp):
        return target
    return host.TargetOp.make(processors=DEFAULT_PROCESSORS)


def processors_of(module: ModuleOp) -> int:
    return target_of(module).processors


def kernels_of(module: ModuleOp) -> dict[str, prim.KernelOp | kernel.FuncOp]:
    return {op.sym_name: op for op in module.ops if isinstance(op, prim.KernelOp | kernel.FuncOp)}


def is_eager(block: Block) -> bool:
    """Whether a block is still at the `aten` level."""
    return any(isinstance(op, AtenCallOp) for op in block.ops)


def is_compiled(call: Operation, region: Block) -> bool:
    """Whether a call's region has been decomposed. Only control flow is; another's is eager even if it has no op."""
    return isinstance(call, prim.PrimCallOp) and call.callee in CONTROL_FLOW and not is_eager(region)


def compiled_blocks(module: ModuleOp) -> Iterator[Block]:
    """The blocks that passes work on: `@main`'s, and the bodies of its conditionals and loops, once decomposed."""
    pending = [main_of(module).body.block]
    while pending:
        block = pending.pop()
        if not is_eager(block):
            yield block
            pending += [region.block for op in block.ops if isinstance(op, prim.PrimCallOp) for region in op.regions]


def launches_of(module: ModuleOp) -> dict[str, list[host.LaunchOp]]:
    launches: dict[str, list[host.LaunchOp]] = {}
    for op in main_of(module).walk():
        if isinstance(op, host.LaunchOp):
            launches.setdefault(op.kernel, []).append(op)
    return launches
