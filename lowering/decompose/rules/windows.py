"""A tensor seen as one window for each element of a result, and a reduction over those windows."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce as fold
from typing import Any

from ....ir.dtypes import Number
from ....ir.symbolic import Shape, Size, ceildiv, dims, floordiv, is_symbolic, maximum, minimum, product
from ..tensors import Combine, Tensor, reduce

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

    def sums(self) -> Tensor:
        return self.combined([self.of(self.x.widen(), 0)], lambda left, right: [left[0] + right[0]], [0])[0]


def per_axis(rank: int, *settings: Any) -> list[tuple[Any, ...]]:
    """Settings that are given once, or once for each axis, as a tuple for each axis."""
    lists = [[setting] if isinstance(setting, int) else list(setting) for setting in settings]
    return list(zip(*(values * rank if len(values) == 1 else values for values in lists)))


def sliding(rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any = 1) -> list[Axis]:
    return [
        Axis(lambda place, step=step, margin=margin: place * step - margin, taps, spacing)
        for taps, step, margin, spacing in per_axis(rank, kernel, stride or kernel, padding, dilation)
    ]


def adaptive(x: Tensor, output: Shape, rank: int) -> list[Axis]:
    def axis(size: Size, count: Size) -> Axis:
        ranges = x.graph.ranges
        if count == 1 or (not is_symbolic(count) and ranges.is_multiple(size, count)):
            step = ranges.simplify(floordiv(size, count))
            return Axis(lambda place: place * step, step)
        taps = ranges.simplify(minimum(ceildiv(size, count) + 1, size))
        return Axis(
            lambda place: floordiv(place * size, count), taps, 1, lambda place: ceildiv((place + 1) * size, count)
        )

    return list(map(axis, x.shape[-rank:], output[-rank:]))
