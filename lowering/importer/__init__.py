"""Reading a program, in any form that a user may hold it, into the `aten` dialect.

Only the readers that need torch import it, so that working on IR text stays quick.
"""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ...ir.errors import StepwellError
from .mlir import read_dump, read_module
from .program import Inputs, Program

__all__ = ["Program", "read_module", "read_program"]


def read_program(program: Any, example_inputs: Any = None, dynamic_shapes: Any = None, trust: bool = False) -> Program:
    """`example_inputs` is a tuple or list of positional arguments, one tensor, or a dict of named arguments."""
    inputs = _as_call(example_inputs)
    if isinstance(program, str | os.PathLike | ModuleOp):
        if dynamic_shapes is not None:
            raise StepwellError("dynamic_shapes applies to a module or function; this program is already traced")
        result = Program(program.clone()) if isinstance(program, ModuleOp) else _read_file(Path(program), trust)
    else:
        from .capture import capture
        from .module import import_trace

        result = import_trace(capture(program, inputs, dynamic_shapes))
    return result if inputs is None else replace(result, example_inputs=inputs)


def _as_call(example_inputs: Any) -> Inputs | None:
    if example_inputs is None:
        return None
    if isinstance(example_inputs, dict):
        return (), dict(example_inputs)
    return tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,), {}


def _read_file(path: Path, trust: bool) -> Program:
    if not os.path.exists(path):
        raise StepwellError("no such file", str(path))
    if path.is_dir():
        raise StepwellError("this is a folder, not a .pt2 or .mlir file", str(path))
    if path.suffix.lower() == ".mlir":
        return read_dump(path)
    if path.suffix.lower() != ".pt2":
        raise StepwellError("expected a .pt2 or .mlir file", str(path))
    from .pt2 import import_pt2

    return import_pt2(path, trust)
