"""Rewrites for a product that runs in a kernel of ours."""

from functools import reduce

from xdsl.ir import Operation, SSAValue

from ...dialects import prim, scalar
from ...ir.builder import Builder, replace
from ...ir.dtypes import DType
from ...ir.op import name_value
from ...ir.ranges import Ranges
from ...ir.symbolic import Index, dims, floordiv, free_symbols, multiply
from ...ir.types import dtype_of, shape_of, tensor_type
from ..prologues.values import Values
from .operands import Operand
from .storing import seen_through_views


def _view(builder: Builder, source: SSAValue, shape: Index, index: Index) -> SSAValue:
    return builder.value(prim.ViewOp.make([source], [tensor_type(shape, dtype_of(source))], index=list(index)))


def move_scale(op: prim.MatmulOp, side: int, sizes: Ranges) -> bool:
    """Turns `(quantised * scale) @ x` into `(quantised @ x) * scale`, if the scale does not vary along the sum."""
    operand = Operand(op, side, sizes)
    scaled, index = seen_through_views(operand.value, sizes)
    if isinstance(scaled.owner, scalar.CastOp) and scaled.owner.implicit:
        scaled = scaled.owner.source
    product = scaled.owner
    if not isinstance(product, scalar.TableOp) or product.SPEC.name != "mul" or product.exact:
        return False
    if dtype_of(scaled) is not DType.f32:
        return False
    builder = Builder.before(op)
    factors = [_view(builder, factor, operand.shape, index) for factor in product.operands]
    for quantised, scale in (factors, factors[::-1]):
        source, at = seen_through_views(scale, sizes)
        # Only small values will do: the sum of any others might overflow without their scale.
        if operand.depth not in free_symbols(*at) and Values().fit(quantised, operand.dtype, largest=2**16):
            is_wide = operand.dtype is DType.f32
            op.operands[side] = quantised if is_wide else builder.value(scalar.cast(quantised, operand.dtype))
            _scale_result(op, _view(builder, source, shape_of(op.result), at))
            return True
    return False


def _scale_result(op: prim.MatmulOp, scale: SSAValue) -> None:
    builder = Builder.before(op)
    builder.next_op = op.next_op
    scaled = builder.add(scalar.apply("mul", op.result, scale))
    op.result.replace_uses_with_if(scaled.result, lambda use: use.operation is not scaled)


def split_sum(op: prim.MatmulOp, parts: int) -> None:
    """Cuts the sum into a batch of `parts` shorter ones, whose results are then added in order."""
    builder, depth, shape = Builder.before(op), floordiv(op.depth, parts), shape_of(op.result)
    part, *batch, first, second = dims(len(shape) + 1)
    left = _view(builder, op.left, (parts, *shape[:-1], depth), (*batch, first, multiply(part, depth) + second))
    right_shape = (parts, *shape[:-2], depth, shape[-1])
    right = _view(builder, op.right, right_shape, (*batch, multiply(part, depth) + first, second))
    split = builder.add(prim.MatmulOp.make([left, right], [tensor_type((parts, *shape), DType.f32)], **op.settings()))
    name_value(split.result, "partial")
    terms = [_view(builder, split.result, shape, (number, *dims(len(shape)))) for number in range(parts)]
    replace(op, reduce(lambda total, term: builder.value(scalar.apply("add", total, term)), terms))


def keep_narrow_result(epilogue: list[Operation]) -> None:
    """Marks an epilogue's last 16-bit value to be kept, or a later kernel might read the sum in f32 instead."""
    values = [op.results[0] for op in epilogue if isinstance(op, scalar.CastOp) and dtype_of(op.result).bits < 32]
    if values and not any(isinstance(use.operation, prim.MaterializeOp) for use in epilogue[-1].results[0].uses):
        value, op = values[-1], values[-1].owner
        assert isinstance(op, Operation) and op.parent is not None
        store = prim.MaterializeOp.make([value], [tensor_type(shape_of(value), dtype_of(value))])
        name_value(Builder(op.parent, op.next_op, op.location).value(store), value.name_hint)
        value.replace_uses_with_if(store.result, lambda use: use.operation is not store)
