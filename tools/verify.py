"""Checks one run of a compiled program against eager PyTorch and an f64 reference, both run from the `aten` level."""

from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp
from xdsl.ir import SSAValue

from ..dialects.aten import AtenCallOp
from ..dialects.program import main_of, signature_of
from ..ir.builder import Builder, terminator
from ..ir.literals import Ref, leaves
from ..ir.types import dtype_of
from ..lowering.importer import Program
from ..runtime.executable import Executable
from ..runtime.interpreter import interpret
from .arguments import Call, copy_arguments, fill, main_arguments, nest_results
from .numerics import compare, find_problem

__all__ = ["compare", "verify"]

SEED = 0
_SUMS = ("aten.cumsum.default", "aten.sum.default", "aten.sum.dim_IntList", "aten.mean.default", "aten.mean.dim")


def verify(executable: Executable, source: Program, call: Call, device: torch.device) -> tuple[Any, list[str]]:
    """Calls `executable` once, and returns its result and what is wrong with it.

    `source` is the same program at the `aten` level, and holds the weights that the executable works on.
    """
    arguments = main_arguments(source, call)
    eager_arguments, wide_arguments = copy_arguments(arguments), copy_arguments(arguments, widen=True)
    extended, summed = _also_returning_magnitudes(source.module)
    with torch.no_grad():
        torch.manual_seed(SEED)
        result = executable(*call[0], **call[1])
        executable.check()
        torch.manual_seed(SEED)
        eager = interpret(source.module, eager_arguments, device)
        torch.manual_seed(SEED)
        wide = interpret(extended, wide_arguments, device, widen=True)

    reference, sums = wide[: len(eager)], dict(zip(summed, wide[len(eager) :]))
    outputs = list(leaves(signature_of(source.module).outputs))
    magnitudes = [sums.get(leaf.position) if isinstance(leaf, Ref) else None for leaf in outputs]
    problems = compare(result, nest_results(source, eager), fill(outputs, reference), magnitudes)
    names = [f"the weight '{name}'" for name in signature_of(source.module).weights]
    names += [f"input {position}" for position in range(len(arguments) - len(names))]
    for name, ours, theirs, exact in zip(names, arguments, eager_arguments, wide_arguments):
        if isinstance(ours, torch.Tensor) and not torch.equal(ours, theirs):
            problem = find_problem(ours, theirs, exact)
            problems += [f"{name} after the call: {problem}"] if problem else []
    return result, problems


def _also_returning_magnitudes(module: ModuleOp) -> tuple[ModuleOp, list[int]]:
    """A copy of `module` that also returns Σ|x| for each result that is itself a sum; and those results' positions.

    A sum that other ops then work on gets none: how they magnify its error is not known.
    """
    module = module.clone()
    main = main_of(module)
    returned = terminator(main.body.block)
    magnitudes = {position: _magnitude(value) for position, value in enumerate(returned.operands) if _is_sum(value)}
    returned.operands = [*returned.operands, *magnitudes.values()]
    main.update_function_type()
    return module, list(magnitudes)


def _is_sum(value: SSAValue) -> bool:
    op = value.owner
    if not isinstance(op, AtenCallOp) or op.callee not in _SUMS:
        return False
    only_returned = all(isinstance(use.operation, ReturnOp) for use in value.uses)
    return only_returned and dtype_of(op.operands[0]).is_float and dtype_of(value).is_float


def _magnitude(value: SSAValue) -> SSAValue:
    total = value.owner
    assert isinstance(total, AtenCallOp)
    builder, terms = Builder.before(total), total.operands[0]
    absolute = builder.value(AtenCallOp.make([terms], [terms.type], callee="aten.abs.default", args=[Ref(0)]))
    return builder.value(AtenCallOp.make([absolute, *total.operands[1:]], [value.type], **total.settings()))
