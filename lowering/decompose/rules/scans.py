"""Running sums, products, extremes and user-defined combinations."""

import math
from collections.abc import Sequence
from typing import Any

from xdsl.ir import Block, SSAValue

from ....dialects.aten import AtenCallOp
from ....ir.builder import terminator
from ....ir.symbolic import dims
from ....ir.types import TensorType, dtype_of, shape_of, tensor_type
from ..registry import POINTWISE, RULES, Call, rule
from ..schemas import schema_of
from ..tensors import Combine, Tensor, Unsupported, scan, where
from .reductions import accumulator, add_exponentials, finish_exponentials, start_exponentials


@rule("cumsum")
def _cumsum(call: Call, x: Tensor, dim: int) -> Tensor:
    length = x.shape[dim] if x.rank else 1
    return scan([accumulator(x, call.dtype, summed=length)], dim, "add", [0], commutes=True)[0]


@rule("cumprod")
def _cumprod(call: Call, x: Tensor, dim: int) -> Tensor:
    return scan([accumulator(x, call.dtype)], dim, "mul", [1], commutes=True)[0]


@rule("logcumsumexp", "_logcumsumexp")
def _logcumsumexp(call: Call, x: Tensor, dim: int) -> Tensor:
    # Carrying (maximum, sum scaled by it) takes one logarithm for each element, instead of one for each combination.
    peak, total = scan(start_exponentials(x.widen()), dim, add_exponentials, [-math.inf, 0.0], commutes=True)
    return finish_exponentials(peak, total)


def _running_extreme(x: Tensor, dim: int, is_max: bool) -> list[Tensor]:
    """Of equal values the last wins, and a NaN wins until the next NaN."""

    def combine(left: Sequence[Tensor], right: Sequence[Tensor]) -> list[Tensor]:
        takes_right = (right[0] >= left[0] if is_max else right[0] <= left[0]) | right[0].isnan()
        return [where(takes_right, later, earlier) for earlier, later in zip(left, right)]

    x = x.widen()
    positions = x.graph.iota(x.shape, dims(x.rank)[dim] if x.rank else 0)
    return scan([x, positions], dim, combine)


@rule("cummax")
def _cummax(call: Call, x: Tensor, dim: int) -> list[Tensor]:
    return _running_extreme(x, dim, is_max=True)


@rule("cummin")
def _cummin(call: Call, x: Tensor, dim: int) -> list[Tensor]:
    return _running_extreme(x, dim, is_max=False)


@rule("higher_order.associative_scan")
def _associative_scan(call: Call, body: Block, inputs: Sequence[Tensor], captured: Sequence[Any] = ()) -> list[Tensor]:
    shape = inputs[0].shape
    if any(x.shape != shape for x in inputs):
        raise Unsupported("its inputs differ in shape; expand them to one")
    # A captured tensor is the same all along the scan, so it can travel with the values.
    passengers = [x.expand(shape) for x in captured if isinstance(x, Tensor)]
    combine = _pointwise_combine(body, len(inputs), captured)
    return scan([*(x.widen() for x in inputs), *passengers], 0, combine)[: len(inputs)]


def _pointwise_combine(body: Block, count: int, captured: Sequence[Any]) -> Combine:
    """The combine function that PyTorch traced on whole slices, on single values."""

    def combine(left: Sequence[Tensor], right: Sequence[Tensor]) -> list[Tensor]:
        graph, passengers = left[0].graph, iter(right[count:])
        values: dict[SSAValue, Any] = {}

        def define(old: SSAValue, new: Tensor) -> None:
            values[old] = new.to(dtype_of(old), implicit=True)
            values[old].is_zero_dimensional = not shape_of(old)

        extras = [next(passengers) if isinstance(item, Tensor) else item for item in captured]
        for argument, value in zip(body.args, [*left[:count], *right[:count], *extras]):
            define(argument, value) if isinstance(value, Tensor) else values.setdefault(argument, value)
        for op in list(body.ops)[:-1]:
            schema = schema_of(op.callee) if isinstance(op, AtenCallOp) else None
            name = next((name for name in schema.rule_names() if name in RULES), None) if schema else None
            if not isinstance(op, AtenCallOp) or schema is None or name not in POINTWISE or schema.is_in_place:
                raise Unsupported(f"its combine function uses {getattr(op, 'callee', op.name)}, which is not pointwise")
            if not all(isinstance(type_, TensorType) and type_.dtype.is_computable for type_ in op.result_types):
                raise Unsupported("its combine function computes in a dtype that kernels lack")
            arguments = op.arguments([values[operand] for operand in op.operands].__getitem__, lambda leaf: leaf)
            call = Call(graph, tuple(tensor_type((), dtype_of(result)) for result in op.results))
            made = schema.call(RULES[name], call, *arguments)
            for result, value in zip(op.results, [made] if isinstance(made, Tensor) else made):
                define(result, value)
        results = [
            values[value].to(dtype_of(argument)) for value, argument in zip(terminator(body).operands, body.args)
        ]
        return [*(result.widen() for result in results), *right[count:]]

    return combine
