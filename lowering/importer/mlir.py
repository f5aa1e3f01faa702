"""Reading IR text, and the tensors that a dump keeps beside it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ...dialects.program import main_of, signature_of
from ...dialects.text import parse_module
from ...ir import limits
from ...ir.errors import StepwellError
from ...ir.literals import Ref, leaves, map_leaves
from ...ir.types import NumberType
from .program import Inputs, Program

_KERNEL_HEADER = re.compile(r"(\s*)(?:prim\.kernel|kernel\.func) @(\w+)")


def read_module(path: str | Path, locate: bool = False) -> ModuleOp:
    try:
        limits.within(limits.TEXT_BYTES, Path(path).stat().st_size, "the bytes of IR", str(path))
        with open(path, "rb") as file:  # a pipe or a device has no size
            text = file.read(limits.TEXT_BYTES + 1).decode("utf-8-sig")
    except FileNotFoundError:
        raise StepwellError("no such file", str(path)) from None
    except OSError as error:
        raise StepwellError(f"cannot read the file: {error.strerror}", str(path)) from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise StepwellError("this is not UTF-8 text, as IR must be", f"{path}:{line}") from None
    return parse_module(text, str(path), locate)


def read_dump(path: Path) -> Program:
    program = Program(read_module(path, locate=True))
    for line, text in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), 1):
        if found := _KERNEL_HEADER.match(text):
            program.kernel_positions[found[2]] = f"{path}:{line}:{len(found[1]) + 1}"
    names = signature_of(program.module).weights
    if names and (file := path.with_name("weights.safetensors")).exists():
        stored = _read_tensors(file)
        if missing := [name for name in names if name not in stored]:
            raise StepwellError(f"the weight '{missing[0]}' of {path.name} is not in this file", str(file))
        program.weights = {name: stored[name] for name in names}
    if (file := path.with_name("inputs.safetensors")).exists():
        program.example_inputs = _nest_inputs(program.module, _read_tensors(file))
    return program


@contextmanager
def blaming_edits(program: Program) -> Iterator[None]:
    """A pass that refuses a kernel's schedule names the kernel's source. If it came as text, that is where to look."""
    try:
        yield
    except StepwellError as error:
        names = [vars(error).get("kernel"), *re.findall(r"@(\w+)", str(error))]
        if position := next(filter(None, map(program.kernel_positions.get, names)), None):
            error.args, error.source = (f"{position}: {str(error).removeprefix(f'{error.source}: ')}",), position
        raise


def _read_tensors(path: Path) -> dict[str, Any]:
    from ...tensor_files import load_tensors  # it imports torch, which text alone does not need

    return load_tensors(path)


def _nest_inputs(module: ModuleOp, stored: dict[str, Any]) -> Inputs | None:
    """None if the file is for another program in the same folder."""
    inputs, types = signature_of(module).inputs, main_of(module).body.block.arg_types
    if set(stored) != {str(leaf.position) for leaf in leaves(inputs) if isinstance(leaf, Ref)}:
        return None

    def fill(leaf: Any) -> Any:
        if not isinstance(leaf, Ref):
            return leaf
        tensor = stored[str(leaf.position)]
        return tensor.item() if isinstance(types[leaf.position], NumberType) and tensor.numel() == 1 else tensor

    return map_leaves(fill, inputs)
