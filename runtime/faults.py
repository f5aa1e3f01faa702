"""Fault flags: words of pinned memory that a kernel sets, and that the CPU reads without waiting for the GPU."""

import ctypes
from collections.abc import Sequence

import torch

from ..ir.errors import StepwellError
from .report import ALIGNMENT

# Never freed: a kernel in flight, or in a CUDA graph, may set a flag after its program is gone.
_pinned: list[torch.Tensor] = []


def pinned_words(rows: int, columns: int) -> torch.Tensor:
    _pinned.append(torch.zeros(rows, columns, dtype=torch.int32, device="cpu", pin_memory=True))
    return _pinned[-1]


class FaultFlags:
    def __init__(self, faults: Sequence[tuple[str, str | None]]) -> None:
        """`faults` holds the message and source line of each flag."""
        self._faults = faults
        memory = pinned_words(len(faults), ALIGNMENT // 4)
        self.flags = [row[:1] for row in memory]
        self._memory = memory
        self._bytes = (ctypes.c_char * memory.nbytes).from_address(memory.data_ptr())
        self._all_clear = self._bytes.raw

    def any_set(self) -> bool:
        return self._bytes.raw != self._all_clear

    def raise_and_clear(self) -> None:
        """Raises the error of the first flag that is set, if any is. No kernel may still be running."""
        words = (ctypes.c_int32 * self._memory.numel()).from_buffer_copy(self._bytes)[:: ALIGNMENT // 4]
        self._bytes.raw = self._all_clear
        for word, fault in zip(words, self._faults):
            if word:
                raise StepwellError(*fault)
