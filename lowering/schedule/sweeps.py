"""Schedules for kernels that reduce or scan. The constants come from timing variants on an H200."""

import math
from dataclasses import replace

from ...dialects import prim
from ...ir.symbolic import Condition, Size, compare
from ...ir.types import dtype_of
from .. import heuristics
from ..accesses import ALONG, ROW
from ..heuristics import COLUMNS_PER_BLOCK, next_power_of_two
from .choice import Choice, Workload, clamp, warps_for
from .clusters import choose_cluster

_ONE_ROUND = 256  # tiles of a split scan that the GPU holds at once
_WIDEST = 8  # bytes of a value, or of an offset


def choose_sweep(work: Workload) -> list[Choice]:
    """One choice for each range of lengths and of row counts that the kernel can meet."""
    return _Sweep(work).choose()


class _Sweep:
    def __init__(self, work: Workload) -> None:
        self.work, self.kernel, self.bounds = work, work.kernel, work.ranges.bounds
        self.sweeps = [op for op in self.kernel.block.ops if isinstance(op, prim.SweepOp)]
        self.scans = [op for op in self.sweeps if isinstance(op, prim.ScanOp)]
        self.carried_bytes = sum(max(dtype_of(value).itemsize, 4) for scan in self.scans for value in scan.inputs)
        self.is_inner = work.rows == 1 or self._contiguous_bytes(ALONG) >= self._contiguous_bytes(ROW)

    def _contiguous_bytes(self, variable: Size) -> int:
        work = self.work
        return sum(access.bytes(work.ranges) for access in work.main if work.is_contiguous(access, variable))

    def choose(self) -> list[Choice]:
        length = self.kernel.length
        least, most = self.bounds(length)
        longest = self._scan_tile() if self.scans else heuristics.LONGEST_BLOCK_ROW
        longest = longest if self.is_inner else heuristics.LONGEST_BLOCK_COLUMN
        is_nearly_known = most <= min(longest, 4 * self.work.length)
        held = next_power_of_two(int(most) if is_nearly_known else self.work.length)
        held = max(held, 2) if held <= longest else min(longest, 4096)
        short = [replace(self._block(held), when=compare("le", length, held))] if least <= held else []
        if most > held and self.is_inner and (found := choose_cluster(self.work)):
            cluster, room = found
            sparse = max(3 * room // 4, held)  # a cluster takes as long for a shorter row
            short.append(replace(cluster, when=compare("gt", length, sparse) & compare("le", length, room)))
            others = compare("gt", length, held) & (compare("le", length, sparse) | compare("gt", length, room))
            return short + (self._long_rows(others) if least <= sparse or most > room else [])
        return short + (self._long_rows(compare("gt", length, held)) if most > held else [])

    def _long_rows(self, when: Condition) -> list[Choice]:
        processors, rows = self.work.processors, self.kernel.rows
        enough, (fewest, most) = heuristics.rows_to_fill(processors, self.is_inner), self.bounds(rows)
        longest = int(min(self.bounds(self.kernel.length)[1], 2**62))
        is_long = self.is_inner or heuristics.splits_scan(0, longest, processors, self.is_inner)
        if self.scans != self.sweeps or fewest >= enough or not is_long:
            return [replace(self._loop(), when=when)]
        if most < enough:
            return [replace(self._split(), when=when)]
        few, many = compare("lt", rows, enough), compare("ge", rows, enough)
        return [replace(self._split(), when=when & few), replace(self._loop(), when=when & many)]

    def _rows_per_tile(self, wanted: int) -> int:
        """Up to `wanted` rows, but few enough to leave a block for every processor, if coalescing allows."""
        spread = next_power_of_two(math.ceil(self.work.rows / (2 * self.work.processors)))
        return clamp(min(wanted, max(spread, 1 if self.is_inner else 8)), 1, next_power_of_two(self.work.rows))

    def _block(self, length: int) -> Choice:
        rows = self._rows_per_tile((2048 if self.is_inner else 4096) // length)
        is_scarce = self.work.rows < 2 * self.work.processors * rows
        # One 16-byte load for each thread keeps too little in flight.
        is_narrow = all(access.type.dtype.itemsize <= 2 for access in self.work.main if not access.is_store)
        warps = warps_for(rows * length, 8 if is_scarce else 32 if self.scans else 16 if rows > 1 or is_narrow else 8)
        return Choice("block", (rows, length), warps, f"rows of up to {length} fit in one block")

    def _loop(self) -> Choice:
        reason, work = "a block walks along its rows", self.work
        per_thread = 16 if self.scans or sum(len(sweep.inputs) for sweep in self.sweeps) == 1 else 8
        if not self.is_inner:
            rows = self._rows_per_tile(COLUMNS_PER_BLOCK * (1 if self.scans else 2))
            warps = 4 if work.rows >= work.processors * rows else 16
            return Choice("loop", (rows, 32 * warps * per_thread // rows), warps, reason)
        # Few, large blocks keep the rows that are in flight small enough for the cache, where a second pass finds them.
        is_read_twice = self.scans != self.sweeps and any(
            item.is_store and item.step(work.ranges, ALONG) for item in work.main
        )
        warps = 32 if is_read_twice or work.rows < 2 * work.processors else 4
        most = heuristics.largest_tile(work.target.capability, _WIDEST) // (32 * per_thread)
        warps = clamp(next_power_of_two(work.length) // (64 * per_thread), 4, min(warps, most))
        return Choice("loop", (1, 32 * warps * per_thread), warps, reason, {"prefetch": 0 if is_read_twice else 2})

    def _scan_tile(self) -> int:
        """The most elements whose running values, and then whose results, fit in the registers of four warps."""
        stored = sum(access.type.dtype.itemsize for access in self.work.main if access.is_store)
        return max(heuristics.LONGEST_BLOCK_SCAN * 4 // next_power_of_two(max(self.carried_bytes, stored)), 1024)

    def _split_registers(self) -> int:
        """Speed follows the bytes that each processor has in flight, which the assembler would trade for registers."""
        is_plain = len(self.scans) == 1 and len(self.work.main) <= 3 and self.is_inner
        holds_half = 2 * self._scan_tile() * self.carried_bytes <= heuristics.LONGEST_BLOCK_SCAN * 4
        is_one_wide_value = len(self.scans[0].inputs) == 1 and self.carried_bytes == 8 and len(self.work.main) <= 2
        return 96 if is_plain and (holds_half or is_one_wide_value) else 128

    def _split(self) -> Choice:
        work = self.work
        rows = 1 if self.is_inner else min(next_power_of_two(work.rows), COLUMNS_PER_BLOCK)
        reason = "too few rows to fill the GPU, so blocks share each"
        if self.kernel.rows == 1 and self.bounds(self.kernel.length)[1] <= _ONE_ROUND * self._scan_tile():
            # All blocks run at once, so the time is one chain of latencies. One look-back sees every tile.
            tile = clamp(next_power_of_two(work.length) // 128, 1024, self._scan_tile())
            window = max(next_power_of_two(work.length) // tile, 32)
            return Choice("split", (1, tile), max(tile // 512, 4), reason, {"window": window, "prefetch": 1})
        # A small scan is over before latency can be hidden, and does best spread over all processors.
        elements = clamp(next_power_of_two(work.rows * work.length // (2 * work.processors)), 2048, self._scan_tile())
        elements = min(elements, self._scan_tile())
        extras = {"window": clamp(512 // rows, 16, 128), "registers": self._split_registers()}
        if self.is_inner and self.carried_bytes > 4:
            extras["run"] = 8  # wide values cost most where they pass between threads, which longer runs make rarer
        if self._reads_unaligned_rows():
            extras["prefetch"] = 1  # aligned rows are near the memory's limit already, and lose by it
        return Choice("split", (rows, elements // rows), 4, reason, extras)

    def _reads_unaligned_rows(self) -> bool:
        work = self.work
        loads = [access for access in work.main if not access.is_store]
        if not self.is_inner or work.rows == 1 or len(loads) != 1:
            return False
        return work.length * loads[0].type.dtype.itemsize % heuristics.VECTOR_BYTES != 0
