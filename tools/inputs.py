"""The inputs that a command runs a program on."""

from pathlib import Path
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument

from ..dialects.program import main_of, ranges_of, signature_of
from ..ir.errors import StepwellError
from ..ir.layout import span
from ..ir.ranges import Ranges
from ..ir.types import NumberType, TensorType
from ..lowering.importer import Program
from ..tensor_files import load_tensors
from ..tensor_memory import move_tensors
from .arguments import Call, fill


def choose_inputs(program: Program, file: Path | None, device: torch.device) -> tuple[Call, str]:
    """The inputs, and a few words on where they came from."""
    if file is None and program.example_inputs is not None:
        return program.example_inputs, "the program's examples"
    values = _random_inputs(program.module) if file is None else _read_inputs(program.module, file)
    by_device: dict[torch.device, dict[int, torch.Tensor]] = {}
    for argument in _input_arguments(program.module):
        if isinstance(argument.type, TensorType):
            own_device = torch.device(argument.type.device or device)
            by_device.setdefault(own_device, {})[argument.index] = values[argument.index]
    for own_device, tensors in by_device.items():
        values |= move_tensors(tensors, own_device)
    return fill(signature_of(program.module).inputs, values), "random" if file is None else str(file)


def random_weights(module: ModuleOp) -> dict[str, Any]:
    generator, ranges = torch.Generator().manual_seed(1), ranges_of(module)
    named = zip(signature_of(module).weights, main_of(module).body.block.args)
    return {name: _random_value(argument, ranges, generator) for name, argument in named}


def _input_arguments(module: ModuleOp) -> tuple[BlockArgument, ...]:
    return main_of(module).body.block.args[len(signature_of(module).weights) :]


def _read_inputs(module: ModuleOp, file: Path) -> dict[int, Any]:
    tensors, arguments = load_tensors(file), _input_arguments(module)
    namings = (
        [str(count) for count in range(len(arguments))],
        [str(argument.index) for argument in arguments],  # as in a dump, which counts the weights too
        [argument.name_hint or "" for argument in arguments],
    )
    keys = next((keys for keys in namings if sorted(keys) == sorted(tensors)), None)
    if keys is None:
        raise StepwellError(f"the program needs tensors named {namings[0]}, but these are {sorted(tensors)}", str(file))
    values: dict[int, Any] = {}
    for key, argument in zip(keys, arguments):
        is_number = isinstance(argument.type, NumberType)
        if is_number and tensors[key].numel() != 1:
            raise StepwellError(f"the input '{key}' is a number, so it must have one element", str(file))
        values[argument.index] = tensors[key].item() if is_number else tensors[key]
    return values


def _random_inputs(module: ModuleOp) -> dict[int, Any]:
    generator, ranges = torch.Generator().manual_seed(0), ranges_of(module)
    return {argument.index: _random_value(argument, ranges, generator) for argument in _input_arguments(module)}


def _random_value(argument: BlockArgument, ranges: Ranges, generator: torch.Generator) -> Any:
    type_ = argument.type
    if isinstance(type_, NumberType) and type_.data is not None:
        return ranges.hint(type_.data)
    if not isinstance(type_, TensorType):
        raise StepwellError(f"cannot make up a value for argument {argument.index}, a {type_}; give --inputs")
    shape, strides = (tuple(map(ranges.hint, sizes)) for sizes in (type_.shape, type_.strides))
    if type_.dtype.kind in ("int", "bool"):  # integers may be indices, and 0 and 1 are the likeliest to be in range
        memory = torch.randint(2, [span(shape, strides)], generator=generator)
    else:
        memory = torch.randn(span(shape, strides), generator=generator)
    return memory.to(getattr(torch, type_.dtype.torch_name)).as_strided(shape, strides)
