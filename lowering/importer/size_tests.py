"""Noting where the program's Python tests a size, as `if n == 1`, `max(n, 1)` and `range(min(n, 2))` do.

Tracing answers these as if the size were at least 2, and leaves neither a node nor a guard.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from ... import torch_api
from .locations import innermost, running_line
from .outside_tensors import OutsideTensors
from .python_state import is_installed

Line = tuple[str, int]
_GIVING_NUMBERS = ("abs", "sym_max", "sym_min")
_OF_NUMBERS = ("eq", "ne", "lt", "le", "gt", "ge", "bool", *_GIVING_NUMBERS)
_JOINING = ("and", "or", "rand", "ror", "sym_not")
_TRACED_KINDS = {"int": torch.SymInt, "float": torch.SymFloat}


@dataclass(frozen=True, eq=False)
class SizeTest:
    name: str  # of the operator or conversion, or "check" for `torch._check`
    operands: tuple[Any, ...]
    result: Any
    line: Line | None


class _Notes:
    """A comparison counts as a test once Python needs its answer. Until then it may be left to run time."""

    def __init__(self) -> None:
        self.tests: list[SizeTest] = []
        self._open: dict[int, tuple[torch.SymBool, Line]] = {}  # the program's comparisons, by their nodes' ids

    def of_numbers(self, name: str, operands: tuple[Any, ...], result: Any) -> None:
        if line := _line_to_note(name, inspect.currentframe()):
            self.tests.append(SizeTest(name, operands, result, line))
            self._keep_open(result, line)

    def joined(self, _: str, operands: tuple[Any, ...], result: Any) -> None:
        for operand in operands:
            if isinstance(operand, torch.SymBool) and (known := self._open.get(id(torch_api.size_node(operand)))):
                self._keep_open(result, known[1])

    def answered(self, name: str, node: Any, answer: float) -> None:
        if name in _TRACED_KINDS:  # whoever asks, the number may end up in the graph
            self.tests.append(SizeTest(name, (_TRACED_KINDS[name](node),), answer, running_line()))
        elif known := self._open.get(id(node)):
            self.tests.append(SizeTest(name, known[:1], answer, known[1]))

    def _keep_open(self, result: Any, line: Line) -> None:
        if isinstance(result, torch.SymBool):
            self._open[id(torch_api.size_node(result))] = result, line


def _noting(method: Any, name: str, note: Callable[[str, tuple[Any, ...], Any], None]) -> Any:
    def noted(*operands: Any) -> Any:
        if (result := method(*operands)) is not NotImplemented:
            note(name, operands, result)
        return result

    return noted


def _line_to_note(name: str, frame: FrameType | None) -> Line | None:
    """None for a test inside PyTorch, which is `assumptions`' concern, and for a library's branch.

    Libraries are written to be exported. They branch on a batch of 1 only to take a shortcut, so a guard would refuse
    calls that are right.
    """
    while frame and _only_passes_on(frame):
        frame = frame.f_back
    module = frame and frame.f_globals.get("__name__")  # the code that PyTorch generates belongs to none
    if not frame or not module or (name not in _GIVING_NUMBERS and is_installed(module)):
        return None
    return innermost([(frame.f_code.co_filename, frame.f_lineno)])


def _only_passes_on(frame: FrameType) -> bool:
    is_ours = frame.f_globals is globals() or frame.f_code is OutsideTensors.watch.__code__
    return is_ours or torch_api.is_behind_min_or_max(frame.f_code)


@contextmanager
def noting_size_tests() -> Iterator[list[SizeTest]]:
    from unittest.mock import patch

    notes = _Notes()
    watched = [(kind, name, notes.of_numbers) for kind in (torch.SymInt, torch.SymFloat) for name in _OF_NUMBERS]
    watched += [(torch.SymBool, name, notes.joined) for name in _JOINING]
    with ExitStack() as patches:
        for kind, name, note in watched:
            patches.enter_context(patch.object(kind, f"__{name}__", _noting(getattr(kind, f"__{name}__"), name, note)))
        patches.enter_context(torch_api.watching_answers(notes.answered))
        yield notes.tests
