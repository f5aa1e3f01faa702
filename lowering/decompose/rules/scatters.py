"""Writing into a tensor at positions that another holds. As in eager, only some ops wrap negative ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ....ir.dtypes import DType
from ....ir.symbolic import Size, compare, dims, gathered, is_symbolic
from ...accesses import varying_dims
from ..registry import Call, rule, sizing_rule
from ..tensors import Tensor, Unsupported, replaced, where
from .compaction import reveal_size
from .indexing import wrapped
from .pointwise import floor_divide
from .reductions import extreme

(PLACE,) = gathered(1)
_COMBINES = {"sum": "add", "mean": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}


def widened(x: Tensor) -> Tensor:
    """`x` in a dtype that has atomics, and in which a long sum does not stall."""
    return x.widen() if x.dtype.is_float or x.dtype.bits >= 32 else x.to(DType.i32)


def combine_into(
    x: Tensor, source: Tensor, combine: str, index: Sequence[Size], *positions: Tensor, mask: Tensor | None = None
) -> Tensor:
    if not all(each.dtype.is_int for each in positions):
        raise Unsupported("its indices are not integers")
    source = source.to(x.dtype) if combine == "set" or not x.dtype.is_float else source.to(x.dtype.math_type)
    if combine != "set":
        x, source = widened(x), widened(source)
    return x.scatter(source, index, *positions, mask=mask, combine=combine)


@dataclass(frozen=True)
class _Along:
    """Writes to `x` at their own positions, but for dimension `dim`, where they go to `positions`."""

    x: Tensor
    dim: int
    positions: Tensor  # one for each write
    crops: bool = False  # whether the source may be larger than the positions

    @staticmethod
    def elements(x: Tensor, dim: int, positions: Tensor) -> "_Along":
        return _Along(x.reshape(x.shape or (1,)), x.axis(dim), positions.reshape(positions.shape or (1,)), crops=True)

    @staticmethod
    def slices(x: Tensor, dim: int, positions: Tensor) -> "_Along":
        x, dim = x.reshape(x.shape or (1,)), x.axis(dim)
        spread = positions.reshape((positions.numel,)).view(
            replaced(x.shape, dim, positions.numel), [dims(x.rank)[dim]]
        )
        return _Along(x, dim, spread)

    def write(self, source: Any, combine: str = "set", onto: Tensor | None = None) -> Tensor:
        x, shape = self.x, self.positions.shape
        if 0 in shape:
            return x if onto is None else onto
        if not isinstance(source, Tensor):
            source = self.positions.like(source if is_symbolic(source) else x.dtype.convert(source), x.dtype)
        conditions = [compare("ge" if self.crops else "eq", *sizes) for sizes in zip(source.shape, shape)]
        if any(condition is False for condition in conditions) or source.rank not in (0, len(shape)):
            raise Unsupported("its source does not match its indices")
        for condition in conditions:
            x.graph.guard(condition, "the source of a scatter does not match its indices")
        if not x.graph.ranges.proves_le(1, x.shape[self.dim]):  # a compare-and-swap cannot be masked off
            x.graph.guard_unless_empty(shape, compare("ge", x.shape[self.dim], 1), "an empty dimension has no index")
        source = source.view(shape, dims(len(shape))[: source.rank])
        index = replaced(dims(x.rank), self.dim, PLACE)
        return combine_into(x if onto is None else onto, source, combine, index, self.positions)

    def counts(self) -> Tensor:
        """How many writes each place gets. Where all places of a slice get the same, they are counted once."""
        x, positions = self.x, self.positions
        kept = {self.dim, *varying_dims(positions.value)}
        shared = [dim not in kept and size == x.shape[dim] for dim, size in enumerate(positions.shape)]

        def narrow(items: Sequence[Size], instead: int) -> tuple[Size, ...]:
            return tuple(instead if is_shared else item for item, is_shared in zip(items, shared))

        dtype = DType.i32 if x.graph.ranges.bounds(positions.shape[self.dim])[1] < 2**31 else DType.i64
        # Nothing is read along a shared dimension, so it may be empty.
        fewer = positions.view(narrow(positions.shape, 1), narrow(dims(x.rank), 0), is_checked=False)
        return _Along(x.graph.full(narrow(x.shape, 1), 0, dtype), self.dim, fewer).write(1, "add")

    def reduce(self, source: Any, reduction: str, include_self: bool = True) -> Tensor:
        x, combine = self.x, _COMBINES.get(reduction, reduction)
        if combine not in ("add", "mul", "max", "min"):
            raise Unsupported(f"there is no reduction '{reduction}'")
        if 0 in self.positions.shape or (include_self and reduction != "mean"):
            return self.write(source, combine)
        start = {"add": 0, "mul": 1, "max": x.dtype.lowest, "min": x.dtype.highest}[combine]
        result, counts = self.write(source, combine, None if include_self else x.like(start)), self.counts()
        if reduction == "mean" and x.dtype.is_float:
            result = result / (counts + int(include_self)).to(result.dtype)
        elif reduction == "mean":
            divisor = (counts + int(include_self)).to(x.dtype)  # eager counts in the tensor's own dtype
            result = widened(floor_divide(result.to(x.dtype), where(divisor.eq(0), 1, divisor)))
        return where(counts > 0, result, widened(x))


@rule("scatter")
def _scatter(call: Call, x: Tensor, dim: int, positions: Tensor, source: Any, *, reduce: str | None = None) -> Tensor:
    writes = _Along.elements(x, dim, positions)
    return (writes.reduce(source, reduce) if reduce else writes.write(source)).reshape(call.shape)


@rule("scatter_add")
def _scatter_add(call: Call, x: Tensor, dim: int, positions: Tensor, source: Tensor) -> Tensor:
    return _scatter(call, x, dim, positions, source, reduce="add")


@rule("scatter_reduce")
def _scatter_reduce(
    call: Call, x: Tensor, dim: int, positions: Tensor, source: Tensor, reduction: str, *, include_self: bool = True
) -> Tensor:
    return _Along.elements(x, dim, positions).reduce(source, reduction, include_self).reshape(call.shape)


@rule("index_add")
def _index_add(call: Call, x: Tensor, dim: int, positions: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    scaled = source if alpha == 1 else source.widen() * source.like(alpha).widen()
    return _Along.slices(x, dim, positions).write(scaled, "add").reshape(call.shape)


@rule("index_reduce")
def _index_reduce(
    call: Call, x: Tensor, dim: int, positions: Tensor, source: Tensor, reduction: str, *, include_self: bool = True
) -> Tensor:
    return _Along.slices(x, dim, positions).reduce(source, reduction, include_self).reshape(call.shape)


@rule("index_copy")
def _index_copy(call: Call, x: Tensor, dim: int, positions: Tensor, source: Tensor) -> Tensor:
    return _Along.slices(x, dim, positions).write(source).reshape(call.shape)


@rule("index_fill")
def _index_fill(call: Call, x: Tensor, dim: int, positions: Tensor, value: Any) -> Tensor:
    size = x.shape[dim] if x.rank else 1
    return _index_copy(call, x, dim, wrapped(positions, size), value)


@rule("put")
def _put(call: Call, x: Tensor, positions: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    writes = _Along.slices(x.reshape((x.numel,)), 0, wrapped(positions, x.numel))
    return writes.write(source.reshape((source.numel,)), "add" if accumulate else "set").reshape(call.shape)


@rule("index_select_backward")
def _index_select_backward(call: Call, gradient: Tensor, sizes: Any, dim: int, positions: Tensor) -> Tensor:
    return _index_add(call, call.full(0), dim, positions, gradient)


@rule("gather_backward")
def _gather_backward(call: Call, gradient: Tensor, x: Tensor, dim: int, positions: Tensor, sparse: bool) -> Tensor:
    if sparse:
        raise Unsupported("the gradient is sparse")
    return _scatter_add(call, call.full(0), dim, positions, gradient)


@rule("embedding_dense_backward", "embedding_backward")
def _embedding_backward(
    call: Call, gradient: Tensor, rows: Tensor, count: Size, padding: Size, by_frequency: bool, sparse: bool = False
) -> Tensor:
    if sparse:
        raise Unsupported("the gradient is sparse")
    writes = _Along.slices(call.full(0), 0, rows)
    places = writes.positions
    call.graph.require_equal(gradient.numel, places.numel)
    mask = None if padding == -1 else places.ne(padding)
    result = combine_into(writes.x, gradient.reshape(places.shape), "add", [PLACE, dims(2)[1]], places, mask=mask)
    return result / writes.counts().maximum(1).to(result.dtype) if by_frequency else result


@rule("histc")
def _histc(call: Call, x: Tensor, bins: Size, low: Any, high: Any) -> Tensor:
    if x.dtype not in (DType.f32, DType.f64) or not -math.inf < low < high < math.inf:
        raise Unsupported("only f32 and f64 between stated bounds are counted")
    x = x.reshape((x.numel,))
    place = ((x - low) * bins / (x.like(high) - low)).to(DType.i64).minimum(bins - 1)
    counts = call.graph.full((bins,), 0, DType.i32 if x.graph.ranges.bounds(x.numel)[1] < 2**31 else DType.i64)
    return combine_into(counts, x.like(1, counts.dtype), "add", [PLACE], place, mask=(x >= low) & (x <= high))


@sizing_rule("bincount")
def _bincount(call: Call, x: Tensor, weights: Tensor | None, least: Size) -> Tensor:
    call.graph.require_le(0, least, "bincount's minlength is negative")
    size = (extreme(x.to(DType.i64), [0], "max").maximum(-1) + 1).maximum(least)
    reveal_size(size, call.shape[0])
    return _Along.slices(call.full(0), 0, x).write(1 if weights is None else weights, "add")
