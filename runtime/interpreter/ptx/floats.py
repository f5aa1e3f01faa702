"""Float arithmetic. Narrower types are computed in f64 and rounded once; f64 itself needs fractions."""

import math
import operator
from collections.abc import Callable
from fractions import Fraction

import numpy
import torch
from torch import Tensor

from .formats import decode, encode, exact_sum, rounding_of, with_payloads
from .table import Form, instruction, on_each_half

MODES = "{.rn,.rz,.rm,.rp}"
_ANY_MODE = "{,.rn,.rz,.rm,.rp}"

_APPROXIMATED: dict[str, Callable[..., Tensor]] = {
    "rcp": torch.reciprocal,
    "sqrt": torch.sqrt,
    "rsqrt": torch.rsqrt,
    "sin": torch.sin,
    "cos": torch.cos,
    "lg2": torch.log2,
    "ex2": torch.exp2,
    "tanh": torch.tanh,
    "div": torch.div,
}


def _rounded(form: Form, nearest: Tensor, exact: Callable[..., Fraction], *operands: Tensor) -> Tensor:
    """Rounds a result of which `nearest` has enough digits for any type but f64, and is right for zeros and NaNs."""
    if form.type.name != "f64" or (rounding_of(form) == "rn" and len(operands) < 3):
        return encode(form, nearest)
    values, excesses = nearest.tolist(), [0.0] * len(nearest)
    for position, numbers in enumerate(zip(*(operand.tolist() for operand in operands))):
        try:
            result = exact(*map(Fraction, numbers))
        except (ArithmeticError, ValueError):  # an infinity, a NaN or a division by zero
            continue
        if abs(result) >= 2**1024 - 2**970:
            values[position], excesses[position] = (math.inf, -1.0) if result > 0 else (-math.inf, 1.0)
        elif result:
            values[position] = value = float(result)
            excesses[position] = float((result > value) - (result < value))
    return encode(form, nearest.new_tensor(values), nearest.new_tensor(excesses))


def _sum(form: Form, a: Tensor, b: Tensor, exact: Callable[..., Fraction], *operands: Tensor) -> Tensor:
    total, excess = exact_sum(a, b)
    if rounding_of(form) == "rm":  # the one mode in which x - x is -0
        total = torch.where(total == 0, -(-a - b), total)
    return _rounded(form, total, exact, *operands) if form.type.name == "f64" else encode(form, total, excess)


@instruction(
    "T T T",
    "{add,sub,mul}" + _ANY_MODE + "{,.ftz}{,.sat}.f32",
    "{add,sub,mul}" + _ANY_MODE + ".f64",
    "{add,sub,mul}{,.rn}{,.ftz}{,.sat}.{f16,f16x2}",
    "{add,sub,mul}{,.rn}.{bf16,bf16x2}",
)
@on_each_half
def _arithmetic(form: Form, left: Tensor, right: Tensor) -> Tensor:
    a, b = decode(form, left), -decode(form, right) if form.name == "sub" else decode(form, right)
    result = _rounded(form, a * b, operator.mul, a, b) if form.name == "mul" else _sum(form, a, b, operator.add, a, b)
    return with_payloads(form, result, right, left)


@instruction(
    "T T T T",
    "{fma,mad}" + MODES + "{,.ftz}{,.sat}.f32",
    "{fma,mad}" + MODES + ".f64",
    "fma.rn{,.ftz}{,.sat,.relu}.{f16,f16x2}",
    "fma.rn{,.relu}.{bf16,bf16x2}",
)
@on_each_half
def _multiply_add(form: Form, left: Tensor, right: Tensor, addend: Tensor) -> Tensor:
    a, b, c = decode(form, left), decode(form, right), decode(form, addend)
    product = torch.where(a.isfinite() & b.isfinite() & c.isinf(), 0, a * b)  # it cannot overflow before the sum
    return with_payloads(form, _sum(form, product, c, lambda a, b, c: a * b + c, a, b, c), right, addend, left)


@instruction("T T T", "div" + MODES + "{.f32,.ftz.f32,.f64}")
@instruction("T T", "rcp" + MODES + "{.f32,.ftz.f32,.f64}")
def _divide(form: Form, *sources: Tensor) -> Tensor:
    b = decode(form, sources[-1])
    a = decode(form, sources[0]) if form.name == "div" else torch.ones_like(b)
    return with_payloads(form, _rounded(form, a / b, operator.truediv, a, b), *sources)


def _near_root(square: Fraction) -> Fraction:
    """A number that every mode rounds as it does the root: half a Newton step from the nearest f64."""
    root = Fraction(math.sqrt(square))
    return root + (square - root * root) / (4 * root)


@instruction("T T", "sqrt" + MODES + "{.f32,.ftz.f32,.f64}")
def _square_root(form: Form, a: Tensor) -> Tensor:
    a = decode(form, a)
    with numpy.errstate(invalid="ignore"):
        root = torch.from_numpy(numpy.sqrt(a.numpy()))  # torch's may be off in the last bit
    return _rounded(form, root, _near_root, a)


@instruction(
    "T T",
    "{rcp,sqrt,rsqrt,sin,cos,lg2,ex2}.approx{,.ftz}.f32",
    "tanh.approx.{f32,f16,f16x2,bf16,bf16x2}",
    "ex2.approx.{f16,f16x2,ftz.bf16,ftz.bf16x2}",
)
@instruction("T T T", "div.{approx,full}{,.ftz}.f32")
@on_each_half
def _approximate(form: Form, *sources: Tensor) -> Tensor:
    """The true value, rounded. PTX gives only a bound on the hardware's error."""
    values = [decode(form, source) for source in sources]
    if form.name == "div" and form.has("approx"):  # it multiplies by a reciprocal, which underflows
        values[1] = torch.where(values[1].abs() > 2.0**126, values[1] * math.inf, values[1])
    return encode(form, _APPROXIMATED[form.name](*values))


@instruction("T T", "{abs,neg}{,.ftz}.{f32,f16,f16x2}", "{abs,neg}.{f64,bf16,bf16x2}")
@on_each_half
def _change_sign(form: Form, a: Tensor) -> Tensor:
    return with_payloads(form, encode(form, decode(form, a).abs() if form.name == "abs" else -decode(form, a)), a)


@instruction("T T T", "copysign.{f32,f64}")
def _copy_sign(form: Form, sign: Tensor, magnitude: Tensor) -> Tensor:
    rest = 2 ** (form.type.bits - 1) - 1
    return sign & ~rest | magnitude & rest


@instruction(
    "T T T",
    "{min,max}{,.ftz}{,.NaN}{,.xorsign.abs}.{f32,f16,f16x2}",
    "{min,max}{,.NaN}{,.xorsign.abs}.{bf16,bf16x2}",
    "{min,max}.f64",
)
@on_each_half
def _extreme(form: Form, left: Tensor, right: Tensor) -> Tensor:
    a, b = decode(form, left), decode(form, right)
    signs_differ = a.signbit() != b.signbit()
    if form.has("abs"):
        a, b = a.abs(), b.abs()
    is_less = (a < b) | (a.signbit() & ~b.signbit())  # -0 is less than +0
    chosen = torch.where(b.isnan() | (~a.isnan() & (is_less == (form.name == "min"))), a, b)
    if form.has("NaN"):
        chosen = torch.where(a.isnan() | b.isnan(), math.nan, chosen)
    chosen = torch.where(signs_differ & form.has("xorsign"), -chosen, chosen)
    return with_payloads(form, encode(form, chosen), right, left)
