"""Memory for a program's buffers. A small program spends most of its time here and in launches, so both are lean."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .. import torch_api

_MOST_POOLED_WORDS = 2048  # a scan that needs more takes longer than its launches
_BATCH = 32

_unused: dict[tuple[int, int, int], Iterator[Tensor]] = {}  # by device, stream and number of words


def _is_current_gpu(device: torch.device | str) -> bool:
    """A program's device has a number only if it is a GPU, and to ask for the number is five times as quick."""
    return type(device) is torch.device and (index := device.index) is not None and index == torch_api.current_device()


def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device | str) -> Tensor:
    if _is_current_gpu(device):
        return torch_api.empty_on_current_device(shape, strides, dtype)
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def fresh_workspace(words: int, device: torch.device) -> Tensor:
    """At least so many i64 zeros, for one launch on the current stream. Small ones are zeroed many at a time."""
    is_pooled = words <= _MOST_POOLED_WORDS and _is_current_gpu(device)
    if not is_pooled or torch_api.is_capturing():  # each replay of a graph must zero it again
        return empty((words,), (1,), torch.int64, device).zero_()
    return _next_of_batch(max(1 << (words - 1).bit_length(), 32), device, torch_api.current_stream(device.index))


def _next_of_batch(words: int, device: torch.device, stream: int) -> Tensor:
    """None is handed out twice, and the stream that will use it has been told to zero it first."""
    key = device.index, stream, words
    if (batch := _unused.get(key)) is None or (found := next(batch, None)) is None:
        found, *others = torch.zeros(_BATCH, words, dtype=torch.int64, device=device).unbind()
        _unused[key] = iter(others)
    return found
