"""`cvt`, between integers and floats of every width."""

import torch
from torch import Tensor

from .floats import MODES
from .formats import FORMATS, QUIET, ROUNDINGS, decode, encode, exact_sum
from .integers import shift_in_zeros
from .table import Form, Type, instruction, on_each_half

_INTEGERS = [Type(f"{sign}{bits}") for sign in "su" for bits in (8, 16, 32, 64)]
_ANY_INTEGER = "{" + ",".join(type_.name for type_ in _INTEGERS) + "}"
_WIDE_INTEGER = "{s16,s32,s64,u16,u32,u64}"
_TO_WHOLE = {f"{mode}i": function for mode, function in ROUNDINGS.items()}
_WHOLE_MODES = "{.rni,.rzi,.rmi,.rpi}"


def _limits(type_: Type) -> tuple[int, int]:
    lowest = -(2 ** (type_.bits - 1)) * type_.is_signed
    return lowest, lowest + 2**type_.bits - 1


def _can_overflow(target: Type, source: Type) -> bool:
    return _limits(source)[0] < _limits(target)[0] or _limits(source)[1] > _limits(target)[1]


@instruction(
    "D T",
    f"cvt.{_ANY_INTEGER}.{_ANY_INTEGER}",
    *(f"cvt.sat.{to.name}.{source.name}" for to in _INTEGERS for source in _INTEGERS if _can_overflow(to, source)),
)
def _between_integers(form: Form, a: Tensor) -> Tensor:
    if not form.has("sat"):
        return a
    lowest, highest = _limits(form.result)
    if form.type.name == "u64":
        a = torch.where(a < 0, 2**63 - 1, a)
    return a.clamp(lowest, min(highest, 2**63 - 1))


@instruction("D T", f"cvt{MODES}.{{f16,f32,f64}}.{_ANY_INTEGER}", f"cvt{MODES}.bf16.{_WIDE_INTEGER}")
def _integer_to_float(form: Form, a: Tensor) -> Tensor:
    high = a >> 32 if form.type.is_signed else shift_in_zeros(a, 32)
    return encode(form, *exact_sum(high.double() * 2**32, (a & 2**32 - 1).double()))


@instruction(
    "D T",
    f"cvt{_WHOLE_MODES}{{,.sat}}.{_ANY_INTEGER}.{{f16,f32,f64,f32.ftz}}",
    f"cvt{_WHOLE_MODES}.{_WIDE_INTEGER}.bf16",
)
def _float_to_integer(form: Form, a: Tensor) -> Tensor:
    value, target = form.choice(_TO_WHOLE)(decode(form, a)), form.result
    lowest, highest = _limits(target)
    inside = torch.where(value < float(highest), value, 0).clamp(min=float(lowest))
    result = torch.where(inside >= 2.0**63, inside - 2.0**64, inside).long()
    result = torch.where(value >= float(highest), highest if highest < 2**63 else -1, result)
    return torch.where(value.isnan(), -(2 ** (target.bits - 1)) * (64 in (target.bits, form.type.bits)), result)


@instruction(
    "D T",
    "cvt{,.rni,.rzi,.rmi,.rpi}{,.sat}{.f16.f16,.f32.f32,.ftz.f32.f32,.f64.f64}",
    f"cvt{_WHOLE_MODES}.bf16.bf16",
    "cvt{,.sat}{.f32.f16,.f64.f16,.f64.f32,.ftz.f64.f32}",
    "cvt{.f32.bf16,.f64.bf16}",
    "cvt" + MODES + "{,.sat}{.f16.f32,.ftz.f16.f32,.f16.f64,.f32.f64,.ftz.f32.f64}",
    "cvt" + MODES + "{.bf16.f32,.bf16.f64,.bf16.f16,.f16.bf16}",
    "cvt{.rn,.rz}{.relu,.satfinite,.relu.satfinite}.{f16,bf16}.f32",
    "cvt{.rna,.rn,.rz,.rn.relu,.rz.relu}.tf32.f32",
    "cvt.rn{,.relu}.f16x2.{e4m3x2,e5m2x2}",
    "cvt.rn.satfinite{,.relu}.{e4m3x2,e5m2x2}.f16x2",
)
@on_each_half
def _between_floats(form: Form, a: Tensor) -> Tensor:
    if form.opcode == "cvt.f32.bf16":  # a shift, which keeps the bits of a NaN
        return a << 16
    if form.opcode in ("cvt.f32.f32", "cvt.f64.f64"):
        return a
    value = decode(form, a)
    result = encode(form, form.choice(_TO_WHOLE, torch.positive)(value))
    if form.opcode == "cvt.rna.tf32.f32":  # it only cuts a NaN short, even to an infinity
        return torch.where(value.isnan(), a >> 13 << 13, result)
    if "f64" in (form.type.name, form.result.name) and not form.has("sat"):
        return torch.where(value.isnan(), _converted_nan(form, a), result)
    return result


def _converted_nan(form: Form, bits: Tensor) -> Tensor:
    """To or from f64, a NaN keeps its sign and the top of its fraction, and becomes quiet."""
    if form.type.name != "f64":
        source = FORMATS[form.type.name]
        bits = torch.full_like(bits, source.nan) if form.has("ftz") else bits
        fraction = bits % 2**source.fraction_bits << 52 - source.fraction_bits
        bits = (bits > source.nan).long() << 63 | 0x7FF << 52 | fraction
    if form.result.name == "f64":
        return bits | QUIET
    target = FORMATS[form.result.name]
    return (bits < 0) * (target.nan + 1) | (bits | QUIET) >> 52 - target.fraction_bits & target.nan


@instruction(
    "D T T",
    "cvt{.rn,.rz}{,.relu}{,.satfinite}.{f16x2,bf16x2}.f32",
    "cvt.rn.satfinite{,.relu}.{e4m3x2,e5m2x2}.f32",
)
def _to_pair(form: Form, high: Tensor, low: Tensor) -> Tensor:
    return form.result.join(encode(form, decode(form, low)), encode(form, decode(form, high)))
