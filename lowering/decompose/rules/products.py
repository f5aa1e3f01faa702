"""Matrix products. Each becomes one `prim.matmul`, with views around it."""

from collections.abc import Sequence
from typing import Any

import torch

from ....dialects import prim
from ....ir.dtypes import DType
from ....ir.symbolic import Shape, Size, dims, is_symbolic, product
from ....ir.types import tensor_type
from ..registry import Call, rule
from ..tensors import Tensor, Unsupported, broadcast_shape


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """The unrounded product of matrices, whose batch dimensions broadcast."""
    if left.dtype is not right.dtype or not left.dtype.is_float:
        raise Unsupported("its operands are not floats of one dtype")
    graph, batch = left.graph, broadcast_shape(left.shape[:-2], right.shape[:-2])
    (rows, depth), (other_depth, columns) = left.shape[-2:], right.shape[-2:]
    if depth != other_depth:
        raise Unsupported("the sizes that it sums over are not known to agree")
    shape, dtype = (*batch, rows, columns), left.dtype.math_type
    if depth == 0:
        return graph.full(shape, 0, dtype)
    if depth == 1:  # as in the angles of a rotary embedding
        return left.widen() * right.widen()
    operands = [x.expand((*batch, *x.shape[-2:])).value for x in (left, right)]
    tf32 = left.dtype is DType.f32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return graph.add(prim.MatmulOp.make(operands, [tensor_type(shape, dtype)], tf32=tf32))


def _rounded(call: Call, total: Tensor) -> Tensor:
    return total.to(call.dtype, implicit=True).reshape(call.shape)


def _as_rows(x: Tensor) -> Tensor:
    return x.reshape((product(x.shape[:-1]), x.shape[-1]))


def _as_matrix(x: Tensor) -> Tensor:
    return x.reshape((x.numel, 1)) if x.rank == 1 else x


@rule("mm.default", "bmm.default", "mv", "matmul", "linalg_matmul")
def _matmul(call: Call, left: Tensor, right: Tensor) -> Tensor:
    if left.rank == right.rank == 1:
        raise Unsupported("it multiplies two vectors")
    is_one_matrix = left.rank == 1 or right.rank <= 2
    return _rounded(call, matmul(_as_rows(left) if is_one_matrix else left, _as_matrix(right)))


@rule("linear")
def _linear(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.rank != 2 or (bias is not None and (bias.rank > 1 or bias.dtype is not x.dtype)):
        raise Unsupported("its weight is no matrix, or its bias no vector of the same dtype")
    total = matmul(_as_rows(x), weight.permute([1, 0]))
    return _rounded(call, total if bias is None else total + bias.widen())


@rule("addmm.default", "baddbmm.default", "addmv")
def _addmm(call: Call, bias: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    factors = (alpha, beta) if beta != 0 else (alpha,)
    if any(is_symbolic(factor) or not 1e-37 < abs(factor) < 1e38 for factor in factors) or bias.dtype is not left.dtype:
        raise Unsupported("a factor is zero, extreme or not constant, or its dtypes differ")
    total = matmul(left, _as_matrix(right)) * alpha
    if beta != 0:  # with a zero, eager ignores even a NaN in the bias
        total = total + (_as_matrix(bias) if right.rank == 1 else bias).widen().expand(total.shape) * beta
    return _rounded(call, total)


@rule("einsum")
def _einsum(call: Call, equation: str, operands: Sequence[Tensor], *, path: Any = None) -> Tensor:
    if len(operands) != 2:
        raise Unsupported("it does not have two operands")
    *inputs, output = _labels(equation, [x.rank for x in operands], len(call.shape))
    sizes: dict[Any, Size] = {}
    for label, size in (pair for labels, x in zip(inputs, operands) for pair in zip(labels, x.shape)):
        sizes[label] = size if sizes.get(label, 1) == 1 else sizes[label]
    summed = [label for label in sizes if label not in output]
    # Where one operand lacks or broadcasts a summed dimension, eager sums the other first. That shows with infinities.
    own_sizes = [dict(zip(labels, x.shape)) for labels, x in zip(inputs, operands)]
    if not summed or any(own.get(label) != sizes[label] for label in summed for own in own_sizes):
        raise Unsupported("it is not a sum over dimensions that both operands have")

    # The result's dimensions are taken in the order in which eager stores them, so that no copy need follow.
    strides = dict(zip(output, map(call.graph.ranges.hint, call.results[0].strides)))
    stored = sorted(output, key=lambda label: -strides[label])
    batch = [label for label in stored if all(label in labels for labels in inputs)]
    last = next((label for label in reversed(stored) if label not in batch and sizes[label] != 1), None)
    if last in inputs[0]:
        inputs, operands = inputs[::-1], operands[::-1]
    rows, columns = ([label for label in stored if label in labels and label not in batch] for labels in inputs)

    def shape_of(labels: Sequence[Any]) -> Shape:
        return tuple(sizes[label] for label in labels)

    def grouped(x: Tensor, labels: list[Any], first: list[Any], second: list[Any]) -> Tensor:
        order = [*batch, *first, *second]
        at = dict(zip(order, dims(len(order))))
        whole = x.view(shape_of(order), [0 if size == 1 else at[label] for label, size in zip(labels, x.shape)])
        return whole.reshape((*shape_of(batch), product(shape_of(first)), product(shape_of(second))))

    total = matmul(grouped(operands[0], inputs[0], rows, summed), grouped(operands[1], inputs[1], summed, columns))
    order = [*batch, *rows, *columns]
    return total.to(call.dtype, implicit=True).reshape(shape_of(order)).permute(list(map(order.index, output)))


def _labels(equation: str, ranks: list[int], result_rank: int) -> list[list[Any]]:
    """A label for each dimension of each operand, and of the result. Those under an ellipsis are -1, -2, ..."""
    written, has_output, output = equation.replace(" ", "").partition("->")
    if not has_output:
        output = "..." + "".join(sorted(char for char in written if char.isalpha() and written.count(char) == 1))

    def expand(term: str, rank: int) -> list[Any]:
        before, _, after = term.partition("...")
        return [*before, *range(len(before) + len(after) - rank, 0), *after]

    return list(map(expand, [*written.split(","), output], [*ranks, result_rank]))
