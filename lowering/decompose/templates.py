"""From the call of a template to `prim.template`."""

from collections.abc import Callable, Sequence
from copy import copy

from xdsl.ir import Block

from ...dialects.aten import AtenCallOp
from ...dialects.template import TemplateOp, can_be_in_hook
from ...ir.errors import StepwellError
from ...ir.op import name_value, source_of
from ...ir.types import TensorType
from .scope import Entry, Scope, in_memory


def lower_template(scope: Scope, op: AtenCallOp, translate: Callable[[Block], object]) -> Sequence[Entry]:
    """`translate` decomposes a hook."""
    key, inputs, _, _, parameters = op.args
    for operand in op.operands:
        if not isinstance(operand.type, TensorType) or operand.type.device is not None:
            message = "a template and its hooks take only constants, sizes, and tensors on the program's device"
            raise StepwellError(message, source_of(op))
    blocks = [region.detach_block(region.block) for region in op.regions]
    for block in blocks:
        callees = _mark_locations(block)
        translate(block)
        for inner in block.ops:
            if not can_be_in_hook(inner):
                name = getattr(inner, "callee", None) or callees.get(id(inner.location), inner.name)
                message = f"{name} cannot be in a hook, where CuteDSL has only pointwise ops and gathers"
                raise StepwellError(message, source_of(inner) or source_of(op))
    operands = [in_memory(scope.entries[operand]) for operand in op.operands]
    template = TemplateOp.make(operands, op.result_types, blocks, key=key, inputs=len(inputs), parameters=parameters)
    results = scope.builder.add(template).results
    return [scope.fresh(name_value(new, old.name_hint)) for new, old in zip(results, op.results)]


def _mark_locations(block: Block) -> dict[int, str]:
    """Gives each call its own copy of its location. What it becomes inherits that, and so can be traced back to it."""
    calls = [op for op in block.ops if isinstance(op, AtenCallOp)]
    for op in calls:
        op.location = copy(op.location)
    return {id(op.location): op.callee for op in calls}
