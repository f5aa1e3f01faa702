"""One call of `main` as a CUDA graph, with the copies that keep the graph's memory away from the caller."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..ir.errors import StepwellError
from ..tensor_memory import byte_range
from .allocation import empty
from .capture import Lane

Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # shape, strides and dtype


@dataclass(frozen=True)
class _View:
    """A result, as a view of an argument or of a block that was copied out. The blocks follow the arguments."""

    base: int
    window: tuple[tuple[int, ...], tuple[int, ...], int] | None  # shape, strides and offset, unless it is all of it


def extent(tensor: Tensor) -> int:
    start, end = byte_range(tensor)
    return end - start


def _layout(tensor: Tensor) -> Layout:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def made_bytes(results: Sequence[Any], arguments: Sequence[Any]) -> list[int]:
    """The size of each stretch of memory that results lie in, and arguments do not."""
    given = {_storage(value) for value in arguments if isinstance(value, Tensor)}
    made = [value for value in results if isinstance(value, Tensor) and _storage(value) not in given]
    return list({_storage(tensor): tensor.untyped_storage().nbytes() for tensor in made}.values())


class Recording:
    """The graph reads the `copied` arguments from memory of its own, and the others from where they lie now.

    Results are copied out at once. So the graph holds on to no tensor, and no later call can change one.
    """

    def __init__(
        self,
        lane: Lane,
        device: torch.device,
        main: Callable[..., list[Any]],
        arguments: Sequence[Any],
        copied: Sequence[int],
        fixed: Sequence[int],
        may_call_blas: bool,
    ) -> None:
        """Only the `fixed` arguments can share memory with results."""
        self._lane, self._device = lane, device
        stand_ins = list(arguments)

        def work() -> list[Any]:
            for position in copied:
                stand_ins[position] = empty(*_layout(arguments[position]), device)
            return main(*stand_ins)

        self._graph, results = lane.record(work, may_call_blas)
        self._inputs = [(at, stand_ins[at].data_ptr(), extent(stand_ins[at])) for at in copied if stand_ins[at].numel()]
        self._blocks: list[tuple[Layout, int, int]] = []  # each with its address and bytes
        bases = [(position, arguments[position]) for position in fixed]
        self._results = [
            self._locate(result, bases, len(arguments)) if isinstance(result, Tensor) else result for result in results
        ]

    def _locate(self, result: Tensor, bases: list[tuple[int, Tensor]], first_block: int) -> _View:
        storage = result.untyped_storage()
        sharers = [(number, base) for number, base in bases if base.untyped_storage() is storage]
        if not sharers:
            block = result
            if result.storage_offset() or result.nbytes != storage.nbytes() or extent(result) != result.nbytes:
                block = result.as_strided((storage.nbytes() // result.itemsize,), (1,), 0)
            sharers.append((first_block + len(self._blocks), block))
            bases += sharers
            self._blocks.append((_layout(block), block.data_ptr(), block.nbytes))
        number, base = next((pair for pair in sharers if pair[1] is result), sharers[0])
        if base.dtype is not result.dtype:
            raise StepwellError("a result views memory that has another dtype")
        offset = result.storage_offset() - base.storage_offset()
        return _View(number, None if base is result else (tuple(result.shape), result.stride(), int(offset)))

    def replay(self, arguments: Sequence[Any]) -> list[Any]:
        blocks = [empty(*layout, self._device) for layout, _, _ in self._blocks]
        before = [(address, arguments[position].data_ptr(), size) for position, address, size in self._inputs]
        after = [(new.data_ptr(), address, size) for new, (_, address, size) in zip(blocks, self._blocks) if size]
        self._lane.replay(self._graph, before, after)
        bases = [*arguments, *blocks]
        return [_taken(bases[view.base], view.window) if type(view) is _View else view for view in self._results]


def _taken(base: Tensor, window: Any) -> Tensor:
    if window is None:
        return base
    shape, strides, offset = window
    return base.as_strided(shape, strides, base.storage_offset() + offset)
