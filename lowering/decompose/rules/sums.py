"""Sums of products that are too simple to need a library: inner and outer products of vectors, and integrals."""

from typing import Any

from ....ir.symbolic import maximum
from ..aliases import Alias
from ..registry import Call, rule, view_rule
from ..tensors import Tensor, Unsupported, scan
from .reductions import accumulator, axes_of, total


@view_rule("sum_to_size")
def _already_of_size(call: Call, x: Alias, *_: Any) -> Alias | None:
    return x if (x.shape, x.type.dtype) == (call.shape, call.dtype) else None


@rule("sum_to_size")
def _sum_to_size(call: Call, x: Tensor, *_: Any) -> Tensor:
    kept = (1,) * (x.rank - len(call.shape)) + call.shape
    return total(accumulator(x, call.dtype), [dim for dim, size in enumerate(kept) if size == 1]).reshape(call.shape)


@rule("linalg_vecdot")
def _vecdot(call: Call, x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    products = x.widen() * y.widen()
    return total(accumulator(products, call.dtype.math_type), axes_of(products, dim)).reshape(call.shape)


@rule("addr")
def _addr(call: Call, x: Tensor, column: Tensor, row: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    x, column, row = (each.to(call.dtype).widen() for each in (x, column, row))
    products = column.reshape([column.numel, 1]) * alpha * row
    return products if beta == 0 else x * beta + products  # with a zero, eager ignores even a NaN in `x`


def _neighbours(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    count = x.graph.ranges.simplify(maximum(x.shape[dim] - 1, 0))
    return x.along(dim, count, lambda at: at), x.along(dim, count, lambda at: at + 1)


def _trapezoids(call: Call, y: Tensor, x: Tensor | None, width: Any, dim: int) -> tuple[Tensor, int]:
    """The area between each two neighbours, and the dimension that they lie along."""
    dim = y.axis(dim)
    if x is not None:
        if x.rank > y.rank:
            raise Unsupported("it has positions of a higher rank than its values")
        if x.rank == 1:
            x = x.reshape([x.numel if axis == dim else 1 for axis in range(y.rank)])
        left, right = _neighbours(x.reshape((1,) * (y.rank - x.rank) + x.shape).widen(), dim)
        width = (right - left).to(call.dtype.math_type)
    left, right = _neighbours(y.widen(), dim)
    return (left + right).to(call.dtype.math_type) * width * 0.5, dim


@rule("trapezoid", "trapz")
def _trapezoid(call: Call, y: Tensor, x: Tensor | None = None, *, dx: Any = 1, dim: int = -1) -> Tensor:
    if 0 in y.shape:
        return call.full(0)
    areas, dim = _trapezoids(call, y, x, dx, dim)
    return total(areas, [dim]).reshape(call.shape)


@rule("cumulative_trapezoid")
def _cumulative_trapezoid(call: Call, y: Tensor, x: Tensor | None = None, *, dx: Any = 1, dim: int = -1) -> Tensor:
    areas, dim = _trapezoids(call, y, x, dx, dim)
    return scan([areas], dim, "add", [0], commutes=True)[0]
