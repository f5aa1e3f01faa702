"""The registers that hold a warpgroup's product, seen as rows, and their way back to memory.

A thread holds parts of two rows, eight apart, and shares them with the three other threads of its quad.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

from cutlass import BFloat16, Boolean, Float32, Int32, Int64

from .hopper import PANEL_COLUMNS, ROW_BYTES, lane_id
from .memory import address_of, instruction
from .tiles import Dtype, Tile, apply, inline_asm

WARP_ROWS = 16
STAGING_BYTES = WARP_ROWS * ROW_BYTES  # for each warp


def by_rows(product: Tile) -> Tile:
    """A product's registers as a tile with an axis along the rows and one across them."""
    count = len(product.lanes) // 2
    lanes = [product.lanes[at // 2 * 4 + 2 * row + at % 2] for row in range(2) for at in range(count)]
    return Tile(lanes, product.dtype, (count, 2))


def as_registers(rows: Tile) -> Tile:
    """The inverse of `by_rows`."""
    count = rows.shape[0]
    lanes = [rows.lanes[at // 2 % 2 * count + at // 4 * 2 + at % 2] for at in range(2 * count)]
    return Tile(lanes, rows.dtype, (2 * count, 1))


def along_rows(combine: Callable[[Tile, Tile], Tile], rows: Tile) -> Tile:
    """Combines a thread's own lanes of each row, in a few chains so that no step waits for the one before."""
    count = rows.shape[0]
    columns = [Tile([rows.lanes[at], rows.lanes[count + at]], rows.dtype, (1, 2)) for at in range(count)]
    return reduce(combine, (reduce(combine, columns[chain::2]) for chain in range(2)))


def across_quad(combine: Callable[[Tile, Tile], Tile], rows: Tile) -> Tile:
    for distance in (1, 2):
        text = f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, -1;"
        others = [inline_asm(text, "=f,f", [Float32], [lane], is_pure=False)[0] for lane in rows.lanes]
        rows = combine(rows, Tile(others, Float32, rows.shape))
    return rows


def in_any_lane(condition: Tile) -> Tile:
    """Whether it holds anywhere in the warp."""
    own = reduce(Tile.__or__, map(condition.lane, range(len(condition.lanes))))
    return Tile(inline_asm("vote.sync.any.pred $0, $1, -1;", "=b,b", [Boolean], own.lanes, is_pure=False), Boolean)


def in_pairs(rows: Tile, dtype: Dtype) -> Tile:
    """Rounded to 16 bits, two to a word, as a product takes its left operand."""
    lanes = as_registers(rows).lanes
    halves = [Tile(lanes[half::2], Float32, (len(lanes) // 2, 1)) for half in range(2)]
    text = f"cvt.rn.{'bf16' if dtype is BFloat16 else 'f16'}x2.f32 $0, $2, $1;"
    words = apply(lambda low, high: inline_asm(text, "=r,f,f", [Int32], [low, high])[0], *halves, dtype=Int32)
    return Tile(list(words.lanes), Int32, words.shape)


def store_rows(words: Tile, staging: Tile, pointer: Any, offset: Tile, stride: Any, rows: Tile, columns: int) -> None:
    """Stores the first `rows` of a warp's sixteen from `offset` on, whole lines at a time by way of shared memory."""
    lane, pieces = lane_id(), ROW_BYTES // 16
    for panel in range(len(words.lanes) // 16):
        for pair in range(pieces // 2):
            piece = (2 * pair + (lane >> 4)) ^ (lane & 7)
            four = [words.lane(16 * panel + 4 * pair + number) for number in range(4)]
            text = "stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {$1, $2, $3, $4};"
            instruction(text, [], [staging + (lane & 15) * ROW_BYTES + piece * 16, *four])
        instruction("bar.warp.sync -1;", [], [])
        column, lines = panel * PANEL_COLUMNS + (lane & 7) * 8, []
        for first in range(0, WARP_ROWS, 4):
            row = first + (lane >> 3)
            address = staging + row * ROW_BYTES + ((lane ^ row) & 7) * 16
            lines.append((row, instruction("ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];", [Int32] * 4, [address])))
        instruction("bar.warp.sync -1;", [], [])
        for row, four in lines:
            address = address_of(pointer, offset + row.to(Int64) * stride + column.to(Int64))
            exists = (row < rows) & (column < columns) if columns % PANEL_COLUMNS else row < rows
            instruction("st.global.v4.b32 [$0], {$1, $2, $3, $4};", [], [address, *four], exists)
