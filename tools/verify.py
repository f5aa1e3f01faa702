"""Checks one run of a compiled program against eager PyTorch and an f64 reference, both run from the `aten` level."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp
from xdsl.ir import SSAValue

from .. import torch_api
from ..dialects.aten import AtenCallOp
from ..dialects.program import main_of, signature_of
from ..ir.builder import Builder, terminator
from ..ir.literals import Ref, leaves
from ..ir.symbolic import free_symbols, solve, substitute
from ..ir.types import dtype_of, sizes_in
from ..lowering.importer import Program
from ..runtime.executable import Executable
from ..runtime.interpreter import interpret
from .arguments import Call, copy_arguments, fill, main_arguments, nest_results
from .numerics import compare, find_problem

__all__ = ["Expected", "compare", "verify"]

SEED = 0
_SUMS = ("aten.cumsum.default", "aten.sum.default", "aten.sum.dim_IntList", "aten.mean.default", "aten.mean.dim")


class Expected:
    """What eager and the f64 reference make of an `aten` program. Eager runs on `arguments` themselves."""

    def __init__(self, source: Program, arguments: Sequence[Any], device: torch.device) -> None:
        self.source, self.signature = source, signature_of(source.module)
        self.eager_arguments, self.wide_arguments = arguments, copy_arguments(arguments, widen=True)
        extended, summed = _also_returning_magnitudes(source.module)
        torch.manual_seed(SEED)
        self.eager = interpret(source.module, self.eager_arguments, device)
        torch.manual_seed(SEED)
        wide = interpret(extended, self.wide_arguments, device, widen=True)
        count, outputs = len(self.eager), list(leaves(self.signature.outputs))
        sums = dict(zip(summed, wide[count:]))
        self.reference = fill(outputs, wide[:count])
        self.magnitudes = [sums.get(leaf.position) if isinstance(leaf, Ref) else None for leaf in outputs]

    def _with_sizes(self, nest: Any) -> Any:
        """A result that is a size stands in the signature as an expression."""
        main, sizes = main_of(self.source.module), {}
        types = *main.function_type.inputs, *main.function_type.outputs
        for type_, value in zip(types, (*self.eager_arguments, *self.eager)):
            for size, actual in zip(sizes_in(type_), value.shape if isinstance(value, torch.Tensor) else [value]):
                if len(unknown := free_symbols(size)) == 1 and (found := solve(size, min(unknown), actual)) is not None:
                    sizes[min(unknown)] = found
        return torch_api.tree_map_only(sympy.Basic, lambda size: substitute(size, sizes), nest)

    def problems(self, result: Any, arguments: Sequence[Any]) -> list[str]:
        """What is wrong with the result of a call, and with the arguments that it has left."""
        actual, eager, reference = map(
            self._with_sizes, (result, nest_results(self.source, self.eager), self.reference)
        )
        problems = compare(actual, eager, reference, self.magnitudes)
        names = [f"the weight '{name}'" for name in self.signature.weights]
        names += [f"input {position}" for position in range(len(arguments) - len(names))]
        for name, ours, theirs, exact in zip(names, arguments, self.eager_arguments, self.wide_arguments):
            if isinstance(ours, torch.Tensor) and not torch.equal(ours, theirs):
                problem = find_problem(ours, theirs, exact)
                problems += [f"{name} after the call: {problem}"] if problem else []
        return problems


def verify(executable: Executable, source: Program, call: Call, device: torch.device) -> tuple[Any, list[str]]:
    """Calls `executable` once, and returns its result and what is wrong with it.

    `source` is the same program at the `aten` level, and holds the weights that the executable works on.
    """
    arguments = main_arguments(source, call)
    before = copy_arguments(arguments)
    with torch.no_grad():
        torch.manual_seed(SEED)
        result = executable(*call[0], **call[1])  # first, since it says best what is wrong with an input
        executable.check()
    return result, Expected(source, before, device).problems(result, arguments)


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
