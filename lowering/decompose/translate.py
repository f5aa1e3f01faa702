"""One sweep over a block of `aten` calls, replacing each by what its rule builds, or else by a call into PyTorch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from xdsl.ir import Attribute, Block, Operation, SSAValue

from ...dialects import host, prim
from ...dialects.aten import AtenCallOp
from ...dialects.program import CONTROL_FLOW
from ...dialects.template import TEMPLATE_CALLEE
from ...ir.builder import erase, erase_unused, terminator
from ...ir.errors import StepwellError
from ...ir.literals import Ref, leaves, map_leaves
from ...ir.op import source_of
from ...ir.ranges import Ranges
from ...ir.remarks import remark
from ...ir.symbolic import Size, is_symbolic
from ...ir.types import TensorType, sizes_in
from .aliases import Alias, Storage, suits_kernels
from .apply import apply_rule, apply_view_rule
from .attention import lower_flex_attention
from .autocast import resolve_autocast
from .custom_ops import inline_lowerings
from .eager import EagerCall
from .reshapes import note_possible_sharing
from .results import finish
from .schemas import Schema, schema_of
from .scope import Entry, Scope, in_memory, sizes_of
from .templates import lower_template
from .tensors import Unsupported


def translate_block(block: Block, ranges: Ranges) -> bool:
    """Makes `block` functional. Returns whether what it computes depends on the strides of its arguments."""
    inline_lowerings(block)
    scope = _sweep(block, ranges, set())
    erase_unused(block)
    return scope.depends_on_layout


def _sweep(block: Block, ranges: Ranges, known_sizes: set[Size], result_types: Sequence[Attribute] = ()) -> Scope:
    resolve_autocast(block)
    scope = Scope(block, ranges, known_sizes)
    *ops, last = block.ops
    for op in ops:
        scope.builder.next_op, scope.builder.location = op, op.location
        if isinstance(op, AtenCallOp):
            _translate(scope, op)
        else:
            _keep(scope, op)
        scope.known_sizes |= sizes_of(op.results)
    scope.builder.next_op = last
    finish(scope, last, result_types)
    for op in reversed(ops):
        if isinstance(op, AtenCallOp):
            erase(op)
    return scope


def _keep(scope: Scope, op: Operation) -> None:
    """An op of a lower level, as hand-written text may hold among its calls."""
    is_pure = not isinstance(op, prim.PrimCallOp | prim.FusionOp) and op.dialect_name() != "host"
    entries = [scope.entries[operand] for operand in op.operands]
    op.operands = [item.read().value if is_pure and isinstance(item, Alias) else in_memory(item) for item in entries]
    scope.entries.update({result: scope.fresh(result, is_stored=not is_pure) for result in op.results})


def _translate(scope: Scope, op: AtenCallOp) -> None:
    schema = schema_of(op.callee)
    results = _with_hooks(scope, op) or _control_flow(scope, op, schema) or _lower(scope, op, schema)
    if len(results) != len(op.results):
        raise StepwellError(f"{op.callee} has {len(results)} results, not {len(op.results)}", source_of(op))
    if schema.may_copy:
        note_possible_sharing(scope.entries[op.operands[0]], results[0])
    if schema.changes_metadata:
        # Later uses of the operand see its new shape, and so does the caller if it is an argument.
        before = scope.entries[op.operands[0]]
        for same in (op.operands[0], *scope.homes.values()):
            if scope.entries[same] is before:
                scope.entries[same] = results[0]
    scope.entries.update(zip(op.results, results))


def _lower(scope: Scope, op: AtenCallOp, schema: Schema) -> Sequence[Entry]:
    try:
        views = apply_view_rule(scope, op, schema)
        if views is not None:
            return views
        if schema.has_view_rule:  # which has just said that the op copies
            schema = replace(schema, returns_alias=False)
        return apply_rule(scope, op, schema)
    except Unsupported as refusal:
        reason = str(refusal)
    except (IndexError, TypeError) as error:
        if isinstance(error, IndexError) or not _has_dynamic_number(op):  # tracing checked it, but it may be edited
            message = f"{op.callee} cannot be compiled with these arguments and result types: {error!r}"
            raise StepwellError(message, source_of(op)) from error
        reason = "its lowering needs a constant where it has a dynamic number"
    call = EagerCall(scope, op, schema)
    if not call.is_library:
        remark("decompose", f"{op.callee} runs eagerly: {reason}", source_of(op), kind="fallback")
    if schema.op_name.startswith("_foreach_") and _items_share_changed_memory(call):
        return _one_at_a_time(scope, op, schema)
    return call.run()


def _items_share_changed_memory(call: EagerCall) -> bool:
    items: dict[Storage, set[int]] = {call.entries[position].storage.root: set() for position in call.written}
    for arg in call.op.args:
        for at, leaf in enumerate(arg) if isinstance(arg, list) else [(-1, arg)]:
            if isinstance(leaf, Ref) and isinstance(entry := call.entries[leaf.position], Alias):
                items.get(entry.storage.root, set()).add(at)
    return any(len(positions) > 1 for positions in items.values())


def _one_at_a_time(scope: Scope, op: AtenCallOp, schema: Schema) -> list[Entry]:
    """A fallback changes copies, so a `_foreach_` op would miss what it has written for an earlier item."""
    if op.results or any(
        isinstance(arg, Ref) and item.name == "scalars" for arg, item in zip(op.args, schema.parameters)
    ):
        raise StepwellError(f"{op.callee} changes tensors that share memory; change each in turn", source_of(op))
    for at in range(len(op.args[0])):
        operands: list[SSAValue] = []

        def renumbered(leaf: Any, operands: list[SSAValue] = operands) -> Any:
            if not isinstance(leaf, Ref):
                return leaf
            operands.append(op.operands[leaf.position])
            return Ref(len(operands) - 1)

        items = [arg[at : at + 1] if isinstance(arg, list) else arg for arg in op.args]
        args, kwargs = map_leaves(renumbered, (items, op.kwargs))
        single = scope.builder.add(AtenCallOp.make(operands, [], callee=op.callee, args=args, kwargs=kwargs))
        EagerCall(scope, single, schema).run()
        erase(single)
    return []


def _has_dynamic_number(op: AtenCallOp) -> bool:
    is_computed = any(not isinstance(operand.type, TensorType) for operand in op.operands)
    return is_computed or any(map(is_symbolic, leaves((op.args, op.kwargs))))


def _with_hooks(scope: Scope, op: AtenCallOp) -> Sequence[Entry] | None:
    lower = {TEMPLATE_CALLEE: lower_template, "higher_order.flex_attention": lower_flex_attention}.get(op.callee)
    return lower and lower(scope, op, lambda hook: _sweep(hook, scope.graph.ranges, scope.known_sizes))


def _control_flow(scope: Scope, op: AtenCallOp, schema: Schema) -> Sequence[Entry] | None:
    """Compiles the bodies of a conditional or a loop. The host then only chooses which of them to run."""
    if op.callee not in CONTROL_FLOW:
        return None
    is_loop = op.callee == "higher_order.while_loop"
    blocks = [region.block for region in op.regions]
    passed = list(leaves(op.args[2 if is_loop else 3 :]))
    call = EagerCall(scope, op, schema)
    call.is_library = True
    for position, leaf in enumerate(passed):
        expected = blocks[0].args[position].type
        if isinstance(leaf, Ref) and isinstance(expected, TensorType):
            call.layouts[leaf.position] = expected
    if not _can_be_compiled(scope, op, call.layouts):
        return None
    for position, block in enumerate(blocks):
        carried = block.arg_types[: len(terminator(block).operands)] if is_loop and position == 1 else ()
        inner = _sweep(block, scope.graph.ranges, scope.known_sizes, carried)
        scope.depends_on_layout |= inner.depends_on_layout
        written = {write.target for write in block.ops if isinstance(write, host.WriteOp)}
        call.also_updates(leaf.position for leaf, argument in zip(passed, block.args) if argument in written)
    return call.run()


def _can_be_compiled(scope: Scope, op: AtenCallOp, layouts: dict[int, TensorType]) -> bool:
    """Whether the bodies agree on the layouts of their arguments, and the operands can be given those."""
    first, *others = (region.block for region in op.regions)
    for position, layout in layouts.items():
        given = op.operands[position].type
        can_copy = isinstance(given, TensorType) and given.shape == layout.shape and suits_kernels(layout)
        if given != layout and not can_copy:
            return False
    tensors = [argument for argument in first.args if isinstance(argument.type, TensorType) or sizes_in(argument.type)]
    agree = all(block.args[argument.index].type == argument.type for block in others for argument in tensors)
    return agree and sizes_of(first.args) <= scope.known_sizes
