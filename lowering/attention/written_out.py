"""Attention that a program spells out: a product, pointwise ops, a softmax, and another product."""

import itertools
from collections.abc import Callable
from functools import cache, partial

from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter

from ...dialects import host, prim, scalar
from ...dialects.attention import HEAD, KEY, QUERY, WIDEST, AttentionOp
from ...ir.builder import Builder, replace
from ...ir.dtypes import DType
from ...ir.layout import as_strided, dense_strides, flatten, memory_order, offset_of, unflatten
from ...ir.op import name_value
from ...ir.ranges import Ranges
from ...ir.symbolic import FloorDiv, Shape, Size, dims, free_symbols, is_symbolic, product, substitute
from ...ir.types import dtype_of, shape_of, tensor_type, type_of
from ..accesses import is_fusible
from .absorb import Absorber, Element, stored
from .softmax import SoftmaxMatcher


def replace_written_out(last: prim.MatmulOp, ranges: Ranges) -> AttentionOp | None:
    """None unless `last` was the end of an attention. In f32 the library's products are faster than ours."""
    *batch, queries, keys = shape_of(last.left)
    shape = (*_batches_and_heads(last.left), queries, keys)
    has_keys = keys == queries or ranges.proves_le(1, keys)  # with none, the result would be zeros and not NaNs
    if dtype_of(last.left) not in (DType.f16, DType.bf16) or 0 in shape or not has_keys:
        return None
    own = ranges.over(shape)
    place = own.simplify_all(unflatten(flatten(dims(2), shape[:2]), tuple(batch)))
    if (softmax := SoftmaxMatcher(own, keys).match(Element(last.left, (*place, QUERY, KEY)))) is None:
        return None
    scores, empty = softmax
    found = _products_in(scores, last, own)
    if found is None or dtype_of(found[0].value.owner.operands[0]) is not dtype_of(last.left):  # type: ignore[union-attr]
        return None
    products, needed = found
    first, first_place = products.value.owner, products.index_[:-2]
    assert isinstance(first, prim.MatmulOp)
    widths = first.depth, shape_of(last.right)[-1]
    if any(is_symbolic(width) or not 0 < width <= WIDEST for width in widths):
        return None

    builder = Builder.before(last)
    region = Absorber(shape, ranges, builder)
    region.needed, region.known = needed, {products: region.products}
    region.builder.add(prim.YieldOp.make([region.at(*scores), region.constant(True, DType.i1)]))
    row, column = dims(4)[2:]
    elements = Element(first.left, (*first_place, row, column)), Element(first.right, (*first_place, column, row))
    inputs = _inputs(builder, ranges, shape, widths, [*elements, Element(last.right, (*place, row, column))])
    inputs += [stored(builder, value) for value in region.captured]
    types = [tensor_type((*shape[:3], widths[1]), dtype_of(last.left)), *[tensor_type(shape[:3], DType.f32)] * 2]
    op = builder.add(AttentionOp.make(inputs, types, [region.block], empty=empty))
    _give_result(last, name_value(op.results[0], "attended"), ranges)
    return op


def _batches_and_heads(weights: SSAValue) -> tuple[Size, Size]:
    """As the softmax had them, before any reshape for a `bmm`."""
    batch = shape_of(weights)[:-2]
    if isinstance(weights.owner, prim.ViewOp) and product(earlier := shape_of(weights.owner.source)[:-2]) == product(
        batch
    ):
        batch = max(batch, earlier, key=len)
    return (batch[0], product(batch[1:])) if len(batch) > 1 else (1, product(batch))


def _products_in(scores: Element, last: prim.MatmulOp, ranges: Ranges) -> tuple[Element, set[SSAValue]] | None:
    """The product that each score comes from, and the values on the way, if nothing but the attention needs them."""
    pending, reached = [scores], set[Element]()
    while pending:
        if (element := pending.pop().behind_views(ranges)) not in reached:
            reached.add(element)
            if isinstance(op := element.value.owner, scalar.ElementwiseOp):
                pending += [Element(operand, element.index_) for operand in op.operands]
    position = ranges.simplify_all((QUERY, KEY))
    candidates = [
        each
        for each in reached
        if isinstance(each.value.owner, prim.MatmulOp)
        and each.index_[-2:] == position
        and free_symbols(*each.index_[:-2]).isdisjoint((QUERY, KEY))
    ]
    if len(candidates) != 1 or (needed := _only_leads_to(candidates[0].value, last)) is None:
        return None
    # Whatever else comes from the product would be computed from all of it, as a bias from each row's mean is.
    others = [
        each.value for each in reached - {candidates[0]} if not isinstance(each.value.owner, scalar.ElementwiseOp)
    ]
    return (candidates[0], needed) if needed.isdisjoint(others) else None


