"""What the autotuner tries: the schedules next to a kernel's own, and a program that launches that kernel alone."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Region

from ..dialects import host, prim
from ..dialects.program import target_of
from ..dialects.text import new_module
from ..ir.ranges import Ranges
from .heuristics import next_power_of_two
from .matmul.operands import operands_of
from .matmul.tiles import SHORTEST, ProductTile

MOST_CANDIDATES = 7  # the kernel's own schedule, and six more
_MOST_WARPS = 16
_MOST_PER_THREAD = 64  # elements; more would spill registers, and take long to build


@dataclass(frozen=True)
class Tiling:
    """The part of a schedule that may be tuned."""

    strategy: prim.Strategy
    rows: int
    length: int
    warps: int
    window: int

    @classmethod
    def of(cls, kernel: prim.KernelOp) -> Self:
        assert kernel.strategy is not None
        return cls(kernel.strategy, kernel.tile[0], kernel.tile[1], kernel.warps, kernel.window)

    def write_to(self, kernel: prim.KernelOp) -> None:
        kernel.strategy, kernel.tile = self.strategy, [self.rows, self.length]
        kernel.warps, kernel.window = cast(Any, self.warps), self.window

    @property
    def per_thread(self) -> float:
        return self.rows * self.length / (32 * self.warps)

    def __str__(self) -> str:
        window = f" window={self.window}" if self.strategy == "split" else ""
        return f"{self.strategy} {self.rows}x{self.length} warps={self.warps}{window}"


Candidate = Tiling | ProductTile


def candidates_for(kernel: prim.KernelOp, ranges: Ranges, processors: int) -> list[Candidate]:
    """The kernel's own schedule, then others that are right for every size that its own is right for."""
    if kernel.product is None:
        return list(_tilings(kernel, ranges, processors))
    own, operands = ProductTile.of(kernel), operands_of(kernel.product, ranges)
    target = target_of(cast(ModuleOp, kernel.parent_op()))
    others = [tile for tile in _product_neighbours(own) if _is_sensible_product(tile) and tile.fits(*operands, target)]
    return [own, *others[: MOST_CANDIDATES - 1]]


def _product_neighbours(own: ProductTile) -> Iterator[ProductTile]:
    side = "columns" if own.transposed != (min(own.rows, own.columns) == SHORTEST) else "rows"
    yield from (replace(own, stages=own.stages + 1), replace(own, stages=own.stages - 1))
    yield replace(own, warps=2 * own.warps, **{side: 2 * getattr(own, side)})
    yield replace(own, warps=own.warps // 2, **{side: getattr(own, side) // 2})
    yield from (replace(own, depth=2 * own.depth), replace(own, warps=2 * own.warps))
    yield from (replace(own, depth=own.depth // 2), replace(own, warps=own.warps // 2))


def _is_sensible_product(tile: ProductTile) -> bool:
    """Its sums fit in registers."""
    is_valid = min(tile.rows, tile.columns) >= SHORTEST and tile.depth <= 512 and tile.stages > 1
    return is_valid and 0 < tile.warps <= 8 and tile.rows * tile.columns <= 128 * 32 * tile.warps


def _tilings(kernel: prim.KernelOp, ranges: Ranges, processors: int) -> list[Tiling]:
    own = Tiling.of(kernel)
    width = max(ranges.hint(kernel.width or 1), 1)
    rows, length = max(ranges.hint(kernel.rows) // width, 1), max(ranges.hint(kernel.length or width), 1)

    def is_sensible(other: Tiling) -> bool:
        if min(other.rows, other.length, other.warps) < 1 or other.warps > _MOST_WARPS or other.window < 2:
            return False
        # A tile's shape says which way each axis runs, so an axis that is tiled stays tiled.
        if (other.length == 1) != (own.length == 1) or (other.rows == 1 < own.rows and own.strategy != "block"):
            return False
        if other.rows > max(next_power_of_two(rows), own.rows) or other.length > max(2 * length, own.length):
            return False
        return min(own.per_thread, 1) <= other.per_thread <= max(own.per_thread, _MOST_PER_THREAD)

    others = [*_other_strategy(kernel, own, math.ceil(rows / own.rows), processors), *_neighbours(own)]
    return list(dict.fromkeys([own, *filter(is_sensible, others)]))[:MOST_CANDIDATES]


def _other_strategy(kernel: prim.KernelOp, own: Tiling, row_blocks: int, processors: int) -> Iterator[Tiling]:
    """A loop can do all that a split can, but only scans can be split."""
    sweeps = [op for op in kernel.block.ops if isinstance(op, prim.SweepOp)]
    if own.strategy == "split" and 4 * row_blocks >= processors:  # with fewer blocks a loop has no chance
        yield replace(own, strategy="loop", warps=min(2 * own.warps, _MOST_WARPS))
    if own.strategy == "loop" and sweeps and all(isinstance(op, prim.ScanOp) for op in sweeps):
        yield replace(own, strategy="split", length=2 * own.length, window=max(128 // own.rows, 16))


def _neighbours(own: Tiling) -> Iterator[Tiling]:
    """The likeliest first. A `block` tile keeps its length, which holds the longest row that the host sends it."""
    if own.strategy == "cluster":  # its tiles must go on holding a row, and its threads are at their most registers
        yield replace(own, warps=2 * own.warps)
        return
    axis = "rows" if own.strategy in ("flat", "block") else "length"
    larger, smaller = (replace(own, **{axis: size}) for size in (2 * getattr(own, axis), getattr(own, axis) // 2))
    yield from (replace(own, warps=2 * own.warps), smaller, replace(larger, warps=2 * own.warps))
    if own.strategy == "split":
        yield replace(own, window=own.window // 4)
    elif axis == "length" and own.rows > 1:
        yield replace(own, rows=own.rows // 2, length=2 * own.length)
        yield replace(own, rows=2 * own.rows, length=own.length // 2)
    yield from (larger, replace(own, warps=own.warps // 2), replace(smaller, warps=own.warps // 2))
    yield from (replace(own, warps=4 * own.warps), replace(own, warps=own.warps // 4))


def launching_alone(
    kernel: prim.KernelOp,
    launch: host.LaunchOp,
    candidate: Candidate,
    declarations: Sequence[host.TargetOp | host.SymbolOp],
) -> ModuleOp:
    """A program whose arguments are the buffers of `launch`, and which only runs `kernel` with another schedule."""
    variant = kernel.clone()
    candidate.write_to(variant)
    buffers = list(dict.fromkeys(launch.buffers))
    block = Block(arg_types=[buffer.type for buffer in buffers])
    block.add_ops([launch.clone(dict(zip(buffers, block.args))), func.ReturnOp()])
    main = func.FuncOp("main", (block.arg_types, []), Region(block))
    return new_module([*(symbol.clone() for symbol in declarations), variant, main])
