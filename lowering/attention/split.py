"""Attention over several parts of the keys at once, and the reduction that joins their results."""

import math
from collections.abc import Sequence
from functools import partial

from ...dialects import prim
from ...dialects.attention import AttentionOp
from ...ir.builder import Builder, replace
from ...ir.dtypes import DType
from ...ir.op import name_value
from ...ir.ranges import Ranges
from ...ir.symbolic import dims
from ...ir.types import shape_of, tensor_type
from ..decompose.tensors import Graph, Tensor, apply, reduce, where
from .jobs import LOG2_E


def split_keys(op: AttentionOp, splits: int, ranges: Ranges) -> None:
    builder = Builder.before(op)
    graph, types = Graph(builder, ranges), [tensor_type((splits, *shape_of(each)), DType.f32) for each in op.results]
    settings = op.settings() | {"splits": splits, "empty": "zero"}
    parts = builder.add(AttentionOp.make(op.operands, types, [op.body.detach_block(0)], **settings))
    outputs, totals, peaks = (Tensor(graph, name_value(result, "split")) for result in parts.results)
    factor = op.factor * LOG2_E

    def joined(*inputs: Tensor) -> list[Tensor]:
        results = reduce(inputs, [0], partial(_join, factor), [-math.inf, 0.0, 0.0][: len(inputs)])
        return [result.reshape(result.shape[1:]) for result in results]

    wide_peaks, wide_totals = (each.view(outputs.shape, dims(4)) for each in (peaks, totals))
    top, total, weighted = joined(wide_peaks, wide_totals, outputs * wide_totals)
    output = where(top.eq(-math.inf), math.nan if op.empty == "nan" else 0.0, weighted / total).to(op.dtype)
    top, total = joined(peaks, totals)
    results = output, top * factor + apply("log2", total), top * factor
    stores = [prim.MaterializeOp.make([new.value], [old.type]) for new, old in zip(results, op.results)]
    replace(op, *(name_value(builder.value(store), old.name_hint) for store, old in zip(stores, op.results)))


def _join(factor: float, left: Sequence[Tensor], right: Sequence[Tensor]) -> list[Tensor]:
    """Each side is a peak, and sums relative to it. Only differences are scaled, since a mask's peak would overflow."""
    top = left[0].maximum(right[0])
    origin = where(top.eq(-math.inf), 0.0, top)
    shares = [apply("exp2", (side[0] - origin) * factor) for side in (left, right)]
    return [top, *(a * shares[0] + b * shares[1] for a, b in zip(left[1:], right[1:]))]
