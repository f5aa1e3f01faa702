"""The `distribute` pass: which kernels go to CuteDSL, and which lanes of their tiles each thread holds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from ...dialects import host, kernel
from ...dialects.program import launches_of, ranges_of, target_of, top_level
from ...ir.builder import Builder, erase
from ...ir.dtypes import DType
from ...ir.errors import StepwellError
from ...ir.op import source_of
from ...ir.ranges import Ranges
from ...ir.remarks import remark
from ...ir.types import TileType, common_shape, shape_of
from ..heuristics import VECTOR_BYTES
from .hardware import FIRST_WITH_CLUSTERS, WARP, shared_bytes_of
from .narrow import keep_rows_narrow
from .shared_memory import holders, plan_shared_memory
from .vectors import Access, Groups

_WIDTHS = (16, 8, 4, 2)
_SECTOR_BYTES = 32  # the least that memory delivers
_TRITON_ONLY = (kernel.ScanOp, kernel.SortOp, kernel.ExtractOp, kernel.PublishOp, kernel.LookbackOp)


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
        size: next(width for width in (*_WIDTHS, 1) if all(ranges.is_multiple(item, width) for item in given))
        for size, *given in zip(sizes, *(launch.sizes for launch in launches))
    }


def _distribute(function: kernel.FuncOp, multiples: Mapping[SSAValue, int], target: host.TargetOp) -> None:
    if function.cluster > 1 and target.capability < FIRST_WITH_CLUSTERS:
        raise _Refusal(f"sm_{target.capability} has no clusters")
    _lay_out(function, multiples, target)
    for op in list(function.body.walk()):
        _check(op, function)
        if isinstance(op, kernel.ReduceOp) and _is_in_loop(op):  # its slots are written again in the next turn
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


def is_replicated(function: kernel.FuncOp, value: SSAValue) -> bool:
    """Whether several threads hold the same lanes."""
    shape = shape_of(value) or [1] * len(function.threads)
    return any(holders(function, size, axis) < function.threads[axis] for axis, size in enumerate(shape))


def _is_in_loop(op: Operation) -> bool:
    parent = op.parent_op()
    return parent is not None and (isinstance(parent, scf.ForOp) or _is_in_loop(parent))


def _lay_out(function: kernel.FuncOp, multiples: Mapping[SSAValue, int], target: host.TargetOp) -> None:
    tiles = [shape_of(value) for op in function.body.walk() for value in op.results if isinstance(value.type, TileType)]
    shape = common_shape(tiles) or (1,)
    if len(shape) > 2 or any(len(own) != len(shape) or math.prod(own).bit_count() > 1 for own in tiles):
        raise _Refusal("its tiles must all have one axis or all two, whose sizes are powers of two")
    accesses = [op for op in function.body.walk() if isinstance(op, Access)]
    largest = max((math.prod(shape_of(op.offset)) for op in accesses), default=0)
    main = [op for op in accesses if math.prod(shape_of(op.offset)) == largest]

    pairs = [Groups(function, multiples, axis, 2) for axis in range(len(shape))]
    runs = [sum(_itemsize(op) for op in main if groups.is_contiguous(op)) for groups in pairs]
    axis = max(range(len(shape)), key=lambda axis: (runs[axis], shape[axis] > 1, axis))
    groups = {width: Groups(function, multiples, axis, width) for width in _WIDTHS}
    widths = {
        op: next((w for w in _WIDTHS if _can_span(op, w, target) and groups[w].is_vector(op)), 1) for op in accesses
    }

    # No warp may be a copy of another: in place, it might read what that one has already written.
    threads = min(WARP * function.warps, max(math.prod(shape), WARP))
    vectors = [op for op in main if widths[op] > 1]
    vector = min(
        max((widths[op] for op in vectors), default=1),
        max(math.prod(shape) // threads, 1),
        # A thread that takes more than a sector of one tensor leaves gaps in what its warp touches at once.
        min((_SECTOR_BYTES // _itemsize(op) for op in vectors), default=1),
    )
    along = min(shape[axis] // vector, threads)
    if len(shape) == 2 and min(runs) > 0:  # a warp must cover whole sectors along both axes
        along = min(along, max(_SECTOR_BYTES // VECTOR_BYTES, min(map(_itemsize, main))))
    along = max(along, threads // shape[1 - axis]) if len(shape) == 2 else threads
    layout = [along if position == axis else threads // along for position in range(len(shape))]

    settings = {
        "backend": "cutedsl",
        "warps": threads // WARP,
        "threads": layout,
        "vector": vector,
        "vector_axis": axis,
    }
    for key, value in settings.items():
        function.set(key, value)
    for op in accesses:
        op.set("width", min(widths[op], vector))


def _itemsize(access: Access) -> int:
    return kernel.element_type(access.buffer).itemsize


def _can_span(access: Access, width: int, target: host.TargetOp) -> bool:
    if isinstance(access, kernel.AtomicOp):
        is_global_sum = kernel.element_type(access.buffer) is DType.f32 and not isinstance(
            access.buffer.owner, Operation
        )
        if not is_global_sum or access.result.uses or target.capability < FIRST_WITH_CLUSTERS:
            return False
    return width * _itemsize(access) <= VECTOR_BYTES
