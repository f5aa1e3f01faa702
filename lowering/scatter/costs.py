"""How many microseconds each strategy should take. The constants are fitted to `benchmarks/scatter_sweep.py`.

A kernel is held up by several things at once. Its time is taken as the root of the sum of their squares, which is near
the largest of them, and somewhat more where they are alike.
"""

import math

from ...dialects import host
from ...ir.dtypes import DType
from ...ir.symbolic import dims
from ...ir.types import type_of
from ..accesses import is_sweep_or_stored, trace_reads
from ..heuristics import (
    BANKS,
    LONGEST_BLOCK_COLUMN,
    NARROWEST_SERIAL,
    SERIAL_COLUMNS,
    VECTOR_BYTES,
    bytes_for_bins,
    next_power_of_two,
    padded,
)
from .profile import CHUNKS, REGION_BYTES, Profile, rows_per_region
from .writes import Writes

DEFAULT_BUDGET = 0.10
ASSUMED_MEMORY = 80 * 2**30  # where there is no GPU to ask

_WARP = 32
_SECTOR = 32  # bytes that the cache reads or combines at once
_LINE = 128
_CACHE_BYTES = 30e6  # that a target can count on

# Rates, for each microsecond.
_STREAMED_BYTES = 4e6
_ATOMIC_SECTORS = 75e3  # spread over the whole cache
_INSTRUCTIONS = 6800  # of whole warps, on each processor

# Times, in microseconds.
_LAUNCH = 2.5
_QUEUED_SECTOR = 0.85e-3  # within one region; twice that on one address
_QUEUED_BIN = 15e-3
_BLOCK_SORT: dict[int, float] = dict(zip(CHUNKS, (9e-6, 13e-6, 28e-6)))  # for each key; thrice that in 64 bits
_RADIX_START, _RADIX_KEY, _RADIX_KEY_BYTE = 40, 8e-6, 10e-6
_RADIX_LAUNCHES = 170  # the least that the host needs for a program that calls PyTorch's sort

# Instructions that a warp spends on one step.
_SERIAL_STEP, _BLOCK_SCAN_KEY, _BLOCK_SCAN_VALUE = 35, 116, 44
_BIN_STEP, _ROW_BIN_STEP = 25, 27
_GATHERING = 1.5  # the factor on a scan's instructions if its writes were sorted

_UNEVENNESS = 0.2  # of how hot rows that lie far apart fall on the slices of the cache


def budget_of(target: host.TargetOp, share: float) -> int:
    return int(share * (target.memory or ASSUMED_MEMORY))


def can_use_bins(target: host.TargetOp) -> bool:
    return target.backend != "triton" and target.capability >= 90


