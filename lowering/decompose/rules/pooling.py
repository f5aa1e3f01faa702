"""Pooling: the input seen as one window for each output element, and a reduction over the windows."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce as fold
from typing import Any

from ....ir.dtypes import Number
from ....ir.layout import flatten
from ....ir.symbolic import Size, ceildiv, dims, floordiv, is_symbolic, maximum, minimum, product
from ..registry import Call, rule
from ..tensors import Combine, Tensor, Unsupported, apply, reduce, where

_MOST_UNROLLED = 16  # windows up to this size are combined element by element, which fuses like any pointwise op


@dataclass(frozen=True)
class Axis:
    """Where windows lie along one dimension: that of output `i` has `taps` elements from `start(i)` on."""

    start: Callable[[Size], Size]
    taps: Size
    dilation: Size = 1
    end: Callable[[Size], Size] | None = None  # for windows that may have fewer


class Windows:
    """Tensors over the output's dimensions, followed by one for each axis of the window."""

    def __init__(self, x: Tensor, output: Sequence[Size], axes: Sequence[Axis]) -> None:
        self.x, self.axes, self.output = x, axes, tuple(output)
        self.shape = (*output, *(axis.taps for axis in axes))
        self.batch = x.rank - len(axes)
        for size in x.shape[self.batch :]:
            x.graph.require_le(1, size, "an empty dimension has no windows")
        index = dims(len(self.shape))
        self.places = index[self.batch : x.rank]
        taps = zip(axes, self.places, index[x.rank :])
        self.positions = tuple(axis.start(place) + axis.dilation * tap for axis, place, tap in taps)

    def of(self, source: Tensor, fill: Number) -> Tensor:
        """The windows on a tensor of the input's shape, with `fill` wherever they have no element."""
        # The distance past a window's end is a position in a further dimension of size 1.
        ends = zip(self.axes, self.places, self.positions)
        excess = [maximum(position + 1 - axis.end(place), 0) for axis, place, position in ends if axis.end]
        source = source.view((*source.shape, *[1] * len(excess)), dims(source.rank))
        index = [*dims(self.batch), *self.positions, *excess]
        return source.pad(index, source.graph.full(self.shape, fill, source.dtype))

    def combined(self, inputs: list[Tensor], combine: Combine, identity: list[Number]) -> list[Tensor]:
        sizes, rank = self.shape[self.x.rank :], self.x.rank
        if is_symbolic(product(sizes)) or product(sizes) > _MOST_UNROLLED:
            results = reduce(inputs, range(rank, len(self.shape)), combine, identity)
            return [result.reshape(self.output) for result in results]
        taps = itertools.product(*map(range, sizes))
        return list(fold(combine, ([x.view(self.output, (*dims(rank), *tap)) for x in inputs] for tap in taps)))


def _per_axis(rank: int, *settings: Any) -> list[tuple[Any, ...]]:
    """Settings that are given once, or once for each axis, as a tuple for each axis."""
    lists = [[setting] if isinstance(setting, int) else list(setting) for setting in settings]
    return list(zip(*(values * rank if len(values) == 1 else values for values in lists)))


def _sliding(rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any = 1) -> list[Axis]:
    return [
        Axis(lambda place, step=step, margin=margin: place * step - margin, taps, spacing)
        for taps, step, margin, spacing in _per_axis(rank, kernel, stride or kernel, padding, dilation)
    ]


def _adaptive(call: Call, x: Tensor, rank: int) -> list[Axis]:
    def axis(size: Size, count: Size) -> Axis:
        ranges = call.graph.ranges
        if count == 1 or (not is_symbolic(count) and ranges.is_multiple(size, count)):
            step = ranges.simplify(floordiv(size, count))
            return Axis(lambda place: place * step, step)
        taps = ranges.simplify(minimum(ceildiv(size, count) + 1, size))
        return Axis(
            lambda place: floordiv(place * size, count), taps, 1, lambda place: ceildiv((place + 1) * size, count)
        )

    return list(map(axis, x.shape[-rank:], call.shape[-rank:]))


