"""Leaving a product to cuBLAS, through PyTorch."""

from typing import Any, cast

from xdsl.ir import Operation, SSAValue

from ...dialects import host, prim, scalar
from ...ir.builder import Builder
from ...ir.dtypes import DType
from ...ir.layout import compose, flatten, unflatten
from ...ir.literals import Ref
from ...ir.op import name_value
from ...ir.ranges import Ranges
from ...ir.symbolic import dims
from ...ir.types import dtype_of, shape_of, tensor_type
from .epilogues import LibraryEpilogue, is_row_vector
from .operands import operands_of
from .storing import in_memory, seen_through_views, share_memory

_PLAIN = {2: "aten.mm.default", 3: "aten.bmm.default"}
_WITH_BIAS = {2: "aten.addmm.default", 3: "aten.baddbmm.default"}


def call_library(op: prim.MatmulOp, epilogue: LibraryEpilogue, sizes: Ranges) -> str:
    """Replaces a product and its `epilogue` by a call, and returns the callee."""
    old, shape, dtype = epilogue.result, shape_of(op.result), dtype_of(op.left)
    builder = Builder.before(op)
    builder.next_op = cast(Operation, old.owner)  # by when the bias is there too
    operands = [in_memory(operand.value, builder, sizes, operand.by_columns) for operand in operands_of(op, sizes)]
    callee, options = _PLAIN.get(len(shape), "aten.matmul.default"), dict[str, Any]()
    if epilogue.bias is not None or epilogue.alpha != 1:
        callee, beta = _WITH_BIAS[len(shape)], 0 if epilogue.bias is None else epilogue.beta
        options = {name: factor for name, factor in (("beta", beta), ("alpha", epilogue.alpha)) if factor != 1}
        operands.insert(0, _stored_bias(epilogue.bias, dtype, builder, sizes))
    if epilogue.activation:
        callee, options = "aten._addmm_activation.default", {"use_gelu": epilogue.activation == "gelu"}
    settings = {"callee": callee, "args": list(map(Ref, range(len(operands)))), "kwargs": options, "library": True}
    call = prim.PrimCallOp.make(operands, [tensor_type(shape, dtype)], **settings)
    new = result = name_value(builder.value(call), old.name_hint or "product")
    if (new_shape := shape_of(old)) != shape:
        index = sizes.over(new_shape).simplify_all(unflatten(flatten(dims(len(new_shape)), new_shape), shape))
        new = builder.value(prim.ViewOp.make([new], [tensor_type(new_shape, dtype)], index=list(index)))
    old.replace_all_uses_with(new if dtype_of(old) is dtype else builder.value(scalar.cast(new, dtype_of(old))))
    share_memory(result, sizes)
    return callee


def _stored_bias(bias: SSAValue | None, dtype: DType, builder: Builder, sizes: Ranges) -> SSAValue:
    if bias is None:
        return builder.value(host.AllocOp.make([], [tensor_type([], dtype)]))
    source, index = seen_through_views(bias, sizes)
    if dtype_of(source) is not dtype:
        was_widened = isinstance(source.owner, scalar.CastOp) and dtype_of(source.owner.source) is dtype
        source = source.owner.source if was_widened else builder.value(scalar.cast(source, dtype))  # type: ignore[union-attr]
    shape = shape_of(bias)
    if is_row_vector(bias, sizes):  # cuBLASLt adds a vector itself; any other bias is copied into the result first
        shape, index = shape[1:], compose(index, (0, *dims(1)))
    view = prim.ViewOp.make([source], [tensor_type(shape, dtype)], index=list(index))
    return in_memory(builder.value(view), builder, sizes)
