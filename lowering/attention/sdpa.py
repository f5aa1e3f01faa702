"""`scaled_dot_product_attention` as `prim.attention`, where that beats the library's kernels."""

import math
from typing import Any

from ...dialects import host, prim, scalar
from ...dialects.attention import QUERY, TEMPLATE_ROWS, AttentionOp, problem_with
from ...ir.builder import Builder, replace
from ...ir.dtypes import DType
from ...ir.op import name_value
from ...ir.ranges import Ranges
from ...ir.symbolic import dims, product
from ...ir.types import dtype_of, shape_of, tensor_type, type_of
from .absorb import Absorber, stored
from .copies import repeats_of
from .regions import reads_by_score
from .schedule import FEW_QUERIES
from .template import can_be_copied, why_no_template

CALLEE = "aten.scaled_dot_product_attention.default"
_PARAMETERS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
_FEWEST_OPERATIONS = 10**10


def replace_sdpa(call: prim.PrimCallOp, ranges: Ranges, target: host.TargetOp, always: bool) -> str | None:
    """Gives the reason if it leaves the call as it is."""
    args, kwargs = call.arguments(call.operands.__getitem__, lambda leaf: leaf)
    given: dict[str, Any] = dict(zip(_PARAMETERS, args)) | kwargs
    inputs, mask, is_causal = [given[name] for name in _PARAMETERS[:3]], given.get("attn_mask"), given.get("is_causal")
    if problem := problem_with(*inputs) or _problem_with_options(call, given):
        return problem
    shape, builder = (*shape_of(inputs[0])[:3], shape_of(inputs[1])[2]), Builder.before(call)
    region = Absorber(shape, ranges, builder)
    scale = 1 / math.sqrt(shape_of(inputs[0])[3]) if given.get("scale") is None else given["scale"]
    scores, is_seen = region.apply("mul", region.products, region.constant(scale, DType.f32)), None
    if mask is not None:
        index = tuple(0 if size == 1 else at for size, at in zip(shape_of(mask)[::-1], dims(4)[::-1]))[::-1]
        if isinstance(mask.owner, prim.MaterializeOp) and region.goes_in(mask.owner.source):
            mask = mask.owner.source
        if dtype_of(mask) is DType.i1:
            is_seen = region.at(mask, index)
        else:
            scores = region.apply("add", scores, region.builder.value(scalar.cast(region.at(mask, index), DType.f32)))
    region.builder.add(prim.YieldOp.make([scores, is_seen or region.constant(True, DType.i1)]))

    types = [call.results[0].type, *[tensor_type(shape[:3], DType.f32)] * 2]
    window = [0, QUERY + 1] if is_causal else None
    op = AttentionOp.make([*inputs, *region.captured], types, [region.block], window=window)
    # With few queries, to repeat the keys and values for the library would take several times as long as attending.
    saves_copies = ranges.hint(shape[2]) <= FEW_QUERIES and repeats_of(op, ranges) > 1
    if not (always or saves_copies) and (reason := why_no_template(op, ranges, target) or _why_slower(op, ranges)):
        op.erase()
        return reason
    op.operands = [stored(builder, operand) for operand in op.operands]
    replace(call, name_value(builder.add(op).results[0], "attended"))
    return None


def _problem_with_options(call: prim.PrimCallOp, given: dict[str, Any]) -> str | None:
    if given.get("dropout_p"):
        return "it has dropout"
    if not isinstance(given.get("scale"), int | float | None) or not isinstance(given.get("is_causal", False), bool):
        return "an option is known only at run time"
    types = [type_of(value) for value in (*call.operands, *call.results)]
    if any(type_.device or not type_.dtype.is_computable for type_ in types):
        return "it takes a tensor on another device, or of a dtype that kernels do not work on"
    expected = (*shape_of(given["query"])[:3], shape_of(given["value"])[3]), dtype_of(given["query"])
    return None if (types[-1].shape, types[-1].dtype) == expected else "its queries are broadcast or converted"


def _why_slower(op: AttentionOp, ranges: Ranges) -> str | None:
    if not ranges.proves_le(TEMPLATE_ROWS, op.shape[2]):
        return f"it may have fewer than {TEMPLATE_ROWS} queries"
    if 2 * ranges.hint(product(op.shape)) * sum(op.widths) < _FEWEST_OPERATIONS:
        return "it is too small to repay the building of a kernel"
    if not all(can_be_copied(type_of(operand), ranges) for operand in op.operands[:3]):
        return "its inputs would have to be copied"
    return "it reads its mask for each score" if reads_by_score(op) else None
