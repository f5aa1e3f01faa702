"""Python files that a command names: programs as `file.py:function`, and those that `--load` runs."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from ..ir.errors import StepwellError
from .errors import first_line


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except StepwellError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path.resolve())]
        raise StepwellError(first_line(error), f"{path}:{lines[-1]}" if lines else str(path)) from error


def run_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise StepwellError("there is no such file", str(path))
    with _blaming(path):
        return _run_once(path.resolve(), path.read_bytes())


@cache
def _run_once(path: Path, code: bytes) -> ModuleType:
    """One file may hold both the program and its passes, and must not define its ops twice."""
    name = f"_stepwell_program_{path.stem}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    sys.path.insert(0, str(path.parent))  # it imports its neighbours as it would if run as a script
    exec(compile(code, path, "exec"), vars(module))
    return module


def call_builder(path: Path, function_name: str) -> tuple[Any, Any, Any]:
    """Runs the file and calls its function. Returns (program, example inputs or None, dynamic shapes or None)."""
    import torch

    if path.is_file() and not function_name:
        raise StepwellError(f"name the function that returns the program and its inputs, as in {path}:program")
    torch.manual_seed(0)
    builder = getattr(run_file(path), function_name, None)
    if not callable(builder):
        raise StepwellError(f"there is no function '{function_name}'", str(path))
    with _blaming(path):
        built = builder()
    parts = built if isinstance(built, tuple) else (built,)
    if built is None or len(parts) not in (1, 2, 3):
        raise StepwellError(f"'{function_name}' must return (program, inputs), with dynamic shapes or not", str(path))
    program, inputs, dynamic_shapes, *_ = *parts, None, None
    return program, inputs, dynamic_shapes
