"""Ops that make a tensor from numbers, or fill one."""

from typing import Any

from ....ir.dtypes import DType
from ....ir.symbolic import dims
from ..registry import Call, rule
from ..tensors import Tensor
from .pointwise import as_tensor


# Uninitialised memory may as well be zero: whatever overwrites it leaves the zeros unused.
@rule("zeros", "new_zeros", "empty", "new_empty", "empty_strided", "new_empty_strided", "empty_permuted")
@rule("zeros_like", "empty_like", "zero", pointwise=True)
def _zeros(call: Call, *_: Any) -> Tensor:
    return call.full(0)


@rule("ones", "new_ones")
@rule("ones_like", pointwise=True)
def _ones(call: Call, *_: Any) -> Tensor:
    return call.full(1)


@rule("full", "new_full")
@rule("full_like", "scalar_tensor", "fill", pointwise=True)
def _full(call: Call, *arguments: Any) -> Tensor:
    return as_tensor(call, arguments[-1])


@rule("copy")
def _copy(call: Call, target: Tensor, source: Tensor) -> Tensor:
    extra = max(source.rank - target.rank, 0)  # leading dimensions of size 1
    return source.reshape(source.shape[extra:]).to(call.dtype)


@rule("arange")
def _arange(call: Call, *bounds: Any) -> Tensor:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    (position,) = dims(1)
    if not isinstance(start, float) and not isinstance(step, float):
        return call.graph.iota(call.shape, start + step * position).to(call.dtype)
    if not call.dtype.is_float:
        return call.graph.iota(call.shape, int(start) + int(step) * position).to(call.dtype)
    return (call.graph.iota(call.shape, position).to(DType.f64) * step + start).to(call.dtype)
