"""The `tile-attention` pass: from `prim.attention` to a kernel that the host launches."""

from collections.abc import Hashable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ...dialects import host
from ...dialects.attention import LONGEST, MISMATCH, TEMPLATE_ROWS, AttentionOp
from ...dialects.program import kernels_of, main_of, ranges_of, target_of
from ...ir.builder import Builder, erase
from ...ir.dtypes import DType
from ...ir.errors import StepwellError
from ...ir.op import name_value, source_of, structural_key
from ...ir.ranges import Ranges
from ...ir.symbolic import compare, floordiv, multiply
from ...ir.types import tensor_type, type_of
from ..outline import unused_name
from .jobs import AttentionKernel, can_group
from .loops import build_loops
from .regions import attentions_in, bounded
from .template import build_template, can_be_copied, template_keys, why_no_template


@dataclass(frozen=True)
class TileAttention(ModulePass):
    """Lowers each scheduled attention to the program of one block. Equal ones share a kernel."""

    name = "tile-attention"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        target, taken, names = target_of(op), set(kernels_of(op)), dict[Hashable, str]()
        for attention in attentions_in(op):
            ranges = bounded(ranges_of(op), attention)
            if problem := _problem_with_schedule(attention, ranges, target):
                raise StepwellError(f"attention cannot be tiled: {problem}", source_of(attention))
            is_template = attention.strategy == "template"
            built = (
                build_template(attention, ranges, target.processors) if is_template else build_loops(attention, ranges)
            )
            if (key := structural_key(built.function)) not in names:
                names[key] = built.function.sym_name = unused_name("attention", taken)
                taken.add(names[key])
                Builder(op.body.block, before=main_of(op), location=attention.location).add(built.function)
            _launch(attention, built, names[key], ranges_of(op))


def _problem_with_schedule(op: AttentionOp, ranges: Ranges, target: host.TargetOp) -> str | None:
    """A schedule can be edited by hand, or outlive its target, and a wrong one must not become a wrong kernel."""
    if op.strategy is None:
        return "it has no schedule; run the pass 'schedule-attention'"
    if op.block and any(block % size for block, size in zip(op.block, op.tile)):
        return "its tile does not divide the blocks of its mask"
    if op.strategy == "grouped" and not can_group(op, ranges):
        return "the queries of a group do not see the same blocks"
    units = floordiv(op.shape[1], op.group if op.strategy == "grouped" else 1)
    if not ranges.is_multiple(multiply(op.shape[0], units), op.heads):
        return f"its heads cannot be taken {op.heads} at a time"
    if op.strategy != "template":
        return None
    if op.tile[0] != TEMPLATE_ROWS or not 64 <= op.tile[1] <= template_keys(op):
        return f"the template's tile has {TEMPLATE_ROWS} queries, and from 64 to {template_keys(op)} keys"
    if not all(can_be_copied(type_of(operand), ranges) for operand in op.operands[:3]):
        return "the template needs rows that are contiguous and aligned"
    return why_no_template(op, ranges, target)


def _launch(op: AttentionOp, built: AttentionKernel, name: str, ranges: Ranges) -> None:
    builder, outputs = Builder.before(op), []
    for size in dict.fromkeys(op.shape):
        if not ranges.proves_le(size, LONGEST - 1):
            message = f"attention takes fewer than {LONGEST} batches, heads, queries and keys"
            builder.add(host.GuardOp.make(condition=compare("lt", size, LONGEST), message=message))
    for condition in op.assumptions:
        builder.add(host.GuardOp.make(condition=condition, message=MISMATCH))
    for result in built.outputs:
        outputs.append(name_value(builder.value(host.AllocOp.make([], [result.type])), result.name_hint))
        result.replace_all_uses_with(outputs[-1])
    if built.has_counter:
        counter = host.AllocOp.make([], [tensor_type([1], DType.i64)], zeroed=True)
        outputs.append(name_value(builder.value(counter), "counter"))
    if built.fault is not None:
        flag = builder.add(host.FaultFlagOp.make([], [host.FAULT_TYPE], message="an index is out of range"))
        flag.location = (built.fault if source_of(built.fault) else op).location
        outputs.append(name_value(flag.result, "fault"))
    settings = {"kernel": name, "outputs": len(outputs), "sizes": built.sizes, "grid": built.grid}
    builder.add(host.LaunchOp.make([*op.operands, *outputs], **settings))
    erase(op)
