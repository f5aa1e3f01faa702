"""Texts whose lines know which of the program's ops they came from: IR, generated code and the source itself."""

import difflib
import io
import linecache
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from xdsl.dialects.builtin import FileLineColLoc, IntAttr, ModuleOp, StringAttr
from xdsl.ir import SSAValue
from xdsl.printer import Printer

from ...dialects.calls import CallOp
from ...dialects.program import kernels_of, main_of
from ...ir.op import Op, source_of

Line = tuple[str, list[int]]  # its text and its origins

NO_FILE = "<op>"
_LOCATION = re.compile(r' loc\("[^"]*":\d+:(\d+)\)$')
_CONTEXT = 4  # lines of source on each side of one that the program ran


@dataclass(frozen=True)
class Origin:
    """An op of the program as it was given. They are numbered from 1."""

    name: str
    source: str | None


def number_ops(module: ModuleOp) -> dict[int, Origin]:
    """Writes each op's number into the column of its location, which every pass hands on."""
    origins: dict[int, Origin] = {}
    for op in (op for root in (*kernels_of(module).values(), main_of(module)) for op in root.walk()):
        if isinstance(op, Op) and not op.name.endswith(".yield"):
            number, where = len(origins) + 1, op.location
            origins[number] = Origin(op.callee if isinstance(op, CallOp) else op.name, source_of(op))
            place = (where.filename, where.line) if isinstance(where, FileLineColLoc) else None
            op.location = FileLineColLoc(*(place or (StringAttr(NO_FILE), IntAttr(number))), IntAttr(number))
    return origins


class SteadyNames:
    """Prints one module again and again, and a value always by the same name, so that a diff shows what changed."""

    def __init__(self) -> None:
        self._names: dict[SSAValue, str] = {}
        self._counts: Counter[str] = Counter()

    def name_of(self, value: SSAValue) -> str:
        if value not in self._names:
            stem = value.name_hint or ""
            count, self._counts[stem] = self._counts[stem], self._counts[stem] + 1
            self._names[value] = f"{stem}_{count}" if stem and count else stem or str(count)
        return self._names[value]

    def lines_of(self, module: ModuleOp) -> list[Line]:
        stream = io.StringIO()
        _SteadyPrinter(stream, self).print_op(module)
        lines: list[Line] = []
        open_regions: list[list[int]] = []
        for text in stream.getvalue().split("\n"):
            found = _LOCATION.search(text)
            text, origins = (text[: found.start()], [int(found[1])]) if found else (text, [])
            lines.append((text, origins))
            # An op's location comes after its regions, and is also that of the line that opens them.
            opening = open_regions.pop() if text.lstrip().startswith("}") and open_regions else None
            if text.endswith("{"):
                open_regions.append(origins if opening is None else opening)
            elif opening is not None:
                opening += origins
        return lines


class _SteadyPrinter(Printer):
    def __init__(self, stream: io.StringIO, names: SteadyNames) -> None:
        super().__init__(stream)
        self.names = names

    def print_ssa_value(self, value: SSAValue) -> str:
        self.print_string(f"%{(name := self.names.name_of(value))}")
        return name


def changes(before: list[Line], after: list[Line]) -> list[tuple[int, int, int, int]]:
    """Each stretch of lines that differs, as its start and end before, and then after."""
    old, new = ([(text, *origins) for text, origins in lines] for lines in (before, after))
    steps = difflib.SequenceMatcher(None, old, new).get_opcodes()
    return [(start, end, new_start, new_end) for kind, start, end, new_start, new_end in steps if kind != "equal"]


def excerpts(origins: dict[int, Origin], program: Path) -> dict[str, list[tuple[int, str, list[int]]]]:
    """For each source file, the lines around those that the program ran, with their numbers and origins."""
    used: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for number, origin in origins.items():
        if origin.source:
            file, _, line = origin.source.rpartition(":")
            used[file][int(line)].append(number)
    return {file: list(_excerpt(file, lines, program)) for file, lines in used.items()}


def _excerpt(file: str, used: dict[int, list[int]], program: Path) -> Iterable[tuple[int, str, list[int]]]:
    # A location in IR from elsewhere may name any file, and the page is made to be passed on.
    is_code = file.endswith(".py") or Path(file) == program
    linecache.checkcache(file)
    text = linecache.getlines(file) if is_code else []
    near = {line + step for line in used for step in range(-_CONTEXT, _CONTEXT + 1)}
    for line in sorted(near):
        if 0 < line <= len(text):
            yield line, text[line - 1].rstrip(), used.get(line, [])
        elif line in used:
            yield line, "(this line cannot be read)", used[line]
