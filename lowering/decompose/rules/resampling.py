"""Interpolation, one dimension after another. Source positions are computed with eager's roundings."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ....ir.dtypes import DType
from ....ir.symbolic import Size, compare, dims, floordiv, is_symbolic
from ..registry import Call, rule
from ..tensors import Tensor, Unsupported, apply, replaced
from .indexing import select_along

Resize = Callable[[Tensor, int, Size, float | None], Tensor]  # a tensor, a dimension, its new size, a scale factor
_CUBIC = -0.75  # the slope of the cubic kernel at distance 1
_LONGEST_CHECKED = 1 << 14
_AMBIGUOUS = "eager's own kernels disagree on this scale factor"


def _step(x: Tensor, old: Size, new: Size, factor: float | None, dtype: DType) -> Tensor:
    """The distance in the input between two neighbours in the output."""
    if factor:
        return x.graph.full((), 1 / factor, dtype)
    if not is_symbolic(old) and not is_symbolic(new):
        return x.graph.full((), dtype.convert(old) / dtype.convert(max(new, 1)), dtype)
    return x.graph.full((), old, dtype) / x.graph.full((), new, dtype).maximum(1)


def _places(x: Tensor, count: Size, dtype: DType) -> Tensor:
    return x.graph.iota((count,), dims(1)[0]).to(dtype)


def _clamped(x: Tensor, dim: int, positions: Tensor) -> Tensor:
    return select_along(x, dim, positions.minimum(x.shape[dim] - 1).maximum(0))


def _exclude(x: Tensor, size: Size, *special: Size) -> None:
    """At these sizes, some of eager's kernels ignore the scale factor."""
    if size in special:
        raise Unsupported(_AMBIGUOUS)
    for other in special:
        if not x.graph.ranges.proves(differs := compare("ne", size, other)):
            x.graph.guard(differs, f"at these sizes, {_AMBIGUOUS}")


def _nearest(centre: float) -> Resize:
    def resize(x: Tensor, dim: int, size: Size, factor: float | None) -> Tensor:
        old = x.shape[dim]
        if (times := _whole_factor(old, size, factor, centre)) is not None:
            return x.along(dim, size, lambda at: floordiv(at, times))
        if factor not in (None, 1, 2) and centre == 0:
            _exclude(x, size, old, 2 * old)
        source = (_places(x, size, DType.f32) + centre) * _step(x, old, size, factor, DType.f32)
        return _clamped(x, dim, source.to(DType.i32))

    return resize


def _whole_factor(old: Size, new: Size, factor: float | None, centre: float) -> int | None:
    """How often each element is repeated, if eager's arithmetic in f32 comes to no more than that."""
    if is_symbolic(old) or is_symbolic(new):
        return next((times for times in (1, 2, 4, 8) if new == times * old and factor in (None, times)), None)
    times, single = new // old, DType.f32.convert
    if new != times * old or new > _LONGEST_CHECKED:
        return None
    step = single(1 / factor if factor else old / new)
    return times if all(math.floor(single((at + centre) * step)) == at // times for at in range(new)) else None


def _linear_weights(fraction: Tensor) -> dict[int, Tensor]:
    return {0: 1.0 - fraction, 1: fraction}


def _cubic_weights(fraction: Tensor) -> dict[int, Tensor]:
    def near(distance: Tensor) -> Tensor:
        return ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance * distance + 1

    def far(distance: Tensor) -> Tensor:
        return (((distance - 5) * distance + 8) * distance - 4) * _CUBIC

    return {-1: far(fraction + 1), 0: near(fraction), 1: near(1 - fraction), 2: far(2 - fraction)}


def _blending(weights: Callable[[Tensor], dict[int, Tensor]], aligns_corners: bool) -> Resize:
    def resize(x: Tensor, dim: int, size: Size, factor: float | None) -> Tensor:
        old, x = x.shape[dim], x.widen()
        if not x.dtype.is_float:
            raise Unsupported("it blends integers")
        if factor not in (None, 1) and not aligns_corners:
            _exclude(x, size, old)
        if size == old:
            return x
        if aligns_corners:
            source = _places(x, size, x.dtype) * _step(x, old - 1, size - 1, None, x.dtype)
        else:
            source = (_places(x, size, x.dtype) + 0.5) * _step(x, old, size, factor, x.dtype) - 0.5
        source = source.maximum(0) if weights is _linear_weights else source
        below, shape = apply("floor", source), replaced((1,) * x.rank, dim, size)
        first, *others = (
            _clamped(x, dim, below.to(DType.i32) + offset) * weight.reshape(shape)
            for offset, weight in weights(source - below).items()
        )
        return sum(others, first)

    return resize


def _resample(call: Call, x: Tensor, resize: Resize, factors: Sequence[Any]) -> Tensor:
    """`factors` holds one for each dimension, or in the `vec` overloads a list of them or None."""
    if len(factors) == 1 and not isinstance(factors[0], float):
        factors = factors[0] or [None] * (x.rank - 2)
    for dim in reversed(range(2, x.rank)):
        x.graph.require_le(1, x.shape[dim], "an empty dimension cannot be interpolated")
        x = resize(x, dim, call.shape[dim], factors[dim - 2])
    return x


@rule("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d")
def _upsample_nearest(call: Call, x: Tensor, _: Any, *factors: Any) -> Tensor:
    return _resample(call, x, _nearest(0.0), factors)


@rule("_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d")
def _upsample_nearest_exact(call: Call, x: Tensor, _: Any, *factors: Any) -> Tensor:
    return _resample(call, x, _nearest(0.5), factors)


@rule("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")
def _upsample_linear(call: Call, x: Tensor, _: Any, aligns_corners: bool, *factors: Any) -> Tensor:
    return _resample(call, x, _blending(_linear_weights, aligns_corners), factors)


@rule("upsample_bicubic2d")
def _upsample_cubic(call: Call, x: Tensor, _: Any, aligns_corners: bool, *factors: Any) -> Tensor:
    return _resample(call, x, _blending(_cubic_weights, aligns_corners), factors)
