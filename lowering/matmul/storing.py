"""Putting an operand in memory, and letting the program's own stores share the memory of a result."""

from collections.abc import Iterator

from xdsl.ir import Operation, SSAValue

from ...dialects import host, prim
from ...ir.builder import Builder, replace
from ...ir.layout import as_strided, compose, dense_strides, offset_of
from ...ir.op import name_value
from ...ir.ranges import Ranges
from ...ir.symbolic import Index, Shape, Size, dims
from ...ir.types import dtype_of, shape_of, tensor_type, type_of
from ..accesses import is_fusible


def seen_through_views(value: SSAValue, sizes: Ranges) -> tuple[SSAValue, Index]:
    """The tensor that a value is a view of, or else the value, and the index of each element in it."""
    ranges, index = sizes.over(shape_of(value)), dims(type_of(value).rank)
    while isinstance(value.owner, prim.ViewOp):
        value, index = value.owner.source, compose(tuple(value.owner.index), index)
    return value, ranges.simplify_all(index)


def is_stored(value: SSAValue) -> bool:
    return not is_fusible(value.owner) or isinstance(value.owner, prim.MaterializeOp)


def in_memory(value: SSAValue, builder: Builder, sizes: Ranges, by_columns: bool = False) -> SSAValue:
    """A stored tensor, or a window on one, that holds `value`. A new one runs along its rows, or `by_columns`."""
    (source, index), shape = seen_through_views(value, sizes), shape_of(value)

    def window(strides: Shape) -> tuple[Shape, Size] | None:
        found = as_strided(sizes.over(shape).simplify(offset_of(index, strides)), len(shape))
        return found if found and all(sizes.proves_le(0, step) for step in found[0]) else None

    def within(memory: SSAValue, strides: Shape, offset: Size) -> SSAValue:
        type_ = tensor_type(shape, dtype_of(value), strides)
        if type_ == memory.type and offset == 0:
            return memory
        return name_value(builder.value(host.ViewOp.make([memory], [type_], offset=offset)), memory.name_hint)

    for memory in [source] if is_stored(source) else list(_stores_of(source)):
        if found := window(type_of(memory).strides):
            if memory is not source:
                _move_to_source(memory)
            return within(memory, *found)
    # Storing the source serves its other users too, and repeats nothing that the view broadcasts.
    if not is_stored(source) and sizes.hint(type_of(source).numel) <= sizes.hint(type_of(value).numel):
        for strides in (matrix_strides(shape_of(source), order) for order in (False, True)):
            if (found := window(strides)) and (len(shape) < 2 or found[0][-1 - by_columns] in (0, 1)):
                return within(_store(source, strides, builder), *found)
    return _store(value, matrix_strides(shape, by_columns), builder)


def matrix_strides(shape: Shape, by_columns: bool) -> Shape:
    order = list(range(len(shape)))
    return dense_strides(shape, order[:-2] + order[-2:][::-1] if by_columns else order)


def _store(value: SSAValue, strides: Shape, builder: Builder) -> SSAValue:
    type_ = tensor_type(shape_of(value), dtype_of(value), strides)
    return name_value(builder.value(prim.MaterializeOp.make([value], [type_])), value.name_hint)


def _stores_of(value: SSAValue) -> Iterator[SSAValue]:
    return (use.operation.result for use in value.uses if isinstance(use.operation, prim.MaterializeOp))


def _move_to_source(memory: SSAValue) -> None:
    """The program may store the value only after the product that is to read it."""
    store = memory.owner
    assert isinstance(store, prim.MaterializeOp)
    producer = store.source.owner
    assert isinstance(producer, Operation) and producer.parent is not None
    store.detach()
    producer.parent.insert_op_after(store, producer)


def share_memory(result: SSAValue, sizes: Ranges) -> None:
    """Removes one copy of a call's fresh result that would lay it out just as it lies."""
    pending = [result]
    while pending:
        for user in [use.operation for use in pending.pop().uses]:
            if isinstance(user, prim.ViewOp):
                pending.append(user.result)
            elif isinstance(user, prim.MaterializeOp) and _is_same_layout(user, result, sizes):
                view = host.ViewOp.make([result], user.result_types)
                is_same = user.result.type == result.type
                return replace(
                    user, result if is_same else name_value(Builder.before(user).value(view), result.name_hint)
                )


def _is_same_layout(store: prim.MaterializeOp, memory: SSAValue, sizes: Ranges) -> bool:
    type_, (_, index) = type_of(store.result), seen_through_views(store.source, sizes)
    places = offset_of(index, type_of(memory).strides), offset_of(dims(type_.rank), type_.strides)
    return type_.numel == type_of(memory).numel and sizes.over(type_.shape).proves_equal(*places)
