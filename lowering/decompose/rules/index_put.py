"""`x[indices] = values` and `x[indices] += values`, where the indices are tensors of positions, masks and `None`s."""

from collections.abc import Sequence
from typing import Any

from ....ir.dtypes import DType
from ....ir.symbolic import Size, dims, gathered
from ..registry import Call, rule
from ..tensors import Tensor, Unsupported, broadcast_shape, where
from .compaction import coordinates_of, ranks_in
from .indexing import wrapped
from .reductions import count_true
from .scatters import PLACE, combine_into


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (DType.i1, DType.ui8)


@rule("index_put", "_unsafe_index_put", "_index_put_impl")
def _index_put(
    call: Call, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool, *_: Any
) -> Tensor:
    """`x[:, i, mask] = v` writes at `[d0, g0, g1]`, where `g0` is from `i` and `g1` lists where the mask holds.

    That list is made only if the other operands show its length. Otherwise all selected places get the same values.
    """
    given, dim = dict[int, Tensor](), 0  # by the first dimension that each indexes
    for index in indices:
        given |= {} if index is None else {dim: index}
        dim += index.rank if index is not None and _is_mask(index) else 1
    masks = {dim: index.to(DType.i1) for dim, index in given.items() if _is_mask(index)}
    if not given or any(mask.rank == 0 for mask in masks.values()):
        raise Unsupported("its index has no dimension to stand for")
    for dim, mask in masks.items():
        for own_size, size in zip(mask.shape, x.shape[dim:]):
            x.graph.require_equal(own_size, size)
    positions = {dim: wrapped(index, x.shape[dim]) for dim, index in given.items() if dim not in masks}
    indexed = sorted([*positions, *(dim + step for dim, mask in masks.items() for step in range(mask.rank))])
    others = [dim for dim in range(x.rank) if dim not in indexed]
    # The indices' own dimensions replace those that they index if these are adjacent, and otherwise come first.
    first = indexed[0] if indexed[-1] - indexed[0] < len(indexed) else 0
    trailing = len(others) - first

    # A mask stands for as many positions as it holds true, which only the other operands can tell.
    last_sizes = [index.shape[-1:] for index in positions.values()]
    (count,) = (
        broadcast_shape((1,), values.shape[: max(values.rank - trailing, 0)][-1:], *last_sizes) if masks else (1,)
    )
    condition = None
    for dim, mask in masks.items():
        if count != 1:
            flat = _true_positions(mask, count, may_broadcast=any(size == (count,) for size in last_sizes))
        elif len(masks) > 1:
            raise Unsupported("nothing shows how many elements its masks select")
        elif positions:
            flat, condition = x.graph.iota((mask.numel,), dims(1)[0]), mask.reshape((mask.numel,))
        else:
            return _put_under_mask(x, dim, mask, values, accumulate)
        positions |= dict(enumerate(coordinates_of(flat, mask.shape), dim))

    def spread(index: Tensor) -> Tensor:
        return index.reshape((*index.shape, *(1,) * trailing))

    sizes = [x.shape[dim] for dim in others]
    shape = (*sizes[:first], *broadcast_shape(*(index.shape for index in positions.values())), *sizes[first:])
    own = dims(len(shape))
    index = dict(zip(others, (*own[:first], *own[len(own) - trailing :]))) | dict(zip(positions, gathered(x.rank)))
    return combine_into(
        x,
        _without_leading_ones(values, len(shape)).expand(shape),
        "add" if accumulate else "set",
        [index[dim] for dim in range(x.rank)],
        *map(spread, positions.values()),
        mask=None if condition is None else spread(condition),
    )


def _without_leading_ones(values: Tensor, rank: int) -> Tensor:
    return values.reshape(values.shape[max(values.rank - rank, 0) :])


def _put_under_mask(x: Tensor, dim: int, mask: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    """Where all selected places get the same values, nothing needs to be scattered."""
    after = x.rank - dim - mask.rank
    values = _without_leading_ones(values, dim + 1 + after)
    cut = max(values.rank - after, 0)
    values = values.reshape((*values.shape[:cut], *(1,) * (mask.rank - 1 if cut else 0), *values.shape[cut:]))
    mask, values = mask.reshape((*mask.shape, *(1,) * after)), values.to(x.dtype)
    return where(mask, x.widen() + values.widen(), x.widen()) if accumulate else where(mask, values, x)


def _true_positions(mask: Tensor, count: Size, may_broadcast: bool) -> Tensor:
    """Where `mask` holds, counted through all its dimensions. If that is not `count` times, they are out of range."""
    mask, graph = mask.reshape((mask.numel,)), mask.graph
    each, found = graph.iota(mask.shape, dims(1)[0]), count_true(mask, [0])
    positions = each.graph.full((count,), mask.numel, each.dtype)
    positions = positions.scatter(each, [PLACE], ranks_in(mask), mask=mask, unique=True)
    return where(found.eq(1), positions.view((1,), [0]), positions) if may_broadcast else positions


@rule("_unsafe_masked_index_put_accumulate")
def _masked_put(call: Call, x: Tensor, mask: Tensor, indices: Sequence[Tensor | None], values: Tensor) -> Tensor:
    clamped = [
        None if index is None else index.maximum(-size).minimum(size - 1) for index, size in zip(indices, x.shape)
    ]
    return _index_put(call, x, clamped, where(mask, values, 0), True)


@rule("masked_scatter")
def _masked_scatter(call: Call, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    mask = mask.to(DType.i1).expand(call.shape).reshape((call.results[0].numel,))
    # One more element than the source has, for the places that the mask leaves out to read.
    padded = source.reshape((source.numel,)).pad([dims(1)[0] - 1], x.graph.full((source.numel + 1,), 0, x.dtype))
    taken = padded.gather(mask.shape, lambda place: [place], where(mask, ranks_in(mask) + 1, 0))
    return where(mask.reshape(call.shape), taken.reshape(call.shape), x)
