"""Inline asm. A tensor of a dtype that kernels lack, such as fp8, goes in and out as integers with the same bits."""

from collections.abc import Sequence
from dataclasses import replace

from xdsl.ir import SSAValue

from ....dialects import prim
from ....dialects.asm_signature import ASM_CALLEE, Operand, Signature, bits_of, dtypes_named, read_signature
from ....dialects.inline_asm import inline_asm
from ....ir.dtypes import DType, signed_int
from ....ir.errors import StepwellError
from ....ir.literals import Ref
from ....ir.types import TensorType, tensor_type, type_of
from ..aliases import Alias, Storage
from ..opaque_views import OpaqueView
from ..registry import Call, rule, view_rule
from ..tensors import Graph, Tensor, Unsupported


@rule(ASM_CALLEE, pointwise=True)
def _inline_asm(
    call: Call, inputs: Sequence[Tensor], asm: str, constraints: str, dtypes: list[str], pack: int
) -> list[Tensor]:
    return _run(call, _signature(call, [x.dtype for x in inputs], asm, constraints, dtypes, pack), inputs)


@view_rule(ASM_CALLEE)
def _inline_asm_on_bits(
    call: Call, inputs: Sequence[Alias], asm: str, constraints: str, dtypes: list[str], pack: int
) -> list[Alias] | None:
    types = [*(x.type for x in inputs), *call.results]
    if all(type_.dtype.is_computable for type_ in types):
        return None
    if any(type_.device for type_ in types):
        raise Unsupported("it mixes devices")
    signature = _signature(call, [x.type.dtype for x in inputs], asm, constraints, dtypes, pack)
    results = []
    for type_, value in zip(call.results, _run(call, signature, [_as_bits(x).read() for x in inputs])):
        bits = Alias.whole(Storage(call.graph, _retyped(type_, value.dtype), value.value, is_stored=False))
        results.append(bits if type_.dtype.is_computable else Alias.whole(_FromBits(bits, type_)))
    return results


def _signature(call: Call, given: list[DType], asm: str, constraints: str, dtypes: list[str], pack: int) -> Signature:
    """Tracing has checked all this, unless the op was PyTorch's own or the IR was edited."""
    try:
        return read_signature(asm, constraints, pack, tuple(given), dtypes_named(dtypes))
    except StepwellError as error:
        raise StepwellError(f"inline_asm_elementwise: {error}", call.graph.builder.source) from None


def _run(call: Call, signature: Signature, inputs: Sequence[Tensor]) -> list[Tensor]:
    if 0 in call.shape:
        return [call.full(0, bits_of(output.dtype)) for output in signature.outputs]
    carried = [_carried(x, operand).expand(call.shape).value for x, operand in zip(inputs, signature.inputs)]
    ops = inline_asm(signature, carried)
    return [call.graph.add(op).to(bits_of(output.dtype)) for op, output in zip(ops, signature.outputs)]


def _carried(x: Tensor, operand: Operand) -> Tensor:
    widened = x.to(operand.carrier)
    has_false_sign = not operand.is_signed and x.dtype is signed_int(x.dtype.bits) and x.dtype is not widened.dtype
    return widened & 2**x.dtype.bits - 1 if has_false_sign else widened


def _retyped(type_: TensorType, dtype: DType) -> TensorType:
    return tensor_type(type_.shape, dtype, type_.strides)


def _reinterpret(graph: Graph, stored: SSAValue, dtype: DType) -> SSAValue:
    settings = {"callee": "aten.view.dtype", "args": [Ref(0), dtype], "library": True}
    return graph.builder.value(prim.PrimCallOp.make([stored], [_retyped(type_of(stored), dtype)], **settings))


class _FromBits(OpaqueView):
    """Integers that an asm made, seen as another dtype. The next asm reads the integers, and so fuses with it."""

    def __init__(self, bits: Alias, layout: TensorType) -> None:
        def take(base: SSAValue | None) -> SSAValue:
            return _reinterpret(bits.graph, base or bits.stored(), layout.dtype)

        super().__init__(bits, layout, None, take, lambda new: _reinterpret(bits.graph, new, bits.type.dtype), True)


def _as_bits(x: Alias) -> Alias:
    if x.type.dtype.is_computable:
        return x
    if isinstance(x.storage, _FromBits):
        return replace(x, storage=x.storage.parent.storage)
    bits = _reinterpret(x.graph, x.stored(), bits_of(x.type.dtype))
    return Alias.whole(Storage(x.graph, type_of(bits), bits, is_stored=True))
