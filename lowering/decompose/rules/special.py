"""Logarithms of sums and ratios, gamma functions, the normal distribution, and Bessel functions."""

import math

from ..tensors import Tensor, apply, where
from .arithmetic import is_infinite
from .pointwise import pointwise, unary

_SQRT_HALF = math.sqrt(0.5)
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B2, B4, ...
_DIGAMMA_STEPS = 10


def _smaller_share(x: Tensor, y: Tensor, exponential: str) -> Tensor:
    """`log(1 + base ** -|x - y|)`. Equal infinities have no difference to take."""
    return apply("log1p", apply(exponential, where(x.eq(y), 0, -abs(x - y))))


pointwise("logaddexp", lambda x, y: x.maximum(y) + _smaller_share(x, y, "exp"), to_float=True)
pointwise("logaddexp2", lambda x, y: x.maximum(y) + _smaller_share(x, y, "exp2") / math.log(2), to_float=True)


def x_log_y(x: Tensor, y: Tensor, logarithm: str = "log") -> Tensor:
    return where(x.eq(0) & ~y.isnan(), 0, x * apply(logarithm, y))


pointwise("xlogy special_xlogy", x_log_y, to_float=True)
pointwise("special_xlog1py", lambda x, y: x_log_y(x, y, "log1p"), to_float=True)
unary("special_entr", lambda x: where(x < 0, -math.inf, -x_log_y(x, x)))


def _logit(x: Tensor, margin: float | None) -> Tensor:
    if margin is not None and margin >= 0:
        x = where(x < margin, margin, x.minimum(1.0 - x.like(margin)))
    return apply("log", x / (1.0 - x))


def _multivariate_lgamma(x: Tensor, order: int) -> Tensor:
    terms = (apply("lgamma", x - step / 2) for step in range(order))
    return sum(terms, x.like(order * (order - 1) / 4 * math.log(math.pi)))


def _digamma(x: Tensor) -> Tensor:
    """Reflects a negative argument, then moves it up by the recurrence to where the asymptotic series is accurate."""
    positive = where(x < 0, 1.0 - x, x)
    far, series = positive + _DIGAMMA_STEPS, x.like(0)
    for term, bernoulli in reversed(list(enumerate(_BERNOULLI, 1))):
        series = (series + bernoulli / (2 * term)) / (far * far)
    steps = (1.0 / (positive + step) for step in reversed(range(1, _DIGAMMA_STEPS)))
    value = apply("log", far) - sum(steps, series + 0.5 / far) - 1.0 / positive
    fraction = x - apply("round", x)
    pole = where(abs(fraction) < 1e-9, 1.0 / fraction, math.pi / apply("tan", fraction * math.pi))
    return where(x < 0, where(fraction.eq(0), math.nan, value - pole), value)


def _log_normal_cdf(x: Tensor) -> Tensor:
    scaled = x * _SQRT_HALF
    far_left = apply("log", apply("erfcx", -scaled) * 0.5) - scaled * scaled  # where the probability underflows
    return where(x < -1, far_left, apply("log1p", apply("erfc", scaled) * -0.5))


def _sin_ratio(x: Tensor) -> Tensor:
    return where(x.eq(0), 1, apply("sin", x) / x)


unary("logit special_logit", _logit)
unary("mvlgamma special_multigammaln", _multivariate_lgamma)
unary("digamma special_digamma special_psi", _digamma)
unary("special_ndtr", lambda x: apply("erfc", x * -_SQRT_HALF) * 0.5)
unary("special_log_ndtr", _log_normal_cdf)
unary("special_ndtri", lambda x: apply("ndtri", x))
unary("special_erfcx", lambda x: apply("erfcx", x))
unary("sinc special_sinc", lambda x: _sin_ratio(x * math.pi))
unary("special_spherical_bessel_j0", lambda x: where(is_infinite(x), 0, _sin_ratio(x)))


def _bessel(name: str, x: Tensor) -> Tensor:
    """At an infinity libdevice gives the limit, but eager gives NaN."""
    return where(is_infinite(x), math.nan, apply(name, x))


def _bessel_y1(x: Tensor) -> Tensor:
    """Eager scales `1 / x` down, and so overflows a little further from the pole than the function does."""
    overflows = x <= (2.0**-1024 if x.dtype.bits == 64 else 2.0**-128)
    return where(overflows, where(x < 0, math.nan, x.like(-math.inf)), _bessel("y1", x))


def _modified_bessel(name: str, x: Tensor) -> Tensor:
    """Eager scales `exp(|x|)` down, and so overflows a little sooner than the function does."""
    value = _bessel(name, x)
    return where(is_infinite(apply("exp", abs(x))), value * math.inf, value)


def _scaled_modified_bessel(order: int, x: Tensor) -> Tensor:
    """`exp(-|x|)` times the function. Far out, where the factors leave the range of floats, by Hankel's series."""
    size, series = abs(x), x.like(1)
    for term in range(12, 0, -1):
        series = 1.0 + series * ((2 * term - 1) ** 2 - 4 * order**2) / (size * (8 * term))
    far = series * apply("rsqrt", size) / math.sqrt(2 * math.pi)
    return where(size < 50, apply(f"i{order}", x) * apply("exp", -size), apply("copysign", far, x) if order else far)


unary("special_i0e", lambda x: _scaled_modified_bessel(0, x))
unary("special_i1e", lambda x: _scaled_modified_bessel(1, x))
for _name in ("j0", "j1", "y0"):
    unary(f"special_bessel_{_name}", lambda x, name=_name: _bessel(name, x))
unary("special_bessel_y1", _bessel_y1)
unary("i0 special_i0 special_modified_bessel_i0", lambda x: _modified_bessel("i0", x))
unary("special_i1 special_modified_bessel_i1", lambda x: _modified_bessel("i1", x))
