"""The `merge-products` pass: several small products of one input, as attention's three are, become one."""

from collections.abc import Iterator
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument, Operation, SSAValue
from xdsl.passes import ModulePass

from ..dialects import host, prim
from ..dialects.program import main_of, processors_of, ranges_of, signature_of
from ..ir.builder import Builder
from ..ir.layout import is_dense, memory_order, offset_of, unflatten
from ..ir.op import source_of
from ..ir.ranges import Ranges
from ..ir.remarks import remark
from ..ir.symbolic import dims
from ..ir.types import dtype_of, shape_of, type_of
from .decompose.tensors import Graph, Tensor
from .linears import Linear, linear_of
from .matmul.operands import Operand
from .matmul.storing import in_memory, seen_through_views
from .simplify import simplify_block

_TILE = 128  # a product with fewer such tiles than the GPU has processors leaves some idle
_PRODUCT, _KERNEL = 3.5, 1.5  # the microseconds that such a product takes at least, and any kernel
_BYTES_A_MICROSECOND = 3e6
_ALIGNMENT = 8  # columns, so that each part starts on 16 bytes


@dataclass(frozen=True)
class MergeProducts(ModulePass):
    """Joins the weights of small products that share an input, where one product and that copy beat several."""

    name = "merge-products"

    frozen: bool = False  # the weights will be joined only once

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        block, sizes, processors = main_of(op).body.block, ranges_of(op), processors_of(op)
        constants = set[SSAValue](block.args[: len(signature_of(op).weights)] if self.frozen else ())
        groups: dict[object, list[Linear]] = {}
        for product in block.ops:
            if isinstance(product, prim.MatmulOp) and (linear := _small_linear(product, sizes, processors)):
                by_columns = Operand(product, 1, sizes).by_columns
                groups.setdefault((product.left, product.tf32, linear.bias is None, by_columns), []).append(linear)
        chosen = [group for group in groups.values() if _gains(group, constants, sizes)]
        for group in chosen:
            remark(self.name, f"{len(group)} products of one input became one", source_of(group[0].product))
            _merge(group, sizes)
        if chosen:
            simplify_block(block, sizes)


def _small_linear(product: prim.MatmulOp, sizes: Ranges, processors: int) -> Linear | None:
    """One whose weight and bias are arguments, and so exist before any of its fellows runs."""
    *batch, rows, columns = shape_of(product.result)
    if batch or product.fused or not isinstance(columns, int) or columns % _ALIGNMENT:
        return None
    if -(-sizes.hint(rows) // _TILE) * -(-columns // _TILE) >= processors or not (linear := linear_of(product, sizes)):
        return None
    return linear if all(isinstance(value, BlockArgument) for value in _parameters(linear, sizes)) else None


def _parameters(linear: Linear, sizes: Ranges) -> list[SSAValue]:
    return [seen_through_views(linear.product.right, sizes)[0], *filter(None, [linear.bias])]


def _gains(group: list[Linear], constants: set[SSAValue], sizes: Ranges) -> bool:
    weights = [linear.product.right for linear in group]
    traffic = 2 * sum(sizes.hint(type_of(weight).numel) * dtype_of(weight).itemsize for weight in weights)
    is_free = all(value in constants for linear in group for value in _parameters(linear, sizes))
    joining = 0 if is_free else _KERNEL * len(_parameters(group[0], sizes)) + traffic / _BYTES_A_MICROSECOND
    return (len(group) - 1) * _PRODUCT > joining


def _joined(parts: list[Tensor]) -> Tensor:
    """Along the last dimension."""
    first, start = parts[0], 0
    whole = first.graph.full((*first.shape[:-1], sum(part.shape[-1] for part in parts)), 0, first.dtype)
    for part in parts:
        *others, last = dims(first.rank)
        whole, start = part.pad([*others, last - start], whole), start + part.shape[-1]
    return whole


def _merge(group: list[Linear], sizes: Ranges) -> None:
    first, builder = group[0].product, Builder.before(group[0].product)
    graph = Graph(builder, sizes)

    def weight_of(linear: Linear) -> Tensor:
        source, index = seen_through_views(linear.product.right, sizes)
        return Tensor(graph, source).view(shape_of(linear.product.right), index, is_checked=False)

    weights = in_memory(_joined([*map(weight_of, group)]).value, builder, sizes, Operand(first, 1, sizes).by_columns)
    biases = [Tensor(graph, linear.bias) for linear in group if linear.bias is not None]
    total = group[0].rebuilt(Tensor(graph, first.left), Tensor(graph, weights), _joined(biases) if biases else None)
    stored, start = Tensor(graph, builder.value(prim.MaterializeOp.make([total.value], [total.type]))), 0
    for linear in group:
        row, column = dims(2)
        part = stored.view(shape_of(linear.result), [row, column + start], is_checked=False)
        linear.result.replace_all_uses_with(part.value)
        start += part.shape[-1]
        for store in list(_stores_of(part.value)):
            _read_in_place(store, sizes)


def _stores_of(value: SSAValue) -> Iterator[prim.MaterializeOp]:
    for user in [use.operation for use in value.uses]:
        if isinstance(user, prim.ViewOp):
            yield from _stores_of(user.result)
        elif isinstance(user, prim.MaterializeOp):
            yield user


def _is_attention(op: Operation) -> bool:
    return isinstance(op, prim.PrimCallOp) and op.callee == "aten.scaled_dot_product_attention.default"


def _read_in_place(store: prim.MaterializeOp, sizes: Ranges) -> None:
    """Attention takes any strides between its rows, so it needs no copy of its part."""
    layout = type_of(store.result)
    for window in [use.operation for use in store.result.uses]:
        if not isinstance(window, host.ViewOp) or not is_dense(layout.shape, layout.strides, sizes):
            continue
        if all(_is_attention(use.operation) for use in window.result.uses):
            builder, type_ = Builder.before(window), type_of(window.result)
            place = offset_of(dims(type_.rank), type_.strides) + window.offset
            index = unflatten(place, layout.shape, memory_order(layout.strides, sizes))
            value = Tensor(Graph(builder, sizes), store.source).view(type_.shape, index, is_checked=False).value
            window.result.replace_all_uses_with(in_memory(value, builder, sizes))
