"""Timing single kernels on scratch memory, and remembering the times on disk."""

import hashlib
import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Protocol

import torch

from ..ir.errors import StepwellError
from .build import Binary, build, compiler_of
from .cache import cache_folder, write_entry
from .executable import architecture_of
from .launch import launcher_for
from .parallel import build_each
from .report import Kernel

_FLUSH_BYTES = 256 << 20  # several times any L2, and slow enough to write that the CPU stays ahead of the GPU
_BUDGET_MICROSECONDS, _MOST_RUNS = 20_000, 25  # for each trial


@dataclass(frozen=True)
class Buffer:
    dtype: str  # as torch names it
    elements: int
    zeroed: bool  # before every launch, as a workspace is


@dataclass(frozen=True)
class Trial:
    """One launch of a kernel, with nothing left symbolic."""

    kernel: Kernel
    blocks: int
    buffers: list[Buffer]
    sizes: list[int]


class Timer(Protocol):
    card: str

    def measure(self, trials: Sequence[Trial]) -> list[float]:
        """Microseconds for each trial, or infinity for one that cannot be built or run."""
        ...


class GpuTimer:
    def __init__(self, device: torch.device) -> None:
        self.device, self.arch = device, architecture_of(device)
        self.card = torch.cuda.get_device_name(device)

    def measure(self, trials: Sequence[Trial]) -> list[float]:
        binaries = build_each(self._build, trials)
        with torch.cuda.device(self.device):
            return [self._time(trial, binary) if binary else math.inf for trial, binary in zip(trials, binaries)]

    def _build(self, trial: Trial) -> Binary | None:
        try:
            return build(trial.kernel, self.arch)
        except StepwellError:
            return None

    def _time(self, trial: Trial, binary: Binary) -> float:
        try:
            flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=self.device)
            buffers = [scratch_for(buffer, self.device) for buffer in trial.buffers]
            launch = launcher_for(trial.kernel, binary, self.device.index, self.arch)

            def runs(count: int) -> list[float]:
                events: list[Any] = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
                for start, end in events:
                    flush.zero_()
                    start.record()
                    for tensor, buffer in zip(buffers, trial.buffers):
                        if buffer.zeroed:
                            tensor.zero_()
                    launch(trial.blocks, buffers, trial.sizes)
                    end.record()
                torch.cuda.synchronize(self.device)
                return [1000 * start.elapsed_time(end) for start, end in events]

            estimate = max(min(runs(2)), 1)
            return statistics.median(runs(min(math.ceil(_BUDGET_MICROSECONDS / estimate), _MOST_RUNS)))
        except (StepwellError, torch.OutOfMemoryError):  # such as more shared memory than the card has
            return math.inf


def scratch_for(buffer: Buffer, device: torch.device) -> torch.Tensor:
    """Integers are 0, which is in range as an index. Floats are 1, since dividing by 0 takes a slow path."""
    dtype = getattr(torch, buffer.dtype)
    return torch.full([max(buffer.elements, 1)], int(dtype.is_floating_point), dtype=dtype, device=device)


def times_entry(trial: Trial, schedules: Sequence[str], card: str) -> Path:
    """Where the times of `schedules` are kept, for the kernel and sizes of `trial`."""
    key = json.dumps([asdict(trial), schedules, card, compiler_of(trial.kernel)])
    return cache_folder() / "tuning" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


def read_times(entry: Path, schedules: Sequence[str]) -> list[float] | None:
    """None if the entry is missing or damaged."""
    try:
        record = json.loads(entry.read_bytes())
        return [float(record[schedule]) for schedule in schedules]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def write_times(entry: Path, schedules: Sequence[str], times: Sequence[float]) -> None:
    write_entry(entry, json.dumps(dict(zip(schedules, times)), indent=1).encode())
