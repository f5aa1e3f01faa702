"""Where a program's example inputs lie, and moving them to another device together with its weights."""

import dataclasses
from typing import Any

import torch

from . import torch_api
from .dialects.program import main_of, signature_of
from .ir.types import TensorType
from .lowering.importer import Program
from .lowering.importer.program import main_arguments
from .runtime.executable import usable_device
from .tensor_memory import move_tensors


def sample_of_examples(program: Program, device: torch.device | None) -> tuple[list[Any], torch.device] | None:
    if program.example_inputs is None:
        return None
    arguments = main_arguments(program, program.example_inputs)
    tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
    if not tensors or not all(map(torch_api.holds_data, tensors)):
        return None
    return arguments, device or tensors[0].device


def to_device(program: Program, device: torch.device | str) -> Program:
    """The program with its weights and example inputs on `device`, but for those whose types name their own."""
    device = usable_device(device)
    types = dict(zip(signature_of(program.module).weights, main_of(program.module).body.block.arg_types))
    weights = {name: tensor for name, tensor in program.weights.items() if not getattr(types.get(name), "device", None)}
    moved = move_tensors({id(tensor): tensor for tensor in (*weights.values(), *_roaming_examples(program))}, device)
    examples = torch_api.tree_map_only(
        torch.Tensor, lambda tensor: moved.get(id(tensor), tensor), program.example_inputs
    )
    weights = {name: moved[id(tensor)] for name, tensor in weights.items()}
    return dataclasses.replace(program, weights=program.weights | weights, example_inputs=examples)


def _roaming_examples(program: Program) -> list[torch.Tensor]:
    """The example inputs that lie on the program's own device, whichever that is."""
    tensors = [leaf for leaf in torch_api.tree_leaves(program.example_inputs) if isinstance(leaf, torch.Tensor)]
    types = main_of(program.module).body.block.arg_types[len(signature_of(program.module).weights) :]
    named = {type_.device for type_ in types if isinstance(type_, TensorType)}
    return [tensor for tensor in tensors if not named & {tensor.device.type, str(tensor.device)}]


def device_of_examples(program: Program) -> torch.device | None:
    return next((tensor.device for tensor in _roaming_examples(program) if not tensor.is_meta), None)
