"""Recognising the activations that cuBLASLt has. Models write GELU out in many ways, so it is known by its values."""

import math
import operator
from typing import Any, Literal

from xdsl.ir import Operation, SSAValue

from ...dialects import scalar
from ...ir.types import dtype_of
from ..accesses import ops_behind

Activation = Literal["relu", "gelu"]

# A short formula of these has no corner in which it could hide a difference between the samples.
_SMOOTH: dict[str, Any] = {name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")}
_SMOOTH |= {"div": operator.truediv, "tanh": math.tanh, "exp2": lambda x: 2 ** min(x, 1000)}
_SAMPLES = [sign * size for sign in (1, -1) for size in (*(step / 4 for step in range(24)), 1e-3, 10, 1e2, 1e4, 1e8)]
_MOST_OPS = 64


def activation_from(start: SSAValue, end: SSAValue) -> Activation | None:
    """What `end` is, as a function of `start` alone."""
    op = end.owner
    if isinstance(op, scalar.TABLE_OPS["max"]) and op.operands[0] is start and scalar.constant_of(op.operands[1]) == 0:
        return "relu"
    ops = ops_behind(end, lambda value: value is start or not isinstance(value.owner, scalar.ElementwiseOp))
    if not 0 < len(ops) <= _MOST_OPS or not all(map(_is_smooth, ops)):
        return None
    try:
        is_gelu = all(math.isclose(_at(ops, start, x), _gelu(x), rel_tol=1e-7, abs_tol=1e-9) for x in _SAMPLES)
    except (ArithmeticError, KeyError):  # the second for an operand other than `start`
        return None
    return "gelu" if is_gelu else None


def _is_smooth(op: Operation) -> bool:
    """A rounding that fusion may drop counts as none."""
    if isinstance(op, scalar.CastOp):
        source, result = dtype_of(op.source), dtype_of(op.result)
        return op.implicit or (source.is_float and result.is_float and result.bits > source.bits)
    return isinstance(op, scalar.ConstantOp) or (
        isinstance(op, scalar.TableOp) and op.SPEC.name in _SMOOTH and not op.exact
    )


def _at(ops: list[Operation], start: SSAValue, x: float) -> float:
    values: dict[SSAValue, Any] = {start: x}
    for op in ops:
        operands = [values[operand] for operand in op.operands]
        if isinstance(op, scalar.TableOp):
            values[op.result] = _SMOOTH[op.SPEC.name](*operands)
        else:
            values[op.results[0]] = op.value if isinstance(op, scalar.ConstantOp) else operands[0]
    return values[ops[-1].results[0]]


def _gelu(x: float) -> float:
    return x * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
