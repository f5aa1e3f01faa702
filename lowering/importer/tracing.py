"""Running the user's code under `torch.export`, and catching what its trace would lose."""

import threading
import warnings
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode

from ... import torch_api
from ...ir.errors import StepwellError
from .assignments import Assignments
from .attention import without_transposed_blocks
from .mistyped import right_types
from .outside_tensors import RESHAPES_IN_PLACE, OutsideTensors, written_by
from .program import Inputs
from .python_numbers import with_pythons_integers
from .quiet import quietly
from .size_tests import SizeTest, noting_size_tests

aten = torch.ops.aten
_exporting = threading.RLock()  # export works through global state, and so do the patches around it


class _LiteralChanged(Exception):
    """Tracing folds a literal of one element into what reads it, and misses some writes."""


class _Recording(TorchFunctionMode):
    """Sees the calls that never reach PyTorch's dispatcher, and so would leave no node."""

    def __init__(self, outside: OutsideTensors) -> None:
        super().__init__()
        self.has_changed_a_literal = False
        self._outside = outside
        self._same: dict[int, list[Tensor]] = {}  # by id, all the tensors that are one object in eager

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__set__" and func.__self__.__name__ == "data":
            raise StepwellError("an assignment to a tensor's .data cannot be traced; use copy_")
        is_watched = not torch.compiler.is_dynamo_compiling() and torch_api.is_faking()
        written = written_by(name, args, kwargs) if is_watched else []
        if any(map(torch_api.is_folded_literal, written)):
            self.has_changed_a_literal = True
        result = self._outside.watch(func, args, kwargs) if is_watched else func(*args, **kwargs)
        if name.startswith("_foreach_"):  # or a later `.item()` would be taken to give what an earlier one did
            torch.autograd.graph.increment_version([each for each in written if torch_api.is_fake(each)])
        if func is Tensor.contiguous and result is args[0]:
            # It may yet copy a later input, so the trace needs the op, with a result apart from its operand.
            result = aten.contiguous.default(aten.alias.default(result), **kwargs)
            self._same[id(result)] = self._same.setdefault(id(args[0]), [args[0]])
            self._same[id(result)].append(result)
        elif name == "one_hot":  # which is traced as a comparison, and would take its operand's layout
            result = result.contiguous()
        elif name in RESHAPES_IN_PLACE and args:
            for other in self._same.get(id(args[0]), ()):
                if other is not result:
                    func(other, *args[1:], **kwargs)
        return result


def export_faithfully(
    module: torch.nn.Module, program: Any, inputs: Inputs, dynamic_shapes: Any
) -> tuple[ExportedProgram, list[SizeTest]]:
    """`program` is `module`, or the function that it wraps."""
    with suppress(_LiteralChanged):
        return _export(module, program, inputs, dynamic_shapes, folds_literals=True)
    return _export(module, program, inputs, dynamic_shapes, folds_literals=False)


def _may_change_a_literal_in_a_body(main: GraphModule) -> bool:
    """The calls in the body of a `cond` or a loop do not reach `_Recording`."""
    bodies = (body for body in main.modules() if isinstance(body, GraphModule) and body is not main)
    schemas = (torch_api.schema_of(node.target) for body in bodies for node in body.graph.nodes)
    literals = main.graph.find_nodes(op="call_function", target=aten.lift_fresh_copy.default)
    return bool(literals) and any(schema and schema.is_mutable for schema in schemas)


def _export(
    module: torch.nn.Module, program: Any, inputs: Inputs, dynamic_shapes: Any, folds_literals: bool
) -> tuple[ExportedProgram, list[SizeTest]]:
    outside, assignments = OutsideTensors(), Assignments(module, program)
    recording = _Recording(outside)
    try:
        with (
            _exporting,
            quietly(),
            outside.restored_afterwards(),
            assignments.watching(),
            torch_api.with_torch_function(),
            torch_api.without_naming_aliases(),
            torch_api.with_builtin_min_and_max(),
            torch_api.with_own_numbers_in_bodies(),
            nullcontext() if folds_literals else torch_api.without_folding_literals(),
            with_pythons_integers(),
            torch_api.exporting_quickly(),
            torch.no_grad(),
            right_types(),
            without_transposed_blocks(),
            recording,
            noting_size_tests() as size_tests,
        ):
            exported = torch.export.export(module, *inputs, dynamic_shapes=dynamic_shapes, strict=False)
    except Exception:
        assignments.check()  # which says better what is wrong
        if folds_literals and recording.has_changed_a_literal:
            raise _LiteralChanged from None
        raise
    if folds_literals and (recording.has_changed_a_literal or _may_change_a_literal_in_a_body(exported.graph_module)):
        raise _LiteralChanged
    outside.put_into(exported)
    assignments.apply_to(exported)
    if outside.is_read_into_python:
        cause = "the program reads into Python the value of a tensor that is no input, parameter or buffer"
        warnings.warn(f"{cause}; compiled calls keep the value that it has now", stacklevel=2)
    return exported, size_tests
