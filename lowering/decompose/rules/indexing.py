"""Reading a tensor at positions that other tensors hold. As in eager, only some ops wrap negative ones."""

from collections.abc import Sequence
from typing import Any

from ....ir.dtypes import DType
from ....ir.symbolic import Size, dims, is_symbolic
from ..registry import Call, rule
from ..tensors import Tensor, Unsupported, apply, broadcast_shape, replaced, where
from .pointwise import remainder
from .promotion import common_dtype


def wrapped(positions: Tensor, size: Size) -> Tensor:
    """Negative positions counted from the end. Those below `-size` stay negative, and so out of range."""
    fits = positions.dtype is not DType.i64 and positions.graph.ranges.bounds(size)[1] < 2**31
    positions = positions.to(DType.i32 if fits else DType.i64)
    return where(positions < 0, positions + size, positions)


def take_along(x: Tensor, dim: int, positions: Tensor) -> Tensor:
    """`x` with dimension `dim` read at `positions`, which has `x`'s rank. Other dimensions of size 1 broadcast."""
    shape = replaced(broadcast_shape(positions.shape, x.shape), dim, positions.shape[dim])
    index = [0 if size == 1 else at for size, at in zip(x.shape, dims(x.rank))]
    return x.gather(shape, lambda position: replaced(index, dim, position), positions)


def select_along(x: Tensor, dim: int, positions: Tensor) -> Tensor:
    """`x` with dimension `dim` read at each of `positions`, a vector."""
    return take_along(x, dim, positions.reshape(replaced((1,) * x.rank, dim, positions.numel)))


def _with_dimension(x: Tensor) -> Tensor:
    return x if x.rank else x.reshape((1,))


@rule("embedding")
def _embedding(call: Call, table: Tensor, rows: Tensor, *_: Any) -> Tensor:
    return select_along(table, 0, rows).reshape(call.shape) if rows.rank == 0 else _index(call, table, [rows], False)


@rule("index.Tensor", "_unsafe_index")
def _advanced_index(call: Call, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    if any(index is not None and index.dtype in (DType.i1, DType.ui8) for index in indices):
        raise Unsupported("an index is a mask")
    return _index(call, x, indices, wraps=True)


def _index(call: Call, x: Tensor, indices: Sequence[Tensor | None], wraps: bool) -> Tensor:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    rank = max(index.rank for index in given.values())
    # The indices' own dimensions replace those that they index if these are adjacent, and otherwise come first.
    first = min(given) if max(given) - min(given) < len(given) else 0
    trailing = (1,) * (len(call.shape) - first - rank)
    positions = [wrapped(index, x.shape[dim]) if wraps else index for dim, index in given.items()]
    others = dims(len(call.shape))[:first] + dims(len(call.shape))[first + rank :]

    def element(*gathered: Size) -> list[Size]:
        chosen, rest = iter(gathered), iter(others)
        return [next(chosen if dim in given else rest) for dim in range(x.rank)]

    return x.gather(call.shape, element, *(index.reshape((*index.shape, *trailing)) for index in positions))


@rule("_unsafe_masked_index")
def _masked_index(call: Call, x: Tensor, mask: Tensor, indices: Sequence[Tensor | None], fill: Any) -> Tensor:
    if 0 in x.shape:
        return call.full(fill)
    clamped = [
        None if index is None else index.maximum(-size).minimum(size - 1) for index, size in zip(indices, x.shape)
    ]
    return where(mask, _advanced_index(call, x, clamped), fill)


@rule("index_select")
def _index_select(call: Call, x: Tensor, dim: int, positions: Tensor) -> Tensor:
    return select_along(_with_dimension(x), x.axis(dim), positions).reshape(call.shape)


@rule("gather")
def _gather(call: Call, x: Tensor, dim: int, positions: Tensor, *, sparse_grad: bool = False) -> Tensor:
    x, positions = _with_dimension(x), _with_dimension(positions)
    element = x.gather(positions.shape, lambda position: replaced(dims(x.rank), x.axis(dim), position), positions)
    return element.reshape(call.shape)


@rule("take")
def _take(call: Call, x: Tensor, positions: Tensor) -> Tensor:
    return x.reshape((x.numel,)).gather(call.shape, lambda position: [position], wrapped(positions, x.numel))


@rule("take_along_dim")
def _take_along_dim(call: Call, x: Tensor, positions: Tensor, dim: int | None) -> Tensor:
    if dim is None or x.rank == 0:
        return select_along(x.reshape((x.numel,)), 0, positions).reshape(call.shape)
    dim = x.axis(dim)
    return take_along(x, dim, remainder(positions, positions.like(x.shape[dim])))  # eager wraps any number of times


@rule("one_hot")
def _one_hot(call: Call, classes: Tensor, _: Size) -> Tensor:
    each = call.graph.iota(call.shape[-1:], dims(1)[0])
    checked = each.gather(classes.shape, lambda position: [position], classes)  # so that a wrong class is reported
    return checked.reshape((*classes.shape, 1)).eq(each)


@rule("searchsorted")
def _searchsorted(
    call: Call,
    rows: Tensor,
    values: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """A binary search, unrolled. It probes where eager's does, which decides the result if a row holds NaNs."""
    length, last = rows.shape[-1], rows.rank - 1
    if is_symbolic(length):
        raise Unsupported("the number of its steps is not known")
    dtype = common_dtype(rows, values)
    values = values.to(dtype) if isinstance(values, Tensor) else call.full(values, dtype)
    rows = rows if sorter is None else take_along(rows, last, sorter)
    low = call.full(0, DType.i32 if length < 2**30 else DType.i64)
    high = low.like(length)
    for _ in range(length.bit_length()):
        middle = apply("shr", low + high, 1)
        probe = rows.gather(call.shape, lambda at: [*dims(last), at], middle.minimum(length - 1)).to(dtype).widen()
        is_past = probe > values.widen() if right or side == "right" else probe >= values.widen()
        low, high = where(is_past | low.eq(high), low, middle + 1), where(is_past, middle, high)
    return low


@rule("bucketize")
def _bucketize(call: Call, values: Any, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    return _searchsorted(call, boundaries, values, right=right)
