"""Cheaper arithmetic on scores: constants multiplied out and moved into the exponent, and the hardware's `tanh`."""

import math

from xdsl.ir import SSAValue

from ...dialects import prim, scalar
from ...dialects.asm_signature import read_signature
from ...dialects.attention import AttentionOp
from ...dialects.inline_asm import inline_asm
from ...ir.builder import Builder, replace, terminator
from ...ir.dtypes import DType
from ...ir.types import dtype_of
from .regions import name_of, operands_of

_LARGEST_FACTOR = 2.0**40  # nothing is merged into a constant beyond this or its inverse, so none overflows
_TANH_ERROR = 2.0**-16.9  # the most by which `tanh.approx` is off, measured on Hopper over all of f32
_TANH_BY_EXP2_ERROR = 2.0**-22
_WEIGHT_ERROR = {DType.bf16: 2.0**-9, DType.f16: 2.0**-11}  # with which eager rounds each weight anyway
_F32_ERROR = 1e-5  # that a result in f32 may have, as the logarithm of a sum is


def _is_free(op: object) -> bool:
    """Whether an op may round otherwise than eager's."""
    return isinstance(op, scalar.TableOp) and not op.exact and dtype_of(op.result) is DType.f32


def _as_multiple(value: SSAValue) -> tuple[SSAValue, float]:
    """`value` as another times a constant, which is 1 if it is no product."""
    if not _is_free(value.owner) or name_of(value) not in ("mul", "div"):
        return value, 1.0
    left, right = operands_of(value)
    if name_of(value) == "mul" and scalar.constant_of(left) is not None:
        left, right = right, left
    if not (known := scalar.constant_of(right)):
        return value, 1.0
    inner, factor = _as_multiple(left)
    factor = factor * known if name_of(value) == "mul" else factor / known
    return (inner, factor) if 1 / _LARGEST_FACTOR < abs(factor) < _LARGEST_FACTOR else (value, 1.0)


def _with_constant(builder: Builder, name: str, value: SSAValue, constant: float) -> SSAValue:
    return builder.value(scalar.apply(name, value, builder.value(scalar.constant(constant, DType.f32, value.type))))


def merge_constants(op: AttentionOp) -> None:
    for inner in list(filter(_is_free, op.body.block.ops)):
        source, factor = _as_multiple(inner.results[0])
        if source is not inner.results[0]:
            replace(inner, _with_constant(Builder.before(inner), "mul", source, factor))


def move_factor_out(op: AttentionOp) -> None:
    """The kernel multiplies by log₂e in any case."""
    source, factor = _as_multiple(op.scores)
    if factor > 0:
        terminator(op.body.block).operands[0] = source
        op.factor *= factor


def approximate_tanh(op: AttentionOp, has_instruction: bool) -> bool:
    """Where the error that reaches a score is too small to show in a result. Says whether there was any."""
    found, has_statistics = False, any(result.uses for result in op.results[1:])
    tolerance = _WEIGHT_ERROR[op.dtype] if op.dtype in _WEIGHT_ERROR and not has_statistics else _F32_ERROR
    for inner in [inner for inner in op.body.block.ops if inner.name == "scalar.tanh"]:
        allowed = tolerance / (op.factor * _gain(inner.results[0]) or 1.0)
        builder, (source,) = Builder.before(inner), inner.operands
        if not _is_free(inner) or allowed < _TANH_BY_EXP2_ERROR:
            continue
        if has_instruction and allowed >= _TANH_ERROR:
            result = _instruction(builder, "tanh.approx", source)
        else:
            power = builder.value(scalar.apply("exp2_flushed", _with_constant(builder, "mul", source, 2 / math.log(2))))
            share = _instruction(builder, "rcp.approx.ftz", _with_constant(builder, "add", power, 1.0))
            result = _with_constant(builder, "add", _with_constant(builder, "mul", share, -2.0), 1.0)
        replace(inner, result)
        found = True
    return found


def _instruction(builder: Builder, name: str, source: SSAValue) -> SSAValue:
    signature = read_signature(f"{name}.f32 $0, $1;", "=f,f", 1, (DType.f32,), (DType.f32,))
    return builder.value(inline_asm(signature, [source])[0])


def _gain(value: SSAValue) -> float:
    """How many times over an error in `value` can show in the score."""
    total = 0.0
    for use in value.uses:
        user = use.operation
        if isinstance(user, prim.YieldOp):
            total += 1.0
            continue
        source, factor = _as_multiple(user.results[0])
        if name_of(user.results[0]) in ("add", "sub", "neg", "select", "min", "max"):
            factor = 1.0
        elif source is not value:
            return math.inf
        total += abs(factor) * _gain(user.results[0])
    return total
