"""The folder that `--dump-ir` writes: the IR after each pass, and the tensors that any of those files runs on."""

import os
import re
from collections.abc import Sequence
from itertools import count
from pathlib import Path

import torch
from xdsl.dialects.builtin import ModuleOp

from ..dialects.program import signature_of
from ..ir.errors import StepwellError
from ..ir.passes import AfterPass
from ..lowering.importer import Program
from ..lowering.pipeline import PASSES
from ..lowering.reproducer import with_heading
from ..tensor_files import write_tensors
from ..whole_files import replacing, write_whole
from .arguments import Call, input_positions

IMPORT_FILE = "00-import.mlir"
_WEIGHTS, _INPUTS = "weights.safetensors", "inputs.safetensors"
_HEADING = "{}, from a Stepwell dump"


def start_dump(folder: Path, program: Program, call: Call | None) -> AfterPass:
    """Writes the program as it is now, and returns the hook that writes it after each pass."""
    numbered = list(folder.glob("[0-9][0-9]-*.mlir"))
    # These would pass for part of the new dump. A copy under another name is the user's.
    stale = [path for path in numbered if path.stem[3:] in PASSES or _has_its_heading(path)]
    if not any(map(_has_its_heading, numbered)):
        refuse_to_replace(folder, IMPORT_FILE, *(path.name for path in stale))
    save_program(folder / IMPORT_FILE, with_heading(program.module, _HEADING.format(IMPORT_FILE)), program, call, stale)

    def write(name: str, module: ModuleOp) -> None:
        write_whole(folder / name, with_heading(module, _HEADING.format(name)), durable=False)  # it replaces nothing

    numbers = count(1)
    return lambda step, module: write(f"{next(numbers):02}-{re.sub(r'[^A-Za-z0-9_-]', '-', step.name)}.mlir", module)


def _has_its_heading(path: Path) -> bool:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.readline().strip() == f"// {_HEADING.format(path.name)}"


def refuse_to_replace(folder: Path, *names: str) -> None:
    """For a folder that holds no earlier output of the same kind. Tensors count beside the files in `names`."""
    for name in (_WEIGHTS, _INPUTS, *names):
        if os.path.lexists(folder / name):
            raise StepwellError(f"this folder holds the {name} of another program; name another", str(folder))


def save_program(path: Path, text: str, program: Program, call: Call | None, stale: Sequence[Path] = ()) -> None:
    """Writes IR text, and beside it the weights and inputs. Nothing is replaced or removed until all are written."""
    files, inputs_path = {path.with_name(_WEIGHTS): program.weights}, path.with_name(_INPUTS)
    if call is not None:
        inputs = input_positions(signature_of(program.module).inputs, call)
        files[inputs_path] = {str(key): as_tensor(value) for key, value in inputs.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(*files, path, removing=[*stale, *[inputs_path] * (call is None)]) as drafts:
        for tensors, draft in zip(files.values(), drafts):
            write_tensors(tensors, draft)
        drafts[-1].write_bytes(text.encode())


def as_tensor(value: torch.Tensor | float) -> torch.Tensor:
    return torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
