"""The thresholds on which several passes must agree. They read hints, so no pass may rely on them for legality."""

from ..ir.hardware import shared_bytes_of
from ..ir.layout import span
from ..ir.ranges import Ranges
from ..ir.symbolic import Size
from ..ir.types import TensorType

VECTOR_BYTES = 16  # the widest access that one thread can make

# The longest rows that a block holds whole. Rows that run across memory are taken 64 at a time, so they get less room.
LONGEST_BLOCK_ROW = 16384
LONGEST_BLOCK_COLUMN = 128
LONGEST_BLOCK_SCAN = 8192
COLUMNS_PER_BLOCK = 32

# A warp that scans serially takes a vector of columns for each thread, and is wasted on much fewer.
SERIAL_COLUMNS = 128
NARROWEST_SERIAL = 16

BANKS = 32
_SPARE_BESIDE_BINS = 7 * 1024  # bytes of shared memory, for the back end


def next_power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def fits_one_block(ranges: Ranges, length: Size, is_inner: bool) -> bool:
    return ranges.hint(length) <= (LONGEST_BLOCK_ROW if is_inner else LONGEST_BLOCK_COLUMN)


def largest_tile(capability: int, itemsize: int) -> int:
    """In elements. To deal a tile out to other threads, Triton may pass all of it through shared memory at once."""
    return next_power_of_two(shared_bytes_of(capability) // itemsize + 1) // 2


def padded(elements: int) -> int:
    """The room that elements take in shared memory, with a gap after each round of the banks."""
    return elements + elements // BANKS


def bytes_for_bins(capability: int) -> int:
    return shared_bytes_of(capability) - _SPARE_BESIDE_BINS


def bins_held(ranges: Ranges, target: TensorType, copies: int, capability: int) -> int:
    """How many elements of the memory of a scatter's target, gaps included, a block keeps in shared memory."""
    room = bytes_for_bins(capability) // (copies * target.dtype.itemsize) // (BANKS + 1) * BANKS
    reach = span(target.shape, target.strides)
    return max(int(min(ranges.bounds(reach)[1], max(2 * ranges.hint(reach), 256), room)), 1)


def rows_to_fill(processors: int, is_inner: bool) -> int:
    """With this many rows, blocks that each walk along their own keep the memory system busy."""
    return 8 * processors * (1 if is_inner else COLUMNS_PER_BLOCK)


def splits_scan(rows: int, length: int, processors: int, is_inner: bool) -> bool:
    longest = LONGEST_BLOCK_SCAN if is_inner else 4 * LONGEST_BLOCK_COLUMN
    return length > longest and rows < rows_to_fill(processors, is_inner)
