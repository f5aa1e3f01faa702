"""Launching a `kernel.func`: its blocks are generators, which take turns as a GPU's might."""

import random
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence

import torch
from torch import Tensor

from ...dialects import kernel
from ...ir.errors import StepwellError
from .buffers import Buffer, Turn
from .kernel_ops import KernelProgram, Running

_RESIDENT_BLOCKS = 4  # so few that a kernel which counts on the order of launch soon hangs


def launch(
    function: kernel.FuncOp, tensors: Sequence[Tensor], sizes: Sequence[int], grid: int, order: random.Random | None
) -> None:
    """Runs `grid` blocks on the CPU, wherever the tensors are."""
    parameters = function.body.block.args
    buffers = [Buffer(f"%{each.name_hint or each.index}", tensor) for each, tensor in zip(parameters, tensors)]
    arguments = [*buffers, *(torch.tensor(size, dtype=torch.int64) for size in sizes)]
    try:
        program, size = KernelProgram(function), function.cluster
        if grid % size:
            raise StepwellError(f"a grid of {grid} blocks is not whole clusters of {size}")

        def start(cluster: int) -> Iterator[Turn]:
            return _run_together([program.start(cluster * size + rank, arguments) for rank in range(size)])

        _run_blocks(start, grid // size, order)
    except StepwellError as error:
        raise StepwellError(f"in the kernel @{function.sym_name}: {error}") from error
    for buffer in buffers:
        buffer.write_back()


def _run_together(blocks: list[Running]) -> Iterator[Turn]:
    """The blocks of one cluster. Each runs until it offers values to the others, and then all get every offer."""
    offers = None
    while True:
        previous, offers = offers, []
        for block in blocks:
            offers.append((yield from _until_offer(block, previous)))
        if not any(offers):
            return
        if not all(offers):
            raise StepwellError("deadlock: only some blocks of a cluster take part in a reduction")


def _until_offer(block: Running, reply: object) -> Generator[Turn, None, list[Tensor] | None]:
    try:
        while isinstance(message := block.send(reply), Turn):
            reply = yield message
    except StopIteration:
        return None
    return message


def _run_blocks(start: Callable[[int], Iterator[Turn]], grid: int, order: random.Random | None) -> None:
    """Without an `order`, the earliest block that can run does, and another starts only when none can."""
    unstarted = deque(order.sample(range(grid), grid) if order else range(grid))
    resident: dict[int, Iterator[Turn]] = {}
    waiting: set[int] = set()  # blocks that have looked, and found nothing, since memory last changed
    while unstarted or resident:
        if unstarted and (len(resident) < _RESIDENT_BLOCKS if order else len(waiting) == len(resident)):
            number = unstarted.popleft()
            resident[number] = start(number)
            continue
        ready = [number for number in resident if number not in waiting]
        if not ready:
            raise StepwellError(
                f"deadlock: blocks {sorted(waiting)[:8]} wait for slots that no running block publishes"
            )
        number = order.choice(ready) if order else ready[0]
        turn = next(resident[number], None)
        if turn is Turn.WAITING:
            waiting.add(number)
            continue
        waiting.clear()
        if turn is None:
            del resident[number]
