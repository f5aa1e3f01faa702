"""Moving the ops of a template's hooks, which tracing leaves between two marks, into regions."""

import ast
from collections.abc import Sequence
from typing import Any

from xdsl.ir import Block, Operation, SSAValue

from ...dialects import prim
from ...dialects.aten import AtenCallOp
from ...dialects.template import TEMPLATE_CALLEE
from ...ir.builder import Builder, erase, replace
from ...ir.errors import StepwellError
from ...ir.literals import Named, Ref, leaves
from ...ir.op import name_value, source_of
from ...ir.types import dtype_of, shape_of, tensor_type
from ..decompose.schemas import schema_of

_START, _END = "stepwell.hook_arguments.default", "stepwell.template.default"


def outline_hooks(block: Block) -> None:
    for op in [op for op in block.walk() if isinstance(op, AtenCallOp) and op.callee == _END]:
        _outline(op)


def _outline(end: AtenCallOp) -> None:
    (key, inputs, _, arguments, results, names, values), _ = end.arguments(end.operands.__getitem__, lambda leaf: leaf)
    starts = list(dict.fromkeys(argument.owner for argument in arguments))
    bodies = [_ops_of_hook(start, end) for start in starts]
    inside = {op: None for start, body in zip(starts, bodies) for op in (start, *body)}
    used = [*(operand for body in bodies for op in body for operand in op.operands), *results]
    captured = list(dict.fromkeys(value for value in used if value.owner not in inside))
    regions = [_region(*parts, captured) for parts in zip(starts, bodies, results, strict=True)]

    refs = [Ref(position) for position in range(len(inputs) + len(captured))]
    hooks = [Named("region", number) for number in range(len(regions))]
    args = [key, refs[: len(inputs)], hooks, refs[len(inputs) :], dict(zip(names, map(_constant, values)))]
    call = AtenCallOp.make([*inputs, *captured], end.result_types, regions, callee=TEMPLATE_CALLEE, args=args)
    for result in Builder.before(end).add(call).results:
        name_value(result, key.partition(":")[0])
    replace(end, *call.results)
    for op in reversed(inside):
        if any(result.uses for result in op.results):
            raise StepwellError("a value that a hook computes is used outside it", source_of(op))
        erase(op)


def _constant(text: str) -> Any:
    try:
        return float(text) if text in ("inf", "-inf", "nan") else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise StepwellError(f"{text} cannot be a parameter of a template") from None


def _ops_of_hook(start: Operation, end: Operation) -> list[Operation]:
    """Those that depend on its arguments. The rest stay in the program, and run once."""
    ops: list[Operation] = []
    varying = set(start.results)
    own = set(start.results)  # the values whose memory belongs to the hook
    op = start
    while (op := op.next_op) is not None and op is not end:
        if not isinstance(op, AtenCallOp):
            continue
        if op.callee == _START:
            break
        schema = schema_of(op.callee)
        given = schema.bind(op.args, op.kwargs)
        written = leaves([given.get(name) for name in schema.written_parameters(given)])
        if schema.op_name == "detach_":  # which is how `torch.tensor` ends
            written = []
        if any(isinstance(leaf, Ref) and op.operands[leaf.position] not in own for leaf in written):
            raise StepwellError(f"a hook cannot store, as {op.callee} does", source_of(op))
        if not schema.returns_alias or not op.operands or op.operands[0] in own:
            own.update(op.results if varying.intersection(op.operands) else ())
        if varying.intersection(op.operands):
            varying.update(op.results)
            ops.append(op)
    return ops


def _region(start: Operation, ops: Sequence[Operation], result: SSAValue, captured: Sequence[SSAValue]) -> Block:
    outer = [*start.results, *captured]
    block = Block(arg_types=[value.type for value in outer])
    inner = {old: name_value(new, old.name_hint) for old, new in zip(outer, block.args)}
    for argument in block.args[: len(start.results)]:
        name_value(argument, "given")
    if any(operand not in inner and operand.owner not in ops for op in ops for operand in op.operands):
        raise StepwellError("a value that one hook computes is used in another", source_of(start))
    block.add_ops([op.clone(inner) for op in ops])
    builder = Builder(block, location=start.location)
    fresh = tensor_type(shape_of(result), dtype_of(result))
    settings = {"callee": "aten.clone.default", "args": [Ref(0)]}
    settings["kwargs"] = {"memory_format": Named("memory_format", "contiguous_format")}
    builder.add(prim.YieldOp.make([builder.value(AtenCallOp.make([inner[result]], [fresh], **settings))]))
    return block
