"""Concatenation and padding: chains of `prim.pad`, each of which reads its source only where that is in range."""

from collections.abc import Sequence
from typing import Any

from ....dialects import prim
from ....ir.dtypes import DType
from ....ir.symbolic import Shape, Size, dims, maximum, minimum, mod
from ..registry import Call, Rule, rule
from ..tensors import Tensor, Unsupported, replaced
from .promotion import common_dtype

_LONGEST_CHAIN = 16  # every element tests each link, so longer lists are joined in stages


def concatenate(parts: Sequence[Tensor], dim: int) -> Tensor:
    graph = parts[0].graph
    if len(parts) > _LONGEST_CHAIN:
        stages = [concatenate(parts[at : at + _LONGEST_CHAIN], dim) for at in range(0, len(parts), _LONGEST_CHAIN)]
        return concatenate([graph.add(prim.MaterializeOp.make([part.value], [part.type])) for part in stages], dim)
    if len(parts) == 1:
        return parts[0]
    start = graph.ranges.simplify(sum(part.shape[dim] for part in parts))
    result = graph.full(replaced(parts[0].shape, dim, start), 0, parts[0].dtype)
    index = dims(result.rank)
    for part in reversed(parts):
        start -= part.shape[dim]
        result = part.pad(replaced(index, dim, index[dim] - start), result)
    return result


@rule("cat", "concat", "concatenate")
def _cat(call: Call, parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    # An empty vector may stand among tensors of any rank.
    return concatenate([part.to(call.dtype) for part in parts if 0 not in part.shape], dim % len(call.shape))


@rule("stack")
def _stack(call: Call, parts: Sequence[Tensor], dim: int) -> Tensor:
    return _cat(call, [part.reshape(replaced(call.shape, dim % len(call.shape), 1)) for part in parts], dim)


def _stacking(dim: int, low_ranks: dict[int, Shape]) -> Rule:
    """`low_ranks` gives the shapes that tensors of too few dimensions take, with -1 for each dimension of their own."""

    def raised(part: Tensor) -> Tensor:
        own = iter(part.shape)
        return part.reshape([next(own) if size < 0 else size for size in low_ranks.get(part.rank, (-1,) * part.rank)])

    return lambda call, parts: _cat(call, list(map(raised, parts)), min(dim, len(call.shape) - 1))


rule("vstack", "row_stack")(_stacking(0, {0: (1, 1), 1: (1, -1)}))
rule("hstack")(_stacking(1, {0: (1,)}))
rule("column_stack")(_stacking(1, {0: (1, 1), 1: (-1, 1)}))
rule("dstack")(_stacking(2, {0: (1, 1, 1), 1: (1, -1, 1), 2: (-1, -1, 1)}))


@rule("block_diag")
def _block_diag(call: Call, blocks: Sequence[Tensor]) -> Tensor:
    (row, column), result = dims(2), call.full(0)
    for block in blocks:
        block = block.reshape((1, 1, *block.shape)[-2:])
        result = block.to(call.dtype).pad([row, column], result)
        row, column = row - block.shape[0], column - block.shape[1]
    return result


@rule("cartesian_prod")
def _cartesian_prod(call: Call, vectors: Sequence[Tensor]) -> Tensor:
    shape = (*(vector.numel for vector in vectors), 1)
    columns = [vector.view(shape, [position]) for vector, position in zip(vectors, dims(len(vectors)))]
    return concatenate(columns, len(vectors)).reshape(call.shape)


@rule("diff")
def _diff(call: Call, x: Tensor, times: int, dim: int, before: Tensor | None, after: Tensor | None) -> Tensor:
    parts, dim = [part for part in (before, x, after) if part is not None], x.axis(dim)
    if times:
        x = concatenate([part.to(common_dtype(*parts)) for part in parts], dim).widen()
    for _ in range(times):
        later, earlier = (x.along(dim, x.shape[dim] - 1, lambda at, by=by: at + by) for by in (1, 0))
        x = later ^ earlier if x.dtype is DType.i1 else later - earlier
    return x


def _padding_by_dimension(x: Tensor, amounts: Sequence[Size]) -> list[tuple[Size, Size]]:
    """(before, after) for each dimension, from a flat list that starts at the last."""
    pairs = list(zip(amounts[::2], amounts[1::2]))
    return [(0, 0)] * (x.rank - len(pairs)) + pairs[::-1]


@rule("constant_pad_nd")
def _constant_pad(call: Call, x: Tensor, amounts: Sequence[Size], value: Any) -> Tensor:
    pairs = _padding_by_dimension(x, amounts)
    for size, (before, after) in zip(x.shape, pairs):
        cropped = x.graph.ranges.simplify(maximum(-before, 0) + maximum(-after, 0))
        x.graph.require_le(cropped, size, "a dimension is too short for its negative padding")
    index = [at - before for at, (before, _) in zip(dims(x.rank), pairs)]
    return x.pad(index, call.full(value or 0))


def _source_position(mode: str, at: Size, size: Size, before: Size, after: Size) -> Size:
    if mode == "replicate":
        return minimum(maximum(at - before, 0), size - 1)
    if mode == "reflect":
        distance = maximum(at - before, before - at)
        return minimum(distance, 2 * (size - 1) - distance)
    if mode == "circular":  # negative amounts crop first, and what is left wraps around
        kept = size + minimum(before, 0) + minimum(after, 0)
        return maximum(-before, 0) + mod(at - maximum(before, 0) + kept, kept)
    raise Unsupported(f"it pads in the mode '{mode}'")


@rule("pad")
def _pad(call: Call, x: Tensor, amounts: Sequence[Size], mode: str, value: Any = None) -> Tensor:
    if mode == "constant":
        return _constant_pad(call, x, amounts, value)
    axes = list(zip(dims(x.rank), x.shape, _padding_by_dimension(x, amounts)))
    for _, size, pair in axes:
        if pair != (0, 0):
            least = {"reflect": maximum(*pair) + 1, "circular": maximum(*pair)}.get(mode, 1)
            x.graph.require_le(maximum(least, 1), size, f"a dimension is too short for its {mode} padding")
    return x.view(
        call.shape, [at if pair == (0, 0) else _source_position(mode, at, size, *pair) for at, size, pair in axes]
    )


for _rank in (1, 2, 3):
    rule(f"reflection_pad{_rank}d")(lambda call, x, amounts: _pad(call, x, amounts, "reflect"))
    rule(f"replication_pad{_rank}d")(lambda call, x, amounts: _pad(call, x, amounts, "replicate"))
