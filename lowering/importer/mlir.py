"""Reading IR text, and the tensors that a dump keeps beside it."""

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


def read_module(path: str | Path, locate: bool = False) -> ModuleOp:
    try:
        limits.within(limits.TEXT_BYTES, Path(path).stat().st_size, "the bytes of IR", str(path))
        text = Path(path).read_bytes().decode("utf-8-sig")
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
    names = signature_of(program.module).weights
    if names and (file := path.with_name("weights.safetensors")).exists():
        stored = _read_tensors(file)
        if missing := [name for name in names if name not in stored]:
            raise StepwellError(f"the weight '{missing[0]}' of {path.name} is not in this file", str(file))
        program.weights = {name: stored[name] for name in names}
    if (file := path.with_name("inputs.safetensors")).exists():
        program.example_inputs = _nest_inputs(program.module, _read_tensors(file))
    return program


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
