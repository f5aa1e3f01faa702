"""Attention over several parts of the keys at once, and the reduction that joins their results."""

import math
from collections.abc import Sequence

from ...dialects import prim
from ...dialects.attention import AttentionOp
from ...ir.builder import Builder, replace
from ...ir.dtypes import DType
from ...ir.op import name_value
from ...ir.ranges import Ranges
from ...ir.symbolic import dims
from ...ir.types import shape_of, tensor_type
from ..decompose.tensors import Graph, Tensor, apply, reduce, where


def split_keys(op: AttentionOp, splits: int, ranges: Ranges) -> None:
    builder = Builder.before(op)
    graph, types = Graph(builder, ranges), [tensor_type((splits, *shape_of(each)), DType.f32) for each in op.results]
    settings = op.settings() | {"splits": splits, "empty": "zero"}
    parts = builder.add(AttentionOp.make(op.operands, types, [op.body.detach_block(0)], **settings))
    outputs, log_sums, peaks = (Tensor(graph, name_value(result, "split")) for result in parts.results)

    def joined(*values: Tensor) -> list[Tensor]:
        inputs = [values[0], values[0].like(1.0), *values[1:]]
        results = reduce(inputs, [0], _join, [-math.inf, 0.0, 0.0][: len(inputs)])
        return [result.reshape(result.shape[1:]) for result in results]

    top, total, weighted = joined(log_sums.view(outputs.shape, dims(4)), outputs)
    output = where(top.eq(-math.inf), math.nan if op.empty == "nan" else 0.0, weighted / total).to(op.dtype)
    top, total = joined(log_sums)
    (peak,) = reduce([peaks], [0], "max", [-math.inf])
    results = output, top + apply("log2", total), peak.reshape(top.shape)
    stores = [prim.MaterializeOp.make([new.value], [old.type]) for new, old in zip(results, op.results)]
    replace(op, *(name_value(builder.value(store), old.name_hint) for store, old in zip(stores, op.results)))


def _join(left: Sequence[Tensor], right: Sequence[Tensor]) -> list[Tensor]:
    """Each side is a power of 2, and sums in that unit."""
    top = left[0].maximum(right[0])
    origin = where(top.eq(-math.inf), 0.0, top)
    shares = [apply("exp2", side[0] - origin) for side in (left, right)]
    return [top, *(a * shares[0] + b * shares[1] for a, b in zip(left[1:], right[1:]))]
