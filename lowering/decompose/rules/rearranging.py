"""Copies that move or repeat elements. Each is one `prim.view`, so it costs a kernel nothing but index arithmetic."""

from collections.abc import Sequence
from typing import Any

from ....ir.symbolic import Size, dims, floordiv, mod
from ..registry import Call, rule
from ..tensors import Tensor, replaced


@rule("flip")
def _flip(call: Call, x: Tensor, axes: Sequence[int]) -> Tensor:
    flipped = set(map(x.axis, axes))
    index = [size - 1 - at if dim in flipped else at for dim, (size, at) in enumerate(zip(x.shape, dims(x.rank)))]
    return x.view(x.shape, index)


rule("flipud")(lambda call, x: _flip(call, x, [0]))
rule("fliplr")(lambda call, x: _flip(call, x, [1]))


@rule("rot90")
def _rot90(call: Call, x: Tensor, turns: int, plane: Sequence[int] | None) -> Tensor:
    first, second = map(x.axis, plane or (0, 1))
    for _ in range(turns % 4):
        x = _flip(call, x, [second]).permute(replaced(replaced(range(x.rank), first, second), second, first))
    return x


@rule("roll")
def _roll(call: Call, x: Tensor, shifts: Sequence[Size] | int, axes: Sequence[int] | int) -> Tensor:
    shifts, axes = ([item] if isinstance(item, int) else item for item in (shifts, axes))
    if not axes:
        x, axes = x.reshape((x.numel,)), [0]
    for shift, dim in zip(shifts, map(x.axis, axes if x.rank else ())):
        size, index = x.shape[dim], dims(x.rank)
        x = x.view(x.shape, replaced(index, dim, mod(index[dim] + mod(-shift, size), size)))
    return x.reshape(call.shape)


@rule("repeat", "tile")
def _repeat(call: Call, x: Tensor, _: Any) -> Tensor:
    trailing = dims(len(call.shape))[len(call.shape) - x.rank :]
    return x.view(call.shape, [mod(at, size) for at, size in zip(trailing, x.shape)])


@rule("repeat_interleave.self_int")
def _repeat_interleave(call: Call, x: Tensor, times: Size, dim: int | None, *, output_size: Any = None) -> Tensor:
    if dim is None:
        x, dim = x.reshape((x.numel,)), 0
    return x.along(x.axis(dim), call.shape[dim], lambda at: floordiv(at, times))


@rule("pixel_shuffle")
def _pixel_shuffle(call: Call, x: Tensor, factor: int) -> Tensor:
    *batch, channel, row, column = dims(x.rank)
    source = (channel * factor + mod(row, factor)) * factor + mod(column, factor)
    return x.view(call.shape, [*batch, source, floordiv(row, factor), floordiv(column, factor)])


@rule("pixel_unshuffle")
def _pixel_unshuffle(call: Call, x: Tensor, factor: int) -> Tensor:
    *batch, channel, row, column = dims(x.rank)
    down, across = mod(floordiv(channel, factor), factor), mod(channel, factor)
    return x.view(call.shape, [*batch, floordiv(channel, factor**2), row * factor + down, column * factor + across])


@rule("channel_shuffle", "native_channel_shuffle")
def _channel_shuffle(call: Call, x: Tensor, groups: Size) -> Tensor:
    return x.along(1, x.shape[1], lambda at: mod(at, groups) * floordiv(x.shape[1], groups) + floordiv(at, groups))
