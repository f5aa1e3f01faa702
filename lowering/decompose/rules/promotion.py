"""Eager's type promotion, made explicit."""

from functools import reduce
from typing import Any

import torch

from ....ir.dtypes import BY_TORCH_NAME, DType, signed_int
from ..registry import Call
from ..tensors import Tensor

_RANK = {"bool": 0, "int": 1, "float": 2}


def _join(left: DType, right: DType) -> DType:
    if left is right or left.kind != right.kind:
        return max(left, right, key=lambda dtype: _RANK[dtype.kind])
    if left.is_float and left.bits == right.bits:
        return DType.f32
    if left.is_unsigned != right.is_unsigned:
        return signed_int(max(16, left.bits, right.bits))
    return max(left, right, key=lambda dtype: dtype.bits)


def default_float() -> DType:
    return BY_TORCH_NAME[str(torch.get_default_dtype()).removeprefix("torch.")]


def common_dtype(*operands: Any) -> DType:
    """Tensors with dimensions decide. Those without, and then Python numbers, count only if of a higher kind."""
    tiers: list[list[DType]] = [[], [], []]
    for operand in operands:
        if isinstance(operand, Tensor):
            tiers[operand.is_zero_dimensional].append(operand.dtype)
        elif operand is not None:
            tiers[2].append({bool: DType.i1, float: default_float()}.get(type(operand), DType.i64))
    candidates = [reduce(_join, tier) for tier in tiers if tier]
    return max(candidates, key=lambda dtype: _RANK[dtype.kind])


def promote(call: Call, *operands: Any, to_float: bool = False, round_numbers: bool = False) -> list[Any]:
    """The operands as tensors of the type in which eager computes on them. Those that are None stay so.

    Python numbers meet 16-bit floats unrounded, except where `round_numbers` says otherwise, as in comparisons.
    """
    dtype = common_dtype(*operands)
    has_floats = any(isinstance(operand, Tensor) and operand.dtype.is_float for operand in operands)
    if (to_float or dtype.is_float) and not has_floats:  # the result shows the default dtype of the trace
        dtype = call.dtype if call.dtype.is_float else default_float()

    def promoted(operand: Any) -> Tensor:
        if isinstance(operand, Tensor):
            return operand.to(dtype).widen()
        return call.graph.full((), operand, dtype if round_numbers else dtype.math_type).widen()

    return [None if operand is None else promoted(operand) for operand in operands]
