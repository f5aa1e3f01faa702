"""Between the flat arguments and results of `@main` and the nests that a caller sees."""

from collections.abc import Sequence
from typing import Any

import torch

from ..dialects.program import signature_of
from ..ir.literals import Ref, map_leaves
from ..lowering.importer import Program

Call = tuple[tuple[Any, ...], dict[str, Any]]  # (args, kwargs)


def fill(nest: Any, values: Sequence[Any] | dict[int, Any]) -> Any:
    """A nest from a signature, with `values[2]` in place of `#2`."""
    return map_leaves(lambda leaf: values[leaf.position] if isinstance(leaf, Ref) else leaf, nest)


def main_arguments(program: Program, call: Call) -> list[Any]:
    """The weights, then the inputs."""
    signature = signature_of(program.module)
    inputs = input_positions(signature.inputs, call)
    return [program.weights[name] for name in signature.weights] + [inputs[position] for position in sorted(inputs)]


def input_positions(nest: Any, given: Any) -> dict[int, Any]:
    """The inverse of `fill`."""
    if isinstance(nest, Ref):
        return {nest.position: given}
    members = nest.items() if isinstance(nest, dict) else enumerate(nest) if isinstance(nest, list | tuple) else ()
    found: dict[int, Any] = {}
    for key, inner in members:
        by_attribute = isinstance(key, str) and not hasattr(given, "__getitem__")  # a dataclass
        found |= input_positions(inner, getattr(given, str(key)) if by_attribute else given[key])
    return found


def nest_results(program: Program, results: Sequence[Any]) -> Any:
    nested = fill(signature_of(program.module).outputs, results)
    return program.rebuild_outputs(nested) if program.rebuild_outputs else nested


def copy_arguments(arguments: Sequence[Any], widen: bool = False) -> list[Any]:
    """Copies that keep the strides of the originals and share memory as they do; with `widen`, floats become f64."""
    copied: dict[tuple[int, torch.dtype], torch.Tensor] = {}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        key = (storage.data_ptr(), tensor.dtype)
        if key not in copied:
            whole = tensor.detach().as_strided([storage.nbytes() // tensor.element_size()], [1], 0)
            copied[key] = whole.to(torch.float64 if widen and tensor.is_floating_point() else tensor.dtype, copy=True)
        return copied[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return [copy(value) if isinstance(value, torch.Tensor) else value for value in arguments]
