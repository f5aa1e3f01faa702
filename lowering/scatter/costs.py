"""How many microseconds each strategy should take. The constants come from `benchmarks/scatter_sweep.py`."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from ...dialects import host
from ...ir.dtypes import DType
from ...ir.errors import StepwellError
from ...ir.op import source_of
from ...ir.symbolic import dims
from ...ir.types import type_of
from ..accesses import is_fusible, trace_reads
from ..heuristics import NARROWEST_SERIAL, SERIAL_COLUMNS, SHARED_BYTES, VECTOR_BYTES, next_power_of_two
from .writes import Writes

_SORTED_KEY = {256: 9e-6, 1024: 13e-6, 4096: 28e-6}  # by how many one block sorts
CHUNKS = tuple(_SORTED_KEY)
DEFAULT_CHUNK = 1024
DEFAULT_BUDGET = 0.10
REGION_BYTES = 512  # atomics that fall within so many bytes wait for each other
ASSUMED_MEMORY = 80 * 2**30  # where there is no GPU to ask

_LAUNCH = 2.5
_STREAM = 4e6  # bytes from memory
_CACHE_BYTES = 30e6
_SECTOR = 32  # bytes that the cache reads or combines at once
_ATOMIC_SECTORS = 75e3  # spread over the whole cache
_QUEUED_SECTOR = 0.85e-3  # within one region
_QUEUED_BIN = 15e-3
_SORT_CALL = 170  # PyTorch's sort takes so many launches that the host cannot be quicker
_INSTRUCTIONS = 6800  # of whole warps, on each processor


@dataclass(frozen=True)
class Profile:
    """What matters of a scatter's keys. Each figure is a share of the writes."""

    hottest: float  # that go to the busiest row, among those that run at the same time
    crowded: float  # likewise, to the busiest `REGION_BYTES` of the target
    changes: float  # whose key is not that of the write before
    distinct: list[float]  # that remain if equal keys are combined within each of the `CHUNKS`, and last in all

    @staticmethod
    def uniform(count: int, rows: int, row_bytes: int) -> "Profile":
        sizes = [min(size, count) for size in (*CHUNKS, count)]
        distinct = [-math.expm1(-size / rows) * rows / size for size in sizes]
        return Profile(1 / rows, min(rows_per_region(row_bytes) / rows, 1), 1 - 1 / rows, distinct)

    @staticmethod
    def of(writes: Writes) -> "Profile | None":
        setting = writes.op.profile
        if setting is None:
            return None
        distinct = setting.get("distinct")
        figures = [
            *map(setting.get, ("hottest", "crowded", "changes")),
            *(distinct if isinstance(distinct, list) else []),
        ]
        if len(setting) != 4 or len(figures) != len(CHUNKS) + 4 or not all(type(x) in (int, float) for x in figures):
            message = f"a profile has the shares hottest, crowded and changes, and {len(CHUNKS) + 1} more in distinct"
            raise StepwellError(message, source_of(writes.op))
        return Profile(**setting)

    def as_setting(self) -> dict[str, Any]:
        return asdict(self)


