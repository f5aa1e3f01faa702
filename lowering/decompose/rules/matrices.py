"""Triangles, diagonals, and the products that need no sum over a long dimension."""

from ....ir.dtypes import DType
from ....ir.symbolic import Size, dims, floordiv, maximum, minimum, mod
from ..aliases import Alias, Storage
from ..registry import Call, rule
from ..tensors import Tensor, scan, where
from .promotion import promote
from .reductions import accumulator, total
from .views import diagonal


def _above_diagonal(call: Call) -> Tensor:
    """By how many columns each element lies to the right of the main diagonal."""
    row, column = dims(2)
    return call.graph.iota(call.shape[-2:], column - row)


def _within_matrix(call: Call, offset: Size) -> Size:
    """An offset that means the same, and fits the type of `_above_diagonal`."""
    return call.graph.ranges.simplify(minimum(maximum(offset, -call.shape[-2]), call.shape[-1]))


@rule("tril")
def _tril(call: Call, x: Tensor, offset: Size) -> Tensor:
    return where(_above_diagonal(call) <= _within_matrix(call, offset), x, 0)


@rule("triu")
def _triu(call: Call, x: Tensor, offset: Size) -> Tensor:
    return where(_above_diagonal(call) >= _within_matrix(call, offset), x, 0)


@rule("eye")
def _eye(call: Call, *_: Size) -> Tensor:
    return _above_diagonal(call).eq(0)


@rule("diag_embed")
def _diag_embed(call: Call, x: Tensor, offset: int, first: int = -2, second: int = -1) -> Tensor:
    zeros = call.full(0)
    matrix = Alias.whole(Storage(call.graph, zeros.type, zeros.value, is_stored=False))
    diagonal(Call(call.graph, (x.type,)), matrix, offset, first, second).write(x.value)
    return matrix.read()


@rule("diagflat")
def _diagflat(call: Call, x: Tensor, offset: int) -> Tensor:
    return _diag_embed(call, x.reshape((x.numel,)), offset)


@rule("diag")
def _diag(call: Call, x: Tensor, offset: int) -> Tensor:
    (along,) = dims(1)
    if x.rank == 1:
        return _diag_embed(call, x, offset)
    return x.view(call.shape, [along + max(-offset, 0), along + max(offset, 0)])


@rule("fill_diagonal")
def _fill_diagonal(call: Call, x: Tensor, value: float, wraps: bool) -> Tensor:
    first, *others = dims(x.rank)
    first = mod(first, x.shape[1] + 1) if wraps and x.rank == 2 else first
    distance = sum(maximum(first - other, other - first) for other in others)
    return where(call.graph.iota(x.shape, distance).eq(0), value, x)


@rule("trace")
def _trace(call: Call, x: Tensor) -> Tensor:
    entries = x.view([call.graph.ranges.simplify(minimum(*x.shape))], dims(1) * 2)
    return total(accumulator(entries, call.dtype), [0]).reshape(())


@rule("outer", "ger")
def _outer(call: Call, left: Tensor, right: Tensor) -> Tensor:
    left, right = promote(call, left, right)
    return left.reshape((left.numel, 1)) * right


@rule("kron")
def _kron(call: Call, left: Tensor, right: Tensor) -> Tensor:
    rank = len(call.shape)
    left, right = (x.reshape((1,) * (rank - x.rank) + x.shape) for x in (left, right))
    left, right = promote(call, left, right)
    blocks = left.view(call.shape, [floordiv(at, size) for at, size in zip(dims(rank), right.shape)])
    return blocks * right.view(call.shape, [mod(at, size) for at, size in zip(dims(rank), right.shape)])


@rule("linalg_cross")
def _cross(call: Call, left: Tensor, right: Tensor, *, dim: int = -1) -> Tensor:
    def turned(x: Tensor, by: int) -> Tensor:
        return x.widen().expand(call.shape).along(dim % len(call.shape), 3, lambda at: mod(at + by, 3))

    return turned(left, 1) * turned(right, 2) - turned(left, 2) * turned(right, 1)


@rule("cross")
def _cross_along_first_triple(call: Call, left: Tensor, right: Tensor, dim: int | None) -> Tensor:
    return _cross(call, left, right, dim=left.shape.index(3) if dim is None else dim)


@rule("linalg_vander")
def _increasing_powers(call: Call, x: Tensor, *, N: Size | None = None) -> Tensor:
    is_first = call.graph.iota(call.shape[-1:], dims(1)[0]).eq(0)
    base = x.to(call.dtype if x.dtype.is_float else DType.i64).widen().reshape((*call.shape[:-1], 1))
    return scan([where(is_first, 1, base)], len(call.shape) - 1, "mul", [1], commutes=True)[0]
