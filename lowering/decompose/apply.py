"""Applying an op's rule: what it is given, and what becomes of the tensors that it gives."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from xdsl.ir import SSAValue

from ...dialects.aten import AtenCallOp
from ...ir.errors import StepwellError
from ...ir.layout import same_strides
from ...ir.literals import Named, Ref
from ...ir.op import name_value, source_of
from ...ir.types import TensorType, type_of
from . import rules  # noqa: F401 (fills the tables)
from .aliases import Alias, Storage, suits_kernels
from .host_scalars import read_on_device, upload, views_host_scalar
from .registry import RULES, SIZING_RULES, VIEW_RULES, Call
from .rules.promotion import common_dtype
from .schemas import Schema
from .scope import Entry, Scope
from .tensors import Tensor, Unsupported

# The ops that may take a number from `.item()`. In the first, eager keeps it unrounded beside a 16-bit tensor.
_ARITHMETIC = ("add", "sub", "rsub", "mul", "div")
_TAKES_NUMBERS = (*_ARITHMETIC, "eq", "ne", "lt", "le", "gt", "ge", "fill", "masked_fill", "clamp", "full_like")
_FILLS = ("fill_", "zero_")  # which give all repeats of an element the same value


def apply_view_rule(scope: Scope, op: AtenCallOp, schema: Schema) -> list[Alias] | None:
    """The op's results, or None if they are not views."""
    if (rule := schema.rule_in(VIEW_RULES)) is None:
        return None
    call = _call_of(scope, op)
    entries = [scope.entries[operand] for operand in op.operands]
    if not all(isinstance(entry, Alias) for entry in entries):
        raise Unsupported("it works on a Python number that is known only at run time")
    views = schema.call(rule, call, *op.arguments(entries.__getitem__, lambda leaf: leaf))
    if views is None:
        return None
    scope.depends_on_layout |= schema.reads_storage
    views = [views] if isinstance(views, Alias) else views
    return [_with_recorded_strides(view, type_) for view, type_ in zip(views, call.results)]


def apply_rule(scope: Scope, op: AtenCallOp, schema: Schema) -> list[Alias]:
    sizing_rule = schema.rule_in(SIZING_RULES) if scope.reveals_size(op) else None
    if (rule := sizing_rule or schema.rule_in(RULES)) is None:
        raise Unsupported("it has no lowering")
    call = Call(scope.graph, tuple(map(type_of, op.results))) if sizing_rule else _call_of(scope, op)
    for type_ in (*(item.type for item in op.operands if not views_host_scalar(scope.entries[item])), *call.results):
        if isinstance(type_, TensorType) and not suits_kernels(type_):
            raise Unsupported(f"kernels do not work on {type_.dtype}" if type_.device is None else "it mixes devices")
    given = schema.bind(op.args, op.kwargs)
    written = [given.get(name) for name in schema.written_parameters(given)]
    if written and schema.keeps_statistics and not schema.returns_written:
        return _apply_with_statistics(scope, op, schema, rule, call, written)
    if written and not (schema.returns_written and all(isinstance(leaf, Ref) for leaf in written)):
        raise Unsupported("it updates its arguments")
    targets = [scope.entries[op.operands[leaf.position]] for leaf in written]  # type: ignore[union-attr]
    for target in targets:
        if isinstance(target, Alias) and schema.op_name not in _FILLS:
            target.require_own_places()

    values = _compute(scope, op, schema, rule, call)
    results = _fresh(scope, call, values)
    for position, target in enumerate(targets):
        if isinstance(target, Alias) and not is_resized(scope, op, target, call.results[position]):
            scope.write(target, values[position])
            results[position] = target
    return results


def _fresh(scope: Scope, call: Call, values: list[SSAValue]) -> list[Alias]:
    return [Alias.whole(Storage(scope.graph, type_, value, False)) for type_, value in zip(call.results, values)]


