"""The thresholds on which several passes must agree. They read hints, so no pass may rely on them for legality."""

from ..ir.ranges import Ranges
from ..ir.symbolic import Size

VECTOR_BYTES = 16  # the widest access that one thread can make

# The longest rows that a block holds whole. Rows that run across memory are taken 64 at a time, so they get less room.
LONGEST_BLOCK_ROW = 16384
LONGEST_BLOCK_COLUMN = 128
LONGEST_BLOCK_SCAN = 8192
COLUMNS_PER_BLOCK = 32


def next_power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def fits_one_block(ranges: Ranges, length: Size, is_inner: bool) -> bool:
    return ranges.hint(length) <= (LONGEST_BLOCK_ROW if is_inner else LONGEST_BLOCK_COLUMN)


def rows_to_fill(processors: int, is_inner: bool) -> int:
    """With this many rows, blocks that each walk along their own keep the memory system busy."""
    return 8 * processors * (1 if is_inner else COLUMNS_PER_BLOCK)


def splits_scan(rows: int, length: int, processors: int, is_inner: bool) -> bool:
    longest = LONGEST_BLOCK_SCAN if is_inner else 4 * LONGEST_BLOCK_COLUMN
    return length > longest and rows < rows_to_fill(processors, is_inner)
