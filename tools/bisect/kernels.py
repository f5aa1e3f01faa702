"""Finding which of a wrong module's kernels is at fault, by putting right ones in their place."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ...compiler import Options, compile_program
from ...dialects import kernel, prim
from ...dialects.program import kernels_of, launches_of
from ...ir.errors import StepwellError
from ...ir.types import dtype_of
from ...lowering.importer import Program

Kernels = Mapping[str, Any]  # by name: IR to interpret, or a launcher of built code


class Culprit(NamedTuple):
    name: str
    is_right_when_interpreted: bool


def find_culprit(
    module: ModuleOp, launchers: Kernels, right: Kernels, right_launchers: Kernels, is_wrong: Callable[[Kernels], bool]
) -> Culprit | None:
    """Runs the module's first few kernels, and for the rest those that were `right`, to find the first that does harm.

    A kernel runs by its launcher where it has one. There is no culprit if the fault lies outside the kernels.
    """
    own = kernels_of(module)
    suspects = [name for name in launches_of(module) if name in right and _can_stand_in(right[name], own[name])]

    def with_own(count: int) -> Kernels:
        stand_ins = {name: right_launchers.get(name, right[name]) for name in suspects}
        return {**launchers, **stand_ins, **{name: launchers.get(name, own[name]) for name in suspects[:count]}}

    if not suspects or is_wrong(with_own(0)):
        return None
    position = bisect_left(range(1, len(suspects)), True, key=lambda count: is_wrong(with_own(count)))
    name = suspects[position]
    return Culprit(name, name in launchers and not is_wrong({**with_own(position), name: own[name]}))


class _Found(Exception):
    pass


def untiled_kernels(program: Program, options: Options, device: torch.device) -> Kernels:
    """What the compiler itself makes of the program, for IR that was given with kernels that may be edited."""
    found: dict[str, Any] = {}

    def after_pass(step: ModulePass, module: ModuleOp) -> None:
        if step.name == "schedule":
            found.update({name: op.clone() for name, op in kernels_of(module).items()})
        elif step.name == "splice-hooks":  # a template is no kernel until then
            found.update({name: op for name, op in kernels_of(module).items() if op.strategy == "template"})
            raise _Found

    with suppress(_Found, StepwellError):
        compile_program(program, options, device=device, after_pass=after_pass)
    return found


def _can_stand_in(right: prim.KernelOp | kernel.FuncOp, suspect: prim.KernelOp | kernel.FuncOp) -> bool:
    if isinstance(right, kernel.FuncOp):
        return isinstance(suspect, kernel.FuncOp) and right.body.block.arg_types == suspect.body.block.arg_types
    tensors = [*right.block.args, *(store.result for store in right.stores)]
    if isinstance(suspect, prim.KernelOp):
        own = [*suspect.block.args, *(store.result for store in suspect.stores)]
        return [value.type for value in own] == [value.type for value in tensors]
    buffers = [kernel.BufferType(dtype_of(value)) for value in tensors]
    return list(suspect.body.block.arg_types[: len(buffers)]) == buffers
