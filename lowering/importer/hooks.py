"""Moving the ops of a template's hooks, which tracing leaves between two marks, into regions."""

import ast
from collections.abc import Mapping, Sequence
from typing import Any

from xdsl.ir import Block, Operation, SSAValue

from ...dialects import prim
from ...dialects.aten import AtenCallOp
from ...dialects.template import TEMPLATE_CALLEE
from ...ir.builder import Builder, erase, replace
from ...ir.errors import StepwellError
from ...ir.literals import Named, Ref, leaves
from ...ir.op import name_value, source_of
from ...ir.templates import HOOK_LANES, PROBE_LANES
from ...ir.types import dtype_of, shape_of, tensor_type
from ..decompose.schemas import schema_of

_START, _END = "stepwell.hook_arguments.default", "stepwell.template.default"


def outline_hooks(block: Block, weights: Mapping[SSAValue, Any]) -> None:
    for op in [op for op in block.walk() if isinstance(op, AtenCallOp) and op.callee == _END]:
        _outline(op, weights)


def _outline(end: AtenCallOp, weights: Mapping[SSAValue, Any]) -> None:
    """Each hook was traced twice, on two lengths. The second trace is only compared with the first."""
    (key, inputs, _, arguments, results, names, values), _ = end.arguments(end.operands.__getitem__, lambda leaf: leaf)
    starts = list(dict.fromkeys(argument.owner for argument in arguments))
    bodies = [_ops_of_hook(start, end) for start in starts]
    inside = {op: None for start, body in zip(starts, bodies) for op in (start, *body)}
    for result, probe in zip(results[::2], results[1::2], strict=True):
        _check_ignores_length(result, probe, weights, end)
    starts, bodies, results = starts[::2], bodies[::2], results[::2]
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


def _check_ignores_length(result: SSAValue, probe: SSAValue, weights: Mapping[SSAValue, Any], end: Operation) -> None:
    pending, seen = [(result, probe, end)], set()
    while pending:
        first, second, user = pending.pop()
        if first is second or (first, second) in seen:
            continue
        seen.add((first, second))
        left, right = first.owner, second.owner
        if isinstance(left, AtenCallOp) and isinstance(right, AtenCallOp):
            if left.callee == right.callee == _START:
                continue
            is_alike, user = _text_of(left, HOOK_LANES) == _text_of(right, PROBE_LANES), left
            pending += [(*operands, left) for operands in zip(left.operands, right.operands)]
        else:  # each trace makes its own constants
            is_alike = first in weights and second in weights
            is_alike = is_alike and repr(weights[first].tolist()) == repr(weights[second].tolist())
        if not is_alike:
            message = "a hook sees one set of arguments at a time, so it cannot read their length; use a tensor's size"
            raise StepwellError(message, source_of(user))


def _text_of(op: AtenCallOp, lanes: int) -> str:
    """The length may stand in it as the shape of a new vector."""
    return repr((op.callee, op.args, op.kwargs)).replace(f"[{lanes}]", "[]").replace(f"({lanes},)", "()")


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
        if varying.intersection(op.operands):
            is_view_of_captured = schema.returns_alias and op.operands[0] not in own
            own.update(() if is_view_of_captured else op.results)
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
