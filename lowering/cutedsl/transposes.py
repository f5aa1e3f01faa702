"""Loading a transposed operand along its own memory, and turning the tile round in shared memory."""

from collections.abc import Mapping

from xdsl.ir import Operation, SSAValue

from ...dialects import kernel, scalar
from ...ir.builder import Builder, erase_unused, replace
from ...ir.dtypes import DType
from ...ir.symbolic import Shape
from ...ir.types import dtype_of, shape_of, tile_type
from ..accesses import ops_behind
from .layout import is_in_loop, main_axis
from .vectors import Groups

_INDEX_ARITHMETIC = scalar.ElementwiseOp | kernel.RangeOp | kernel.BroadcastOp
_SMALLEST_SIDE = 32
_MOST_BYTES = 48 * 1024  # so that several blocks still fit on a processor


def stage_transposed_loads(function: kernel.FuncOp, shape: Shape, multiples: Mapping[SSAValue, int]) -> None:
    """Only a square tile has the same layout both ways round."""
    if function.strategy != "grid" or len(shape) != 2 or not shape[0] == shape[-1] >= _SMALLEST_SIDE:
        return
    across, room = Groups(function, multiples, 1 - main_axis(function, shape, multiples), 2), _MOST_BYTES
    loads = [op for op in function.body.walk() if isinstance(op, kernel.LoadOp) and shape_of(op.result) == shape]
    for load in [op for op in loads if across.is_contiguous(op) and _can_be_staged(op)]:
        ops = list(dict.fromkeys(op for value in load.operands[1:] for op in ops_behind(value, _is_scalar)))
        size = shape[0] * (shape[0] + 1) * dtype_of(load.result).itemsize
        if size <= room and all(isinstance(op, _INDEX_ARITHMETIC) for op in ops):
            room -= size
            _stage(function, load, [*ops, load])
    erase_unused(function.body.block)


def _can_be_staged(load: kernel.LoadOp) -> bool:
    """In a loop, the next turn would overwrite what slower warps still read."""
    return dtype_of(load.result).bits >= 16 and not is_in_loop(load)


def _is_scalar(value: SSAValue) -> bool:
    return not shape_of(value)


def _stage(function: kernel.FuncOp, load: kernel.LoadOp, ops: list[Operation]) -> None:
    """`ops` compute the load's tile. Their copies have the axes swapped."""
    builder, turned = Builder.before(load), dict[SSAValue, SSAValue]()
    for op in ops:
        operands, (old,) = [turned.get(operand, operand) for operand in op.operands], op.results
        type_ = tile_type(shape_of(old)[::-1], dtype_of(old))
        turned[old] = builder.value(op.create(operands=operands, result_types=[type_], properties=dict(op.properties)))
    side, entry = shape_of(load.result)[0], function.body.block
    shared = kernel.SharedOp.make([], [load.buffer.type], size=side * (side + 1))  # the gap spreads a column over banks
    memory = Builder(entry, entry.first_op, load.location).value(shared)
    lanes = [builder.value(kernel.RangeOp.make([], [tile_type(axis, DType.i32)])) for axis in ((side, 1), (1, side))]

    def place(slow: SSAValue, fast: SSAValue) -> SSAValue:
        pitch = builder.value(scalar.constant(side + 1, DType.i32))
        return builder.value(scalar.apply("add", builder.value(scalar.apply("mul", slow, pitch)), fast))

    builder.add(kernel.StoreOp.make([memory, place(*lanes), turned[load.result]]))
    builder.add(kernel.BarrierOp.make())
    replace(load, builder.value(kernel.LoadOp.make([memory, place(*lanes[::-1])], load.result_types)))
