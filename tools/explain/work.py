"""How many bytes a kernel must move and how many operations it must do, at the hinted sizes."""

from collections import Counter
from dataclasses import dataclass

from xdsl.ir import SSAValue

from ...dialects import host, prim, scalar
from ...ir.layout import span
from ...ir.ranges import Ranges
from ...ir.types import dtype_of, type_of


@dataclass(frozen=True)
class Work:
    bytes_read: int
    bytes_written: int
    operations: int | None


NO_WORK = Work(0, 0, None)


def work_of(kernel: prim.KernelOp, ranges: Ranges) -> Work:
    """Each element counts once, however often it is read or recomputed, and one that no result needs not at all."""
    asked: Counter[SSAValue] = Counter()

    def needed(value: SSAValue) -> int:
        return min(asked[value], _elements(value, ranges))

    written = operations = 0
    for op in list(reversed(kernel.block.ops))[1:]:
        operands = op.operands
        if isinstance(op, prim.ScatterOp):
            count, operands = _elements(op.source, ranges), operands[1:]
            written += min(count, _elements(op.target, ranges)) * dtype_of(op.target).itemsize
            operations += count * (op.combine != "set")
        elif isinstance(op, prim.SweepOp):
            count = _elements(op.inputs[0], ranges)
            operations += count * sum(_is_arithmetic(inner) for region in op.regions for inner in region.block.ops)
        elif isinstance(op, prim.MatmulOp):
            count = max(_elements(operand, ranges) for operand in operands)
            operations += 2 * _elements(op.result, ranges) * ranges.hint(op.depth)
        elif op in kernel.stores:
            count = _elements(op.results[0], ranges)
            written += count * dtype_of(op.results[0]).itemsize
        else:
            count = needed(op.results[0])
            operations += count * _is_arithmetic(op)
        asked.update(dict.fromkeys(operands, count))
    return Work(sum(needed(tensor) * dtype_of(tensor).itemsize for tensor in kernel.block.args), written, operations)


def work_of_launch(launch: host.LaunchOp, ranges: Ranges) -> Work:
    """For a kernel that came tiled, which no longer says what it needs: its buffers, whole."""
    sizes = [_elements(buffer, ranges) * dtype_of(buffer).itemsize for buffer in launch.buffers]
    inputs = len(sizes) - launch.outputs
    return Work(sum(sizes[:inputs]), sum(sizes[inputs:]), None)


def _elements(value: SSAValue, ranges: Ranges) -> int:
    type_ = type_of(value)
    return min(ranges.hint(type_.numel), ranges.hint(span(type_.shape, type_.strides)))


def _is_arithmetic(op: object) -> bool:
    moves_data = scalar.ConstantOp | scalar.CastOp | scalar.BitcastOp
    return isinstance(op, scalar.ElementwiseOp) and not isinstance(op, moves_data)
