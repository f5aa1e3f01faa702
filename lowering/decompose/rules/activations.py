"""Activation functions. Each comparison faces the way that lets a NaN through."""

import math
from typing import Any

from ....ir.dtypes import DType
from ..registry import Call, rule
from ..tensors import Tensor, Unsupported, apply, where
from .pointwise import clamp, unary
from .reductions import LOG2_E

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _sigmoid(x: Tensor) -> Tensor:
    return 1.0 / (1.0 + apply("exp", -x))


def log_sigmoid(x: Tensor) -> Tensor:
    return x.minimum(0) - apply("log1p", apply("exp", -abs(x)))


def _softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    return where(x * beta > threshold, x, apply("log1p", apply("exp", x * beta)) / beta)


def _elu(x: Tensor, alpha: float, scale: float = 1.0, input_scale: float = 1.0) -> Tensor:
    return where(x > 0, x * scale, apply("expm1", x * input_scale) * (alpha * scale))


def _leaky_relu(x: Tensor, slope: Any) -> Tensor:
    return where(x > 0, x, x * slope)


def _rrelu(x: Tensor, lower: float, upper: float, training: bool, generator: Any) -> Tensor:
    if training:
        raise Unsupported("it draws random numbers")
    return _leaky_relu(x, (lower + upper) / 2)


def _hardtanh(x: Tensor, low: float = 0, high: float = 6) -> Tensor:
    return x.maximum(low).minimum(high)


@rule("hardtanh", pointwise=True)
def _hardtanh_of_any_dtype(call: Call, x: Tensor, low: Any, high: Any) -> Tensor:
    if call.dtype.is_float:
        return _hardtanh(x.to(call.dtype).widen(), low, high)
    return clamp(call, x, *(int(bound) if isinstance(bound, float) else bound for bound in (low, high)))


def _softshrink(x: Tensor, width: float) -> Tensor:
    return where(abs(x) <= width, 0, x - apply("copysign", x.like(width), x))


unary("sigmoid special_expit", _sigmoid)
unary("log_sigmoid", log_sigmoid)
unary("silu", lambda x: x / (1.0 + apply("exp", -x)))
unary("mish", lambda x: x * apply("tanh", apply("log1p", apply("exp", x))))
unary("softplus", _softplus)
unary("elu", _elu)
unary("selu", lambda x: _elu(x, _SELU_ALPHA, _SELU_SCALE))
unary("celu", lambda x, alpha: _elu(x, alpha, input_scale=1 / alpha))
unary("leaky_relu", _leaky_relu)
unary("rrelu", _rrelu)
unary("relu6", _hardtanh)
unary("hardsigmoid", lambda x: _hardtanh(x + 3.0) / 6.0)
unary("hardswish", lambda x: x * _hardtanh(x + 3.0) / 6.0)
unary("softshrink", _softshrink)


@rule("gelu", pointwise=True)
def _gelu(call: Call, x: Tensor, *, approximate: str = "none") -> Tensor:
    x = x.widen()
    if approximate == "none":
        return x * 0.5 * (1.0 + apply("erf", x * math.sqrt(0.5)))
    # (1 + tanh(u)) / 2 is 1 / (1 + exp(-2u)), which takes one `exp2` and does not cancel for negative u.
    scale = -2 * math.sqrt(2 / math.pi) * LOG2_E
    return x / (1.0 + apply("exp2", x * (x * x * (0.044715 * scale) + scale)))


@rule("threshold", pointwise=True)
def _threshold(call: Call, x: Tensor, threshold: Any, value: Any) -> Tensor:
    return where(x.widen() <= x.like(threshold).widen(), value, x)


@rule("hardshrink", pointwise=True)
def _hardshrink(call: Call, x: Tensor, width: Any) -> Tensor:
    return where(abs(x.widen()) <= x.like(width).widen(), 0, x)


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """`values` in the type of `x`, shaped to broadcast along its dimension 1."""
    return values.to(x.dtype).reshape([values.numel if dim == 1 else 1 for dim in range(x.rank)])


@rule("prelu")
def _prelu(call: Call, x: Tensor, weight: Tensor) -> Tensor:
    return _leaky_relu(x.widen(), per_channel(weight, x.widen()))


@rule("_prelu_kernel")
def _prelu_with_shaped_weight(call: Call, x: Tensor, weight: Tensor) -> Tensor:
    return _leaky_relu(x.widen(), weight.widen())


@rule("glu")
def _glu(call: Call, x: Tensor, dim: int) -> Tensor:
    x, dim = x.widen(), x.axis(dim)
    half = call.shape[dim]
    return x.along(dim, half, lambda at: at) * _sigmoid(x.along(dim, half, lambda at: at + half))


@rule("native_dropout_backward", pointwise=True)
def _dropout_backward(call: Call, gradient: Tensor, mask: Tensor, scale: float) -> Tensor:
    dtype = call.dtype.math_type if call.dtype.is_float else DType.f32
    return gradient.to(dtype) * mask.to(dtype) * scale
