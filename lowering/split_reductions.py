"""The `split-reductions` pass: two steps for a reduction whose few rows would leave most of the GPU idle."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from ..dialects import prim, scalar
from ..dialects.program import compiled_blocks, processors_of, ranges_of
from ..ir.builder import Builder, replace
from ..ir.op import name_value, source_of
from ..ir.ranges import Ranges
from ..ir.remarks import remark
from ..ir.symbolic import Size, ceildiv, dims, multiply, product
from ..ir.types import dtype_of, shape_of, tensor_type, type_of
from .accesses import sweeps_memory_in_order, swept_index
from .heuristics import LONGEST_BLOCK_ROW, next_power_of_two, rows_to_fill

_SHORTEST_PART = {True: 8192, False: 128}  # by whether rows lie along memory
_PART_MULTIPLE = 16  # so that every part starts on a vector boundary


@dataclass(frozen=True)
class SplitReductions(ModulePass):
    """Cuts long rows into parts that are reduced side by side, then reduces the parts' results."""

    name = "split-reductions"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        ranges, processors = ranges_of(op), processors_of(op)
        for block in compiled_blocks(op):
            for reduction in block.ops:
                if isinstance(reduction, prim.ReduceOp) and (parts := _parts_for(reduction, ranges, processors)) > 1:
                    remark(self.name, f"too few rows to fill the GPU: each is cut into {parts}", source_of(reduction))
                    _split(reduction, parts, ranges)


def _length(op: prim.ReduceOp) -> Size:
    return product(shape_of(op.inputs[0])[dim] for dim in op.dims)


def _parts_for(op: prim.ReduceOp, ranges: Ranges, processors: int) -> int:
    rows, length = max(ranges.hint(type_of(op.outputs[0]).numel), 1), ranges.hint(_length(op))
    if length <= 4 * _SHORTEST_PART[False]:
        return 1
    is_inner = sweeps_memory_in_order(op, ranges)
    wanted = rows_to_fill(processors, is_inner)
    if rows * 4 >= wanted or rows * length <= 4 * LONGEST_BLOCK_ROW or (is_inner and length <= LONGEST_BLOCK_ROW):
        return 1
    # Several rounds of blocks, so that the last and partly empty one counts for little.
    return min(next_power_of_two(2 * wanted // rows), next_power_of_two(length // _SHORTEST_PART[is_inner]), 2048)


def _split(op: prim.ReduceOp, parts: int, ranges: Ranges) -> None:
    builder, length, kept = Builder.before(op), _length(op), shape_of(op.outputs[0])
    part = ranges.simplify(multiply(ceildiv(length, parts * _PART_MULTIPLE), _PART_MULTIPLE))
    parts = ceildiv(length, part) if isinstance(length, int) else parts
    shape = (parts, *kept, part)
    which, *row, step = dims(len(shape))
    flat_shape = (*kept, length)
    *flat_row, along = dims(len(flat_shape))

    def in_parts(value: SSAValue, identity: float) -> SSAValue:
        dtype = dtype_of(value)
        index = ranges.over(flat_shape).simplify_all(swept_index(op, tuple(flat_row), along))
        flat = builder.value(prim.ViewOp.make([value], [tensor_type(flat_shape, dtype)], index=list(index)))
        type_, index = tensor_type(shape, dtype), [*row, multiply(which, part) + step]
        if multiply(parts, part) == length:
            return builder.value(prim.ViewOp.make([flat], [type_], index=index))
        return builder.value(
            prim.PadOp.make([flat, builder.value(scalar.constant(identity, dtype, type_))], [type_], index=index)
        )

    def reduce(values: list[SSAValue], dim: int) -> list[SSAValue]:
        rest = [size for position, size in enumerate(shape_of(values[0])) if position != dim]
        types = [tensor_type(rest, dtype_of(value)) for value in values]
        combine = op.combine.clone()
        reduction = prim.ReduceOp.make(values, types, [combine.detach_block(0)], dims=[dim], identity=op.identity)
        return list(builder.add(reduction).results)

    partial = reduce([in_parts(value, identity) for value, identity in zip(op.inputs, op.identity)], len(shape) - 1)
    replace(op, *reduce([name_value(value, "partial") for value in partial], 0))
