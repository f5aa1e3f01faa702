"""Lanes that are computed only when they are first needed.

A kernel names whole tiles, one op after another. Written out in that order, it would hold every lane of a tile at
once. This way all the ops on one vector come together, just before its store, and few values are live at a time.
"""

from collections.abc import Callable, Sequence
from typing import Any

from cutlass._mlir import ir as _ir

ir: Any = _ir  # its names come from a binary module, which type checkers cannot see into
Lane = Any  # an MLIR value

_DEEPEST = 40  # ops that may be put off in a row, since computing a lane recurses through them


class LazyLanes(Sequence[Lane]):
    def __init__(self, count: int, group: int, compute: Callable[[int], Sequence[Lane]], depth: int) -> None:
        self._count, self._group, self._compute, self.depth = count, group, compute, depth
        self._home = ir.InsertionPoint.current.block
        self._known: dict[int, tuple[Any, Sequence[Lane]]] = {}

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice):
            return [self[each] for each in range(self._count)[position]]
        within = range(self._count)[position] % self._group
        first, block = position - within, ir.InsertionPoint.current.block
        # What was computed inside a branch or loop does not exist outside it.
        if first not in self._known or self._known[first][0] not in (self._home, block):
            self._known[first] = block, self._compute(first)
        return self._known[first][1][within]


def lazy(count: int, group: int, compute: Callable[[int], Sequence[Lane]], *sources: Sequence[Lane]) -> Sequence[Lane]:
    """`count` lanes, of which `compute(first)` gives a `group` at a time from those of `sources`."""
    depth = 1 + max((source.depth for source in sources if isinstance(source, LazyLanes)), default=0)
    lanes = LazyLanes(count, group, compute, depth)
    return list(lanes) if count == 1 or depth > _DEEPEST else lanes
