"""`torch.autocast` as explicit casts, so that the ops under it are compiled like any others.

Export records no casts, but it does record each result's dtype. And under each of its policies, autocast casts all the
floats of a call to one dtype, which is then the result's.
"""

from collections.abc import Mapping
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from ... import torch_api
from ...dialects import host, prim
from ...dialects.aten import AtenCallOp
from ...dialects.program import CONTROL_FLOW, ranges_of, top_level
from ...ir.builder import Builder, replace, terminator
from ...ir.dtypes import DType
from ...ir.errors import StepwellError
from ...ir.layout import Order, dense_strides, memory_order
from ...ir.literals import PROGRAM_DEVICE, Named, Ref
from ...ir.op import name_value, source_of
from ...ir.ranges import Ranges
from ...ir.types import TensorType, dtype_of, tensor_type, type_of
from . import rules  # noqa: F401 (fills the tables)
from .registry import RULES
from .schemas import Schema, schema_of

_AUTOCAST = "higher_order.wrap_with_autocast"
_ONLY_RUN_REGIONS = (*CONTROL_FLOW, "higher_order.associative_scan")
_ELIGIBLE = (DType.f16, DType.bf16, DType.f32)

Modes = Mapping[Any, list[Any]]  # by device, the settings of a region: the device, dtype, enabled, and caching


def resolve_autocast(block: Block, around: DType | None = None) -> None:
    """Opens each region. `around` is the dtype of an autocast that was on while the whole block was traced."""
    _resolve(list(block.ops), {} if around is None else {PROGRAM_DEVICE: [PROGRAM_DEVICE, around, True, None]})


def _resolve(ops: list[Operation], modes: Modes) -> None:
    enabled = [mode for mode in modes.values() if mode[2]]
    for op in (op for op in ops if isinstance(op, AtenCallOp)):
        if op.callee == _AUTOCAST:
            if op.args[2] and getattr(op.parent_op(), "callee", None) in CONTROL_FLOW:
                raise StepwellError(
                    "tracing ignores autocast inside a branch or a loop; cast with .to()", source_of(op)
                )
            _open(op, {**modes, op.args[0]: op.args[:4]})
        elif enabled and op.callee in _ONLY_RUN_REGIONS:
            _resolve([inner for region in op.regions for inner in region.block.ops], modes)
        elif enabled and op.callee == "higher_order.flex_attention":  # its modifications run without autocast
            _cast_all(op, [leaf.position for leaf in op.args[:3]], dtype_of(op.results[0]))
        elif enabled and schema_of(op.callee).may_autocast:
            for mode in enabled:
                op = op if _make_casts(op, None if mode[0] == PROGRAM_DEVICE else mode[0]) else _wrap(op, mode)


def _open(op: AtenCallOp, modes: Modes) -> None:
    assert op.parent is not None
    body = op.regions[0].block
    for argument, leaf in zip(body.args, op.args[5:]):
        if isinstance(leaf, Ref):
            argument.replace_all_uses_with(op.operands[leaf.position])
    *inner_ops, _ = body.ops
    for inner in inner_ops:
        inner.detach()
        op.parent.insert_op_before(inner, op)
    _resolve(inner_ops, modes)
    replace(op, *terminator(body).operands)


def _make_casts(op: AtenCallOp, device: str | None) -> bool:
    """Whether the types show what autocast did to this call. If so, it now does that without autocast."""
    types = {at: type_ for at, type_ in enumerate(op.operand_types) if isinstance(type_, TensorType)}
    on_device = {at: type_.dtype for at, type_ in types.items() if type_.device == device}
    floats = {at: dtype for at, dtype in on_device.items() if dtype.is_float and dtype is not DType.f64}
    schema, has_policy = schema_of(op.callee), torch_api.has_autocast_policy(op.callee, device or _traced_on(op))
    if not floats or not (has_policy or schema.is_library or torch_api.may_call_other_ops(op.callee)):
        return not op.regions
    dtype = next((type_.dtype for type_ in op.result_types if isinstance(type_, TensorType)), None)
    if dtype is None or op.regions or not set(floats.values()) <= set(_ELIGIBLE):
        return False
    if not has_policy and not _is_cast_inside(schema, dtype):
        is_known = schema.is_library or schema.rule_in(RULES) is not None
        return is_known and (dtype is floats[min(floats)] or not dtype.is_float)
    if dtype in _ELIGIBLE:
        _cast_all(op, list(floats), dtype)
    return dtype in _ELIGIBLE


def _cast_all(op: AtenCallOp, positions: list[int], dtype: DType) -> None:
    for at in positions:
        if dtype_of(op.operands[at]) is not dtype:
            op.operands[at] = _cast(op, at, dtype)


def _is_cast_inside(schema: Schema, dtype: DType) -> bool:
    """For an op that only calls others: products are cast whole, and to widen a rule's operand loses nothing."""
    return dtype in _ELIGIBLE and (schema.is_library or (dtype is DType.f32 and schema.rule_in(RULES) is not None))


def _cast(op: AtenCallOp, position: int, dtype: DType) -> SSAValue:
    source, builder = op.operands[position], Builder.before(op)
    old, module = type_of(source), _module_of(op)
    type_ = tensor_type(old.shape, dtype, dense_strides(old.shape, _order_of(old, ranges_of(module))), old.device)
    cast = AtenCallOp.make([source], [type_], callee="aten._to_copy.default", args=[Ref(0)], kwargs={"dtype": dtype})
    return name_value(builder.value(cast), source.name_hint)


def _module_of(op: AtenCallOp) -> ModuleOp:
    module = op.get_toplevel_object()
    assert isinstance(module, ModuleOp)
    return module


def _traced_on(op: AtenCallOp) -> str:
    return next((signature.device for signature in top_level(_module_of(op), host.SignatureOp)), "cpu")


def _order_of(type_: TensorType, ranges: Ranges) -> Order | None:
    """A cast keeps its source's order in memory. What is broadcast has none."""
    return None if 0 in type_.strides else memory_order(type_.strides, ranges)


def _wrap(op: AtenCallOp, mode: list[Any]) -> AtenCallOp:
    """A region for this op alone, which is then a fallback."""
    body = Block(arg_types=op.operand_types)
    inner = op.clone()
    inner.operands = body.args
    body.add_ops([inner, prim.YieldOp.make(inner.results)])
    args = [*mode, Named("region", 0), *map(Ref, range(len(op.operands)))]
    wrapped = Builder.before(op).add(AtenCallOp.make(op.operands, op.result_types, [body], callee=_AUTOCAST, args=args))
    replace(op, *wrapped.results)
    return wrapped
