"""The `align-products` pass. cuBLAS takes seven times as long if a 16-bit matrix's rows do not start on 16 bytes."""

from collections.abc import Hashable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from ..dialects import prim
from ..dialects.program import compiled_blocks, ranges_of
from ..ir.builder import Builder
from ..ir.op import source_of
from ..ir.ranges import Ranges
from ..ir.remarks import remark
from ..ir.symbolic import Shape, Size, dims, product
from ..ir.types import dtype_of, shape_of
from .decompose.tensors import Graph, Tensor
from .linears import linear_of
from .matmul.operands import operands_of
from .matmul.storing import seen_through_views
from .simplify import simplify_block

ALIGNMENT = 8  # elements
_LOST_A_MICROSECOND = 120e6  # operations whose slowness costs so much, in an unaligned product
_BYTES_A_MICROSECOND = 3e6
_LEAST_GAIN = 10  # microseconds


@dataclass(frozen=True)
class AlignProducts(ModulePass):
    """Pads a large 16-bit product with zeros, where a size such as a vocabulary's is no multiple of 8."""

    name = "align-products"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        sizes = ranges_of(op)
        for block in compiled_blocks(op):
            copies: dict[Hashable, SSAValue] = {}
            for inner in [inner for inner in block.ops if isinstance(inner, prim.MatmulOp)]:
                if not inner.fused and dtype_of(inner.left).bits == 16:
                    _align(inner, sizes, copies)
            if copies:
                simplify_block(block, sizes)


def _rounded_up(size: Size, is_row: bool = True) -> Size:
    return -(-size // ALIGNMENT) * ALIGNMENT if is_row and isinstance(size, int) and size > 1 else size


def _align(op: prim.MatmulOp, sizes: Ranges, copies: dict[Hashable, SSAValue]) -> None:
    *batch, rows, columns = shape = shape_of(op.result)
    old = rows, op.depth, columns
    if all(size == _rounded_up(size) for size in old) or not (linear := linear_of(op, sizes)):
        return
    left, right = operands_of(op, sizes)
    new = _rounded_up(rows, left.by_columns), _rounded_up(op.depth, right.by_columns or not left.by_columns)
    new += (_rounded_up(columns),)
    shapes = (*batch, *new[:2]), (*batch, *new[1:]), (*batch, new[0], new[2])
    copied = sum(product(wide) for wide, own in zip(shapes, (left.shape, right.shape, shape)) if wide != own)
    saved = 2 * sizes.hint(product(shape) * op.depth) / _LOST_A_MICROSECOND
    if new == old or saved < 2 * 4 * sizes.hint(copied) / _BYTES_A_MICROSECOND + _LEAST_GAIN:
        return

    result = linear.result
    graph = Graph(Builder.before(result.owner), sizes)  # type: ignore[arg-type]
    operands = [_stored(Tensor(graph, x.value), wide, x.by_columns, copies) for x, wide in zip((left, right), shapes)]
    bias = None if linear.bias is None else _padded(Tensor(graph, linear.bias), new[2:])
    total = linear.rebuilt(operands[0], operands[1], bias)
    result.replace_all_uses_with(total.view(shape, dims(len(shape)), is_checked=False).value)
    remark(AlignProducts.name, f"the product's sizes {list(old)} are padded to {list(new)}", source_of(op))


def _padded(x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == shape else x.pad(dims(x.rank), x.graph.full(shape, 0, x.dtype))


def _stored(x: Tensor, shape: Shape, by_columns: bool, copies: dict[Hashable, SSAValue]) -> Tensor:
    """A gradient is read by rows in one product and by columns in another, and one copy serves both."""
    if x.shape == shape:
        return x
    if by_columns:
        order = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
        return _stored(x.permute(order), tuple(shape[dim] for dim in order), False, copies).permute(order)
    key = seen_through_views(x.value, x.graph.ranges), x.shape, shape
    earlier = copies.get(key)
    if earlier is None or not earlier.owner.is_before_in_block(x.graph.builder.next_op):  # type: ignore[union-attr]
        padded = _padded(x, shape)
        copies[key] = x.graph.add(prim.MaterializeOp.make([padded.value], [padded.type])).value
    return Tensor(x.graph, copies[key])
