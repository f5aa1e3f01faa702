"""The table of scalar ops. Op classes, interpretation, emission and tests all come from it.

Operands have one dtype, and floats have at least 32 bits unless the op is `narrow`: promotion and rounding are casts in
the IR. Spellings are Python expressions over the operands `a`, `b` and `c`. They are text so that reading the table
imports no back end.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..ir.dtypes import DType

Spelling = str | Mapping[str, str]  # one for all dtypes, or one for each dtype name or kind, with "else" for the rest


@dataclass(frozen=True)
class ScalarSpec:
    name: str
    arity: int
    kinds: tuple[str, ...]  # of the operands
    torch: Spelling  # the reference
    triton: Spelling
    cutedsl: Spelling  # on the tiles of `runtime.cutedsl.device`, which is `sw`
    predicate: bool = False  # the result is i1 rather than of the operands' dtype
    stepwise: bool = False  # the last bit of a float operand can make the result jump
    triton_fast: str | None = None  # for f32, within 2 ulp; used unless the op is marked `exact`
    cutedsl_fast: Mapping[str, str] = field(default_factory=dict)  # likewise, by dtype
    narrow: bool = False  # it also takes 16-bit floats, and then gives what rounding its f32 result would
    cost: int = 1  # roughly, in instructions


def spell(spelling: Spelling, dtype: DType) -> str:
    if isinstance(spelling, str):
        return spelling
    return spelling.get(dtype.name) or spelling.get(dtype.kind) or spelling["else"]


FLOAT, INT, NUMBER = ("float",), ("int",), ("int", "float")
BITS, ANY = ("bool", "int"), ("bool", "int", "float")


def _library(name: str, torch: str = "", libdevice: str = "", arity: int = 1, cost: int = 20) -> ScalarSpec:
    """A float function that CUDA's libdevice has, which is also where eager PyTorch gets it."""
    operands = ", ".join("abc"[:arity])
    call = f"libdevice.{libdevice or name}({operands})"
    return ScalarSpec(name, arity, FLOAT, f"torch.{torch or name}({operands})", call, f"sw.{call}", cost=cost)


def _rounding(name: str, libdevice: str) -> ScalarSpec:
    call = f"libdevice.{libdevice}(a)"
    return ScalarSpec(name, 1, FLOAT, f"torch.{name}(a)", call, f"sw.{call}", stepwise=True)


def _infix(name: str, kinds: tuple[str, ...], operator: str, **traits: Any) -> ScalarSpec:
    spelling = f"a {operator} b"
    return ScalarSpec(name, 2, kinds, spelling, spelling, spelling, **traits)


def _comparison(name: str, operator: str) -> ScalarSpec:
    return _infix(name, ANY, operator, predicate=True, stepwise=True)


def _extremum(name: str, function: str) -> ScalarSpec:
    triton = {"float": f"tl.{function}(a, b, tl.PropagateNan.ALL)", "int": f"tl.{function}(a, b)"}
    triton["bf16"] = f"{triton['float']}.to(tl.bfloat16)"
    return ScalarSpec(name, 2, NUMBER, f"torch.{function}(a, b)", triton, f"sw.{function}(a, b)", narrow=True)


def _approximation(name: str, function: str, instruction: str) -> ScalarSpec:
    triton = {"f32": f"{name}(a)", "f64": f"libdevice.{function}(a)"}
    cutedsl = {"f32": f"sw.ptx('{instruction}.approx.ftz', a)", "f64": f"sw.libdevice.{function}(a)"}
    return ScalarSpec(name, 1, FLOAT, f"a.{function}()", triton, cutedsl)


# A GPU does not trap on these integer divisions, and masked lanes may well hold them.
_SAFE_DIVISOR = "torch.where((b == 0) | (b.long() == -1), 1, b)"

