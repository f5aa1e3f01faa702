"""The table of scalar ops. Op classes, interpretation, emission and tests all come from it.

Operands have one dtype, and floats have at least 32 bits: promotion and rounding are casts in the IR. Spellings are
Python expressions over the operands `a`, `b` and `c`. They are text so that reading the table imports no back end.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from ..ir.dtypes import DType

Spelling = str | Mapping[str, str]  # one for all dtypes, or one for each dtype name or kind, with "else" for the rest


@dataclass(frozen=True)
class ScalarSpec:
    name: str
    arity: int
    kinds: tuple[str, ...]  # of the operands
    torch: Spelling  # the reference
    triton: Spelling
    predicate: bool = False  # the result is i1 rather than of the operands' dtype
    stepwise: bool = False  # the last bit of a float operand can make the result jump
    triton_fast: str | None = None  # for f32, within 2 ulp; used unless the op is marked `exact`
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
    spellings = f"torch.{torch or name}({operands})", f"libdevice.{libdevice or name}({operands})"
    return ScalarSpec(name, arity, FLOAT, *spellings, cost=cost)


def _rounding(name: str, libdevice: str) -> ScalarSpec:
    return ScalarSpec(name, 1, FLOAT, f"torch.{name}(a)", f"libdevice.{libdevice}(a)", stepwise=True)


def _comparison(name: str, operator: str) -> ScalarSpec:
    return ScalarSpec(name, 2, ANY, f"a {operator} b", f"a {operator} b", predicate=True, stepwise=True)


def _extremum(name: str, function: str) -> ScalarSpec:
    triton = {"float": f"tl.{function}(a, b, tl.PropagateNan.ALL)", "int": f"tl.{function}(a, b)"}
    return ScalarSpec(name, 2, NUMBER, f"torch.{function}(a, b)", triton)


# A GPU does not trap on these integer divisions, and masked lanes may well hold them.
_SAFE_DIVISOR = "torch.where((b == 0) | (b.long() == -1), 1, b)"

_SPECS = [
    ScalarSpec("add", 2, NUMBER, "a + b", "a + b"),
    ScalarSpec("sub", 2, NUMBER, "a - b", "a - b"),
    ScalarSpec("mul", 2, NUMBER, "a * b", "a * b"),
    ScalarSpec("neg", 1, NUMBER, "-a", {"float": "a * -1.0", "int": "-a"}),  # Triton's 0 - a loses the sign of zero
    ScalarSpec("abs", 1, NUMBER, "a.abs()", "tl.abs(a)"),
    ScalarSpec("div", 2, FLOAT, "a / b", {"f32": "tl.div_rn(a, b)", "f64": "a / b"}, triton_fast="a / b", cost=4),
    # `quot` and `rem` round towards zero, as C does.
    ScalarSpec(
        "quot",
        2,
        INT,
        f"torch.where(b.long() == -1, -a, torch.div(a, {_SAFE_DIVISOR}, rounding_mode='trunc'))",
        "a // b",
        cost=8,
    ),
    ScalarSpec(
        "rem",
        2,
        NUMBER,
        {"float": "a.fmod(b)", "int": f"a.fmod({_SAFE_DIVISOR})"},
        {"float": "libdevice.fmod(a, b)", "int": "a % b"},
        stepwise=True,
        cost=8,
    ),
    _extremum("max", "maximum"),
    _extremum("min", "minimum"),
    ScalarSpec("and", 2, BITS, "a & b", "a & b"),
    ScalarSpec("or", 2, BITS, "a | b", "a | b"),
    ScalarSpec("xor", 2, BITS, "a ^ b", "a ^ b"),
    ScalarSpec("not", 1, BITS, "~a", "~a"),
    # A shift by a negative amount, or by the width or more, has no defined result.
    ScalarSpec("shl", 2, INT, "a << b", "a << b"),
    ScalarSpec("shr", 2, INT, "a >> b", "a >> b"),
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
    ScalarSpec("sqrt", 1, FLOAT, "a.sqrt()", {"f32": "tl.sqrt_rn(a)", "f64": "libdevice.sqrt(a)"}, cost=8),
    ScalarSpec("exp2", 1, FLOAT, "a.exp2()", "libdevice.exp2(a)", triton_fast="tl.exp2(a)", cost=4),
    # For terms of a sum that is at least 1: results below 2^-126 may come out as zero.
    ScalarSpec("exp2_flushed", 1, FLOAT, "a.exp2()", {"f32": "exp2_flushed(a)", "f64": "libdevice.exp2(a)"}),
    # For such a sum: the result is within 2^-22 or 2 ulp, whichever is more.
    ScalarSpec("log2_of_sum", 1, FLOAT, "a.log2()", {"f32": "log2_of_sum(a)", "f64": "libdevice.log2(a)"}),
    _library("exp", cost=8),
    _library("rsqrt", cost=4),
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
