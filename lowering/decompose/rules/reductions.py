"""Sums, products, extremes, variances and softmax."""

import math
from collections.abc import Sequence
from typing import Any

from ....ir.dtypes import DType
from ....ir.symbolic import Size, dims, product
from ...heuristics import fits_one_block
from ..registry import Call, rule
from ..tensors import Tensor, apply, reduce, where

Axes = int | Sequence[int] | None
LOG2_E = 1 / math.log(2)


def axes_of(x: Tensor, axes: Axes) -> list[int]:
    """The dimensions that a `dim` argument names. None and the empty list name them all."""
    chosen = [axes] if isinstance(axes, int) else axes or range(x.rank)
    return [x.axis(dim) for dim in chosen if x.rank]


def count_of(x: Tensor, axes: Sequence[int]) -> Size:
    return product(x.shape[dim] for dim in axes)


def _is_read_once(x: Tensor, axes: Sequence[int]) -> bool:
    """Whether rows stay in registers, where a second pass over them is cheaper than an online update."""
    is_inner = not axes or next((dim for dim in reversed(x.order) if x.shape[dim] != 1), axes[0]) in axes
    return fits_one_block(x.graph.ranges, count_of(x, axes), is_inner)


def accumulator(x: Tensor, dtype: DType, summed: Size | None = None) -> Tensor:
    """`x` cast to `dtype`, in the type to accumulate it in. A sum of `summed` small integers may fit in 32 bits."""
    if not dtype.is_int:
        return x.to(dtype).widen()
    largest = math.inf if x.dtype.is_float else max(x.dtype.highest, -x.dtype.lowest)
    if dtype.bits == 64 and summed is not None and largest * x.graph.ranges.bounds(summed)[1] < 2**31:
        return x.to(DType.i32)
    return x.to(dtype).to(dtype if dtype.bits >= 32 else DType.i32)


def total(x: Tensor, axes: Sequence[int]) -> Tensor:
    return reduce([x], axes, "add", [0])[0]


def average(x: Tensor, axes: Sequence[int]) -> Tensor:
    return total(x, axes) / count_of(x, axes)


def extreme(x: Tensor, axes: Sequence[int], name: str) -> Tensor:
    return reduce([x.widen()], axes, name, [x.dtype.lowest if name == "max" else x.dtype.highest])[0]


