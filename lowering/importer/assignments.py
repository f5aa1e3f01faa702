"""What becomes of the tensors that a program assigns to attributes and containers: a copy, a warning or a refusal."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from ... import torch_api
from ...ir.errors import StepwellError
from ...tensor_memory import find_overlap, may_repeat_places
from .python_state import Assignment, Snapshot, tensors_in

aten = torch.ops.aten
_ADVICE = "keep state in a buffer of the compiled module that has a first value, or change a tensor in place"


class Assignments:
    def __init__(self, module: torch.nn.Module, program: Any) -> None:
        """`program` is `module`, or the function that it wraps."""
        self._module, self._program = module, program
        self._to_buffers: dict[str, Assignment] = {}
        self._to_parameters: list[Assignment] = []
        self._to_inputs: list[Assignment] = []
        self._others: list[Assignment] = []
        self._afterwards = ExitStack()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around an export. Only inside the module's call are its fake parameters in place, and its inputs at hand."""
        snapshots: list[tuple[Snapshot, Snapshot, dict[int, Tensor]]] = []

        def before(module: torch.nn.Module, args: Any, kwargs: Any) -> None:
            inputs = {f"input {position}": value for position, value in enumerate(args)} | kwargs
            weights = {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}
            snapshots.append((Snapshot({"": self._program}), Snapshot(inputs), weights))

        def after(*_: Any) -> None:
            if snapshots:
                self._sort_out(*snapshots.pop())

        with (
            self._afterwards,
            self._module.register_forward_pre_hook(before, prepend=True, with_kwargs=True),
            self._module.register_forward_hook(after, always_call=True),
        ):
            yield

    def _sort_out(self, state: Snapshot, inputs: Snapshot, weights: dict[int, Tensor]) -> None:
        prefixes = {id(vars(child)["_buffers"]): name for name, child in self._module.named_modules()}
        self._to_inputs += inputs.assignments()
        state.clear_caches_of_fakes()
        for each in list(state.assignments()):
            if id(each.holder) in prefixes and id(each.old) in weights:
                self._to_buffers[f"{prefixes[id(each.holder)]}.{each.key}".removeprefix(".")] = each
                continue
            # Each is undone, or a fake tensor would stay in the user's object. Export still looks for a new buffer.
            if id(each.holder) in prefixes:
                self._afterwards.callback(_forget_buffer, each)
            else:
                state.restore(each.holder)
            if id(each.old) in weights and isinstance(each.old, torch.nn.Parameter):
                self._to_parameters.append(each)
            elif not all(id(tensor) in weights for tensor in tensors_in(each.new)):  # as an RNN lists its parameters
                self._others.append(each)

    def check(self) -> None:
        for each in self._to_parameters:
            raise StepwellError(f"the program assigns to the parameter '{each.name}'; change it in place instead")
        for name, each in self._to_buffers.items():
            old, new = (f"{tensor.dtype} of shape {list(tensor.shape)}" for tensor in (each.old, each.new))
            if old != new:
                raise StepwellError(f"the program assigns {new} to the buffer '{name}', which holds {old}")

    def apply_to(self, exported: ExportedProgram) -> None:
        self.check()
        self._check_memory(exported)
        constants = exported.graph_signature.inputs_to_lifted_tensor_constants
        used = [constants[node.name] for node in exported.graph.nodes if node.name in constants and node.users]
        read = {id(exported.constants[name]) for name in used}
        for each in self._others:
            if not read.isdisjoint(map(id, tensors_in(each.old))):
                raise StepwellError(f"the program keeps state in '{each.name}', which no trace can follow; {_ADVICE}")
        for each in self._others[:1]:
            warnings.warn(f"compiled calls will not set '{each.name}'; if that matters, {_ADVICE}", stacklevel=2)
        for each in self._to_inputs[:1]:
            advice = "return the new tensor, or copy_ it into the old one"
            warnings.warn(f"compiled calls will not set '{each.name}' in their inputs; {advice}", stacklevel=2)
        if self._to_buffers:
            _keep_old_values(exported, set(self._to_buffers))

    def _check_memory(self, exported: ExportedProgram) -> None:
        """An assignment becomes a copy, which would also reach whatever shares the buffer's memory."""
        tables = [vars(child)[table] for child in self._module.modules() for table in ("_parameters", "_buffers")]
        held = [tensor for table in (*tables, exported.constants) for tensor in table.values()]
        dense = [each for each in held if isinstance(each, Tensor) and each.layout is torch.strided]
        dense = list(filter(torch_api.holds_data, dense))
        for name in self._to_buffers:
            buffer = self._module.get_buffer(name)
            places = [position for position, tensor in enumerate(dense) if tensor is buffer]
            if places and (may_repeat_places(buffer.shape, buffer.stride()) or find_overlap(dense, places)):
                raise StepwellError(f"the program assigns to the buffer '{name}', which shares memory; clone it first")


def _forget_buffer(assignment: Assignment) -> None:
    if assignment.holder.get(assignment.key) is assignment.new:
        assignment.holder[assignment.key] = assignment.old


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
    exported.graph_module.recompile()
