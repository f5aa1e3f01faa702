"""Replacing each planned group by a `prim.fusion`."""

from xdsl.ir import Block, Operation, SSAValue

from ...dialects import prim
from ...ir.builder import Builder, erase, terminator
from ...ir.op import name_value, source_of
from ...ir.remarks import remark
from ...ir.types import dtype_of, shape_of, tensor_type
from ..accesses import is_fusible
from .groups import Group, Step


def rewrite(block: Block, steps: list[Step]) -> None:
    old_ops = list(block.ops)
    position = {op: count for count, op in enumerate(old_ops)}
    last = terminator(block)
    needed = set(last.operands)  # the values that one step takes from another
    for step in steps:
        if isinstance(step, Group):
            own = {node.op for node in step.orders}
            needed.update(value for node in step.orders for value in node.needs if value.owner not in own)
        else:
            needed.update(step.operands)

    builder = Builder(block, before=last)
    stored: dict[SSAValue, SSAValue] = {}
    for step in (*steps, last):
        if isinstance(step, Group):
            builder.add(_build_fusion(step, needed, stored, position))
        else:
            step.operands = [stored.get(operand, operand) for operand in step.operands]
            if step is not last:
                step.detach()
                builder.add(step)
    for op in filter(is_fusible, reversed(old_ops)):
        erase(op)


def _build_fusion(
    group: Group, needed: set[SSAValue], stored: dict[SSAValue, SSAValue], position: dict[Operation, int]
) -> prim.FusionOp:
    nodes = sorted(group.orders, key=lambda node: position[node.op])
    own = {node.op for node in nodes}
    inputs = list(dict.fromkeys(value for node in nodes for value in node.needs if value.owner not in own))
    operands = [stored.get(value, value) for value in inputs]
    body = Block(arg_types=[operand.type for operand in operands])
    inner: dict[SSAValue, SSAValue] = {old: name_value(new, old.name_hint) for old, new in zip(inputs, body.args)}

    ops = _operands_first([node.op for node in nodes], set(inputs))
    for op in ops:
        if isinstance(op, prim.MaterializeOp):
            inner[op.result] = inner[op.source]
        else:
            body.add_op(op.clone(inner))

    outputs: dict[SSAValue, SSAValue] = {}
    for node in nodes:
        order = list(node.without_reduced(group.orders[node]))
        order = None if order == sorted(order) else order
        for result in filter(needed.__contains__, node.op.results):
            if isinstance(scatter := inner[result].owner, prim.ScatterOp):
                scatter.order, outputs[result] = order, scatter.result
                continue
            type_ = tensor_type(shape_of(result), dtype_of(result), node.strides(result))
            store = prim.MaterializeOp.make([inner[result]], [type_], order=order)
            outputs[result] = name_value(Builder(body, location=node.op.location).value(store), result.name_hint)
    body.add_op(prim.YieldOp.make(list(outputs.values())))

    types = [value.type for value in outputs.values()]
    fusion = prim.FusionOp.make(operands, types, [body], rows=group.space.rows, length=group.space.length)
    located = [op for op in body.ops if source_of(op)]
    fusion.location = next((op for op in located if isinstance(op, prim.SweepOp)), (located or [fusion])[-1]).location
    stored.update({old: name_value(new, old.name_hint) for old, new in zip(outputs, fusion.results)})
    remark("fuse", f"{len(ops)} ops run as one kernel, which reads {len(inputs)} tensors", source_of(fusion))
    return fusion


def _operands_first(roots: list[Operation], inputs: set[SSAValue]) -> list[Operation]:
    """All ops behind `roots`, in an order that depends only on how they connect, so that equal kernels look equal."""
    ordered: dict[Operation, None] = {}
    pending = list(reversed(roots))
    while pending:
        producers = [operand.owner for operand in pending[-1].operands if operand not in inputs]
        missing = [op for op in producers if isinstance(op, Operation) and op not in ordered]
        if missing:
            pending += reversed(missing)
        else:
            ordered[pending.pop()] = None
    return list(ordered)
