"""Loss functions."""

import math
from collections.abc import Callable
from typing import Any

from ....ir.dtypes import DType
from ....ir.symbolic import Size, dims
from ..registry import Call, rule
from ..tensors import Tensor, apply, replaced, where
from .activations import log_sigmoid, per_channel
from .norms import distance
from .promotion import promote
from .reductions import count_of, exponential_sum, total
from .special import x_log_y

_NONE, _MEAN, _SUM = range(3)  # the values of `reduction`


def _reduced(call: Call, losses: Tensor, reduction: int, weights: Tensor | None = None) -> Tensor:
    """A mean divides by the sum of `weights` if there are any."""
    axes = range(losses.rank)
    if reduction != _NONE:
        count = count_of(losses, axes) if weights is None else total(weights, axes)
        losses = total(losses, axes) / (count if reduction == _MEAN else 1)
    return losses.reshape(call.shape)


def _elementwise(name: str, formula: Callable[..., Tensor], reduction_at: int) -> None:
    """Registers a formula over the op's arguments, less `reduction`, which stands at the given position."""

    @rule(name)
    def lower(call: Call, *arguments: Any) -> Tensor:
        operands = [item.to(call.dtype.math_type) if isinstance(item, Tensor) else item for item in arguments]
        reduction: Any = operands.pop(reduction_at)
        return _reduced(call, formula(*operands), reduction)


def _weighted(losses: Tensor, weight: Tensor | None) -> Tensor:
    return losses if weight is None else losses * weight


def _huber(x: Tensor, target: Tensor, delta: float) -> Tensor:
    error = abs(x - target)
    return where(error < delta, error * 0.5 * error, (error - 0.5 * delta) * delta)


def _smooth_l1(x: Tensor, target: Tensor, beta: float) -> Tensor:
    error = abs(x - target)
    return where(error < beta, error * 0.5 * error / beta, error - 0.5 * beta)


def _binary_cross_entropy(x: Tensor, target: Tensor, weight: Tensor | None) -> Tensor:
    if_true, if_false = apply("log", x).maximum(-100), apply("log1p", -x).maximum(-100)
    return _weighted((target - 1.0) * if_false - target * if_true, weight)


def _binary_cross_entropy_with_logits(x: Tensor, target: Tensor, weight: Any, positive_weight: Any) -> Tensor:
    boost = None if positive_weight is None else (positive_weight - 1.0) * target + 1.0
    return _weighted((1.0 - target) * x - _weighted(log_sigmoid(x), boost), weight)


def _poisson(x: Tensor, target: Tensor, is_logarithm: bool, full: bool, eps: float) -> Tensor:
    losses = apply("exp", x) - target * x if is_logarithm else x - target * apply("log", x + eps)
    if not full:
        return losses
    stirling = target * apply("log", target) - target + apply("log", target * (2 * math.pi)) * 0.5
    return losses + where(target <= 1, 0, stirling)


def _hinge_embedding(x: Tensor, target: Tensor, margin: float) -> Tensor:
    return where(target.ne(1), (margin - x).maximum(0), 0) + where(target.ne(-1), x, 0)


def _cosine_embedding(x: Tensor, y: Tensor, target: Tensor, margin: float) -> Tensor:
    def dot(left: Tensor, right: Tensor) -> Tensor:
        products = left * right
        return total(products, [products.rank - 1]).reshape(products.shape[:-1])

    cosine = dot(x, y) / apply("sqrt", (dot(x, x) + 1e-12) * (dot(y, y) + 1e-12))
    return where(target.eq(1), 1.0 - cosine, where(target.eq(-1), (cosine - margin).maximum(0), 0))


def _triplet(anchor: Tensor, near: Tensor, far: Tensor, margin: float, order: float, eps: float, swap: bool) -> Tensor:
    apart = distance(anchor, far, order, eps)
    apart = apart.minimum(distance(near, far, order, eps)) if swap else apart
    return (margin + distance(anchor, near, order, eps) - apart).maximum(0)


_elementwise("l1_loss", lambda x, target: abs(x - target), reduction_at=2)
_elementwise("mse_loss", lambda x, target: (x - target) * (x - target), reduction_at=2)
_elementwise("huber_loss", _huber, reduction_at=2)
_elementwise("smooth_l1_loss", _smooth_l1, reduction_at=2)
_elementwise("soft_margin_loss", lambda x, target: apply("log1p", apply("exp", -x * target)), reduction_at=2)
_elementwise("binary_cross_entropy", _binary_cross_entropy, reduction_at=3)
_elementwise("binary_cross_entropy_with_logits", _binary_cross_entropy_with_logits, reduction_at=4)
_elementwise("poisson_nll_loss", _poisson, reduction_at=5)
_elementwise("hinge_embedding_loss", _hinge_embedding, reduction_at=3)
_elementwise("margin_ranking_loss", lambda x, y, sign, margin: ((y - x) * sign + margin).maximum(0), reduction_at=4)
_elementwise("cosine_embedding_loss", _cosine_embedding, reduction_at=4)
_elementwise("triplet_margin_loss", _triplet, reduction_at=7)


