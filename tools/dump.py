"""The folder that `--dump-ir` writes: the IR after each pass, and the tensors that any of those files runs on."""

import re
from itertools import count
from pathlib import Path

import torch
from xdsl.dialects.builtin import ModuleOp

from ..dialects.program import signature_of
from ..ir.passes import AfterPass
from ..lowering.importer import Program
from ..lowering.pipeline import PASSES
from ..lowering.reproducer import with_heading
from ..tensor_files import save_tensors
from .arguments import Call, input_positions

IMPORT_FILE = "00-import.mlir"
_HEADING = "{}, from a Stepwell dump"


def start_dump(folder: Path, program: Program, call: Call | None) -> AfterPass:
    """Writes the program as it is now, and returns the hook that writes it after each pass."""
    for stale in filter(_is_from_a_dump, folder.glob("[0-9][0-9]-*.mlir")):  # they would pass for part of this one
        stale.unlink()
    save_inputs(folder, program, call)

    def write(name: str, module: ModuleOp) -> None:
        (folder / name).write_text(with_heading(module, _HEADING.format(name)), encoding="utf-8")

    numbers = count(1)
    write(IMPORT_FILE, program.module)
    return lambda step, module: write(f"{next(numbers):02}-{re.sub(r'[^A-Za-z0-9_-]', '-', step.name)}.mlir", module)


def _is_from_a_dump(path: Path) -> bool:
    """A copy under another name is the user's."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return path.stem[3:] in PASSES or file.readline().strip() == f"// {_HEADING.format(path.name)}"


def save_inputs(folder: Path, program: Program, call: Call | None) -> None:
    """Writes the weights and inputs where any IR text in `folder` finds them."""
    folder.mkdir(parents=True, exist_ok=True)
    save_tensors(program.weights, folder / "weights.safetensors")
    if call is None:
        (folder / "inputs.safetensors").unlink(missing_ok=True)
    else:
        inputs = input_positions(signature_of(program.module).inputs, call)
        save_tensors({str(key): as_tensor(value) for key, value in inputs.items()}, folder / "inputs.safetensors")


def as_tensor(value: torch.Tensor | float) -> torch.Tensor:
    return torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
