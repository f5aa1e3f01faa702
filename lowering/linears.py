"""A product together with its bias and its rounding, which must stay together for cuBLAS to do them as one call."""

from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue

from ..dialects import prim, scalar
from ..ir.ranges import Ranges
from ..ir.symbolic import dims
from ..ir.types import dtype_of, shape_of, tensor_type
from .decompose.tensors import Tensor
from .matmul.epilogues import is_row_vector
from .matmul.storing import seen_through_views


@dataclass(frozen=True)
class Linear:
    """`result = left @ right + bias`, in the operands' dtype, which is also that of the vector `bias`."""

    product: prim.MatmulOp
    bias: SSAValue | None
    result: SSAValue

    def rebuilt(self, left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
        """The same ops on other operands."""
        type_ = tensor_type((*left.shape[:-1], right.shape[-1]), dtype_of(self.product.result))
        total = left.graph.add(prim.MatmulOp.make([left.value, right.value], [type_], **self.product.settings()))
        if bias is not None:
            total = total + bias.widen().view(total.shape, dims(2)[1:])
        return total.to(left.dtype, implicit=getattr(self.result.owner, "implicit", False))


def linear_of(product: prim.MatmulOp, sizes: Ranges) -> Linear | None:
    dtype, total, bias = dtype_of(product.left), product.result, None
    user = _only_user(total)
    if user is not None and user.name == "scalar.add":
        term = user.operands[user.operands[0] is total]
        if is_row_vector(term, sizes):
            bias, total = seen_through_views(term, sizes)[0], user.results[0]
            if dtype_of(bias) is not dtype and isinstance(bias.owner, scalar.CastOp):
                bias = bias.owner.source
    if dtype_of(total) is not dtype:
        if not isinstance(user := _only_user(total), scalar.CastOp):
            return None
        total = user.result
    is_whole = bias is None or bias.type == tensor_type([shape_of(product.result)[-1]], dtype)
    return Linear(product, bias, total) if dtype_of(total) is dtype and is_whole else None


def _only_user(value: SSAValue) -> Operation | None:
    return next(iter(value.uses)).operation if value.has_one_use() else None
