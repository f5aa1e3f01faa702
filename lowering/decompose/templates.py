"""From the call of a template to `prim.template`."""

from collections.abc import Callable, Sequence
from copy import copy

from xdsl.ir import Block, SSAValue

from ...dialects import prim
from ...dialects.aten import AtenCallOp
from ...dialects.template import TemplateOp, can_be_in_hook
from ...ir.builder import replace
from ...ir.errors import StepwellError
from ...ir.op import name_value, source_of
from ...ir.types import TensorType
from .scope import Entry, Scope, in_memory


def lower_template(scope: Scope, op: AtenCallOp, translate: Callable[[Block], object]) -> Sequence[Entry]:
    """`translate` decomposes a hook."""
    key, inputs, _, _, parameters = op.args
    for operand in op.operands:
        if isinstance(operand.type, TensorType) and operand.type.device is not None:
            message = f"a template and its hooks take tensors on the program's device, not on {operand.type.device}"
            raise StepwellError(message, source_of(op))
    blocks = [region.detach_block(region.block) for region in op.regions]
    operands = [in_memory(scope.entries[operand]) for operand in op.operands]
    for block in blocks:
        callees = _mark_locations(block)
        translate(block)
        _upload_outside(scope, block, blocks, operands, len(inputs))
        for inner in block.ops:
            if not can_be_in_hook(inner):
                name = getattr(inner, "callee", None) or callees.get(id(inner.location), inner.name)
                message = f"{name} cannot be in a hook, where CuteDSL has only pointwise ops and gathers"
                if isinstance(inner, prim.PrimCallOp):
                    message = f"{name} cannot be in a hook, since it has no lowering for these dtypes and sizes"
                raise StepwellError(message, source_of(inner) or source_of(op))
    for position in reversed(range(len(inputs), len(operands))):
        if not isinstance(operands[position].type, TensorType):  # a number, which has been uploaded
            for block in blocks:
                block.erase_arg(block.args[position - len(operands)])
            del operands[position]
    template = TemplateOp.make(operands, op.result_types, blocks, key=key, inputs=len(inputs), parameters=parameters)
    results = scope.builder.add(template).results
    return [scope.fresh(name_value(new, old.name_hint)) for new, old in zip(results, op.results)]


def _upload_outside(scope: Scope, hook: Block, hooks: list[Block], operands: list[SSAValue], inputs: int) -> None:
    """A number that is known only at run time becomes a tensor before the kernel, and all hooks capture that."""
    for op in hook.ops:
        if isinstance(op, prim.PrimCallOp) and op.callee == "aten.scalar_tensor.default" and op.operands:
            captured: dict[SSAValue, SSAValue] = dict(zip(hook.args[inputs - len(operands) :], operands[inputs:]))
            if op.operands[0] in captured:
                operands.append(name_value(scope.builder.value(op.clone(captured)), "number"))
                for block in hooks:
                    name_value(block.insert_arg(operands[-1].type, len(block.args)), "number")
                replace(op, hook.args[-1])


def _mark_locations(block: Block) -> dict[int, str]:
    """Gives each call its own copy of its location. What it becomes inherits that, and so can be traced back to it."""
    calls = [op for op in block.ops if isinstance(op, AtenCallOp)]
    for op in calls:
        op.location = copy(op.location)
    return {id(op.location): op.callee for op in calls}
