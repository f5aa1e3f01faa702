"""Where a distributed kernel keeps what in its shared memory."""

import math
from dataclasses import dataclass

from xdsl.ir import Operation

from ...dialects import kernel
from ...ir.hardware import WARP
from ...ir.types import dtype_of, shape_of
from ..heuristics import VECTOR_BYTES
from .layout import holders

_WORD, _BARRIER = 4, 8  # bytes


@dataclass(frozen=True)
class SharedMemory:
    """It starts with a barrier for each reduction across the cluster. All numbers are in bytes."""

    starts: dict[Operation, int]  # of each buffer, and of the slots in which the warps of a reduction meet
    size: int


def cluster_reductions(function: kernel.FuncOp) -> list[kernel.ReduceOp]:
    return [op for op in function.walk() if isinstance(op, kernel.ReduceOp) and op.cluster and function.cluster > 1]


def plan_shared_memory(function: kernel.FuncOp) -> SharedMemory:
    starts: dict[Operation, int] = {}
    end = _BARRIER * len(cluster_reductions(function))
    for op in function.walk():
        if size := _bytes_for(op, function):
            starts[op] = math.ceil(end / VECTOR_BYTES) * VECTOR_BYTES
            end = starts[op] + size
    return SharedMemory(starts, end)


def _bytes_for(op: Operation, function: kernel.FuncOp) -> int:
    if isinstance(op, kernel.SharedOp):
        return op.size * kernel.element_type(op.result).itemsize
    if not isinstance(op, kernel.ReduceOp):
        return 0
    *rows, length = shape_of(op.inputs[0])
    axis, threads = len(rows), function.threads
    in_warp = WARP if axis == function.vector_axis else max(WARP // threads[0], 1)
    parts = math.ceil(holders(function, length, axis) / in_warp) * (function.cluster if op.cluster else 1)
    held_rows = threads[0] * rows[0] // holders(function, rows[0], 0) if rows else 1
    row_bytes = sum(max(dtype_of(value).itemsize, _WORD) for value in op.inputs)
    return 0 if parts == 1 else parts * held_rows * row_bytes
