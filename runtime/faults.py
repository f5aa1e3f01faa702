"""Fault flags: words of pinned memory that a kernel sets, and that the CPU reads without waiting for the GPU."""

import ctypes
from collections.abc import Sequence

import torch

from ..ir.errors import StepwellError
from .report import ALIGNMENT

_ROW_WORDS = ALIGNMENT // 4  # so that each flag is aligned as kernels assume

# Never freed: a kernel in flight, or in a CUDA graph, may set a flag after its program is gone.
_pinned: list[torch.Tensor] = []


def pinned_words(rows: int, columns: int) -> torch.Tensor:
    _pinned.append(torch.zeros(rows, columns, dtype=torch.int32, device="cpu", pin_memory=True))
    return _pinned[-1]


class FaultFlags:
    def __init__(self, faults: Sequence[tuple[str, str | None]]) -> None:
        """`faults` holds the message and source line of each flag."""
        self._faults = faults
        memory = pinned_words(len(faults), _ROW_WORDS)
        self.flags = [row[:1] for row in memory]
        self._memory = memory
        self._words = (ctypes.c_int32 * memory.numel()).from_address(memory.data_ptr())
        self._bytes = (ctypes.c_char * memory.nbytes).from_address(memory.data_ptr())
        self._all_clear = self._bytes.raw

    def any_set(self) -> bool:
        return self._bytes.raw != self._all_clear

    def raise_and_clear(self) -> None:
        """Raises the error of the first flag that is set, if any is."""
        raised = [number for number in range(len(self._faults)) if self._words[number * _ROW_WORDS]]
        for number in raised:  # and no other, which another thread's kernel may be setting now
            self._words[number * _ROW_WORDS] = 0
        if raised:
            raise StepwellError(*self._faults[raised[0]])
