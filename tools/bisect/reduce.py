"""Shrinking an `aten` program while it still fails, by delta debugging over its ops.

A part of a program is a program too: what it used of the rest becomes inputs, with the values that eager computed.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from xdsl.dialects import func
from xdsl.ir import Block, Operation, Region, SSAValue

from ...dialects import host, prim
from ...dialects.aten import AtenCallOp
from ...dialects.program import main_of, signature_of, top_level
from ...dialects.text import new_module
from ...ir.builder import Builder, terminator
from ...ir.builder import replace as replace_op
from ...ir.errors import StepwellError
from ...ir.literals import Ref, leaves
from ...ir.op import Op, name_value
from ...ir.symbolic import Size, free_symbols
from ...ir.types import TensorType, sizes_in
from ...lowering.importer import Program
from ...runtime.interpreter import interpret
from ...tensor_memory import copy_with_strides
from ..arguments import copy_arguments
from ..verify import SEED

# The first argument that each passes on to its regions, and those regions that give what the op gives.
_CONTROL_FLOW = {"higher_order.cond": (3, (0, 1)), "higher_order.while_loop": (2, (1,))}


@dataclass
class Case:
    program: Program
    arguments: list[Any]  # of `@main`

    @property
    def ops(self) -> list[Operation]:
        return list(main_of(self.program.module).body.block.ops)[:-1]

    @property
    def size(self) -> int:
        """Its ops, those in regions too."""
        return sum(not isinstance(inner, prim.YieldOp) for op in self.ops for inner in op.walk())


def shrink(case: Case, still_fails: Callable[[Case], bool], device: torch.device) -> Iterator[Case]:
    """Ever smaller cases that fail. Where control flow is left, a body takes its place, to be cut in turn."""
    while True:
        for smaller in _cut(case, still_fails, device):
            yield (case := smaller)
        if (opened := next(filter(still_fails, _with_a_body_inlined(case)), None)) is None:
            return
        yield (case := opened)


def _with_a_body_inlined(case: Case) -> Iterator[Case]:
    for position, original in enumerate(case.ops):
        first_passed, bodies = _CONTROL_FLOW.get(getattr(original, "callee", ""), (0, ()))
        for body in bodies:
            opened = Case(replace(case.program, module=case.program.module.clone()), case.arguments)
            op = opened.ops[position]
            assert isinstance(op, AtenCallOp)
            block = op.regions[body].block
            for argument, leaf in zip(block.args, leaves(op.args[first_passed:])):
                if isinstance(leaf, Ref):
                    argument.replace_all_uses_with(op.operands[leaf.position])
            if any(argument.uses for argument in block.args) or terminator(block).operand_types != op.result_types:
                continue
            for inner in list(block.ops)[:-1]:
                Builder(main_of(opened.program.module).body.block, before=op).add(block.detach_op(inner))
            replace_op(op, *terminator(block).operands)
            yield opened


def _cut(case: Case, still_fails: Callable[[Case], bool], device: torch.device) -> Iterator[Case]:
    """Cuts runs of ops, until no single one can go."""
    pieces = 2
    while len(ops := case.ops) > 1:
        pieces = min(pieces, len(ops))
        cuts = [len(ops) * piece // pieces for piece in range(pieces + 1)]
        spans = list(pairwise(cuts))
        # A fault most often needs a few neighbours, and a cut may just have parted them.
        straddling = [((start + end) // 2, (end + later) // 2) for (start, end), (_, later) in pairwise(spans)]
        parts = [ops[start:end] for start, end in spans + straddling if start < end]
        rests = [ops[:start] + ops[end:] for start, end in spans] if pieces > 2 else []
        for kept in parts + rests:
            if (smaller := _extract(case, kept, device)) is not None and still_fails(smaller):
                case, pieces = smaller, max(pieces - 1, 2) if kept in rests else 2
                yield case
                break
        else:
            if pieces == len(ops):
                return
            pieces *= 2


def _extract(case: Case, kept: Sequence[Operation], device: torch.device) -> Case | None:
    """The program of just these ops, or None if that makes no sense."""
    module, inside = case.program.module, set(kept)
    old = main_of(module).body.block
    needed = list(dict.fromkeys(value for op in kept for value in op.operands if value.owner not in inside))
    shown = {size for value in needed for size in sizes_in(value.type)}
    shown |= {size for op in kept for result in op.results for size in sizes_in(result.type) if _is_from_data(size)}
    for argument in old.args:  # some are needed only for their sizes
        if free_symbols(*sizes_in(argument.type)) & (_sizes_used_by(kept) - shown) and argument not in needed:
            needed.append(argument)
            shown |= set(sizes_in(argument.type))
    try:
        arguments = _values_of(case, needed, device)
    except StepwellError:
        return None

    block = Block(arg_types=[value.type for value in needed])
    renamed: dict[SSAValue, SSAValue] = {
        value: name_value(argument, value.name_hint) for value, argument in zip(needed, block.args)
    }
    block.add_ops([op.clone(renamed) for op in kept])
    results = [renamed[result] for op in kept for result in op.results if _is_result(result, inside)]
    block.add_op(func.ReturnOp(*results))
    inputs, outputs = (tuple(map(Ref, range(len(values)))) for values in (needed, results))
    signature = host.SignatureOp.make(device=signature_of(module).device, inputs=(inputs, {}), outputs=outputs)
    main = func.FuncOp("main", (block.arg_types, [result.type for result in results]), Region(block))
    used = _sizes_used_by([main])
    declarations = [op.clone() for op in top_level(module, host.SymbolOp) if op.symbol in used]
    targets = [op.clone() for op in top_level(module, host.TargetOp)]
    smaller = new_module([*targets, signature, *declarations, main])
    return Case(Program(smaller, {}, (tuple(arguments), {})), arguments)


def _is_from_data(size: Size) -> bool:
    return getattr(size, "name", "").startswith("u")


def _is_result(value: SSAValue, inside: set[Operation]) -> bool:
    """Returning a value that the part itself uses would change how it fuses."""
    users = [use.operation for use in value.uses]
    return any(isinstance(user, func.ReturnOp) for user in users) or (bool(users) and inside.isdisjoint(users))


def _sizes_used_by(ops: Sequence[Operation]) -> set[Size]:
    inner = [each for op in ops for each in op.walk()]
    types = [type_ for op in inner for type_ in (*op.operand_types, *op.result_types)]
    types += [type_ for op in inner for region in op.regions for type_ in region.block.arg_types]
    sizes = [size for type_ in types for size in (*sizes_in(type_), *getattr(type_, "strides", ()))]
    return free_symbols(*sizes, *leaves([op.settings() for op in inner if isinstance(op, Op)]))


def _values_of(case: Case, wanted: Sequence[SSAValue], device: torch.device) -> list[Any]:
    """What eager computes for each of the values, before any later op changes it."""
    computed, twins = [value for value in wanted if isinstance(value.owner, Operation)], {}
    module = case.program.module.clone(twins)
    block = main_of(module).body.block
    snapshots = []
    for value in map(twins.__getitem__, computed):
        if isinstance(value.type, TensorType):
            copy = AtenCallOp.make([value], [value.type], callee="aten.clone.default", args=[Ref(0)])
            value = Builder.before(value.owner.next_op).value(copy)
        snapshots.append(value)
    terminator(block).operands = [*snapshots, *map(twins.__getitem__, computed)]
    torch.manual_seed(SEED)
    results = interpret(module, copy_arguments(case.arguments), device) if computed else []
    values: dict[SSAValue, Any] = dict(zip(main_of(case.program.module).body.block.args, case.arguments))
    for value, snapshot, live in zip(computed, results, results[len(computed) :]):
        is_alike = isinstance(live, torch.Tensor) and live.shape == snapshot.shape
        values[value] = copy_with_strides(snapshot, live.stride()) if is_alike else snapshot
    return [values[value] for value in wanted]
