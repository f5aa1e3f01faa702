"""Ops that make a tensor from numbers, or fill one."""

from typing import Any

from ....ir.dtypes import DType
from ....ir.symbolic import Size, dims, floordiv, maximum
from ..registry import Call, rule
from ..tensors import Tensor, Unsupported, apply, where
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
        start, step = (int(each) if isinstance(each, float) else each for each in (start, step))
        return call.graph.iota(call.shape, start + step * position).to(call.dtype)
    return (call.graph.iota(call.shape, position).to(DType.f64) * step + start).to(call.dtype)


def _evenly_spaced(call: Call, start: Any, end: Any, dtype: DType) -> Tensor:
    """Each half counts from its own end, so that both ends are exact."""
    (count,), (position,) = call.shape, dims(1)
    first, last = (
        bound.to(dtype) if isinstance(bound, Tensor) else call.graph.full((), bound, dtype) for bound in (start, end)
    )
    step = (last - first) / call.graph.full((), maximum(count - 1, 1), dtype)
    before, after = call.graph.iota(call.shape, position), call.graph.iota(call.shape, count - 1 - position)
    is_early = before < maximum(floordiv(count, 2), 1)
    return where(is_early, first + step * before.to(dtype), last - step * after.to(dtype))


@rule("linspace")
def _linspace(call: Call, start: Any, end: Any, _: Size) -> Tensor:
    if not call.dtype.is_float:
        raise Unsupported("eager's CPU and GPU kernels round its integers differently")
    return _evenly_spaced(call, start, end, call.dtype.math_type)


@rule("logspace")
def _logspace(call: Call, start: Any, end: Any, _: Size, base: float) -> Tensor:
    if not call.dtype.is_float:
        raise Unsupported("eager's CPU and GPU kernels round its integers differently")
    return apply("pow", base, _evenly_spaced(call, start, end, DType.f64)).to(call.dtype.math_type)
