"""Layer, RMS, group, batch and instance normalisation."""

from collections.abc import Sequence
from typing import Any

from ....ir.dtypes import DType
from ....ir.symbolic import Size, floordiv
from ..registry import Call, rule
from ..tensors import Tensor, apply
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
    x = x.widen()
    mean, scale = _statistics(x, range(x.rank - len(shape), x.rank), eps)
    return _as_results(call, _affine((x - mean) * scale, weight, bias), mean, scale)


@rule("rms_norm", "_fused_rms_norm")
def _rms_norm(call: Call, x: Tensor, shape: Sequence[Size], weight: Any, eps: float | None) -> list[Tensor]:
    x = x.widen()
    mean_square = average(x * x, range(x.rank - len(shape), x.rank))
    scale = apply("rsqrt", mean_square + (_EPSILON[x.dtype] if eps is None else eps))
    return _as_results(call, _affine(x * scale, weight, None), scale)


@rule("group_norm")
def _group_norm(call: Call, x: Tensor, groups: int, weight: Any, bias: Any, eps: float, *_: Any) -> list[Tensor]:
    batch, channels, *space = x.shape
    grouped = x.widen().reshape([batch, groups, floordiv(channels, groups), *space])
    mean, scale = _statistics(grouped, range(2, grouped.rank), eps)
    normalized = ((grouped - mean) * scale).reshape(x.shape)
    return _as_results(call, _affine_by_channel(normalized, weight, bias), mean, scale)


@rule("native_group_norm")
def _native_group_norm(call: Call, x: Tensor, weight: Any, bias: Any, *settings: Any) -> list[Tensor]:
    batch, channels, area, groups, eps = settings
    return _group_norm(call, x.reshape([batch, channels, area]), groups, weight, bias, eps)


def _normalize_channels(
    call: Call, x: Tensor, axes: Sequence[int] | None, parameters: Sequence[Any], eps: float
) -> list[Tensor]:
    """By the statistics over `axes`, or without those by the running ones."""
    x, (weight, bias, running_mean, running_variance) = x.widen(), parameters
    if axes is None:
        mean, scale = per_channel(running_mean, x), apply("rsqrt", per_channel(running_variance, x) + eps)
    else:
        mean, scale = _statistics(x, axes, eps)
    return _as_results(call, _affine_by_channel((x - mean) * scale, weight, bias), mean, scale)


@rule("batch_norm", "native_batch_norm")
def _batch_norm(call: Call, x: Tensor, *arguments: Any) -> list[Tensor]:
    *parameters, training, _, eps = arguments[:7]
    return _normalize_channels(call, x, [0, *range(2, x.rank)] if training else None, parameters, eps)


@rule("_native_batch_norm_legit.no_stats")
def _batch_norm_without_statistics(call: Call, x: Tensor, weight: Any, bias: Any, *settings: Any) -> list[Tensor]:
    return _batch_norm(call, x, weight, bias, None, None, *settings)


@rule("_native_batch_norm_legit_no_training", "_batch_norm_no_update")
def _batch_norm_for_inference(call: Call, x: Tensor, *arguments: Any) -> list[Tensor]:
    *parameters, _, eps = arguments
    return _normalize_channels(call, x, None, parameters, eps)


@rule("instance_norm")
def _instance_norm(call: Call, x: Tensor, *arguments: Any) -> list[Tensor]:
    *parameters, use_input_statistics, _, eps = arguments[:7]
    return _normalize_channels(call, x, range(2, x.rank) if use_input_statistics else None, parameters, eps)


@rule("_weight_norm")
def _weight_norm(call: Call, direction: Tensor, length: Tensor, dim: int) -> Tensor:
    x = direction.widen()
    axes = [axis for axis in range(x.rank) if dim == -1 or axis != x.axis(dim)]
    return x * (length.to(x.dtype) / apply("sqrt", total(x * x, axes)))
