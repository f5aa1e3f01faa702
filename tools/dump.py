"""The folder that `--dump-ir` writes: the IR after each pass, and the tensors that any of those files runs on."""

from itertools import count
from pathlib import Path

import torch
from xdsl.dialects.builtin import ModuleOp

from ..autotune import Autotune
from ..dialects.program import signature_of
from ..dialects.text import print_module
from ..ir.passes import AfterPass
from ..lowering.importer import Program
from ..lowering.pipeline import PASSES
from ..tensor_files import save_tensors
from .arguments import Call, input_positions

IMPORT_FILE = "00-import.mlir"


def start_dump(folder: Path, program: Program, call: Call | None) -> AfterPass:
    """Writes the program as it is now, and returns the hook that writes it after each pass."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in (*PASSES, Autotune.name):  # files of an earlier dump would pass for part of this one
        for stale in folder.glob(f"[0-9][0-9]-{name}.mlir"):
            stale.unlink()
    save_tensors(program.weights, folder / "weights.safetensors")
    if call is None:
        (folder / "inputs.safetensors").unlink(missing_ok=True)
    else:
        inputs = input_positions(signature_of(program.module).inputs, call)
        save_tensors({str(key): as_tensor(value) for key, value in inputs.items()}, folder / "inputs.safetensors")

    def write(name: str, module: ModuleOp) -> None:
        (folder / name).write_text(print_module(module), encoding="utf-8")

    numbers = count(1)
    write(IMPORT_FILE, program.module)
    return lambda step, module: write(f"{next(numbers):02}-{step.name}.mlir", module)


def as_tensor(value: torch.Tensor | float) -> torch.Tensor:
    return torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
