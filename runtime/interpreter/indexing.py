"""Reading a tensor at index expressions: by strides where the index is linear, and else by computed positions."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ...ir.errors import StepwellError
from ...ir.layout import as_strided, dense_strides, offset_of
from ...ir.ranges import Ranges
from ...ir.symbolic import Index, Shape, Size, dims, free_symbols, is_size_symbol, plain, substitute
from .frame import Frame
from .memory import without_repeats

_memoised = lru_cache(maxsize=1 << 14)  # index algebra is slow, and each call of a program asks the same questions


def _extremum(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Any, Any], Any]:
    def choose(left: Any, right: Any) -> Any:
        device = next((side.device for side in (left, right) if isinstance(side, Tensor)), None)
        chosen = function(torch.as_tensor(left, device=device), torch.as_tensor(right, device=device))
        return int(chosen) if device is None else chosen

    return choose


def positions_of(
    frame: Frame, index: Sequence[Size], shape: Shape, device: torch.device, gathered: Sequence[Tensor] = ()
) -> list[Tensor]:
    """The value of each expression at every position of `shape`, as tensors that broadcast to it."""
    variables: dict[str, Any] = {"min": _extremum(torch.minimum), "max": _extremum(torch.maximum)}
    variables |= {f"g{number}": without_repeats(values).long() for number, values in enumerate(gathered)}
    used = free_symbols(*index)
    for dim, variable in enumerate(dims(len(shape))):
        if variable in used:
            variables[variable.name] = torch.arange(shape[dim], device=device).view(-1, *[1] * (len(shape) - dim - 1))
    return [torch.as_tensor(frame.evaluate(expression, variables), device=device) for expression in index]


def check_positions(positions: Sequence[Tensor], shape: Shape) -> None:
    for dim, (position, size) in enumerate(zip(positions, shape)):
        for extreme in map(int, position.aminmax()):
            if not 0 <= extreme < size:
                raise StepwellError(f"index {extreme} is out of range for dimension {dim} of size {size}")


def read_at(source: Tensor, positions: Sequence[Tensor], shape: Shape) -> Tensor:
    if 0 in shape:
        return source.new_empty(shape)
    check_positions(positions, tuple(source.shape))
    return source[tuple(positions)].expand(shape)


@_memoised
def _substituted(index: Index, sizes: tuple[tuple[str, int], ...]) -> Index:
    known = dict(sizes)
    values = {size: known[size.name] for size in free_symbols(*index) if size.name in known}
    return tuple(substitute(expression, values) for expression in index)


def _with_sizes(frame: Frame, index: Sequence[Size]) -> Index:
    return _substituted(tuple(index), tuple(frame.sizes.items()))


@_memoised
def _linear_form(index: Index, shape: Shape, source_shape: Shape, source_strides: Shape) -> tuple[Shape, int] | None:
    """(strides, start) of a view that provably stays in range, if it has any."""
    ranges = Ranges().over(shape)
    if any(map(is_size_symbol, free_symbols(*index))):
        return None
    index = ranges.simplify_all(index)
    if not all(map(ranges.proves_within, index, source_shape)):
        return None
    return as_strided(ranges.simplify(offset_of(index, source_strides)), len(shape))


def _strided_view(source: Tensor, shape: Shape, strides: Shape, start: int) -> Tensor:
    flipped = [dim for dim, stride in enumerate(strides) if stride < 0]  # torch has no negative strides
    start += int(source.storage_offset()) + sum(strides[dim] * (shape[dim] - 1) for dim in flipped)
    result = source.as_strided(shape, [abs(stride) for stride in strides], start)
    return result.flip(flipped) if flipped else result


def view(frame: Frame, source: Tensor, index: Sequence[Size], shape: Shape) -> Tensor:
    if 0 in shape:
        return source.new_empty(shape)
    index, source_shape = _with_sizes(frame, index), tuple(source.shape)
    if form := _linear_form(index, shape, source_shape, source.stride()):
        return _strided_view(source, shape, *form)
    is_reshape = source.numel() <= torch.Size(shape).numel()
    if is_reshape and (form := _linear_form(index, shape, source_shape, dense_strides(source_shape))):
        return _strided_view(source.contiguous(), shape, *form)
    return read_at(source, positions_of(frame, index, shape, source.device), shape)


@_memoised
def _shifts(index: Index, rank: int) -> list[int] | None:
    """The constants of an index `[d0 + constant, d1 + constant, ...]`."""
    shifts = [plain(expression - variable) for expression, variable in zip(index, dims(rank))]
    return shifts if len(index) == rank and all(isinstance(shift, int) for shift in shifts) else None


def pad(frame: Frame, source: Tensor, index: Sequence[Size], filler: Tensor) -> Tensor:
    shape = tuple(filler.shape)
    if source.numel() == 0 or 0 in shape:
        return filler
    if (shifts := _shifts(_with_sizes(frame, index), len(shape))) is not None:
        result = window = filler.clone(memory_format=torch.contiguous_format)
        for dim, shift in enumerate(shifts):
            start, stop = max(-shift, 0), min(source.shape[dim] - shift, shape[dim])
            if start >= stop:
                return filler
            window, source = window.narrow(dim, start, stop - start), source.narrow(dim, start + shift, stop - start)
        window.copy_(source)
        return result
    inside = torch.ones((), dtype=torch.bool, device=source.device)
    clamped = []
    for position, size in zip(positions_of(frame, index, shape, source.device), source.shape):
        clamped.append(position.clamp(0, size - 1))
        inside = inside & (clamped[-1] == position)
    return torch.where(inside, source[tuple(clamped)], filler)
