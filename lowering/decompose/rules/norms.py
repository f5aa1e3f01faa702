"""Norms of vectors and matrices, and the distances and similarities that rest on them."""

import math
from collections.abc import Sequence
from typing import Any

from ....ir.dtypes import DType
from ..registry import Call, rule
from ..tensors import Tensor, Unsupported, apply, broadcast_shape, where
from .pointwise import power
from .promotion import promote
from .reductions import Axes, axes_of, count_of, count_true, extreme, total

_MOST_POINTS = 25  # beyond which eager finds Euclidean distances with a matrix product


def norm(x: Tensor, order: float, axes: Sequence[int]) -> Tensor:
    if order == 0:
        return count_true(x.to(DType.i1), axes).to(x.dtype)
    if count_of(x, axes) == 1:
        return abs(x)
    if abs(order) == math.inf:
        return extreme(abs(x), axes, "max" if order > 0 else "min").maximum(0)
    return power(total(x * x if order == 2 else power(abs(x), order), axes), 1 / order)


@rule("linalg_vector_norm", "norm")
def _vector_norm(call: Call, x: Tensor, order: Any = None, axes: Axes = None, keepdim: bool = False) -> Tensor:
    order, axes = 2 if order is None else order, axes_of(x, axes)
    if order < 0 or order == math.inf:
        x.graph.require_le(1, count_of(x, axes), f"an empty dimension has no {order} norm")
    return norm(x.to(call.dtype).widen(), order, axes).reshape(call.shape)


@rule("frobenius_norm")
def _frobenius_norm(call: Call, x: Tensor, axes: Axes, keepdim: bool) -> Tensor:
    return _vector_norm(call, x, 2, axes)


@rule("linalg_matrix_norm")
def _matrix_norm(call: Call, x: Tensor, order: Any, axes: Axes, keepdim: bool) -> Tensor:
    if order == "fro":
        return _vector_norm(call, x, 2, axes)
    if order in ("nuc", 2, -2):
        raise Unsupported("it needs singular values")
    summed, compared = axes_of(x, axes)[:: 1 if abs(order) == 1 else -1]
    sums = norm(x.to(call.dtype).widen(), 1, [summed])
    return norm(sums, math.copysign(math.inf, order), [compared]).reshape(call.shape)


@rule("linalg_norm")
def _any_norm(call: Call, x: Tensor, order: Any, axes: Axes, keepdim: bool) -> Tensor:
    is_matrix = order is not None and len(axes_of(x, axes)) == 2
    return (_matrix_norm if is_matrix else _vector_norm)(call, x, order, axes, keepdim)


@rule("renorm")
def _renorm(call: Call, x: Tensor, order: float, dim: int, limit: float) -> Tensor:
    x = x.widen()
    length = norm(x, order, [axis for axis in range(x.rank) if axis != x.axis(dim)])
    return x * where(length > limit, limit / (length + 1e-7), 1.0)


@rule("dist")
def _dist(call: Call, x: Tensor, y: Tensor, order: float) -> Tensor:
    x, y = promote(call, x, y)
    difference = x - y
    return norm(difference, order, range(difference.rank)).reshape(())


def distance(x: Tensor, y: Tensor, order: float, eps: float) -> Tensor:
    """Along the last dimension, which is dropped."""
    difference = x - y + eps
    return norm(difference, order, axes_of(difference, -1)).reshape(difference.shape[:-1])


@rule("pairwise_distance")
def _pairwise_distance(call: Call, x: Tensor, y: Tensor, order: float, eps: float, keepdim: bool) -> Tensor:
    x, y = promote(call, x, y, to_float=True)
    return distance(x, y, order, eps).reshape(call.shape)


@rule("cdist", "_cdist_forward")
def _cdist(call: Call, x: Tensor, y: Tensor, order: float, mode: int | None) -> Tensor:
    if order == 2 and mode != 2 and max(map(call.graph.ranges.hint, call.shape[-2:])) > _MOST_POINTS:
        raise Unsupported("a matrix product finds so many distances faster")
    rows = x.widen().reshape([*x.shape[:-1], 1, x.shape[-1]])
    columns = y.widen().reshape([*y.shape[:-2], 1, *y.shape[-2:]])
    difference = rows - columns
    if order == math.inf:  # here alone, eager's maximum passes over a NaN
        difference = where(difference.isnan(), 0, difference)
    return norm(difference, order, [difference.rank - 1]).reshape(call.shape)


@rule("cosine_similarity")
def _cosine_similarity(call: Call, x: Tensor, y: Tensor, dim: int, eps: float) -> Tensor:
    x, y = (each.expand(broadcast_shape(x.shape, y.shape)) for each in promote(call, x, y))
    axes = axes_of(x, dim)
    x, y = (each / apply("sqrt", total(each * each, axes)).maximum(eps) for each in (x, y))
    return total(x * y, axes).reshape(call.shape)
