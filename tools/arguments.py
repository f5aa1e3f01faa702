"""Between the flat arguments and results of `@main` and the nests that a caller sees."""

from collections.abc import Sequence
from typing import Any

import torch

from ..dialects.program import signature_of
from ..ir.literals import Ref, map_leaves
from ..lowering.importer import Program
from ..lowering.importer.program import input_positions as input_positions
from ..lowering.importer.program import main_arguments as main_arguments

Call = tuple[tuple[Any, ...], dict[str, Any]]  # (args, kwargs)


def fill(nest: Any, values: Sequence[Any] | dict[int, Any]) -> Any:
    """A nest from a signature, with `values[2]` in place of `#2`."""
    return map_leaves(lambda leaf: values[leaf.position] if isinstance(leaf, Ref) else leaf, nest)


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
