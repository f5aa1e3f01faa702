"""Reading size symbols from the values that reveal them."""

from collections.abc import Iterable
from dataclasses import dataclass

from xdsl.ir import Attribute

from ...ir.ranges import Ranges
from ...ir.symbolic import Size, free_symbols, solve, symbol, to_text
from ...ir.types import NumberType, TensorType
from .spelling import Code, string


@dataclass(frozen=True)
class Sighting:
    """A place where the value of a size expression can be read at run time."""

    size: Size
    code: str
    description: str


def sightings(variable: str, type_: Attribute, label: str) -> list[Sighting]:
    if isinstance(type_, NumberType):
        return [] if type_.data is None else [Sighting(type_.data, variable, label)]
    assert isinstance(type_, TensorType)
    return [
        Sighting(size, f"{variable}.shape[{dim}]", f"dimension {dim} of {label}")
        for dim, size in enumerate(type_.shape)
    ]


def stride_sightings(variable: str, type_: Attribute, label: str) -> list[Sighting]:
    strides = type_.strides if isinstance(type_, TensorType) else ()
    return [Sighting(size, f"{variable}.stride({dim})", f"stride {dim} of {label}") for dim, size in enumerate(strides)]


def bind_sizes(code: Code, seen: Iterable[Sighting], known: set[Size], ranges: Ranges) -> list[Size]:
    """Assigns each symbol that `seen` reveals and `known` lacks, checks its range, and adds it to `known`."""
    bound: list[Size] = []
    pending = sorted(seen, key=lambda sighting: not getattr(sighting.size, "is_Symbol", False))
    count = None
    while count != len(bound):  # one symbol may open the way to another, as s0 does in s0 + s1
        count = len(bound)
        for sighting in pending:
            unknowns = list(free_symbols(sighting.size) - known)
            if len(unknowns) == 1 and _bind(code, sighting, unknowns[0], ranges):
                known.add(unknowns[0])
                bound += unknowns
    return bound


def _bind(code: Code, sighting: Sighting, unknown: Size, ranges: Ranges) -> bool:
    solution = solve(sighting.size, unknown, symbol(sighting.code))  # a symbol is printed as its name
    if solution is None:
        return False
    code.add(f"{unknown} = {to_text(solution, python=True)}")
    declared = ranges.declared.get(unknown)
    if declared and (declared.low, declared.high, declared.multiple_of) != (None, None, 1):
        what = sighting.description
        if sighting.size != unknown:
            what = f"{unknown}, where {what} is {to_text(sighting.size, python=True)},"
        limits = map(str, (declared.low, declared.high, declared.multiple_of))
        code.add(code.support("expect_range", string(what), str(unknown), *limits))
    return True
