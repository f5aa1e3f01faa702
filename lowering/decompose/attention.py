"""`flex_attention` as `prim.attention`. Its modifications of one score become a region on all the scores."""

from collections.abc import Callable, Sequence
from typing import Any

from xdsl.ir import Block, SSAValue

from ...dialects import host, prim, scalar
from ...dialects.aten import AtenCallOp
from ...dialects.attention import NO_BLOCKS, AttentionOp, can_modify_scores, problem_with
from ...ir.builder import Builder, erase_unused, terminator
from ...ir.dtypes import DType
from ...ir.op import name_value, source_of
from ...ir.remarks import remark
from ...ir.symbolic import Shape, Size, ceildiv, dims, substitute
from ...ir.types import TensorType, dtype_of, shape_of, tensor_type, type_of
from .aliases import suits_kernels
from .scope import Entry, Scope, in_memory
from .tensors import Graph, Tensor, Unsupported

_SMALLEST_TILE = 16


def lower_flex_attention(scope: Scope, op: AtenCallOp, translate: Callable[[Block], object]) -> Sequence[Entry] | None:
    """None if it must stay a call. `translate` decomposes a modification."""
    try:
        return _lower(scope, op, translate)
    except Unsupported as refusal:
        remark("decompose", f"attention is left to PyTorch, unfused: {refusal}", source_of(op), kind="fallback")
        return None


def _lower(scope: Scope, op: AtenCallOp, translate: Callable[[Block], object]) -> Sequence[Entry]:
    args, _ = op.arguments(op.operands.__getitem__, lambda leaf: leaf)
    *inputs, score_mod, block_mask, scale, _ = args[:7]
    score_captures, mask_captures = (*args[7:], (), ())[:2]
    if problem := problem_with(*inputs):
        raise Unsupported(problem)
    if not isinstance(scale, int | float):
        raise Unsupported("its scale is known only at run time")
    lists, settings = _block_lists(block_mask)
    captured = list(dict.fromkeys(filter(_is_tensor, (*score_captures, *mask_captures))))
    if not all(suits_kernels(type_of(value)) for value in (*inputs, *lists, *captured)):
        raise Unsupported("it takes a tensor on another device, or of a dtype that kernels do not work on")

    shape = (*shape_of(inputs[0])[:3], shape_of(inputs[1])[2])
    body = Block(arg_types=[tensor_type(shape, DType.f32), *(value.type for value in captured)])
    graph = Graph(Builder(body, location=op.location), scope.graph.ranges)
    inner = {outer: name_value(new, outer.name_hint) for outer, new in zip(captured, body.args[1:])}
    scores = Tensor(graph, name_value(body.args[0], "products")) * float(scale)
    positions = [graph.iota(shape, at) for at in dims(4)]
    results = []
    for region, own, captures in (
        (score_mod, [scores, *positions], score_captures),
        (block_mask[-1], positions, mask_captures),
    ):
        modification = op.regions[region.value].clone().detach_block(0)
        translate(modification)
        given = [each.to(dtype_of(argument)).value for each, argument in zip(own, modification.args)]
        results.append(_spread(graph, shape, modification, given, [inner.get(value) for value in captures]))
    graph.builder.add(prim.YieldOp.make([results[0].to(DType.f32).value, results[1].to(DType.i1).value]))
    for guard in [inner for inner in body.ops if isinstance(inner, host.GuardOp)]:
        guard.detach()
        scope.builder.add(guard)
    erase_unused(body)

    for counts in lists[::2]:
        rows = ceildiv(shape[2], settings["block"][0])
        scope.graph.require_le(rows, shape_of(counts)[2], "the block mask was made for fewer queries")
    operands = [in_memory(scope.entries[value]) for value in (*inputs, *lists, *captured)]
    attention = scope.builder.add(AttentionOp.make(operands, op.result_types, [body], **settings))
    return [scope.fresh(name_value(*pair)) for pair in zip(attention.results, ("attended", "log_sums", "peaks"))]


def _is_tensor(value: Any) -> bool:
    return isinstance(value, SSAValue) and isinstance(value.type, TensorType)


def _block_lists(block_mask: Sequence[Any]) -> tuple[list[SSAValue], dict[str, Any]]:
    """The lists of partial and of full blocks. Releases of PyTorch differ in what lies between those and the sizes."""
    lists, block = list(filter(_is_tensor, block_mask[2:6])), list(block_mask[-3:-1])
    if block == [NO_BLOCKS] * 2:
        return [], {}
    if not all(isinstance(size, int) and size % _SMALLEST_TILE == 0 for size in block):
        raise Unsupported(f"the blocks of its mask are no multiples of {_SMALLEST_TILE}")
    if [len(shape_of(each)) for each in lists] not in ([3, 4], [3, 4, 3, 4]):
        raise Unsupported("its block mask lacks a dimension for batches or heads")
    return lists, {"lists": len(lists) // 2, "block": block}


def _spread(graph: Graph, shape: Shape, block: Block, given: list[SSAValue], captured: list[SSAValue | None]) -> Tensor:
    """What a block gives for single values, for all of `shape` at once. Each of its values gains those dimensions."""
    spread: dict[SSAValue, SSAValue] = dict(zip(block.args, given))
    outer: dict[SSAValue, Any] = dict(zip(block.args[len(given) :], captured))

    def shifted(expressions: Sequence[Size], rank: int) -> list[Size]:
        return [substitute(each, dict(zip(dims(rank), dims(rank + 4)[4:]))) for each in expressions]

    def everywhere(value: SSAValue) -> SSAValue:
        return spread.get(value) or Tensor(graph, outer[value]).expand((*shape, *shape_of(value))).value

    for op in list(block.ops)[:-1]:
        if isinstance(op, host.GuardOp):
            graph.builder.add(op.clone())
            continue
        if isinstance(op, prim.MaterializeOp):
            spread[op.result] = everywhere(op.source)
            continue
        if not can_modify_scores(op):
            raise Unsupported(f"a modification holds {getattr(op, 'callee', op.name)}, and not only pointwise ops")
        assert isinstance(op, scalar.ElementwiseOp | prim.IndexedOp | prim.IotaOp)
        own, settings = shape_of(op.result), op.settings()
        reads_captured = isinstance(op, prim.IndexedOp) and op.source in outer
        operands = [outer[op.operands[0]]] if reads_captured else []
        operands += map(everywhere, op.operands[len(operands) :])
        if isinstance(op, prim.IndexedOp):
            settings["index"] = [*(() if reads_captured else dims(4)), *shifted(op.index, len(own))]
        elif isinstance(op, prim.IotaOp):
            (settings["expression"],) = shifted([op.expression], len(own))
        new = op.make(operands, [tensor_type((*shape, *own), dtype_of(op.result))], **settings)
        spread[op.result] = name_value(
            Builder(graph.builder.block, location=op.location).value(new), op.result.name_hint
        )
    (result,) = terminator(block).operands
    if shape_of(result):
        raise Unsupported("a modification gives more than a single value")
    return Tensor(graph, everywhere(result))
