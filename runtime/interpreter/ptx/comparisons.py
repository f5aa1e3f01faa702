"""Comparisons, and choices by their results."""

import operator

import torch
from torch import Tensor

from .bits import LOGIC
from .formats import decode
from .integers import INTEGERS, in_order
from .table import Form, instruction

_ORDERED = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_UNSIGNED = {"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge}
_UNORDERED = {f"{name}u": function for name, function in _ORDERED.items()}

_OF_FLOATS = "{" + ",".join([*_ORDERED, *_UNORDERED, "num", "nan"]) + "}"
_TESTS = (
    "{eq,ne}@.{b16,b32,b64}",
    "{eq,ne,lt,le,gt,ge}@." + INTEGERS,
    "{lo,ls,hi,hs}@.{u16,u32,u64}",
    _OF_FLOATS + "{,.ftz}@.f32",
    _OF_FLOATS + "@.f64",
)
_TESTS_OF_HALVES = (_OF_FLOATS + "{,.ftz}@.{f16,f16x2}", _OF_FLOATS + "@.{bf16,bf16x2}")


def _opcodes(name: str, tests: tuple[str, ...], middle: str = "") -> list[str]:
    return [f"{name}.{test.replace('@', middle)}" for test in tests]


def _compare(form: Form, a: Tensor, b: Tensor) -> Tensor:
    if not form.type.is_float:
        return form.choice(_ORDERED | _UNSIGNED)(in_order(a, form.type), in_order(b, form.type))
    a, b = decode(form, a), decode(form, b)
    has_nan = a.isnan() | b.isnan()
    if ordered := form.choice(_ORDERED):
        return ordered(a, b) & ~has_nan
    if unordered := form.choice(_UNORDERED):
        return unordered(a, b) | has_nan
    return has_nan == form.has("nan")


def _compare_each(form: Form, a: Tensor, b: Tensor) -> list[Tensor]:
    type_ = form.sources[0]
    return [_compare(form, *pair).long() for pair in zip(type_.split(a), type_.split(b))]


@instruction("pred T T", *_opcodes("setp", _TESTS + _TESTS_OF_HALVES))
@instruction("pred T T pred", *_opcodes("setp", _TESTS + _TESTS_OF_HALVES, "{.and,.or,.xor}"))
def _set_predicates(form: Form, a: Tensor, b: Tensor, c: Tensor | None = None) -> list[Tensor]:
    """For `p|q`: the comparison and its opposite, or those of the two halves."""
    results = _compare_each(form, a, b)
    results = [*results, 1 - results[0]][:2]
    return results if c is None else [form.choice(LOGIC)(result, c) for result in results]


@instruction(
    "D T T",
    *_opcodes("set", _TESTS, "{.u32,.s32,.f32}"),
    "set." + _OF_FLOATS + "{.f16.f16,.bf16.f16,.f16x2.f16x2,.u32.f16x2,.bf16x2.bf16x2,.u32.bf16x2}",
)
def _set(form: Form, a: Tensor, b: Tensor) -> Tensor:
    true = {"f32": 0x3F800000, "f16": 0x3C00, "bf16": 0x3F80}.get(form.result.element.name, -1)
    results = [holds * true for holds in _compare_each(form, a, b)]
    return form.sources[0].join(*results) if len(results) == 2 else results[0]


@instruction("pred T", "testp.{finite,infinite,number,notanumber,normal,subnormal}.{f32,f64}")
def _classify(form: Form, a: Tensor) -> Tensor:
    value = decode(form, a)
    is_subnormal = (value != 0) & (value.abs() < 2.0 ** (-126 if form.type.bits == 32 else -1022))
    classes = {"finite": value.isfinite(), "infinite": value.isinf(), "number": ~value.isnan()}
    classes |= {"notanumber": value.isnan(), "normal": value.isfinite() & ~is_subnormal, "subnormal": is_subnormal}
    return form.choice(classes).long()


@instruction("T T T pred", "selp.{b16,b32,b64,f32,f64}", "selp." + INTEGERS)
def _select(form: Form, a: Tensor, b: Tensor, condition: Tensor) -> Tensor:
    return torch.where(condition != 0, a, b)


@instruction("D D D T", "slct.{b16,b32,b64,f32,f64,s16,s32,s64,u16,u32,u64}{.s32,.f32,.f32.ftz}")
def _select_by_sign(form: Form, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return torch.where((decode(form, c) if form.type.is_float else c) >= 0, a, b)
