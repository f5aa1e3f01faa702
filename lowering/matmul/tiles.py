"""The tile of a product's kernel. The cost model asks before fusing, and `schedule` after."""

import math
from dataclasses import dataclass, replace
from typing import Any

from ...dialects import host, prim
from ...ir.dtypes import DType
from ...ir.hardware import shared_bytes_of
from ..heuristics import largest_tile, next_power_of_two
from .operands import Operand

SHORTEST = 16  # side of a tile that tensor cores take
_SPARE_SHARED_BYTES = 16 * 1024  # for changes of layout


@dataclass(frozen=True)
class Extents:
    """A product at the sizes that its hints suggest."""

    batch: int
    rows: int
    columns: int
    depth: int

    @staticmethod
    def of(left: Operand, right: Operand) -> "Extents":
        *batch, rows, depth = (max(left.ranges.hint(size), 1) for size in left.shape)
        return Extents(math.prod(batch), rows, max(right.ranges.hint(right.shape[-1]), 1), depth)

    def cut_in(self, parts: int) -> "Extents":
        return replace(self, batch=self.batch * parts, depth=self.depth // parts)


@dataclass(frozen=True)
class ProductTile:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    transposed: bool = False
    interleaved: bool = False

    @staticmethod
    def of(kernel: prim.KernelOp) -> "ProductTile":
        settings = kernel.depth, kernel.warps, kernel.stages or 1, kernel.transposed, kernel.interleaved
        return ProductTile(kernel.tile[0], kernel.tile[1], *settings)

    @property
    def extras(self) -> dict[str, Any]:
        """The settings of a `prim.kernel` that only products have."""
        return {key: getattr(self, key) for key in ("depth", "stages", "transposed", "interleaved")}

    def write_to(self, kernel: prim.KernelOp) -> None:
        for key, value in (self.extras | {"tile": [self.rows, self.columns], "warps": self.warps}).items():
            kernel.set(key, value)

    def __str__(self) -> str:
        flags = " transposed" * self.transposed + " interleaved" * self.interleaved
        return f"product {self.rows}x{self.columns}x{self.depth} warps={self.warps} stages={self.stages}{flags}"

    def blocks(self, size: Extents) -> int:
        return size.batch * -(-size.rows // self.rows) * -(-size.columns // self.columns)

    def shared_bytes(self, left: Operand, right: Operand) -> int:
        loaded = left.tile_bytes(self.rows, self.depth) + right.tile_bytes(self.columns, self.depth)
        # What is computed may go through shared memory once more on its way to the tensor cores.
        second, across = (left, self.rows) if self.transposed else (right, self.columns)
        is_staged = second.in_registers or (left.packing * right.packing > 1 and not self.interleaved)
        return self.stages * loaded + is_staged * across * self.depth * second.dtype.itemsize

    def fits(self, left: Operand, right: Operand, target: host.TargetOp) -> bool:
        is_deep_enough = self.depth >= SHORTEST * max(left.packing, right.packing)
        room = shared_bytes_of(target.capability) - _SPARE_SHARED_BYTES
        return is_deep_enough and (self.stages == 1 or self.shared_bytes(left, right) <= room)


def choose_tile(
    left: Operand, right: Operand, size: Extents, target: host.TargetOp, tf32: bool, epilogue_itemsize: int = 0
) -> tuple[ProductTile, str]:
    """A tile that fits, and the reason for its shape."""
    if left.dtype is DType.f32 and not tf32:
        tile = ProductTile(_side(size.rows, 64), _side(size.columns, 64), 64, 4, 3, interleaved=True)
        reason = "tensor cores cannot multiply f32 exactly, so tiles are small"
    elif min(size.rows, size.columns) <= SHORTEST:
        tile, reason = _thin(left, right, size, target.processors), "one side is short, so memory sets the pace"
    elif left.in_registers or right.in_registers:
        tile = _computed_first(left, right, size, target.processors)
        reason = "the computed operand goes first, where it stays in registers"
    else:
        tile, reason = _plain(size, target.processors), "both operands go straight to shared memory"
    while tile.rows * tile.columns > largest_tile(target.capability, max(epilogue_itemsize, DType.f32.itemsize)):
        side = "rows" if tile.rows > tile.columns else "columns"
        tile = replace(tile, **{side: getattr(tile, side) // 2})
    shallowest = SHORTEST * max(left.packing, right.packing)
    depth = min(tile.depth * 2 // left.dtype.itemsize, next_power_of_two(size.depth))
    tile = replace(tile, depth=max(depth, shallowest))
    while not tile.fits(left, right, target):
        is_deep = tile.depth > max(shallowest, 32) and tile.stages <= 3
        tile = replace(tile, depth=tile.depth // 2) if is_deep else replace(tile, stages=tile.stages - 1)
    return tile, reason


def _side(extent: int, longest: int) -> int:
    return max(min(next_power_of_two(extent), longest), SHORTEST)


def _thin(left: Operand, right: Operand, size: Extents, processors: int) -> ProductTile:
    """With 16 rows first, each warp multiplies columns of its own, and both operands stay in registers."""
    transposed = size.rows > SHORTEST
    wide, extent = (left, size.rows) if transposed else (right, size.columns)
    across, depth, stages = (32, 512, 4) if size.batch * extent < 64 * processors else (64, 256, 3)
    warps = 2 if wide.packing > 1 else 4  # each warp deals out the short operand for itself
    across = _side(extent, across)
    rows, columns = (across, SHORTEST) if transposed else (SHORTEST, across)
    return ProductTile(rows, columns, depth, warps, stages, transposed)


def _computed_first(left: Operand, right: Operand, size: Extents, processors: int) -> ProductTile:
    """Each element is computed once for each tile along the other side, so that side is long."""
    transposed = right.instructions * size.columns > left.instructions * size.rows
    own, other = (size.columns, size.rows) if transposed else (size.rows, size.columns)
    second = _side(other, 256)

    def blocks(first: int) -> int:
        return size.batch * -(-own // first) * -(-other // second)

    while second > 64 and blocks(64) < 0.7 * processors:
        second //= 2
    first = _side(own, 128 if blocks(128) >= 0.7 * processors else 64)
    depth = 256 if second <= 32 else 128 if second <= 128 else 64
    rows, columns = (second, first) if transposed else (first, second)
    warps, stages = 8 if first == 128 else 4, 3 if depth == 256 else 4
    return ProductTile(rows, columns, depth, warps, stages, transposed, interleaved=second > 32)


def _plain(size: Extents, processors: int) -> ProductTile:
    for rows, columns, depth, warps, stages in ((128, 256, 64, 8, 3), (128, 128, 64, 8, 3), (64, 128, 64, 4, 4)):
        tile = ProductTile(_side(size.rows, rows), _side(size.columns, columns), depth, warps, stages)
        is_short = size.depth < 1024 and columns > 128  # two blocks on a processor hide each other's epilogues
        if tile.blocks(size) >= 0.9 * processors and (tile.rows, tile.columns) == (rows, columns) and not is_short:
            return tile
    rows, columns = _side(size.rows, 64), _side(size.columns, 64)
    return ProductTile(rows, columns, 128, 4, 4, transposed=rows < columns)
