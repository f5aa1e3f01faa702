"""Choosing the one layout of a kernel's tiles, and the width of each access."""

import math
from collections.abc import Mapping

from xdsl.dialects import scf
from xdsl.ir import BlockArgument, Operation, SSAValue

from ...dialects import kernel, scalar
from ...ir.builder import Builder
from ...ir.dtypes import DType
from ...ir.hardware import FIRST_WITH_CLUSTERS, WARP
from ...ir.symbolic import Shape
from ...ir.types import dtype_of, shape_of
from ..heuristics import VECTOR_BYTES
from .vectors import Access, Groups

WIDTHS = (16, 8, 4, 2)
_SECTOR_BYTES = 32  # the least that memory delivers


def holders(function: kernel.FuncOp, size: int, axis: int) -> int:
    """How many threads along an axis hold different lanes of a tile."""
    return min(function.threads[axis], math.ceil(size / (function.vector if axis == function.vector_axis else 1)))


def is_replicated(function: kernel.FuncOp, value: SSAValue) -> bool:
    """Whether several threads hold the same lanes."""
    shape = shape_of(value) or [1] * len(function.threads)
    return any(holders(function, size, axis) < function.threads[axis] for axis, size in enumerate(shape))


def is_in_loop(op: Operation) -> bool:
    parent = op.parent_op()
    return parent is not None and (isinstance(parent, scf.ForOp) or is_in_loop(parent))


def _main_accesses(function: kernel.FuncOp) -> list[Access]:
    """Those with the most lanes, but for the staging of a transpose."""
    accesses = [op for op in function.body.walk() if isinstance(op, Access)]
    largest = max((math.prod(shape_of(op.offset)) for op in accesses), default=0)
    main = [op for op in accesses if math.prod(shape_of(op.offset)) == largest]
    return [op for op in main if function.strategy != "grid" or isinstance(op.buffer, BlockArgument)]


def _bytes_in_order(function: kernel.FuncOp, rank: int, multiples: Mapping[SSAValue, int]) -> list[int]:
    """For each axis, how much of each position's memory lies in order along it."""
    pairs = [Groups(function, multiples, axis, 2) for axis in range(rank)]
    return [sum(_itemsize(op) for op in _main_accesses(function) if groups.is_contiguous(op)) for groups in pairs]


def main_axis(function: kernel.FuncOp, shape: Shape, multiples: Mapping[SSAValue, int]) -> int:
    in_order = _bytes_in_order(function, len(shape), multiples)
    return max(range(len(shape)), key=lambda axis: (in_order[axis], shape[axis] > 1, axis))


def lay_out(function: kernel.FuncOp, shape: Shape, multiples: Mapping[SSAValue, int], capability: int) -> None:
    """`shape` is that of the largest tile, and `multiples` says what divides each size."""
    accesses = [op for op in function.body.walk() if isinstance(op, Access)]
    main, axis = _main_accesses(function), main_axis(function, shape, multiples)
    groups = {width: Groups(function, multiples, axis, width) for width in WIDTHS}
    widths = {op: next((w for w in WIDTHS if _can_span(op, groups[w], function, capability)), 1) for op in accesses}

    # No warp may be a copy of another: in place, it might read what that one has already written.
    threads = min(WARP * function.warps, max(math.prod(shape), WARP))
    vectors = [op for op in main if widths[op] > 1]
    vector = min(
        max((widths[op] for op in vectors), default=1),
        max(math.prod(shape) // threads, 1),
        # A thread that takes more than a sector of one tensor leaves gaps in what its warp touches at once.
        min((_SECTOR_BYTES // _itemsize(op) for op in vectors), default=1),
        # Stores that each fill half a sector cost far more than such loads.
        min((VECTOR_BYTES // _itemsize(op) for op in vectors if isinstance(op, kernel.StoreOp)), default=WIDTHS[0]),
    )
    layout = [threads]
    if len(shape) == 2:
        along = min(shape[axis] // vector, threads)
        # For an operand that is still transposed, a warp must cover half sectors along both axes.
        if min(_bytes_in_order(function, 2, multiples)) > 0:
            along = min(along, WARP * min(map(_itemsize, main)) // (_SECTOR_BYTES // 2))
        along = max(along, threads // shape[1 - axis])
        layout = [along, threads // along][:: -1 if axis else 1]

    function.backend, function.threads = "cutedsl", layout
    for key, value in {"warps": threads // WARP, "vector": vector, "vector_axis": axis}.items():
        function.set(key, value)
    for op in accesses:
        op.set("width", min(widths[op], vector))
        op.ragged = op.width > 1 and groups[op.width].is_ragged(op)
    if function.cluster > 1 and vector > 1:  # which is bound by arithmetic
        _compare_once(function, groups[vector])
    for hint in function.body.walk():
        if isinstance(hint, kernel.PrefetchOp) and groups[2][hint.offset].step == 1:
            hint.set("width", vector)


def _compare_once(function: kernel.FuncOp, groups: Groups) -> None:
    """Where all lanes of a vector compare alike, each compares the first, and the assembler keeps only one of those."""
    for op in list(function.body.walk()):
        if isinstance(op, scalar.TableOp) and op.SPEC.name in ("lt", "ge") and groups[op.result].step == 0:
            builder, lanes = Builder.before(op), op.operands[0]
            if groups[lanes].step == 1:
                rounding = builder.value(scalar.constant(-groups.width, dtype_of(lanes)))
                op.operands[0] = builder.value(scalar.apply("and", lanes, rounding))


def _itemsize(access: Access) -> int:
    return kernel.element_type(access.buffer).itemsize


def _can_span(access: Access, groups: Groups, function: kernel.FuncOp, capability: int) -> bool:
    if groups.width * _itemsize(access) > VECTOR_BYTES or not groups.is_vector(access):
        return False
    is_global = isinstance(access.buffer, BlockArgument)
    if isinstance(access, kernel.AtomicOp):
        is_plain_sum = is_global and kernel.element_type(access.buffer) is DType.f32 and not access.result.uses
        return is_plain_sum and capability >= FIRST_WITH_CLUSTERS and not groups.is_ragged(access)
    # Elsewhere only the tile at an edge is slow without vectors, but a whole cluster would wait for it.
    return not groups.is_ragged(access) or (is_global and function.cluster > 1)
