"""Running the user's code under `torch.export`, and catching what its trace would lose."""

import re
import threading
import warnings
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.overrides import TorchFunctionMode

from ... import torch_api
from ...ir.errors import StepwellError
from .attention import without_transposed_blocks
from .mistyped import right_types
from .program import Inputs
from .quiet import quietly

aten = torch.ops.aten
_RESHAPES_IN_PLACE = ("t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "as_strided_")
_exporting = threading.RLock()  # export works through global state, and so do the patches around it
_ASSIGNED = re.compile(r"The tensor attributes? (.*) (?:was|were) assigned during export")


class _Recording(TorchFunctionMode):
    """Sees the calls that never reach PyTorch's dispatcher, and so would leave no node."""

    def __init__(self) -> None:
        super().__init__()
        self._same: dict[int, list[Tensor]] = {}  # by id, all the tensors that are one object in eager

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__set__" and func.__self__.__name__ == "data":
            raise StepwellError("an assignment to a tensor's .data cannot be traced; use copy_")
        result = func(*args, **kwargs)
        if func is Tensor.contiguous and result is args[0]:
            # It may yet copy a later input, so the trace needs the op, with a result apart from its operand.
            result = aten.contiguous.default(aten.alias.default(result), **kwargs)
            self._same[id(result)] = self._same.setdefault(id(args[0]), [args[0]])
            self._same[id(result)].append(result)
        elif name == "one_hot":  # which is traced as a comparison, and would take its operand's layout
            result = result.contiguous()
        elif name in _RESHAPES_IN_PLACE and args:
            for other in self._same.get(id(args[0]), ()):
                if other is not result:
                    func(other, *args[1:], **kwargs)
        return result


def export_faithfully(module: torch.nn.Module, inputs: Inputs, dynamic_shapes: Any) -> ExportedProgram:
    prefixes = {id(child): f"{name}." if name else "" for name, child in module.named_modules()}
    rebound: set[str] = set()

    def note_rebinding(owner: torch.nn.Module, name: str, new: Any) -> None:
        if id(owner) in prefixes and getattr(owner, name, new) is not new:  # `+=` assigns the same tensor
            rebound.add(prefixes[id(owner)] + name)

    with (
        _exporting,
        quietly() as caught,
        torch_api.with_torch_function(),
        torch_api.without_naming_aliases(),
        torch_api.exporting_quickly(),
        torch.no_grad(),
        right_types(),
        without_transposed_blocks(),
        _Recording(),
        register_module_buffer_registration_hook(note_rebinding),
    ):
        exported = torch.export.export(module, *inputs, dynamic_shapes=dynamic_shapes, strict=False)
    for match in filter(None, (_ASSIGNED.match(str(warning.message)) for warning in caught)):
        _check_attributes(module, exported, re.findall(r"self\.([\w.]+)", match[1]))
    _keep_old_values(exported, rebound)
    return exported


def _check_attributes(module: torch.nn.Module, exported: ExportedProgram, assigned: list[str]) -> None:
    """A plain attribute is traced as a constant, so state that is kept in one would stand still."""
    constants = exported.graph_signature.inputs_to_lifted_tensor_constants
    used = [constants[node.name] for node in exported.graph.nodes if node.name in constants and node.users]
    read = {id(exported.constants[name]) for name in used}
    for name in dict.fromkeys(assigned):
        old = reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module)
        if not read.isdisjoint(map(id, torch_api.tree_leaves(old))):
            raise StepwellError(f"the program keeps state in the plain attribute '{name}'; use register_buffer for it")
        message = f"compiled calls will not set the attribute '{name}'; to keep state in it, use register_buffer"
        warnings.warn(message, stacklevel=2)


def _keep_old_values(exported: ExportedProgram, rebound: set[str]) -> None:
    """Export turns `self.buffer = new` into a copy at the end, which must not reach those who hold the old tensor."""
    graph, buffers = exported.graph, exported.graph_signature.inputs_to_buffers
    placeholders = graph.find_nodes(op="placeholder")
    for buffer in [node for node in placeholders if buffers.get(node.name) in rebound]:
        copies = [user for user in buffer.users if user.target is aten.copy_.default and user.args[0] is buffer]
        if not copies:
            continue
        with graph.inserting_after(placeholders[-1]):
            old = graph.call_function(aten.clone.default, (buffer,))
        old.meta["val"] = buffer.meta["val"].clone()
        kept = (old, max(copies))  # nodes compare by their place in the graph
        buffer.replace_all_uses_with(old, lambda user, kept=kept: user not in kept)
    if rebound:
        exported.graph_module.recompile()
