"""The `channels-last` pass: convolutions take and give the layout in which tensor cores run them.

Given any other, cuDNN transposes its input and its result in kernels of its own. Here the kernels that come before and
after, which run anyway, write and read that layout.
"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from ..dialects import host, prim, scalar
from ..dialects.program import compiled_blocks, ranges_of
from ..ir.builder import Builder, erase
from ..ir.dtypes import DType
from ..ir.layout import dense_strides, same_strides
from ..ir.literals import Ref
from ..ir.op import name_value, source_of
from ..ir.remarks import remark
from ..ir.symbolic import dims
from ..ir.types import TensorType, dtype_of, shape_of, tensor_type, type_of
from .accesses import is_fusible
from .simplify import simplify_block

_CONVOLUTIONS = ("aten.conv2d.default", "aten.conv2d.padding", "aten.convolution.default")
_CHANNELS_LAST = (0, 2, 3, 1)
_BIAS = Ref(2)


@dataclass(frozen=True)
class ChannelsLast(ModulePass):
    """Runs 2-d convolutions in channels-last, and takes their bias out so that it fuses with what follows."""

    name = "channels-last"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for block in compiled_blocks(op):
            if any(isinstance(inner, host.LaunchOp) for inner in block.walk()):
                continue  # a launch changes its buffers, and a copy would not follow
            convolutions = [call for call in block.ops if isinstance(call, prim.PrimCallOp) and _gains(call)]
            copies: dict[SSAValue, SSAValue] = {}
            for call in convolutions:
                _rewrite(call, copies)
            if convolutions:
                simplify_block(block, ranges_of(op))
                remark(self.name, f"{len(convolutions)} convolutions run in channels-last", source_of(convolutions[0]))


def _gains(call: prim.PrimCallOp) -> bool:
    if call.callee not in _CONVOLUTIONS or call.args[:2] != [Ref(0), Ref(1)] or call.updates or "bias" in call.kwargs:
        return False
    values = (*call.operands, *call.results)
    if not all(isinstance(value.type, TensorType) and value.type.device is None for value in values):
        return False
    is_plain = len(shape_of(call.results[0])) == 4 and all(0 not in shape_of(value) for value in values)
    return is_plain and {dtype_of(value) for value in values} in ({DType.f16}, {DType.bf16}, {DType.f32})


def _channels_last(value: SSAValue) -> TensorType:
    return tensor_type(shape_of(value), dtype_of(value), dense_strides(shape_of(value), _CHANNELS_LAST))


def _stored(value: SSAValue, builder: Builder, copies: dict[SSAValue, SSAValue]) -> SSAValue:
    """The value in channels-last. A copy that was made only for eager's layout falls out of use."""
    wanted = _channels_last(value)
    if isinstance(value.owner, prim.MaterializeOp) and value.type != wanted:
        value = value.owner.source
    is_in_memory = not is_fusible(value.owner) or isinstance(value.owner, prim.MaterializeOp)
    if is_in_memory and same_strides(wanted.shape, type_of(value).strides, wanted.strides):
        return value
    if value not in copies:
        copies[value] = name_value(builder.value(prim.MaterializeOp.make([value], [wanted])), value.name_hint)
    return copies[value]


def _rewrite(call: prim.PrimCallOp, copies: dict[SSAValue, SSAValue]) -> None:
    builder, old = Builder.before(call), call.results[0]
    operands = [_stored(value, builder, copies) for value in call.operands[:2]]
    settings = call.settings()
    settings["args"] = [None if leaf == _BIAS else leaf for leaf in call.args]
    new = name_value(builder.value(prim.PrimCallOp.make(operands, [_channels_last(old)], **settings)), old.name_hint)
    if len(call.operands) > 2:
        new = _plus_bias(new, call.operands[2], builder)
    replace_stored(old, new, builder)
    erase(call)


def replace_stored(old: SSAValue, new: SSAValue, builder: Builder) -> None:
    """Puts an equal value in the place of a call's result. The host expects the old strides, and may get a copy."""
    old.replace_uses_with_if(new, lambda use: is_fusible(use.operation))
    if old.uses:
        is_ready = new.type == old.type and isinstance(new.owner, prim.PrimCallOp)
        old.replace_all_uses_with(new if is_ready else builder.value(prim.MaterializeOp.make([new], [old.type])))


def _plus_bias(result: SSAValue, bias: SSAValue, builder: Builder) -> SSAValue:
    """As eager does it: in a second step, with a second rounding."""
    dtype = dtype_of(result)
    spread = builder.value(prim.ViewOp.make([bias], [tensor_type(shape_of(result), dtype)], index=[dims(2)[1]]))
    total = builder.value(scalar.apply("add", *(builder.value(scalar.cast(x, DType.f32)) for x in (result, spread))))
    return builder.value(scalar.cast(total, dtype, implicit=dtype is not DType.f32))
