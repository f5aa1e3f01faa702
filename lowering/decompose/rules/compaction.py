"""Ops that keep the elements where a mask holds: a sum for their number, then a scan and a scatter in one kernel."""

from collections.abc import Sequence

from ....dialects import host, prim
from ....ir.dtypes import DType
from ....ir.literals import Ref
from ....ir.symbolic import Size, dims, gathered, is_symbolic
from ....ir.types import NumberType, tensor_type
from ..registry import Call, sizing_rule
from ..tensors import Tensor, Unsupported, apply, broadcast_shape, replaced, scan
from .reductions import accumulator, count_true


def reveal_size(value: Tensor, size: Size) -> None:
    """Reads a number back to the host, where it becomes `size`."""
    if not is_symbolic(size) or not size.is_Symbol:
        raise Unsupported("the size of its result is not a size of its own")
    settings = {"callee": "aten.item.default", "args": [Ref(0)], "library": True, "ordered": True}
    value.graph.builder.add(prim.PrimCallOp.make([value.reshape([]).value], [NumberType(size)], **settings))


def ranks_in(mask: Tensor) -> Tensor:
    """For each true element of a vector, how many come before it."""
    return scan([accumulator(mask, DType.i64, summed=mask.numel)], 0, "add", [0], commutes=True)[0] - 1


def compact(values: Tensor, mask: Tensor, count: Size) -> Tensor:
    """The `values` where `mask` holds, in order. Their number is read back to the host, and becomes `count`."""
    builder, flat = values.graph.builder, [mask.numel]
    values, mask = values.expand(mask.shape).reshape(flat), mask.reshape(flat)
    reveal_size(count_true(mask, [0]), count)
    if mask.numel == 0:
        return values.graph.full((count,), 0, values.dtype)
    places = ranks_in(mask)
    target = builder.value(host.AllocOp.make([], [tensor_type([count], values.dtype)]))
    operands = [target, values.value, mask.value, places.value]
    return values.graph.add(prim.ScatterOp.make(operands, [target.type], index=list(gathered(1)), unique=True))


def _positions(mask: Tensor, count: Size) -> Tensor:
    """Where `mask` holds, counted through all its dimensions."""
    return compact(mask.graph.iota((mask.numel,), dims(1)[0]).reshape(mask.shape).to(DType.i64), mask, count)


def coordinates_of(positions: Tensor, shape: Sequence[Size]) -> list[Tensor]:
    coordinates = []
    for size in reversed(shape[1:]):
        coordinates.append(apply("rem", positions, size or 1))
        positions = apply("quot", positions, size or 1)
    return [positions, *reversed(coordinates)]


@sizing_rule("nonzero", "argwhere")
def _nonzero(call: Call, x: Tensor) -> Tensor:
    positions = _positions(x.to(DType.i1), call.shape[0])
    row, column = dims(2)
    result = call.full(0)
    for dim, coordinate in enumerate(coordinates_of(positions, x.shape)[: x.rank]):
        result = (
            coordinate.view((call.shape[0], 1), [row]).pad([row, column - dim], result)
            if x.rank > 1
            else coordinate.reshape(call.shape)
        )
    return result


@sizing_rule("masked_select")
def _masked_select(call: Call, x: Tensor, mask: Tensor) -> Tensor:
    return compact(x, mask.expand(broadcast_shape(x.shape, mask.shape)), call.shape[0])


@sizing_rule("index")
def _index_by_mask(call: Call, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    (start, mask), *others = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if others:
        raise Unsupported("it combines a mask with other indices")
    count, mask = call.shape[start], mask.to(DType.i1)
    if mask.rank == x.rank:
        return compact(x, mask, count)
    index = dims(len(call.shape))
    positions = _positions(mask, count).view(call.shape, [index[start]])
    flat = x.reshape((*x.shape[:start], mask.numel, *x.shape[start + mask.rank :]))
    return flat.gather(call.shape, lambda position: replaced(index, start, position), positions)
