"""The `freeze` pass. It finds what depends only on weights, and has the interpreter compute it."""

from dataclasses import dataclass

import torch
from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Region, SSAValue
from xdsl.passes import ModulePass

from .dialects import host, prim, scalar
from .dialects.program import main_of, signature_of
from .dialects.text import new_module
from .ir.builder import Builder, erase_unused
from .ir.errors import StepwellError
from .ir.literals import Ref, leaves, map_leaves
from .ir.op import Op, name_value
from .ir.remarks import remark
from .ir.symbolic import free_symbols, is_size_symbol
from .ir.types import TensorType, dtype_of, sizes_in, type_of
from .lowering.accesses import has_only_elements_read, is_fusible, is_pure_library_call, ops_behind
from .runtime.interpreter import interpret
from .tensor_memory import copy_with_strides, find_overlap, identity_of

_SMALL_BYTES = 4 << 20  # a larger value is folded only if its weights are as large, so quantised ones stay packed
_TINY_BYTES = 64 << 10  # such as a number for each channel, which may be kept in f32


@dataclass(frozen=True)
class Freeze(ModulePass):
    """Computes what depends only on constant weights, and makes the results weights in their place.

    `weights` is changed to hold those that the program then has: copies, but for any that it changes or aliases.
    """

    name = "freeze"

    weights: dict[str, torch.Tensor]
    device: torch.device

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        block, signature = main_of(op).body.block, signature_of(op)
        names: dict[SSAValue, str] = dict(zip(block.args, signature.weights))
        if not names:
            return
        tensors = {argument: self.weights[name] for argument, name in names.items()}
        targets = {write.target for write in block.ops if isinstance(write, host.WriteOp)}
        old_arguments = block.args
        written = [argument.index for argument in old_arguments[: len(names)] if argument in targets]
        if overlap := find_overlap(list(tensors.values()), written):
            changed, other = (signature.weights[position] for position in overlap)
            raise StepwellError(f"cannot freeze '{other}', which shares memory with '{changed}', which changes")
        constants = [
            value
            for value in old_arguments[: len(names)]
            if value.index not in signature.fixed_layout or has_only_elements_read(value)
        ]
        sources = _sources_of_constants(block, [value for value in constants if type_of(value).device is None])
        folded = {
            value: _compute(value, sources[value], tensors, self.device) for value in _worth_folding(block, sources)
        }

        for count, (value, tensor) in enumerate(folded.items()):
            argument = name_value(block.insert_arg(value.type, len(names)), value.name_hint or "folded")
            value.replace_all_uses_with(argument)
            names[argument], tensors[argument] = f"folded {count} ({argument.name_hint})", tensor
        erase_unused(block)
        copies: dict[object, torch.Tensor] = {}
        for argument in constants:
            if not argument.uses:
                block.erase_arg(argument)
                del names[argument]
            elif (identity := identity_of(tensors[argument])) in copies:
                tensors[argument] = copies[identity]
            else:
                tensors[argument] = copies[identity] = copy_with_strides(tensors[argument], type_of(argument).strides)
        self.weights.clear()
        self.weights.update({name: tensors[argument] for argument, name in names.items()})
        _renumber(signature, old_arguments, block, list(names.values()))
        main_of(op).update_function_type()
        remark(self.name, f"{len(folded)} values that depend only on weights were computed in advance")


def _renumber(signature: host.SignatureOp, old: tuple[SSAValue, ...], block: Block, weights: list[str]) -> None:
    places: dict[SSAValue, int] = {argument: place for place, argument in enumerate(block.args)}
    signature.weights = weights
    signature.fixed_layout = [places[old[at]] for at in signature.fixed_layout if old[at] in places]
    signature.inputs = map_leaves(
        lambda leaf: Ref(places[old[leaf.position]]) if isinstance(leaf, Ref) else leaf, signature.inputs
    )


def _sources_of_constants(block: Block, weights: list[SSAValue]) -> dict[SSAValue, set[SSAValue]]:
    """For each value that is the same in every call, the weights that it comes from."""
    sources = {weight: {weight} for weight in weights}
    for op in block.ops:
        if not (isinstance(op, Op) and op.is_removable and all(operand in sources for operand in op.operands)):
            continue
        on_device = all(isinstance(type_, TensorType) and type_.device is None for type_ in op.result_types)
        sizes = [*leaves(op.settings()), *(size for type_ in op.result_types for size in sizes_in(type_))]
        is_static = not any(map(is_size_symbol, free_symbols(*sizes)))
        if on_device and is_static and (is_fusible(op) or is_pure_library_call(op) or isinstance(op, host.ViewOp)):
            sources |= dict.fromkeys(op.results, set().union(*(sources[operand] for operand in op.operands)))
    return sources


def _worth_folding(block: Block, sources: dict[SSAValue, set[SSAValue]]) -> list[SSAValue]:
    """From the end: each constant that the rest of the program reads, or else the constants that it is made from."""
    needed: set[SSAValue] = set()
    chosen: list[SSAValue] = []
    for op in reversed(block.ops):
        wanted = [result for result in op.results if result in needed]
        is_constant = bool(op.results) and op.results[0] in sources
        if is_constant and all(_saves_work(value, sources[value]) for value in wanted):
            chosen += wanted
        else:
            needed.update(op.operands)
    return chosen[::-1]


def _bytes(value: SSAValue) -> int:
    return type_of(value).numel * dtype_of(value).itemsize


def _saves_work(value: SSAValue, weights: set[SSAValue]) -> bool:
    op, own, given = value.owner, _bytes(value), sum(map(_bytes, weights))
    # A weight must not become a result, which the caller may change.
    if not has_only_elements_read(value) or isinstance(op, prim.ViewOp | host.ViewOp):
        return False
    if isinstance(op, prim.MaterializeOp | prim.PrimCallOp):  # it would be stored in every call
        return own <= max(given, _SMALL_BYTES)
    is_widening = isinstance(op, scalar.CastOp) and dtype_of(op.result).bits > dtype_of(op.source).bits
    if own <= _TINY_BYTES:
        return not is_widening and own <= 2 * given
    return dtype_of(value).is_float and own <= given  # each field of a packed integer is as large as all of them


def _compute(
    value: SSAValue, weights: set[SSAValue], tensors: dict[SSAValue, torch.Tensor], device: torch.device
) -> torch.Tensor:
    """One value at a time, so that the interpreter holds only what leads to it."""
    arguments = list(weights)
    block = Block(arg_types=[weight.type for weight in arguments])
    clones: dict[SSAValue, SSAValue] = dict(zip(arguments, block.args))
    block.add_ops(op.clone(clones) for op in ops_behind(value, weights.__contains__))
    stored = Builder(block).value(prim.MaterializeOp.make([clones[value]], [value.type]))
    block.add_op(func.ReturnOp(stored))
    module = new_module([func.FuncOp("main", (block.arg_types, [stored.type]), Region(block))])
    with torch.autocast(device.type, enabled=False):  # the program holds its own casts
        return interpret(module, [tensors[weight].detach() for weight in arguments], device)[0]
