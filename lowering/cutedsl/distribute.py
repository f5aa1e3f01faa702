"""The `distribute` pass: which kernels go to CuteDSL, and which lanes of their tiles each thread holds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from ...dialects import host, kernel
from ...dialects.program import launches_of, ranges_of, target_of, top_level
from ...ir.builder import Builder, erase
from ...ir.errors import StepwellError
from ...ir.hardware import FIRST_WITH_CLUSTERS, shared_bytes_of
from ...ir.op import source_of
from ...ir.ranges import Ranges
from ...ir.remarks import remark
from ...ir.types import TileType, common_shape, shape_of
from .layout import WIDTHS, is_in_loop, is_replicated, lay_out
from .narrow import keep_rows_narrow
from .shared_memory import plan_shared_memory
from .transposes import stage_transposed_loads

_TRITON_ONLY = (kernel.ScanOp, kernel.SortOp, kernel.ExtractOp, kernel.PublishOp, kernel.LookbackOp)
_TRITON_ONLY += (kernel.TransposeOp, kernel.RepeatOp, kernel.InterleaveOp, kernel.DealOp)


@dataclass(frozen=True)
class Distribute(ModulePass):
    """Gives a thread layout and vector widths to each kernel that goes to CuteDSL."""

    name = "distribute"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        target, ranges, launches = target_of(op), ranges_of(op), launches_of(op)
        for function in top_level(op, kernel.FuncOp):
            need, name = _need_for_cutedsl(function), function.sym_name
            if function.backend == "cutedsl" or not (need or target.backend == "cutedsl"):
                continue
            own = launches.get(name, [])
            where, draft = source_of(own[0]) if own else None, function.clone()
            try:
                _distribute(draft, _multiples_of_sizes(draft, own, ranges), target)
            except _Refusal as refusal:
                if need:
                    raise StepwellError(f"@{name} needs CuteDSL for its {need}, but {refusal}", where) from None
                remark(self.name, f"{name} stays on Triton: {refusal}", where)
                continue
            Builder.before(function).add(draft)
            erase(function)
            why = f" for its {need}" if need else ""
            remark(self.name, f"{name} goes to CuteDSL{why}, with vectors of {draft.vector}", where)


class _Refusal(Exception):
    """Says what keeps a kernel from CuteDSL."""


def _need_for_cutedsl(function: kernel.FuncOp) -> str | None:
    if function.cluster > 1:
        return "cluster"
    return "shared memory" if any(isinstance(op, kernel.SharedOp) for op in function.body.ops) else None


def _multiples_of_sizes(function: kernel.FuncOp, launches: list[host.LaunchOp], ranges: Ranges) -> dict[SSAValue, int]:
    sizes = [value for value in function.body.block.args if not isinstance(value.type, kernel.BufferType)]
    return {
        size: next(width for width in (*WIDTHS, 1) if all(ranges.is_multiple(item, width) for item in given))
        for size, *given in zip(sizes, *(launch.sizes for launch in launches))
    }


def _distribute(function: kernel.FuncOp, multiples: Mapping[SSAValue, int], target: host.TargetOp) -> None:
    if function.cluster > 1 and target.capability < FIRST_WITH_CLUSTERS:
        raise _Refusal(f"sm_{target.capability} has no clusters")
    if any(isinstance(op, kernel.DotOp) for op in function.body.walk()):
        raise _Refusal("the CuteDSL back end generates no products")
    tiles = [shape_of(value) for op in function.body.walk() for value in op.results if isinstance(value.type, TileType)]
    shape = common_shape(tiles) or (1,)
    if len(shape) > 2 or any(len(own) != len(shape) or math.prod(own).bit_count() > 1 for own in tiles):
        raise _Refusal("its tiles must all have one axis or all two, whose sizes are powers of two")
    stage_transposed_loads(function, shape, multiples)
    lay_out(function, shape, multiples, target.capability)
    for op in list(function.body.walk()):
        _check(op, function)
        if isinstance(op, kernel.ReduceOp) and is_in_loop(op):  # its slots are written again in the next turn
            Builder.before(op).add(kernel.BarrierOp.make())
    keep_rows_narrow(function)
    if (size := plan_shared_memory(function).size) > (most := shared_bytes_of(target.capability)):
        raise _Refusal(f"it takes {size} bytes of shared memory, and a block of sm_{target.capability} has {most}")


def _check(op: Operation, function: kernel.FuncOp) -> None:
    if isinstance(op, _TRITON_ONLY):
        raise _Refusal(f"the CuteDSL back end has no form of {op.name}")
    if isinstance(op, kernel.ReduceOp) and op.cluster and op.parent_op() is not function:
        raise _Refusal("it reduces across the cluster inside a loop or branch")
    if isinstance(op, kernel.AtomicOp) and op.result.uses and is_replicated(function, op.offset):
        raise _Refusal("the result of an atomic would have to reach several threads")
