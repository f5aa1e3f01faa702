"""The text of an inline asm: its `$` references, and its statements."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..ir.errors import StepwellError

_DOLLAR = re.compile(r"\$(?:(?P<plain>[0-9]{1,9})|\{(?P<braced>[0-9]{1,9})\}|(?P<escape>\$|\{:uid\}))?")
_COMMENT = re.compile(r"//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_STATEMENT = re.compile(
    r"[{}]|(?P<label>[\w$]+\s*:(?!:))|(?=[^\s;])(?:@\s*(?P<guard>!?\s*[\w$%#]+)\s*)?(?P<opcode>[\w.:]*)(?P<operands>[^;]*);?"
)
_FIRST_OPERAND = re.compile(r"\{[^}]*|[^,]*")


@dataclass(frozen=True)
class Statement:
    """`@guard opcode operands;`, or a brace."""

    text: str
    guard: str | None
    opcode: str
    operands: str

    @property
    def target(self) -> str:
        """The registers that it writes."""
        first = _FIRST_OPERAND.findall(self.operands)[0]
        return "" if first.startswith("[") or first == self.operands else first


def statements_of(ptx: str) -> Iterator[Statement]:
    """Without comments and labels."""
    for match in _STATEMENT.finditer(_COMMENT.sub(" ", ptx)):
        if not match["label"]:
            yield Statement(match[0].strip(), match["guard"], match["opcode"] or "", (match["operands"] or "").strip())


def substitute(asm: str, name_of: Callable[[int], str]) -> str:
    """The PTX that LLVM makes of `asm`, given a name for each operand."""

    def replace(match: re.Match[str]) -> str:
        if match["escape"]:
            return "$" if match["escape"] == "$" else "0"
        if match["plain"] is None and match["braced"] is None:
            found = asm[match.start() :].split()[0]
            raise StepwellError(f"'{found}' is no operand: write $1 or ${{1}}, and $$ for a dollar sign")
        return name_of(int(match["plain"] or match["braced"]))

    return _DOLLAR.sub(replace, asm)


def renumber(asm: str, numbers: dict[int, int]) -> str:
    def replace(match: re.Match[str]) -> str:
        number = int(match["plain"] or match["braced"] or -1)
        return f"${{{numbers[number]}}}" if number in numbers else match[0]

    return _DOLLAR.sub(replace, asm)