class Costs:
    def __init__(self, writes: Writes, target: host.TargetOp, has_constant_keys: bool = False) -> None:
        hint, op, itemsize = writes.ranges.hint, writes.op, writes.dtype.itemsize
        self.target, self.has_constant_keys, self.is_measured = target, has_constant_keys, op.profile is not None
        self.count, self.width, self.rows = (max(hint(size), 1) for size in (writes.count, writes.width, writes.rows))
        self.row_bytes, self.target_bytes = self.width * itemsize, self.rows * self.width * itemsize
        self.profile = Profile.of(op) or Profile.uniform(self.count, self.rows, self.row_bytes)
        self.sectors = math.ceil(self.row_bytes / _SECTOR)
        self.is_narrow = self.width < NARROWEST_SERIAL
        # Only sums of f32 have vector atomics. Others pass over a row's sectors once for each element of a vector.
        has_vectors = op.combine == "add" and writes.dtype is DType.f32 and self.width % 4 == 0
        self.passes = 1 if has_vectors else math.gcd(self.width, VECTOR_BYTES // itemsize)

        roots = [(value, dims(len(writes.shape))) for value in op.operands[1:]]
        read = list(map(type_of, dict(trace_reads(roots, writes.ranges.over(writes.shape), is_sweep_or_stored))))
        self.read_bytes = sum(min(hint(each.numel), self.count * self.width) * each.dtype.itemsize for each in read)
        self.short_reads = max(sum(hint(each.numel) == self.count for each in read) - 1, 0)  # beside the index

        self.local_sort_bytes, self.sort_bytes = 8 * self.count, 40 * self.count
        self.fits_in_bins = padded(self.target_bytes) <= bytes_for_bins(target.capability)
        self.run = self._longest_run(self.profile.crowded)
        self.sorted_run = self._longest_run(0)  # a whole sort leaves so few atomics that more blocks matter more

    def __str__(self) -> str:
        hottest = f"{self.profile.hottest:.1%} {'' if self.is_measured else 'assumed '}in the busiest"
        return f"{self.count:,} writes of {self.row_bytes:,} bytes to {self.rows:,} rows, {hottest}"

    def atomics(self) -> float:
        return self._kernel(1, self.profile.crowded)

    def partition(self, copies: int) -> float:
        filling_and_reducing = 2 * (_LAUNCH + copies * self.target_bytes / _STREAMED_BYTES)
        crowded = min(self.profile.crowded * max(REGION_BYTES / self.target_bytes, 1) / copies, 1)
        crowded = math.hypot(crowded, _UNEVENNESS * math.sqrt(crowded))
        return filling_and_reducing + self._kernel(1, crowded, copies=copies)

    def runs(self) -> float:
        kept = min(self.profile.changes + 1 / self.run, 1)
        return self._kernel(kept, self.profile.crowded * kept, self._scanning)

    def local_sort(self, chunk: int) -> float:
        per_key = _BLOCK_SORT[chunk] * (1 if (self.rows + 2) * chunk <= 2**32 else 3)
        sorting = 2 * _LAUNCH + max(self.count, 4 * chunk * self.target.processors) * per_key
        crowded, distinct = self.profile.crowded, self.profile.distinct[CHUNKS.index(chunk)]
        # Each key of the busiest region that a chunk holds is written once.
        neighbours = min(rows_per_region(self.row_bytes) / self.rows, 1) * distinct
        crowded = min(max(crowded / max(self.profile.hottest * chunk, 1), neighbours) + crowded / self.run, crowded)
        # Rows that are read out of order leave part of a line unused. A chunk of narrow ones stays in the cache.
        wasted = 0 if self.is_narrow else self.count * max(_LINE - self.row_bytes, 0) / 2 * self.profile.changes
        return sorting + self._kernel(min(distinct + 1 / self.run, 1), crowded, self._scanning_sorted, wasted)

    def sort(self) -> float:
        # A short read brings more along, which is wasted unless its neighbours have the same key.
        wasted = self.count * self.short_reads * 2 * _SECTOR * self.profile.distinct[0]
        kept = min(self.profile.distinct[-1] + 1 / self.sorted_run, 1)
        time = _LAUNCH + self._kernel(kept, self.profile.crowded / self.sorted_run, self._scanning_sorted, wasted)
        if self.has_constant_keys:
            return time
        key_bytes = 1 if self.rows < 255 else 2 if self.rows < 65535 else 4
        return max(time + _RADIX_START + self.count * (_RADIX_KEY + key_bytes * _RADIX_KEY_BYTE), _RADIX_LAUNCHES)

    def bins(self) -> float:
        room = bytes_for_bins(self.target.capability)
        hottest, copies = self.profile.hottest, min(max(room // (2 * self.target_bytes), 1), BANKS)
        if self.is_narrow:  # threads of one warp that meet in a bin take turns
            step = _BIN_STEP * (1 + (_WARP / copies - 1) * max(hottest, 1 - self.profile.changes))
        else:  # a warp takes several short rows at once, whose bins share banks
            step = _ROW_BIN_STEP * math.sqrt(max(SERIAL_COLUMNS / next_power_of_two(self.width), 1))
        combining = self._issuing(self.count * self.width / _WARP * step)
        queued = self.count * hottest / (copies * self.target.processors) * _QUEUED_BIN
        flushing = self.target.processors * min(self.rows * self.sectors, self.count) / _ATOMIC_SECTORS
        return 2 * _LAUNCH + math.hypot(self.read_bytes / _STREAMED_BYTES, combining, queued) + flushing

    def _kernel(
        self, kept: float, crowded: float, computing: float = 0, more_bytes: float = 0, copies: int = 1
    ) -> float:
        """A kernel in which the share `kept` of the writes reach the target, and the share `crowded` one region."""
        sectors = self.count * kept * self.sectors
        touched = self.profile.distinct[-1] * self.count * self.sectors * _SECTOR * copies
        missed = sectors * _SECTOR * max(1 - _CACHE_BYTES / max(touched, 1), 0)  # read, and written back
        streaming = (self.read_bytes + more_bytes + 2 * missed) / _STREAMED_BYTES
        combining = sectors * self.passes / _ATOMIC_SECTORS
        return _LAUNCH + math.hypot(streaming, combining, self._queued(crowded), computing)

    def _queued(self, share: float) -> float:
        """For a share of the writes that go one after another. Threads of a warp that hit one sector go together."""
        sectors = max(min(self.row_bytes, REGION_BYTES) / _SECTOR, 0.5)
        on_one_row = self.profile.hottest / max(self.profile.crowded, 1e-9)
        return self.count * share * self.passes * max(sectors, 2 * on_one_row) * _QUEUED_SECTOR

    def _issuing(self, instructions: float) -> float:
        return instructions / (_INSTRUCTIONS * self.target.processors)

    @property
    def _serial_steps(self) -> float:
        """Of all warps together. Narrow rows share a warp, and wide ones take several."""
        return self.count * min(next_power_of_two(self.width) / SERIAL_COLUMNS, math.ceil(self.width / SERIAL_COLUMNS))

    @property
    def _scanning(self) -> float:
        if self.is_narrow:
            step = _BLOCK_SCAN_KEY + next_power_of_two(self.width) * _BLOCK_SCAN_VALUE
            return self._issuing(self.count / _WARP * step)
        return self._issuing(self._serial_steps * _SERIAL_STEP)

    @property
    def _scanning_sorted(self) -> float:
        """Each value is gathered, so the columns of a narrow row no longer share the work on its key."""
        if self.is_narrow:
            values = self.count * next_power_of_two(self.width)
            return _GATHERING * self._issuing(values / _WARP * (_BLOCK_SCAN_KEY + _BLOCK_SCAN_VALUE))
        return _GATHERING * self._scanning

    def _longest_run(self, crowded: float) -> int:
        """A block takes a whole run. There should be 64 for each processor, unless their atomics would then queue."""
        if self.is_narrow:
            longest = min(1024 if self.width == 1 else LONGEST_BLOCK_COLUMN, self.count)
        else:
            steps = int(self._serial_steps) // self.target.processors
            to_keep_up = int(8 * self._queued(crowded) * _STREAMED_BYTES / max(self.read_bytes, 1))
            longest = max(min(steps // 64, 128), min(to_keep_up, steps // 32, 512))
        return max(next_power_of_two(longest), 16)
