"""Pooling, and the gradients of averages, which are sums over windows too."""

from collections.abc import Callable, Sequence
from typing import Any

from ....ir.layout import flatten
from ....ir.symbolic import Shape, Size, ceildiv, dims, floordiv, maximum, minimum, product
from ..registry import Call, rule
from ..tensors import Tensor, Unsupported, apply, where
from .windows import Axis, Windows, adaptive, per_axis, sliding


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


def _divided(sums: Tensor, count: Callable[[Sequence[Size]], Size], rank: int) -> Tensor:
    """`count` gives the divisor for an output's position along the axes."""
    divisor = sums.graph.ranges.over(sums.shape).simplify(count(dims(sums.rank)[-rank:]))
    return apply("div" if sums.dtype.is_float else "quot", sums, sums.graph.iota(sums.shape, divisor).to(sums.dtype))


def _sliding_count(axes: list[Axis], shape: Shape, counts_padding: bool, divisor: Any) -> Callable[..., Size]:
    def length(axis: Axis, place: Size, size: Size) -> Size:
        start, margin = axis.start(place), -axis.start(0) if counts_padding else 0
        return minimum(start + axis.taps, size + margin) - maximum(start, -margin)

    return lambda places: divisor or product(map(length, axes, places, shape[-len(axes) :]))


def _adaptive_count(axes: list[Axis]) -> Callable[..., Size]:
    return lambda places: product(
        axis.end(place) - axis.start(place) if axis.end else axis.taps for axis, place in zip(axes, places)
    )


def _covering(taps: int, step: int, margin: int) -> Axis:
    """The outputs whose sliding windows hold an input."""
    end = None if taps % step == 0 else lambda place: floordiv(place + margin, step) + 1
    return Axis(lambda place: floordiv(place + margin - taps, step) + 1, ceildiv(taps, step), 1, end)


def _register(rank: int) -> None:
    @rule(f"max_pool{rank}d", f"max_pool{rank}d_with_indices")
    def max_pool(call: Call, x: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any, _: bool) -> Any:
        axes = sliding(rank, kernel, stride, padding, dilation)
        for axis, size in zip(axes, x.shape[-rank:]):
            if len(call.results) > 1 and not call.graph.ranges.proves_le(axis.dilation, size):
                raise Unsupported("a window may lie wholly in the padding")
        return _max_pool(call, x, axes)

    @rule(f"adaptive_max_pool{rank}d")
    def adaptive_max_pool(call: Call, x: Tensor, _: Any) -> list[Tensor]:
        return _max_pool(call, x, adaptive(x, call.shape, rank))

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
        axes = sliding(rank, kernel, stride, padding)
        count = _sliding_count(axes, x.shape, counts_padding, divisor)
        return _divided(Windows(x, call.shape, axes).sums(), count, rank)

    @rule(f"adaptive_avg_pool{rank}d", f"_adaptive_avg_pool{rank}d")
    def adaptive_avg_pool(call: Call, x: Tensor, _: Any) -> Tensor:
        axes = adaptive(x, call.shape, rank)
        return _divided(Windows(x, call.shape, axes).sums(), _adaptive_count(axes), rank)


def _register_gradients(rank: int) -> None:
    @rule(f"avg_pool{rank}d_backward")
    def avg_pool(call: Call, gradient: Tensor, x: Tensor, kernel: Any, stride: Any, padding: Any, *others: Any) -> Any:
        count = _sliding_count(sliding(rank, kernel, stride, padding), x.shape, *others[1:])
        axes = [_covering(*settings) for settings in per_axis(rank, kernel, stride or kernel, padding)]
        return Windows(_divided(gradient.widen(), count, rank), call.shape, axes).sums()

    @rule(f"_adaptive_avg_pool{rank}d_backward")
    def adaptive_avg_pool(call: Call, gradient: Tensor, x: Tensor) -> Tensor:
        """An input is in an output's window just if, with their roles exchanged, the output is in the input's."""
        shares = _divided(gradient.widen(), _adaptive_count(adaptive(x, gradient.shape, rank)), rank)
        return Windows(shares, call.shape, adaptive(gradient, call.shape, rank)).sums()


for _rank in (1, 2, 3):
    _register(_rank)
for _rank in (2, 3):  # PyTorch pools one dimension as two
    _register_gradients(_rank)


@rule("im2col")
def _im2col(call: Call, x: Tensor, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Tensor:
    settings = zip(x.shape[-2:], per_axis(2, kernel, dilation, padding, stride))
    counts = [floordiv(size + 2 * pad - gap * (taps - 1) - 1, step) + 1 for size, (taps, gap, pad, step) in settings]
    output = (*x.shape[:-2], *call.graph.ranges.simplify_all(counts))
    patches = Windows(x, output, sliding(2, kernel, stride, padding, dilation)).of(x, 0)
    *leading, row, column, down, across = range(patches.rank)
    return patches.permute([*leading, down, across, row, column]).reshape(call.shape)
