"""Timing each kernel on the GPU, on the data that it meets in the program."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from ...runtime.interpreter import interpret
from ...runtime.launch import Launch
from ..arguments import copy_arguments
from ..launchers import launchers_for
from ..timing import floor_ms
from .facts import Explanation

_RUNS = 5
_FLUSH_BYTES = 2**28  # more than any L2 cache


def time_kernels(found: Explanation, arguments: Sequence[Any], device: torch.device) -> None:
    """The whole program runs each time, since a kernel that accumulates cannot simply be launched again."""
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=device)
    events: dict[str, list[list[Any]]] = defaultdict(list)

    def timed(name: str, launch: Launch) -> Launch:
        def run(blocks: int, buffers: Sequence[torch.Tensor], sizes: Sequence[int]) -> None:
            start, end = pair = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
            for _ in range(2):  # it also keeps the GPU busy while the CPU launches, which would else be timed
                flush.zero_()
            start.record()
            launch(blocks, buffers, sizes)
            end.record()
            events[name].append(pair)

        return run

    launchers = {name: timed(name, launch) for name, launch in launchers_for(found.module, device).items()}
    for _ in range(_RUNS):
        interpret(found.module, copy_arguments(arguments), device, kernels=launchers)
    torch.cuda.synchronize(device)
    found.timed_on = torch.cuda.get_device_name(device)
    for kernel in found.kernels:
        if kernel.name in events:
            kernel.time_ms = statistics.median(start.elapsed_time(end) for start, end in events[kernel.name])
            kernel.floor_ms = floor_ms(kernel.bytes_read + kernel.bytes_written, 0, device)
