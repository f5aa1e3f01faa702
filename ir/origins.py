"""Marking each line of generated code with the locations of the ops that it came from, for `stepwell explain`."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from xdsl.dialects.builtin import FileLineColLoc
from xdsl.ir import Operation

_MARK = re.compile(r"  # origins((?: \d+)*)$")

# For each op that printed no line, because a later one holds its expression: the origins that this line inherits.
_unprinted: ContextVar[dict[Operation, set[int]] | None] = ContextVar("unprinted", default=None)


@contextmanager
def marking_origins() -> Iterator[None]:
    """Code that is emitted inside it has marks, which `split_marks` takes off again."""
    token = _unprinted.set({})
    try:
        yield
    finally:
        _unprinted.reset(token)


def origin_of(op: Operation) -> int | None:
    """Tracing leaves a location's column at 0, so `explain` numbers the program's ops there."""
    return op.location.column.data if isinstance(op.location, FileLineColLoc) else None


def tracked(ops: Iterable[Operation], lines: list[str]) -> Iterator[Operation]:
    """For an emitter's loop over `ops`, in which it adds to `lines`."""
    unprinted = _unprinted.get()
    for op in ops:
        start = len(lines)
        yield op
        if unprinted is None:
            continue
        origins = {origin for origin in [origin_of(op)] if origin}
        if len(lines) == start and not op.operands:  # a constant, which many lines share
            continue
        for operand in op.operands:
            origins |= unprinted.get(operand.owner, set()) if isinstance(operand.owner, Operation) else set()
        if len(lines) == start:
            unprinted[op] = origins
        for position in range(start, len(lines)):
            if lines[position] and not _MARK.search(lines[position]):
                lines[position] += "  # origins" + "".join(f" {origin}" for origin in sorted(origins))


def split_marks(code: str) -> list[tuple[str, list[int]]]:
    marks = [(line, _MARK.search(line)) for line in code.splitlines()]
    return [(line[: mark.start()], list(map(int, mark[1].split()))) if mark else (line, []) for line, mark in marks]
