"""Noting where the program's Python tests a size, as `if n == 1` and `max(n, 1)` do.

Tracing answers these as if the size were at least 2, and leaves neither a node nor a guard.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from ... import torch_api
from .locations import innermost
from .python_state import is_installed

_GIVING_NUMBERS = ("abs", "sym_max", "sym_min")
_OF_NUMBERS = ("eq", "ne", "lt", "le", "gt", "ge", "bool", *_GIVING_NUMBERS)
_METHODS = {torch.SymInt: _OF_NUMBERS, torch.SymFloat: _OF_NUMBERS, torch.SymBool: ("bool", "int")}
_RELAYS = {"noting_size_tests", "OutsideTensors", *torch_api.RELAYS}


@dataclass(frozen=True, eq=False)
class SizeTest:
    name: str
    operands: tuple[Any, ...]
    result: Any
    line: tuple[str, int]


def _line_to_note(name: str, frame: FrameType | None) -> tuple[str, int] | None:
    """None for a test inside PyTorch, which is `assumptions`' concern, and for a library's branch.

    Libraries are written to be exported. They branch on a batch of 1 only to take a shortcut, so a guard would refuse
    calls that are right.
    """
    while frame and not _RELAYS.isdisjoint(frame.f_code.co_qualname.split(".")):
        frame = frame.f_back
    module = frame and frame.f_globals.get("__name__")  # the code that PyTorch generates belongs to none
    if not frame or not module or (name not in _GIVING_NUMBERS and is_installed(module)):
        return None
    return innermost([(frame.f_code.co_filename, frame.f_lineno)])


@contextmanager
def noting_size_tests() -> Iterator[list[SizeTest]]:
    from unittest.mock import patch

    tests: list[SizeTest] = []

    def noting(name: str, method: Any) -> Any:
        def noted(*operands: Any) -> Any:
            result = method(*operands)
            if result is not NotImplemented and (line := _line_to_note(name, inspect.currentframe())):
                tests.append(SizeTest(name, operands, result, line))
            return result

        return noted

    with ExitStack() as patches:
        for kind, names in _METHODS.items():
            for name in names:
                patches.enter_context(patch.object(kind, f"__{name}__", noting(name, getattr(kind, f"__{name}__"))))
        yield tests