def rows_per_region(row_bytes: int) -> int:
    return max(REGION_BYTES // max(row_bytes, 1), 1)


def budget_of(target: host.TargetOp, share: float) -> int:
    return int(share * (target.memory or ASSUMED_MEMORY))


def can_use_bins(target: host.TargetOp) -> bool:
    return target.backend != "triton" and target.capability >= 90


def _warps_per_write(width: int) -> float:
    return min(next_power_of_two(width) / SERIAL_COLUMNS, math.ceil(width / SERIAL_COLUMNS))


class Costs:
    def __init__(self, writes: Writes, target: host.TargetOp, has_constant_keys: bool = False) -> None:
        hint, op = writes.ranges.hint, writes.op
        self.target, self.has_constant_keys = target, has_constant_keys
        self.count, self.width, self.rows = (max(hint(size), 1) for size in (writes.count, writes.width, writes.rows))
        self.is_measured = op.profile is not None
        self.row_bytes = self.width * writes.dtype.itemsize
        self.profile = Profile.of(writes) or Profile.uniform(self.count, self.rows, self.row_bytes)
        self.target_bytes = self.rows * self.row_bytes
        self.sectors = math.ceil(self.row_bytes / _SECTOR)
        # Only sums of f32 have vector atomics. Others pass over a row's sectors once for each element of a vector.
        self.has_vectors = op.combine == "add" and writes.dtype is DType.f32 and self.width % 4 == 0
        self.passes = 1 if self.has_vectors else math.gcd(self.width, VECTOR_BYTES // writes.dtype.itemsize)
        roots = [(value, dims(len(writes.shape))) for value in op.operands[1:]]
        reads = trace_reads(roots, writes.ranges.over(writes.shape), lambda value: not is_fusible(value.owner))
        types = [type_of(value) for value in dict(reads)]
        self.read_bytes = sum(min(hint(t.numel), self.count * self.width) * t.dtype.itemsize for t in types)
        self.small_reads = sum(hint(t.numel) == self.count for t in types) - 1  # beside the index
        self.local_sort_bytes, self.sort_bytes = 8 * self.count, 40 * self.count
        self.fits_in_bins = self.target_bytes * 33 // 32 <= SHARED_BYTES
        self.run = self._longest_run()

    def _longest_run(self) -> int:
        """A block takes a whole run. There should be blocks for two rounds, unless their atomics would then queue."""
        if self.width < NARROWEST_SERIAL:
            return max(min(1024 // next_power_of_two(self.width), next_power_of_two(self.count)), 16)
        for_each_processor = int(self.count * _warps_per_write(self.width)) // self.target.processors
        to_keep_up = int(2 * self._queued(self.profile.crowded) * _STREAM / max(self.read_bytes, 1))
        longest = max(min(for_each_processor // 64, 128), min(to_keep_up, for_each_processor // 16, 512))
        return max(next_power_of_two(longest), 16)

    def __str__(self) -> str:
        hottest = f"{self.profile.hottest:.1%} {'' if self.is_measured else 'assumed '}in the busiest"
        return f"{self.count:,} writes of {self.row_bytes:,} bytes to {self.rows:,} rows, {hottest}"

    def atomics(self) -> float:
        return self._kernel(1, self.profile.crowded)

    def partition(self, copies: int) -> float:
        filling = 2 * (_LAUNCH + copies * self.target_bytes / _STREAM)
        crowded = min(self.profile.crowded * max(REGION_BYTES / self.target_bytes, 1) / copies, 1)
        # Hot rows that lie far apart fall unevenly on the slices of the cache.
        return self._kernel(1, math.hypot(crowded, 0.2 * math.sqrt(crowded)), copies=copies) + filling

    def runs(self) -> float:
        kept = min(self.profile.changes + 1 / self.run, 1)
        return self._kernel(kept, self.profile.crowded * kept, self._scanning)

    def local_sort(self, chunk: int) -> float:
        per_key = _SORTED_KEY[chunk] * (1 if (self.rows + 2) * chunk <= 2**32 else 3)
        sorting = 2 * _LAUNCH + max(self.count, 4 * chunk * self.target.processors) * per_key
        crowded, kept = self.profile.crowded, min(self.profile.distinct[CHUNKS.index(chunk)] + 1 / self.run, 1)
        crowded = min(crowded / max(self.profile.hottest * chunk, 1) + crowded / self.run, crowded)
        return sorting + self._kernel(kept, crowded, 1.5 * self._scanning)

    def sort(self) -> float:
        key_bytes = 1 if self.rows < 255 else 2 if self.rows < 65535 else 4
        sorting = _LAUNCH + (0 if self.has_constant_keys else 40 + self.count * (8 + 10 * key_bytes) * 1e-6)
        # A short read brings more along, which is wasted unless its neighbours have the same key.
        scattered = self.count * 2 * _SECTOR * self.profile.distinct[0] * max(self.small_reads, 0)
        kept = min(self.profile.distinct[-1] + 1 / self.run, 1)
        time = sorting + self._kernel(kept, self.profile.crowded / self.run, 1.5 * self._scanning, scattered)
        return time if self.has_constant_keys else max(time, _SORT_CALL)

    def bins(self) -> float:
        hottest, copies = self.profile.hottest, min(max(SHARED_BYTES // (2 * self.target_bytes), 1), 32)
        is_narrow = self.width < NARROWEST_SERIAL
        # Threads of one warp that meet in a bin take turns, and so do warps.
        turns = 1 + is_narrow * (32 / copies - 1) * max(hottest, 1 - self.profile.changes)
        each = 25 if is_narrow else 18 if self.has_vectors else 40
        combining = self._issuing(self.count * self.width / 32 * each * turns)
        queued = self.count * hottest / (copies * self.target.processors) * _QUEUED_BIN
        flushing = self.target.processors * min(self.rows * self.sectors, self.count) / _ATOMIC_SECTORS
        return 2 * _LAUNCH + math.hypot(self.read_bytes / _STREAM, combining, queued) + flushing

    def _queued(self, share: float) -> float:
        """For a share of the writes that go one after another. Threads of a warp that hit one sector go together."""
        sectors = max(min(self.row_bytes, REGION_BYTES) / _SECTOR, 0.5)
        on_one_row = self.profile.hottest / max(self.profile.crowded, 1e-9)
        return self.count * share * self.passes * max(sectors, 2 * on_one_row) * _QUEUED_SECTOR

    def _issuing(self, instructions: float) -> float:
        return instructions / (_INSTRUCTIONS * self.target.processors)

    @property
    def _scanning(self) -> float:
        if self.width < NARROWEST_SERIAL:
            return self._issuing(self.count * next_power_of_two(self.width) * 160 / 32)
        return self._issuing(self.count * _warps_per_write(self.width) * 35)

    def _kernel(
        self, kept: float, crowded: float, computing: float = 0, more_bytes: float = 0, copies: int = 1
    ) -> float:
        """A kernel in which the share `kept` of the writes reach the target, and the share `crowded` one region."""
        sectors = self.count * kept * self.sectors
        touched = self.profile.distinct[-1] * self.count * self.sectors * _SECTOR * copies
        misses = 2 * sectors * _SECTOR * max(1 - _CACHE_BYTES / max(touched, 1), 0)
        streaming = (self.read_bytes + more_bytes + misses) / _STREAM
        queued = self._queued(crowded)
        return _LAUNCH + math.hypot(streaming, sectors * self.passes / _ATOMIC_SECTORS, queued, computing)