_SPECS = [
    _infix("add", NUMBER, "+", narrow=True),
    _infix("sub", NUMBER, "-", narrow=True),
    ScalarSpec(
        "mul",
        2,
        NUMBER,
        "a * b",
        "a * b",
        {"float": "sw.ptx('mul.rn', a, b)", "int": "a * b"},
        cutedsl_fast={"f32": "a * b", "f64": "a * b"},
        narrow=True,
    ),
    # Triton's -a is 0 - a, which loses the sign of zero.
    ScalarSpec("neg", 1, NUMBER, "-a", {"float": "a * -1.0", "int": "-a"}, "-a", narrow=True),
    ScalarSpec("abs", 1, NUMBER, "a.abs()", "tl.abs(a)", "sw.abs(a)", narrow=True),
    ScalarSpec(
        "div",
        2,
        FLOAT,
        "a / b",
        {"f32": "tl.div_rn(a, b)", "f64": "a / b"},
        "a / b",
        triton_fast="a / b",
        cutedsl_fast={"f32": "sw.ptx('div.full', a, b)"},
        cost=4,
    ),
    # `quot` and `rem` round towards zero, as C does.
    ScalarSpec(
        "quot",
        2,
        INT,
        f"torch.where(b.long() == -1, -a, torch.div(a, {_SAFE_DIVISOR}, rounding_mode='trunc'))",
        "a // b",
        "sw.quot(a, b)",
        cost=8,
    ),
    ScalarSpec(
        "rem",
        2,
        NUMBER,
        {"float": "a.fmod(b)", "int": f"a.fmod({_SAFE_DIVISOR})"},
        {"float": "libdevice.fmod(a, b)", "int": "a % b"},
        {"float": "sw.libdevice.fmod(a, b)", "int": "sw.rem(a, b)"},
        stepwise=True,
        cost=8,
    ),
    _extremum("max", "maximum"),
    _extremum("min", "minimum"),
    _infix("and", BITS, "&"),
    _infix("or", BITS, "|"),
    _infix("xor", BITS, "^"),
    ScalarSpec("not", 1, BITS, "~a", "~a", "~a"),
    # A shift by a negative amount, or by the width or more, has no defined result.
    _infix("shl", INT, "<<"),
    _infix("shr", INT, ">>"),
    _comparison("eq", "=="),
    _comparison("ne", "!="),
    _comparison("lt", "<"),
    _comparison("le", "<="),
    _comparison("gt", ">"),
    _comparison("ge", ">="),
    _rounding("floor", "floor"),
    _rounding("ceil", "ceil"),
    _rounding("trunc", "trunc"),
    _rounding("round", "nearbyint"),
    ScalarSpec(
        "sqrt",
        1,
        FLOAT,
        "a.sqrt()",
        {"f32": "tl.sqrt_rn(a)", "f64": "libdevice.sqrt(a)"},
        "sw.ptx('sqrt.rn', a)",
        cost=8,
    ),
    ScalarSpec(
        "exp2", 1, FLOAT, "a.exp2()", "libdevice.exp2(a)", "sw.libdevice.exp2(a)", triton_fast="tl.exp2(a)", cost=4
    ),
    # For terms of a sum that is at least 1: results below 2^-126 may come out as zero.
    _approximation("exp2_flushed", "exp2", "ex2"),
    # For such a sum: the result is within 2^-22 or 2 ulp, whichever is more.
    _approximation("log2_of_sum", "log2", "lg2"),
    _library("exp", cost=8),
    replace(_library("rsqrt", cost=4), triton={"f32": "rsqrt(a)", "f64": "libdevice.rsqrt(a)"}),
    *map(_library, ("expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "erfinv", "lgamma")),
    *map(_library, ("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh")),
    *(_library(name, f"special.bessel_{name}", cost=60) for name in ("j0", "j1", "y0", "y1")),
    *(_library(name, f"special.{name}", f"cyl_bessel_{name}", cost=60) for name in ("i0", "i1")),
    _library("erfcx", "special.erfcx", cost=40),
    _library("ndtri", "special.ndtri", "normcdfinv", cost=40),
    _library("pow", arity=2, cost=60),
    _library("atan2", arity=2),
    _library("hypot", arity=2),
    _library("copysign", arity=2, cost=1),
    _library("nextafter", arity=2),
]
SCALAR_OPS: dict[str, ScalarSpec] = {spec.name: spec for spec in _SPECS}
