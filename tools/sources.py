"""What a command's PROGRAM names, and the options that it is compiled with."""

import os
from argparse import Namespace
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp

from .. import torch_api
from ..compiler import Options, compile_program
from ..dialects.aten import AtenCallOp
from ..dialects.host import GuardOp
from ..dialects.program import main_of, signature_of
from ..example_inputs import to_device
from ..ir.errors import StepwellError
from ..lowering.importer import Program, read_module, read_program
from ..lowering.reproducer import saving_reproducer
from ..runtime.artifact import load
from ..runtime.cache import cache_folder
from ..runtime.executable import Executable
from ..whole_files import recover
from .arguments import Call
from .dump import IMPORT_FILE, start_dump
from .inputs import choose_inputs, random_weights
from .pipelines import repeating_flags
from .python_file import call_builder

_COMPILE_FLAGS = ("pipeline", "backend", "numerics", "autotune", "deterministic", "scatter", "strict", "dump_ir")
_OPTIONS = ("backend", "numerics", "autotune", "deterministic", "scatter", "strict", "engine", "arch")


@dataclass
class Source:
    path: Path
    program: Program
    function: Callable[..., Any] | None = None  # the Python that it was traced from
    saved: Executable | None = None  # if it is an artifact, and so compiled already


def open_program(name: str, trust: bool = False) -> Source:
    file, colon, function_name = name.rpartition(":")
    if name.endswith(".py") or (colon and file.endswith(".py")):
        path = Path(name if name.endswith(".py") else file)
        program, inputs, dynamic_shapes = call_builder(path, "" if name.endswith(".py") else function_name)
        is_function = callable(program) and not isinstance(program, torch.export.ExportedProgram)
        return Source(path, read_program(program, inputs, dynamic_shapes), program if is_function else None)
    if not os.path.exists(name):
        recover(name)  # an artifact that a killed save had moved aside
    if os.path.isdir(name):
        return _open_artifact(Path(name))
    return Source(Path(name), read_program(name, trust=trust))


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


def open_on_device(arguments: Namespace, device: torch.device) -> tuple[Source, Call, str]:
    """A program that is ready to run, its inputs, and a few words on where they came from."""
    source = open_program(arguments.program, arguments.trust)
    _require_data(source)
    lacks_weights = bool(signature_of(source.program.module).weights) and not source.program.weights
    if lacks_weights:
        source.program.weights = random_weights(source.program.module)
    # The Python function holds its own weights, so it can only run where it was made.
    tensors = torch_api.tree_leaves([source.program.weights, source.program.example_inputs])
    if any(tensor.device != device for tensor in tensors if isinstance(tensor, torch.Tensor)):
        source.function = None
    source.program = to_device(source.program, device)
    call, origin = choose_inputs(source.program, arguments.inputs, device)
    return source, call, origin + "; the weights are random, for want of a weights.safetensors" * lacks_weights


def _require_data(source: Source) -> None:
    program, path = source.program, str(source.path)
    if any(getattr(type_, "device", None) == "meta" for type_ in main_of(program.module).function_type.inputs):
        raise StepwellError("cannot run a program exported on the meta device, whose tensors hold no data", path)
    for leaf in torch_api.tree_leaves([program.weights, program.example_inputs]):
        if isinstance(leaf, torch.Tensor) and torch_api.overrides_dispatch(leaf):
            raise StepwellError(f"cannot run with a {type(leaf).__name__}, which does not hold its own data", path)


def options_from(arguments: Namespace) -> Options:
    chosen = {name: value for name in _OPTIONS if (value := getattr(arguments, name, None)) is not None}
    return Options(pipeline=arguments.passes, **chosen)


def refuse_flags(artifact: Source, arguments: Namespace) -> None:
    given = [name for name in _COMPILE_FLAGS if getattr(arguments, name, None) is not None]
    for flag in [*given, *(edit[0] for edit in arguments.edits)]:
        message = f"an artifact is compiled already, so --{flag.replace('_', '-')} does not apply"
        raise StepwellError(message, str(artifact.path))


def reproducing(module: ModuleOp, arguments: Namespace) -> AbstractContextManager[None]:
    return saving_reproducer(module, repeating_flags(arguments), cache_folder())


def compile_source(source: Source, arguments: Namespace, call: Call | None, device: torch.device | None) -> Executable:
    """Compiles with the options of the command line, and dumps the IR if they ask for it."""
    options, program = options_from(arguments), source.program
    if saved := source.saved:
        refuse_flags(source, arguments)
        settings = {"engine": options.engine, "device": device, "example_inputs": call}
        return Executable(saved.compiled, saved.report, program.weights, **settings)
    folder = getattr(arguments, "dump_ir", None)
    if folder and source.path.suffix == ".mlir" and folder.resolve() == source.path.resolve().parent:
        raise StepwellError("this dump would overwrite the one that the program is part of", str(folder))
    after_pass = start_dump(folder, program, call) if folder else None
    with reproducing(program.module, arguments):
        return compile_program(program, options, device=device, after_pass=after_pass)