def _apply_with_statistics(
    scope: Scope, op: AtenCallOp, schema: Schema, rule: Any, call: Call, written: list[Any]
) -> list[Alias]:
    if schema.op_name == "batch_norm" and 0 in call.shape:  # eager leaves the statistics alone
        return _fresh(scope, call, _compute(scope, op, schema, rule, call))
    if len(written) != 2 or not scope.graph.ranges.proves_le(1, call.results[0].numel):
        raise Unsupported("it updates one statistic alone, or from a batch that may be empty")
    statistics = [op.operands[leaf.position] for leaf in written]
    values = _compute(scope, op, schema, rule, call, statistics)
    for old, new in zip(statistics, values[len(op.results) :], strict=True):
        target = scope.entries[old]
        assert isinstance(target, Alias)
        scope.write(target, new)
    return _fresh(scope, call, values)


def is_resized(scope: Scope, op: AtenCallOp, target: Alias, result: TensorType) -> bool:
    """Whether an op gives the tensor that it writes to new memory, as it does to an empty `out=`."""
    if target.shape != result.shape and (target.storage in scope.homes or target.type.numel != 0):
        raise StepwellError(f"{op.callee} resizes a tensor in place; give it its final shape first", source_of(op))
    return target.shape != result.shape


def _call_of(scope: Scope, op: AtenCallOp) -> Call:
    if not all(isinstance(type_, TensorType) for type_ in op.result_types):
        raise Unsupported("it gives a Python number")
    if scope.reveals_size(op):
        raise Unsupported("the size of its result is known only once it has run")
    return Call(scope.graph, tuple(map(type_of, op.results)))


def _compute(
    scope: Scope, op: AtenCallOp, schema: Schema, rule: Any, call: Call, updated: Sequence[SSAValue] = ()
) -> list[SSAValue]:
    def literal(leaf: Any) -> Any:
        if isinstance(leaf, Named) and leaf.kind == "complex":
            raise Unsupported("kernels do not work on complex numbers")
        return op.regions[leaf.value].block if isinstance(leaf, Named) and leaf.kind == "region" else leaf

    if call.results and all(0 in type_.shape for type_ in call.results) and not scope.reveals_size(op):
        results = [scope.graph.full(type_.shape, 0, type_.dtype) for type_ in call.results]
    else:
        results = schema.call(rule, call, *op.arguments(_operands(scope, op, schema).__getitem__, literal))
    values = []
    for result, old in zip([results] if isinstance(results, Tensor) else results, (*op.results, *updated)):
        type_ = type_of(old)
        value = result.to(type_.dtype, implicit=True).expand(type_.shape).value
        values.append(value if value.name_hint else name_value(value, old.name_hint))
    return values


def _operands(scope: Scope, op: AtenCallOp, schema: Schema) -> list[Tensor]:
    entries = [scope.entries[operand] for operand in op.operands]
    name = schema.op_name.removesuffix("_")
    tensors = [read_on_device(scope, entry) for entry in entries if isinstance(entry, Alias)]
    if len(tensors) == len(entries):
        if name in _ARITHMETIC and any(map(views_host_scalar, entries)):
            return _beside_host_scalars(entries, tensors)
        return tensors
    first = entries[0]
    is_plain = name in _TAKES_NUMBERS and not op.kwargs.keys() & {"alpha", "rounding_mode"}
    if not is_plain or not isinstance(first, Alias) or not first.type.dtype.is_float or len(op.args) > 3:
        raise Unsupported("it works on a Python number that is known only at run time")
    dtype = first.type.dtype.math_type if name in _ARITHMETIC else first.type.dtype
    operands = [tensors.pop(0) if isinstance(entry, Alias) else upload(scope, entry, dtype) for entry in entries]
    return [operands[0].to(dtype), *operands[1:]]


def _beside_host_scalars(entries: list[Entry], tensors: list[Tensor]) -> list[Tensor]:
    """The operands of arithmetic, in which eager keeps a host scalar unrounded, as it does a number."""
    dtype = common_dtype(*tensors[:2])
    return [
        x.to(dtype.math_type) if views_host_scalar(entry) else x.to(dtype).widen() for entry, x in zip(entries, tensors)
    ]


def _with_recorded_strides(view: Alias, recorded: TensorType) -> Alias:
    """Eager gives dimensions of size 1 strides that no rule could derive, and results must have them too."""
    if view.strides == recorded.strides or not same_strides(view.shape, view.strides, recorded.strides):
        return view
    return replace(view, strides=recorded.strides)
