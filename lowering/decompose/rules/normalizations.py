"""Layer, RMS, group, batch and instance normalisation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ....ir.dtypes import DType
from ....ir.symbolic import Size, floordiv
from ..registry import Call, rule
from ..tensors import Tensor, Unsupported, apply
from .activations import per_channel
from .reductions import average, count_of, moments, total

_EPSILON = {DType.f32: 2.0**-23, DType.f64: 2.0**-52}


def _statistics(x: Tensor, axes: Sequence[int], eps: float) -> tuple[Tensor, Tensor]:
    """The mean, and the reciprocal of the standard deviation."""
    mean, squares = moments(x, axes)
    return mean, apply("rsqrt", squares / count_of(x, axes) + eps)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight.to(x.dtype)
    return x if bias is None else x + bias.to(x.dtype)


def _affine_by_channel(x: Tensor, *parameters: Tensor | None) -> Tensor:
    return _affine(x, *(None if values is None else per_channel(values, x) for values in parameters))


def _as_results(call: Call, *values: Tensor) -> list[Tensor]:
    """The overloads return more or fewer of their statistics, and some devices leave them empty."""
    return [
        call.graph.full(type_.shape, 0, type_.dtype) if 0 in type_.shape else values[position].reshape(type_.shape)
        for position, type_ in enumerate(call.results)
    ]


@rule("layer_norm", "native_layer_norm")
def _layer_norm(call: Call, x: Tensor, shape: Sequence[Size], weight: Any, bias: Any, eps: float, *_: Any) -> Any:
    mean, scale = _statistics(x, range(x.rank - len(shape), x.rank), eps)
    return _as_results(call, _affine((x.widen() - mean) * scale, weight, bias), mean, scale)


@rule("rms_norm", "_fused_rms_norm")
def _rms_norm(call: Call, x: Tensor, shape: Sequence[Size], weight: Any, eps: float | None) -> list[Tensor]:
    x = x.widen()
    mean_square = average(x * x, range(x.rank - len(shape), x.rank))
    scale = apply("rsqrt", mean_square + (_EPSILON[x.dtype] if eps is None else eps))
    return _as_results(call, _affine(x * scale, weight, None), scale)


@rule("group_norm")
def _group_norm(call: Call, x: Tensor, groups: int, weight: Any, bias: Any, eps: float, *_: Any) -> list[Tensor]:
    batch, channels, *space = x.shape
    grouped = x.reshape([batch, groups, floordiv(channels, groups), *space])
    mean, scale = _statistics(grouped, range(2, grouped.rank), eps)
    normalized = ((grouped.widen() - mean) * scale).reshape(x.shape)
    return _as_results(call, _affine_by_channel(normalized, weight, bias), mean, scale)


@rule("native_group_norm")
def _native_group_norm(call: Call, x: Tensor, weight: Any, bias: Any, *settings: Any) -> list[Tensor]:
    batch, channels, area, groups, eps = settings
    return _group_norm(call, x.reshape([batch, channels, area]), groups, weight, bias, eps)


def _normalize_channels(
    call: Call, x: Tensor, axes: Sequence[int] | None, parameters: Sequence[Any], momentum: float, eps: float
) -> list[Tensor]:
    """By the statistics over `axes`, or without those by the running ones, whose new values follow the results."""
    wide, (weight, bias, *running) = x.widen(), parameters
    running = [per_channel(values, wide) for values in running if values is not None]
    if axes is None:
        mean, variance = running
    else:
        mean, squares = moments(x, axes)
        variance = squares / count_of(x, axes)
        observed = (average(value, [0]) for value in (mean, squares / (count_of(x, axes) - 1)))
        running = [old * (1 - momentum) + new * momentum for old, new in zip(running, observed)]
    scale = apply("rsqrt", variance + eps)
    results = _as_results(call, _affine_by_channel((wide - mean) * scale, weight, bias), mean, scale)
    return [*results, *(values.reshape([values.numel]) for values in running)]


@rule("batch_norm", "native_batch_norm", "_native_batch_norm_legit")
def _batch_norm(call: Call, x: Tensor, *arguments: Any) -> list[Tensor]:
    *parameters, training, momentum, eps = arguments[:7]
    return _normalize_channels(call, x, [0, *range(2, x.rank)] if training else None, parameters, momentum, eps)


@rule("_batch_norm_with_update")
def _batch_norm_for_training(call: Call, x: Tensor, *arguments: Any) -> list[Tensor]:
    if 0 not in call.results[-1].shape:
        raise Unsupported("it returns cuDNN's workspace")
    return _batch_norm(call, x, *arguments[:4], True, *arguments[4:])


@rule("_native_batch_norm_legit_functional")
def _batch_norm_giving_statistics(call: Call, x: Tensor, *arguments: Any) -> list[Tensor]:
    return _batch_norm(replace(call, results=call.results[:3]), x, *arguments)


@rule("_native_batch_norm_legit.no_stats")
def _batch_norm_without_statistics(call: Call, x: Tensor, weight: Any, bias: Any, *settings: Any) -> list[Tensor]:
    return _batch_norm(call, x, weight, bias, None, None, *settings)


@rule("_native_batch_norm_legit_no_training", "_batch_norm_no_update")
def _batch_norm_for_inference(call: Call, x: Tensor, *arguments: Any) -> list[Tensor]:
    return _batch_norm(call, x, *arguments[:4], False, *arguments[4:])


@rule("instance_norm")
def _instance_norm(call: Call, x: Tensor, *arguments: Any) -> list[Tensor]:
    *parameters, training, momentum, eps = arguments[:7]
    return _normalize_channels(call, x, range(2, x.rank) if training else None, parameters, momentum, eps)


@rule("_weight_norm")
def _weight_norm(call: Call, direction: Tensor, length: Tensor, dim: int) -> Tensor:
    x = direction.widen()
    axes = [axis for axis in range(x.rank) if dim == -1 or axis != x.axis(dim)]
    return x * (length.to(x.dtype) / apply("sqrt", total(x * x, axes)))