@rule("sum.default", "sum.dim_IntList")
def _sum(call: Call, x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
    axes = axes_of(x, axes)
    return total(accumulator(x, call.dtype, summed=count_of(x, axes)), axes).reshape(call.shape)


@rule("mean")
def _mean(call: Call, x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
    return average(accumulator(x, call.dtype), axes_of(x, axes)).reshape(call.shape)


def _without_nans(x: Tensor) -> Tensor:
    return where(x.isnan(), 0, x) if x.dtype.is_float else x


@rule("nansum")
def _nansum(call: Call, x: Tensor, axes: Axes, keepdim: bool) -> Tensor:
    return _sum(call, _without_nans(x), axes)


@rule("nanmean")
def _nanmean(call: Call, x: Tensor, axes: Axes, keepdim: bool) -> Tensor:
    summed = _nansum(call, x, axes, keepdim)
    return summed / count_true(~x.isnan(), axes_of(x, axes)).to(summed.dtype).reshape(call.shape)


def count_true(mask: Tensor, axes: Sequence[int]) -> Tensor:
    return total(accumulator(mask, DType.i64, summed=count_of(mask, axes)), axes)


@rule("count_nonzero")
def _count_nonzero(call: Call, x: Tensor, axes: Axes) -> Tensor:
    return count_true(x.to(DType.i1), axes_of(x, axes)).reshape(call.shape)


@rule("prod")
def _prod(call: Call, x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
    return reduce([accumulator(x, call.dtype)], axes_of(x, axes), "mul", [1])[0].reshape(call.shape)


def first_extreme(x: Tensor, axes: Sequence[int], name: str) -> list[Tensor]:
    """The largest or smallest value and its first position, counted over `axes` together. NaN beats any number."""

    def combine(left: Sequence[Tensor], right: Sequence[Tensor]) -> list[Tensor]:
        (a, a_at), (b, b_at) = left, right
        beats = (a > b if name == "max" else a < b) | (a.isnan() & ~b.isnan())
        keeps_left = beats | ((a.eq(b) | a.isnan()) & (a_at < b_at))
        return [where(keeps_left, a, b), where(keeps_left, a_at, b_at)]

    position = 0
    for dim in sorted(axes):
        position = position * x.shape[dim] + dims(x.rank)[dim]
    positions = x.graph.iota(x.shape, x.graph.ranges.over(x.shape).simplify(position))
    identity = [x.dtype.lowest if name == "max" else x.dtype.highest, positions.dtype.highest]
    return reduce([x.widen(), positions], axes, combine, identity)


def _filled_axes(x: Tensor, axes: Axes) -> list[int]:
    chosen = axes_of(x, axes)
    for dim in chosen:
        x.graph.require_le(1, x.shape[dim], "an empty dimension has no maximum or minimum")
    return chosen


def _register_extremes(name: str, logical: str) -> None:
    @rule(f"a{name}", f"{name}.default")
    def value(call: Call, x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
        return extreme(x, _filled_axes(x, axes), name).reshape(call.shape)

    @rule(f"{name}.dim")
    def value_and_position(call: Call, x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
        return [result.reshape(call.shape) for result in first_extreme(x, _filled_axes(x, dim), name)]

    @rule(f"arg{name}")
    def position(call: Call, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
        return first_extreme(x, _filled_axes(x, dim), name)[1].reshape(call.shape)

    @rule(logical)
    def truth(call: Call, x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
        return extreme(x.to(DType.i1), [] if axes == [] else axes_of(x, axes), name).reshape(call.shape)


_register_extremes("max", "any")
_register_extremes("min", "all")


@rule("aminmax")
def _aminmax(call: Call, x: Tensor, *, dim: int | None = None, keepdim: bool = False) -> list[Tensor]:
    axes = _filled_axes(x, dim)
    return [extreme(x, axes, name).reshape(call.shape) for name in ("min", "max")]


def _merge_moments(left: Sequence[Tensor], right: Sequence[Tensor]) -> list[Tensor]:
    """Chan, Golub and LeVeque's update of (mean, squares, count).

    A fourth value, where there is one, is what rounding took from the mean. Without it, data far from zero loses half
    an ulp of the mean at each step.
    """
    count, step, is_compensated = left[2] + right[2], right[0] - left[0], len(left) == 4
    moves = abs(step) < math.inf  # an infinite mean stays so
    if is_compensated:
        step, moves = step + (right[3] - left[3]), moves & (left[2] > 0)
    shift = step * (right[2] / count.maximum(1.0))
    move = shift + left[3] if is_compensated else shift
    mean = left[0] + move
    merged = [where(moves, mean, left[0] + right[0]), left[1] + right[1] + step * left[2] * shift, count]
    return [*merged, where(moves, move - (mean - left[0]), right[3])] if is_compensated else merged


def moments(x: Tensor, axes: Sequence[int], centres: bool = True) -> tuple[Tensor, Tensor]:
    """The mean, and the sum of squared distances from it, in the type that `x` is computed in.

    A mean that `centres` the data needs its last digits, since the subtraction leaves no others. They cost registers.
    """
    has_spare_digits, x = x.dtype.bits < 32, x.widen()
    if _is_read_once(x, axes) or 0 in x.shape:
        mean = average(x, axes)
        if not has_spare_digits:  # the sum's rounding would pass for spread, also in a constant row
            mean = where(abs(mean) < math.inf, mean + average(x - mean, axes), mean)
        return mean, total((x - mean) * (x - mean), axes)
    # One element's squared distance from itself is 0, or NaN if it is infinite.
    starts = [x, x - x, x.like(1.0), *([] if has_spare_digits or not centres else [x.like(0.0)])]
    mean, squares, count, *_ = reduce(starts, axes, _merge_moments, [0.0] * len(starts))
    return where(count.eq(0), math.nan, mean), squares


def _register_spread(name: str) -> None:
    @rule(f"{name}.correction", f"{name}_mean.correction")
    def corrected(call: Call, x: Tensor, axes: Axes, *, correction: Any = None, keepdim: bool = False) -> list[Tensor]:
        axes = axes_of(x, axes)
        mean, squares = moments(x, axes, centres=False)
        variance = squares / (squares.like(count_of(x, axes)) - (1 if correction is None else correction)).maximum(0)
        spread = apply("sqrt", variance) if name == "std" else variance
        return [spread.reshape(call.shape), mean.reshape(call.shape)]

    @rule(f"{name}.dim", f"{name}_mean.dim")
    def along(call: Call, x: Tensor, axes: Axes, unbiased: bool, keepdim: bool) -> list[Tensor]:
        return corrected(call, x, axes, correction=int(unbiased))

    @rule(f"{name}.default", f"{name}_mean.default")
    def overall(call: Call, x: Tensor, unbiased: bool) -> list[Tensor]:
        return corrected(call, x, None, correction=int(unbiased))


_register_spread("var")
_register_spread("std")


def decay(x: Tensor, power: str = "exp2") -> Tensor:
    """`exp(x)` for `x <= 0`. There the rounding of `x * log2(e)` costs less than an ulp of 1, so one `exp2` will do."""
    return apply(power, x * LOG2_E) if x.dtype is DType.f32 else apply("exp", x)


def start_exponentials(x: Tensor) -> list[Tensor]:
    """`exp(x)` as a pair (peak, total) that stands for `exp(peak) * total`, and so cannot overflow."""
    return [x, x.like(1.0)]


def add_exponentials(left: Sequence[Tensor], right: Sequence[Tensor]) -> list[Tensor]:
    rises = right[0] > left[0]
    # Equal infinities have no difference to take. A NaN stays in the peak, so the total may lose it.
    scale = where(left[0].eq(right[0]), 1.0, decay(-abs(left[0] - right[0]), "exp2_flushed"))
    return [left[0].maximum(right[0]), where(rises, left[1], right[1]) * scale + where(rises, right[1], left[1])]


def finish_exponentials(peak: Tensor, scaled_total: Tensor) -> Tensor:
    if peak.dtype is DType.f64:
        return peak + apply("log", scaled_total)
    return peak + apply("log2_of_sum", scaled_total) * math.log(2)


def exponential_sum(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """(peak, total), where the sum of `exp(x)` is `exp(peak) * total`. The total is NaN if the peak is infinite."""
    if _is_read_once(x, axes):
        peak = extreme(x, axes, "max")
        return peak, total(decay(x - peak), axes)
    peak, scaled_total = reduce(start_exponentials(x), axes, add_exponentials, [-math.inf, 0.0])
    return peak, scaled_total + (peak - peak)


@rule("softmax", "_softmax", "special_softmax")
def softmax(call: Call, x: Tensor, dim: int, *_: Any) -> Tensor:
    x = x.to(call.dtype).widen()
    peak, scaled_total = exponential_sum(x, axes_of(x, dim))
    return decay(x - peak) * (1.0 / scaled_total)


@rule("_safe_softmax")
def _safe_softmax(call: Call, x: Tensor, dim: int) -> Tensor:
    """A row that is masked out altogether gives zeros."""
    x = x.to(call.dtype).widen()
    peak, scaled_total = exponential_sum(x, axes_of(x, dim))
    return where(peak.eq(-math.inf), 0.0, decay(x - peak) * (1.0 / scaled_total))


@rule("_softmax_backward_data")
def _softmax_backward(call: Call, gradient: Tensor, output: Tensor, dim: int, input_dtype: Any) -> Tensor:
    gradient, output = gradient.widen(), output.widen()
    return output * (gradient - total(gradient * output, axes_of(output, dim)))


@rule("log_softmax", "_log_softmax", "special_log_softmax")
def log_softmax(call: Call, x: Tensor, dim: int, *_: Any) -> Tensor:
    x = x.to(call.dtype).widen()
    peak, scaled_total = exponential_sum(x, axes_of(x, dim))
    return x - peak - apply("log", scaled_total)


@rule("logsumexp", "special_logsumexp")
def _logsumexp(call: Call, x: Tensor, axes: Axes, keepdim: bool) -> Tensor:
    x = x.to(call.dtype).widen()
    peak, scaled_total = exponential_sum(x, axes_of(x, axes))
    return where(abs(peak).eq(math.inf), peak, finish_exponentials(peak, scaled_total)).reshape(call.shape)
