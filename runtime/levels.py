"""The IR that an executable keeps for the interpreter. xDSL is imported only when some of it is run or printed."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp


class Level:
    """A program at one level, held as a module, as the text of one, or as a function that makes it when needed."""

    def __init__(self, program: "ModuleOp | str | Callable[[], ModuleOp]", name: str = "<text>") -> None:
        self._program, self._name = program, name

    @property
    def module(self) -> "ModuleOp":
        if isinstance(self._program, str):
            from ..dialects.text import parse_module

            self._program = parse_module(self._program, self._name)
        elif callable(self._program):
            self._program = self._program()
        return self._program

    @property
    def text(self) -> str:
        if isinstance(self._program, str):
            return self._program
        from ..dialects.text import print_module

        return print_module(self.module)

    def run(self, arguments: list[Any], device: torch.device) -> list[Any]:
        from .interpreter import interpret

        return interpret(self.module, arguments, device)
