"""Which lanes of a tile each thread holds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cutlass import Boolean, Int32, Int64, cute

from .arithmetic import maximum, quot
from .lanes import lazy
from .tiles import Operand, Tile, broadcast, full, tile


def program_id() -> Tile:
    return tile(cute.arch.block_idx()[0])


def thread_id() -> Tile:
    return tile(cute.arch.thread_idx()[0])


def turns(start: Operand, stop: Operand, step: Operand) -> Int32:
    """How often a loop runs. CuteDSL counts loops in 32 bits, and positions may need 64."""
    start, stop, step = (
        each.to(Int64) if isinstance(each, Tile) else full(each, Int64) for each in (start, stop, step)
    )
    return quot(maximum(stop - start, 0) + step - 1, step).to(Int32).item()


@dataclass(frozen=True)
class Layout:
    """The layout of a `kernel.func`. Where a tile is smaller than the pattern, several threads hold the same lanes."""

    threads: tuple[int, ...]
    vector: int = 1
    vector_axis: int = 0

    def stride(self, axis: int) -> int:
        """The step in thread numbers between neighbours along an axis."""
        return 1 if axis == self.vector_axis else self.threads[self.vector_axis]

    def coordinate(self, axis: int) -> Tile:
        return thread_id() >> self.stride(axis).bit_length() - 1 & self.threads[axis] - 1

    def group(self, axis: int) -> int:
        return self.vector if axis == self.vector_axis else 1

    def holders(self, size: int, axis: int) -> int:
        """How many threads along an axis hold different lanes."""
        return min(self.threads[axis], math.ceil(size / self.group(axis)))

    def broadcast(self, value: Tile, sizes: Sequence[int]) -> Tile:
        counts = [size // self.holders(size, axis) for axis, size in enumerate(sizes)]
        along = counts.pop(self.vector_axis)
        return broadcast(value, (along, math.prod(counts)))

    def arange(self, size: int, axis: int = 0) -> Tile:
        group, holders = min(self.group(axis), size), self.holders(size, axis)
        first = (self.coordinate(axis) & holders - 1) * group
        steps = [start + step for start in range(0, size, group * holders) for step in range(group)]
        shape = (len(steps), 1) if axis == self.vector_axis else (1, len(steps))
        return Tile(lazy(len(steps), 1, lambda at: (first + steps[at]).lanes), Int32, shape)

    def owns(self, sizes: Sequence[int]) -> Tile:
        """Whether this thread is the first of those that hold the same lanes of a tile."""
        result = full(True, Boolean)
        for axis, size in enumerate(sizes):
            result &= self.coordinate(axis) < self.holders(size, axis)
        return result
