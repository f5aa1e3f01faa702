"""What follows a product: the pointwise ops that a kernel could take in, and the few that cuBLAS can."""

import math
from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue

from ...dialects import prim, scalar
from ...ir.dtypes import DType
from ...ir.layout import flatten
from ...ir.ranges import Ranges
from ...ir.symbolic import dims, free_symbols
from ...ir.types import dtype_of, shape_of, type_of
from .activations import Activation, activation_from
from .storing import is_stored, seen_through_views

_DEEPEST = 16  # pointwise ops that are looked through for another product


def pointwise_after(value: SSAValue) -> list[Operation]:
    """The ops that take `value`, element by element, to the last single value that all its uses lead to."""
    ops: list[Operation] = []
    waiting, end = {use.operation for use in value.uses}, 0
    following = value.owner.next_op  # type: ignore[union-attr]
    while waiting and following is not None:
        op, following = following, following.next_op
        if op in waiting:
            is_permutation = isinstance(op, prim.ViewOp) and type_of(op.result).numel == type_of(op.source).numel
            if not (isinstance(op, scalar.ElementwiseOp) or is_permutation) or not _is_ready(op, value, ops):
                break
            waiting.remove(op)
            ops.append(op)
            end = end if waiting else len(ops)
            waiting |= {use.operation for use in op.results[0].uses}
    return ops[:end]


def _is_ready(op: Operation, product: SSAValue, epilogue: list[Operation]) -> bool:
    """Whether an op needs no later product, in whose kernel it would run instead."""
    others = {operand.owner for operand in op.operands if operand is not product} - set(epilogue)
    for _ in range(_DEEPEST):
        if any(isinstance(other, prim.MatmulOp) and not other.fused for other in others):
            return False
        pointwise = [other for other in others if isinstance(other, scalar.ElementwiseOp | prim.ViewOp)]
        others = {operand.owner for other in pointwise for operand in other.operands}
    return True


@dataclass
class LibraryEpilogue:
    """`activation(alpha * product + beta * bias)`, rounded to the operands' dtype, which the program calls `result`."""

    result: SSAValue
    alpha: float = 1
    beta: float = 1
    bias: SSAValue | None = None
    activation: Activation | None = None


def library_epilogue(op: prim.MatmulOp, sizes: Ranges) -> LibraryEpilogue:
    dtype, found = dtype_of(op.left), LibraryEpilogue(op.result)
    if type_of(op.result).rank <= 3:
        _match_bias(found, dtype, sizes)
    found.result = _rounded(found.result, dtype) or found.result
    is_row = found.bias is not None and is_row_vector(found.bias, sizes) and (found.alpha, found.beta) == (1, 1)
    if is_row and (start := _widened(_reshaped(found.result, sizes))):
        ops = pointwise_after(start)
        for count, last in enumerate(inner.results[0] for inner in ops):
            inside = [start, *(inner.results[0] for inner in ops[:count])]
            if any(use.operation not in ops[: count + 1] for value in inside for use in value.uses):
                continue  # the product would be needed without its activation too
            name, result = activation_from(start, last), _rounded(last, dtype)
            if result and (name == "relu" or (name and dtype.bits == 16)):  # cuBLASLt's GELU is too rough for f32
                return LibraryEpilogue(result, bias=found.bias, activation=name)
    return found


def _match_bias(found: LibraryEpilogue, dtype: DType, sizes: Ranges) -> None:
    """A sum that the program rounds only once has to be found, or its 16-bit part might overflow."""
    is_narrow, total = dtype.math_type is not dtype, found.result
    user = _only_user(total)
    if user and user.results and _factor(user.results[0])[0] is total:
        total = user.results[0]
    if is_narrow:
        found.result, found.alpha = total, _factor(total)[1]
    user = _only_user(total)
    if user is None or user.name != "scalar.add":
        return
    term, beta = _factor(user.operands[user.operands[0] is total])
    source, _ = seen_through_views(term, sizes)
    if is_narrow or is_stored(source):
        found.result, found.alpha, found.beta, found.bias = user.results[0], _factor(total)[1], beta, term


def is_row_vector(bias: SSAValue, sizes: Ranges) -> bool:
    _, index = seen_through_views(bias, sizes)
    return type_of(bias).rank == 2 and dims(2)[0] not in free_symbols(*index)


def _only_user(value: SSAValue) -> Operation | None:
    return next(iter(value.uses)).operation if value.has_one_use() else None


def _factor(value: SSAValue) -> tuple[SSAValue, float]:
    """A value as another times a constant."""
    op = value.owner
    if isinstance(op, scalar.TableOp) and op.name == "scalar.mul" and (factor := scalar.constant_of(op.operands[1])):
        return (op.operands[0], factor) if 0 < abs(DType.f32.convert(factor)) < math.inf else (value, 1)
    return value, 1


def _rounded(value: SSAValue, dtype: DType) -> SSAValue | None:
    if dtype_of(value) is dtype:
        return value
    user = _only_user(value)
    return user.result if isinstance(user, scalar.CastOp) and dtype_of(user.result) is dtype else None


def _reshaped(value: SSAValue, sizes: Ranges) -> SSAValue:
    user = _only_user(value)
    if not isinstance(user, prim.ViewOp) or type_of(user.result).numel != type_of(value).numel:
        return value
    shape = shape_of(user.result)
    places = flatten(tuple(user.index), shape_of(value)), flatten(dims(len(shape)), shape)
    return user.result if sizes.over(shape).proves_equal(*places) else value


def _widened(value: SSAValue) -> SSAValue | None:
    """A value in f32, if nothing else sees it and the rounding that it came from may go."""
    if dtype_of(value) is DType.f32:
        return value
    rounding = value.owner.source.owner if isinstance(value.owner, prim.ViewOp) else value.owner
    return _rounded(value, DType.f32) if isinstance(rounding, scalar.CastOp) and rounding.implicit else None