def _only_leads_to(value: SSAValue, last: prim.MatmulOp) -> set[SSAValue] | None:
    pending, reached = [value], {value}
    while pending:
        for use in pending.pop().uses:
            user: Operation = use.operation
            if user is last and use.index == 0:
                continue
            if not isinstance(user, scalar.ElementwiseOp | prim.ViewOp | prim.ReduceOp):
                return None
            pending += [result for result in user.results if result not in reached]
            reached.update(user.results)
    return reached


def _inputs(builder: Builder, ranges: Ranges, shape: Shape, widths: Shape, elements: list[Element]) -> list[SSAValue]:
    """Queries, keys and values in memory. Keys and values that are repeated for a group of heads are taken once."""
    shapes = [(*shape[:3], widths[0]), *((*shape[:2], shape[3], width) for width in widths)]
    elements = [each.behind_views(ranges.over(own)) for each, own in zip(elements, shapes)]
    if (group := _group_of([at for each in elements[1:] for at in each.index_], shape[1])) > 1:
        for position in (1, 2):
            shapes[position] = (shape[0], shape[1] // group, *shapes[position][2:])
            index = tuple(substitute(at, {HEAD: HEAD * group}) for at in elements[position].index_)
            elements[position] = Element(elements[position].value, ranges.over(shapes[position]).simplify_all(index))
    store = cache(partial(stored, builder))
    return [_in_memory(builder, ranges, each, own, store) for each, own in zip(elements, shapes)]


def _group_of(index: list[Size], heads: Size) -> int:
    quotients = {atom for at in filter(is_symbolic, index) for atom in at.atoms(FloorDiv) if atom.args[0] == HEAD}
    if len(quotients) != 1 or is_symbolic(heads) or not (quotient := quotients.pop()).args[1].is_Integer:
        return 1
    is_only_use = HEAD not in free_symbols(*(at.xreplace({quotient: 0}) for at in filter(is_symbolic, index)))
    return int(quotient.args[1]) if is_only_use and heads % quotient.args[1] == 0 else 1


def _in_memory(
    builder: Builder, ranges: Ranges, element: Element, shape: Shape, store: Callable[[SSAValue], SSAValue]
) -> SSAValue:
    """A window on the memory of its source if strides can say that, and else a copy."""
    source, type_ = element.value, type_of(element.value)
    layout = as_strided(ranges.over(shape).simplify(offset_of(element.index_, type_.strides)), 4)
    if (
        layout is None
        or not all(ranges.proves_le(0, step) for step in layout[0])
        or (is_fusible(source.owner) and ranges.hint(type_.numel) > 4 * ranges.hint(product(shape)))
    ):
        dense = [tensor_type(shape, type_.dtype)]
        view = builder.value(prim.ViewOp.make([source], dense, index=list(element.index_)))
        return builder.value(prim.MaterializeOp.make([view], dense))
    return builder.value(
        host.ViewOp.make([store(source)], [tensor_type(shape, type_.dtype, layout[0])], offset=layout[1])
    )


def _give_result(last: prim.MatmulOp, output: SSAValue, ranges: Ranges) -> None:
    builder, shape = Builder.before(last), shape_of(last.result)
    *place, row, column = dims(len(shape))
    index = *unflatten(flatten(tuple(place), shape[:-2]), shape_of(output)[:2]), row, column
    types = [tensor_type(shape, dtype_of(output))]
    view = builder.value(prim.ViewOp.make([output], types, index=list(ranges.over(shape).simplify_all(index))))
    replace(last, builder.value(scalar.cast(view, DType.f32)))


def lay_out_result(op: AttentionOp, ranges: Ranges) -> None:
    """As the program wants it stored, which saves a copy, or else as the queries are. Its users are still all pure."""
    output, shape = op.results[0], shape_of(op.results[0])
    value, index = output, dims(4)
    if isinstance(view := output.get_user_of_unique_use(), prim.ViewOp):
        value, index = view.result, tuple(view.index)
    stores = [use.operation for use in value.uses if isinstance(use.operation, prim.MaterializeOp)]
    order = [dim for dim in memory_order(type_of(op.operands[0]).strides, ranges) if dim != 3]
    strides, fitting = dense_strides(shape, (*order, 3)), None
    for store, order in itertools.product(stores[:1], itertools.permutations(range(3))):
        wanted, own = type_of(store.result), dense_strides(shape, (*order, 3))
        offsets = offset_of(index, own), offset_of(dims(wanted.rank), wanted.strides)
        if wanted.numel == product(shape) and ranges.over(wanted.shape).proves_equal(*offsets):
            strides, fitting = own, store
    output = Rewriter.replace_value_with_new_type(output, tensor_type(shape, op.dtype, strides))
    if fitting is not None:
        replace(fitting, Builder.before(fitting).value(host.ViewOp.make([output], fitting.result_types)))