def _greater(left: Sequence[Tensor], right: Sequence[Tensor]) -> list[Tensor]:
    """Of two (value, position) pairs. Eager takes the first of equal values, but the last NaN."""
    (a, at_a), (b, at_b) = left, right
    wins = where(a.isnan(), ~b.isnan() | (at_a > at_b), (a > b) | (a.eq(b) & (at_a < at_b)))
    return [where(wins, a, b), where(wins, at_a, at_b)]


def _max_pool(call: Call, x: Tensor, axes: list[Axis]) -> list[Tensor]:
    windows, x = Windows(x, call.shape, axes), x.widen()
    values, lowest = windows.of(x, x.dtype.lowest), x.dtype.lowest
    if len(call.results) == 1:
        return windows.combined([values], lambda left, right: [left[0].maximum(right[0])], [lowest])
    positions = call.graph.iota(x.shape, flatten(dims(x.rank)[windows.batch :], x.shape[windows.batch :]))
    nowhere = positions.dtype.highest
    return windows.combined([values, windows.of(positions, nowhere)], _greater, [lowest, nowhere])


def _average(call: Call, x: Tensor, axes: list[Axis], count: Callable[[Sequence[Size]], Size]) -> Tensor:
    """`count` gives the divisor for an output's position along the axes."""
    windows, x = Windows(x, call.shape, axes), x.widen()
    (sums,) = windows.combined([windows.of(x, 0)], lambda left, right: [left[0] + right[0]], [0])
    divisor = call.graph.ranges.over(call.shape).simplify(count(windows.places))
    return apply("div" if x.dtype.is_float else "quot", sums, call.graph.iota(call.shape, divisor).to(x.dtype))


def _register(rank: int) -> None:
    @rule(f"max_pool{rank}d", f"max_pool{rank}d_with_indices")
    def max_pool(call: Call, x: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any, _: bool) -> Any:
        axes = _sliding(rank, kernel, stride, padding, dilation)
        for axis, size in zip(axes, x.shape[-rank:]):
            if len(call.results) > 1 and not call.graph.ranges.proves_le(axis.dilation, size):
                raise Unsupported("a window may lie wholly in the padding")
        return _max_pool(call, x, axes)

    @rule(f"adaptive_max_pool{rank}d")
    def adaptive_max_pool(call: Call, x: Tensor, _: Any) -> list[Tensor]:
        return _max_pool(call, x, _adaptive(call, x, rank))

    @rule(f"avg_pool{rank}d")
    def avg_pool(
        call: Call,
        x: Tensor,
        kernel: Any,
        stride: Any,
        padding: Any,
        _: bool,
        counts_padding: bool,
        divisor: Any = None,
    ) -> Tensor:
        axes = _sliding(rank, kernel, stride, padding)

        def length(axis: Axis, place: Size, size: Size) -> Size:
            start, margin = axis.start(place), -axis.start(0) if counts_padding else 0
            return minimum(start + axis.taps, size + margin) - maximum(start, -margin)

        return _average(call, x, axes, lambda places: divisor or product(map(length, axes, places, x.shape[-rank:])))

    @rule(f"adaptive_avg_pool{rank}d", f"_adaptive_avg_pool{rank}d")
    def adaptive_avg_pool(call: Call, x: Tensor, _: Any) -> Tensor:
        def length(axis: Axis, place: Size) -> Size:
            return axis.end(place) - axis.start(place) if axis.end else axis.taps

        axes = _adaptive(call, x, rank)
        return _average(call, x, axes, lambda places: product(map(length, axes, places)))


for _rank in (1, 2, 3):
    _register(_rank)


@rule("im2col")
def _im2col(call: Call, x: Tensor, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Tensor:
    settings = zip(x.shape[-2:], _per_axis(2, kernel, dilation, padding, stride))
    counts = [floordiv(size + 2 * pad - gap * (taps - 1) - 1, step) + 1 for size, (taps, gap, pad, step) in settings]
    output = (*x.shape[:-2], *call.graph.ranges.simplify_all(counts))
    patches = Windows(x, output, _sliding(2, kernel, stride, padding, dilation)).of(x, 0)
    *leading, row, column, down, across = range(patches.rank)
    return patches.permute([*leading, down, across, row, column]).reshape(call.shape)
