"""What a command's PROGRAM names, and the options that it is compiled with."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp

from ..compiler import Options, compile_program
from ..dialects.aten import AtenCallOp
from ..dialects.host import GuardOp
from ..dialects.program import main_of
from ..ir.errors import StepwellError
from ..lowering.importer import Program, read_module, read_program
from ..runtime.artifact import load
from ..runtime.executable import Executable
from .arguments import Call
from .dump import IMPORT_FILE, start_dump
from .python_file import call_builder

_COMPILE_OPTIONS = ("pipeline", "backend", "numerics", "autotune", "strict", "dump_ir")


@dataclass
class Source:
    path: Path
    program: Program
    function: Callable[..., Any] | None = None  # the Python that it was traced from
    saved: Executable | None = None  # if it is an artifact, and so compiled already


def open_program(name: str) -> Source:
    file, colon, function_name = name.rpartition(":")
    if name.endswith(".py") or (colon and file.endswith(".py")):
        path = Path(name if name.endswith(".py") else file)
        program, inputs, dynamic_shapes = call_builder(path, "" if name.endswith(".py") else function_name)
        is_function = callable(program) and not isinstance(program, torch.export.ExportedProgram)
        return Source(path, read_program(program, inputs, dynamic_shapes), program if is_function else None)
    if Path(name).is_dir():
        return _open_artifact(Path(name))
    return Source(Path(name), read_program(name))


def _open_artifact(path: Path) -> Source:
    saved = load(path)
    level = saved.compiled.aten or saved.compiled.final
    weights = dict(zip(saved.weights.names, saved.weights.tensors))
    return Source(path, Program(level.module, weights, saved.example_inputs), saved=saved)


def aten_program(source: Source) -> Program:
    """The program as eager PyTorch runs it: with its own IR if that is not lowered yet, else with its dump's first."""
    if _is_aten(source.program.module):
        return source.program
    imported = source.path.parent / IMPORT_FILE
    if not imported.is_file() or not _is_aten(module := read_module(imported)):
        message = f"cannot compare with eager PyTorch: this is lowered IR, and there is no aten level in {imported}"
        raise StepwellError(message, str(source.path))
    if main_of(module).function_type.inputs != main_of(source.program.module).function_type.inputs:
        raise StepwellError(f"cannot compare with eager PyTorch: {imported} is another program", str(source.path))
    return replace(source.program, module=module)


def _is_aten(module: ModuleOp) -> bool:
    return all(isinstance(op, AtenCallOp | GuardOp | ReturnOp) for op in main_of(module).body.block.ops)


def compile_source(source: Source, arguments: Namespace, call: Call | None, device: torch.device | None) -> Executable:
    """Compiles with the options of the command line, and dumps the IR if they ask for it."""
    chosen = {name: value for name in _COMPILE_OPTIONS if (value := getattr(arguments, name, None)) is not None}
    engine: Any = getattr(arguments, "engine", "auto")
    if saved := source.saved:
        if chosen:
            flag = next(iter(chosen)).replace("_", "-")
            raise StepwellError(f"an artifact is compiled already, so --{flag} does not apply", str(source.path))
        weights = source.program.weights
        return Executable(saved.compiled, saved.report, weights, engine=engine, device=device, example_inputs=call)
    folder = chosen.pop("dump_ir", None)
    if folder and source.path.suffix == ".mlir" and folder.resolve() == source.path.resolve().parent:
        raise StepwellError("this dump would overwrite the one that the program is part of", str(folder))
    options = Options(engine=engine, arch=getattr(arguments, "arch", None), **chosen)
    options.passes()  # a mistyped pipeline must not cost the earlier dump
    after_pass = start_dump(folder, source.program, call) if folder else None
    return compile_program(source.program, options, device=device, after_pass=after_pass)