@rule("kl_div")
def _kl_div(call: Call, x: Tensor, target: Tensor, reduction: int, *, log_target: bool = False) -> Tensor:
    x, target = promote(call, x, target)
    losses = apply("exp", target) * (target - x) if log_target else x_log_y(target, target) - target * x
    return _reduced(call, losses, reduction)


def _batched(scores: Tensor) -> Tensor:
    """With the classes along dimension 1."""
    return scores if scores.rank > 1 else scores.reshape([1, scores.numel])


class _Labels:
    """The right class of each sample, shaped as the scores would be after a reduction over the classes."""

    def __init__(self, scores: Tensor, target: Tensor, class_weights: Tensor | None, ignored: Size | None) -> None:
        target = target.to(DType.i64).reshape(replaced(scores.shape, 1, 1))
        self.counts = target.like(True, DType.i1) if ignored is None else target.ne(ignored)
        self.classes = where(self.counts, target, 0)
        self.class_weights = None if class_weights is None else per_channel(class_weights, scores)
        weights = target.like(1, scores.dtype) if self.class_weights is None else self.pick(self.class_weights)
        self.weights = where(self.counts, weights, 0)

    def pick(self, values: Tensor) -> Tensor:
        """Each sample's value for its own class."""
        index = [0 if size == 1 else position for size, position in zip(values.shape, dims(values.rank))]
        return values.gather(self.classes.shape, lambda label: replaced(index, 1, label), self.classes)

    def weigh(self, losses: Tensor) -> Tensor:
        return where(self.counts, losses if self.class_weights is None else losses * self.weights, 0)


@rule("nll_loss", "nll_loss2d", "nll_loss_nd")
def _nll_loss(call: Call, x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: Size) -> Tensor:
    x = _batched(x.widen())
    labels = _Labels(x, target, weight, ignored)
    return _reduced(call, labels.weigh(-labels.pick(x)), reduction, labels.weights)


@rule("nll_loss_forward", "nll_loss2d_forward")
def _nll_loss_for_training(call: Call, x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: Size) -> Any:
    """Also gives the sum of the weights, for the gradient. Eager leaves that 0 for a batch that it does not reduce."""
    weights = _Labels(_batched(x.widen()), target, weight, ignored).weights
    weights = weights.like(0) if reduction == _NONE and x.rank > 1 else weights
    return [_nll_loss(call, x, target, weight, reduction, ignored), total(weights, range(weights.rank)).reshape(())]


@rule("cross_entropy_loss")
def _cross_entropy(
    call: Call, x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: Size, smoothing: float
) -> Tensor:
    x = _batched(x.widen())
    peak, scaled_total = exponential_sum(x, [1])

    def surprise(scores: Tensor) -> Tensor:
        """The negated log-softmax. Picking the scores first leaves one read of `x`, and nothing as large to store."""
        return apply("log", scaled_total) - (scores - peak)

    share = smoothing / peak.like(x.shape[1])
    weighted = _weighted(surprise(x), None if weight is None else per_channel(weight, x))
    if target.dtype.is_float:  # probabilities
        target = _batched(target.to(x.dtype))
        target = target * (1 - smoothing) + share if smoothing else target
        return _reduced(call, total(weighted * target, [1]), reduction)
    labels = _Labels(x, target, weight, ignored)
    losses = labels.weigh(surprise(labels.pick(x)))
    if smoothing:
        losses = losses * (1 - smoothing) + where(labels.counts, total(weighted, [1]), 0) * share
    return _reduced(call, losses, reduction, labels.weights)


@rule("multi_margin_loss")
def _multi_margin_loss(
    call: Call, x: Tensor, target: Tensor, order: int, margin: float, weight: Any, reduction: int
) -> Tensor:
    x = _batched(x.widen())
    labels = _Labels(x, target, weight, None)
    excess = margin - labels.pick(x) + x
    is_rival = labels.classes.ne(call.graph.iota(x.shape, dims(2)[1]).to(DType.i64)) & (excess > 0)
    losses = total(where(is_rival, excess if order == 1 else excess * excess, 0), [1])
    return _reduced(call, labels.weigh(losses) / x.shape[1], reduction)
