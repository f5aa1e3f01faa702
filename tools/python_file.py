"""Programs named as `file.py:function`."""

import importlib.util
import sys
import traceback
from pathlib import Path
from typing import Any

import torch

from ..ir.errors import StepwellError
from .errors import first_line


def call_builder(path: Path, function_name: str) -> tuple[Any, Any, Any]:
    """Runs the file and calls its function. Returns (program, example inputs or None, dynamic shapes or None)."""
    if not path.is_file():
        raise StepwellError("there is no such file", str(path))
    if not function_name:
        raise StepwellError(f"name the function that returns the program and its inputs, as in {path}:program")
    spec = importlib.util.spec_from_file_location(f"_stepwell_program_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))  # it imports its neighbours as it would if run as a script
    torch.manual_seed(0)
    try:
        spec.loader.exec_module(module)
        if not callable(getattr(module, function_name, None)):
            raise StepwellError(f"there is no function '{function_name}'", str(path))
        built = getattr(module, function_name)()
    except StepwellError:
        raise
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == spec.origin]
        raise StepwellError(first_line(error), f"{path}:{lines[-1]}" if lines else str(path)) from error
    parts = built if isinstance(built, tuple) else (built,)
    if built is None or len(parts) not in (1, 2, 3):
        raise StepwellError(f"'{function_name}' must return (program, inputs), with dynamic shapes or not", str(path))
    program, inputs, dynamic_shapes, *_ = *parts, None, None
    return program, inputs, dynamic_shapes
