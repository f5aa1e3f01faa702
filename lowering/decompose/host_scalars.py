"""CPU tensors without dimensions, which eager lets an op on the GPU take as if they were numbers.

`x[i] = 1.0` makes one. The host computes with them, and a kernel that needs one reads a copy on the device: a constant
if the program wrote it as one, and else the number that the host sends when it runs.
"""

from xdsl.ir import Attribute, SSAValue

from ...dialects import prim
from ...dialects.aten import AtenCallOp
from ...ir.dtypes import DType
from ...ir.literals import PROGRAM_DEVICE, Ref
from ...ir.types import NumberType, TensorType, tensor_type
from .aliases import Alias
from .scope import Entry, Scope
from .tensors import Tensor

_COPIES = ("aten.lift_fresh_copy.default", "aten.clone.default")


def _is_host_scalar(type_: Attribute) -> bool:
    return isinstance(type_, TensorType) and type_.device == "cpu" and type_.rank == 0 and type_.dtype.is_computable


def views_host_scalar(entry: Entry) -> bool:
    return isinstance(entry, Alias) and _is_host_scalar(entry.storage.layout)


def is_host_arithmetic(op: AtenCallOp) -> bool:
    """Whether an op only makes such tensors, from others and from numbers."""
    tensors = [type_ for type_ in (*op.operand_types, *op.result_types) if isinstance(type_, TensorType)]
    return op.callee.startswith(("aten.", "prims.")) and bool(tensors) and all(map(_is_host_scalar, tensors))


def read_on_device(scope: Scope, alias: Alias) -> Tensor:
    if not views_host_scalar(alias):
        return alias.read()
    stored = alias.storage.stored()
    if stored not in scope.device_copies:
        scope.device_copies[stored] = _copy_to_device(scope, stored, alias.type.dtype).value
    return Tensor(scope.graph, scope.device_copies[stored]).view(alias.shape, alias.index)


def _copy_to_device(scope: Scope, stored: SSAValue, dtype: DType) -> Tensor:
    if (constant := _constant_in(stored)) is not None:
        return scope.graph.full((), constant, dtype)
    settings = {"callee": "aten.item.default", "args": [Ref(0)], "library": True}
    return upload(scope, scope.builder.value(prim.PrimCallOp.make([stored], [NumberType(None)], **settings)), dtype)


def _constant_in(stored: SSAValue) -> int | float | None:
    maker = stored.owner
    if not isinstance(maker, prim.PrimCallOp):
        return None
    if maker.callee in _COPIES:
        return _constant_in(maker.operands[0])
    is_filled = maker.callee in ("aten.full.default", "aten.scalar_tensor.default")
    return maker.args[-1] if is_filled and isinstance(maker.args[-1], int | float) else None


def upload(scope: Scope, number: SSAValue, dtype: DType) -> Tensor:
    """A number that is known only at run time, as a tensor, so that one kernel serves all its values."""
    settings = {"callee": "aten.scalar_tensor.default", "args": [Ref(0)], "library": True}
    settings["kwargs"] = {"dtype": dtype, "device": PROGRAM_DEVICE}
    return scope.graph.add(prim.PrimCallOp.make([number], [tensor_type((), dtype)], **settings))
