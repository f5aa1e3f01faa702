"""Index expressions and masks as kernel IR, in 32 bits where the ranges prove that to be enough."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

import sympy
from xdsl.ir import Block, SSAValue

from ...dialects import scalar
from ...ir.dtypes import DType
from ...ir.op import name_value
from ...ir.ranges import Ranges, linear_terms
from ...ir.symbolic import (
    FloorDiv,
    Index,
    Max,
    Min,
    Mod,
    Shape,
    Size,
    free_symbols,
    is_size_symbol,
    is_symbolic,
    plain,
    substitute,
    symbol,
)
from ...ir.types import dtype_of, scalar_type, shape_of
from .writer import Writer, named

_I32_LIMIT = 2**31 - 2**20  # leaves room for the lanes of a tile that overhang its end

_FEW = 8  # positions, as many as a vector of 16-bit floats has


@dataclass(frozen=True)
class Bound:
    """A condition that lanes must meet: `position < limit`, or `position >= 0` where there is no limit."""

    position: Size
    limit: Size | None
    variables: frozenset[Size]


def variables_in(*expressions: Size) -> frozenset[Size]:
    return frozenset(found for found in free_symbols(*expressions) if not is_size_symbol(found))


@dataclass(frozen=True)
class Lanes:
    """A variable that takes `count` consecutive values in a tile."""

    origin: Size  # the variable that holds the first of them
    steps: SSAValue
    count: int


class Indices:
    def __init__(self, writer: Writer, ranges: Ranges) -> None:
        self.writer = writer
        self.ranges = ranges
        self.size_arguments = Block()
        self.sizes: list[Size] = []
        self.lanes: dict[Size, Lanes] = {}
        self.bounds: list[Bound] = []  # that the variables themselves need, where tiles overhang
        self._values: dict[Size, SSAValue] = {}
        self._from_host: set[Size] = set()
        self._given: dict[Bound, SSAValue] = {}

    def dtype_for(self, *expressions: Size) -> DType:
        """The type that holds each expression, and every partial sum of its terms."""
        for expression in expressions:
            terms = sympy.Add.make_args(expression) if is_symbolic(expression) else [expression]
            if sum(max(map(abs, self.ranges.bounds(term))) for term in terms) >= _I32_LIMIT:
                return DType.i64
        return DType.i32

    def bind(self, name: str, value: SSAValue, extent: Size | None = None) -> Size:
        """A new variable that stands for `value`."""
        variable = symbol(f"v{len(self._values)}_{name}")
        self._values[variable] = named(value, name)
        if extent is not None:
            self.ranges = self.ranges.with_variables({variable: extent})
        return variable

    def bind_lanes(self, name: str, origin: SSAValue, shape: Sequence[int], extent: Size) -> Size:
        steps = self.writer.lanes(shape, "lanes")
        variable = self.bind(name, self.writer.apply("add", origin, steps), extent)
        self.lanes[variable] = Lanes(self.bind("origin", origin), steps, max(shape))
        return variable

    def require(self, variable: Size, limit: Size | None) -> None:
        self.bounds.append(Bound(variable, limit, frozenset([variable])))

    def given(self, holds: SSAValue, variables: frozenset[Size]) -> Bound:
        """A bound on `variables` that comes from data, and is already computed."""
        bound = Bound(self.bind("mask", holds), None, variables)
        self._given[bound] = holds
        return bound

    def value(self, expression: Size) -> SSAValue:
        writer, dtype = self.writer, self.dtype_for(expression)
        expression = plain(expression)
        if not is_symbolic(expression):
            return writer.constant(expression, dtype)
        if expression in self._values:
            return self._values[expression]
        if expression.is_Symbol or expression in self._from_host:
            return writer.cast(self.argument(expression), dtype)
        if expression.is_Add:
            return self._sum(expression.args, dtype)
        arguments = [expression.base] * int(expression.exp) if expression.is_Pow else expression.args
        values = [self.value(argument) for argument in arguments]
        widest = max([dtype, *map(dtype_of, values)], key=lambda dtype: dtype.bits)
        values = [writer.cast(value, widest) for value in values]
        if expression.is_Mul or expression.is_Pow:
            values.sort(key=lambda value: (scalar.constant_of(value) is not None, bool(shape_of(value))))
            result = reduce(lambda left, right: writer.apply("mul", left, right), values)
        elif isinstance(expression, FloorDiv | Mod):
            result = self._divide(expression, *values)
        else:
            result = writer.apply("min" if isinstance(expression, Min) else "max", *values)
        return writer.cast(result, dtype)

    def argument(self, size: Size) -> SSAValue:
        """The kernel's own argument for any expression of sizes."""
        if size not in self.sizes:
            self.sizes.append(size)
            added = self.size_arguments.insert_arg(scalar_type(DType.i64), len(self.sizes) - 1)
            name_value(added, getattr(size, "name", "size"))
        return self.size_arguments.args[self.sizes.index(size)]

    def leave_to_host(self, expression: Size) -> None:
        """For a number that is data, and no index. Python divides exactly where a dividend passes 64 bits."""
        if is_symbolic(expression):
            parts = expression.atoms(FloorDiv, Mod, Min, Max)
            self._from_host.update(part for part in parts if not variables_in(part))

    def _sum(self, terms: Iterable[Size], dtype: DType) -> SSAValue:
        writer = self.writer
        parts = [(term.could_extract_minus_sign(), term) for term in sorted(terms, key=str)]
        values = [
            (subtracts, writer.cast(self.value(-term if subtracts else term), dtype)) for subtracts, term in parts
        ]
        # What does not vary in a loop or across a tile is added up first.
        values.sort(
            key=lambda part: (
                writer.stage_of(part[1]),
                shape_of(part[1])[::-1],
                scalar.constant_of(part[1]) is not None,
            )
        )
        first = next((part for part in values if not part[0]), (False, writer.constant(0, dtype)))
        total = first[1]
        for subtracts, value in (part for part in values if part is not first):
            total = writer.apply("sub" if subtracts else "add", total, value)
        return total

    def _divide(self, expression: Size, dividend: SSAValue, divisor: SSAValue) -> SSAValue:
        writer, is_mod = self.writer, isinstance(expression, Mod)
        known = scalar.constant_of(divisor)
        is_signed = not self.ranges.proves_le(0, plain(expression.args[0]))
        if is_signed and isinstance(known, int) and known > 0 and known.bit_count() == 1:
            return (
                writer.apply("and", dividend, known - 1)
                if is_mod
                else writer.apply("shr", dividend, known.bit_length() - 1)
            )
        result = writer.apply("rem" if is_mod else "quot", dividend, divisor)
        if all(self.ranges.proves_le(0, plain(argument)) for argument in expression.args):
            return result
        # The hardware rounds towards zero, and index expressions round down.
        rest = writer.apply("rem", dividend, divisor)
        differs = writer.apply("lt", writer.apply("xor", rest, divisor), 0)
        overshoots = writer.apply("and", writer.apply("ne", rest, 0), differs)
        corrected = writer.apply("add", rest, divisor) if is_mod else writer.apply("sub", result, 1)
        return writer.apply("select", overshoots, corrected, result)

    def within(self, position: Size, extent: Size) -> list[Bound]:
        """The bounds that keep `position` in `extent`, without those that always hold."""
        limits = [None] * (not self.ranges.proves_le(0, position)) + [extent] * (
            not self.ranges.proves_le(position + 1, extent)
        )
        return [Bound(position, limit, variables_in(position)) for limit in limits]

    def for_empty_row(self, length: Size, index: Index, shape: Shape, moving: frozenset[Size]) -> list[Bound]:
        """Bounds for a load whose offset has none of the variables that are `moving` along a row of `length`.

        No mask at the row's end covers it, so it is made even for an empty row, when its index need not exist.
        """
        if self.ranges.proves_le(1, length):
            return []
        positions = [0 if variables_in(position) & moving else position for position in index]
        return [bound for position, extent in zip(positions, shape) for bound in self.within(position, extent)]

    def relevant(self, variables: frozenset[Size], extra: Sequence[Bound] = ()) -> list[Bound]:
        """The bounds that bear on `variables`, directly or through one another."""
        candidates = [*self.bounds, *extra]
        while True:
            chosen = [bound for bound in candidates if not bound.variables or bound.variables & variables]
            if (reached := variables.union(*(bound.variables for bound in chosen))) == variables:
                return chosen
            variables = reached

    def mask(self, bounds: Sequence[Bound]) -> SSAValue | None:
        mask = self.writer.all_of(
            [self._given.get(bound) or self._test(bound.position, bound.limit) for bound in bounds]
        )
        return mask and named(mask, "mask")

    def _test(self, position: Size, limit: Size | None) -> SSAValue:
        if (lanes := self.lanes.get(position)) and self.value(position) is not lanes.steps:
            # With the scalars on one side, each lane compares a constant, and in 32 bits.
            writer = self.writer
            edge = writer.apply("sub", self.value(limit or 0), self.value(lanes.origin))
            if dtype_of(edge) is DType.i64:
                edge = writer.cast(writer.apply("min", writer.apply("max", edge, 0), lanes.count), DType.i32)
            return writer.apply("ge" if limit is None else "lt", lanes.steps, edge)
        if limit is None:
            return self.writer.apply("ge", self.value(position), 0)
        return self.writer.apply("lt", self.value(position), self.value(limit))

    def only_trims(self, bound: Bound) -> bool:
        """Whether a bound excludes no more than the last few of many positions."""
        if bound in self._given or not isinstance(bound.limit, int):
            return False
        return bound.limit >= 8 * _FEW and self.ranges.proves_le(bound.position, bound.limit + _FEW)

    def is_uniform(self, bound: Bound, variable: Size, width: int) -> bool:
        """Whether a bound treats alike the lanes of each vector of `width` along `variable`."""
        if variable not in bound.variables:
            return True
        return (
            bound not in self._given
            and self.ranges.is_multiple(bound.position - variable, width)
            and self.ranges.is_multiple(bound.limit or 0, width)
        )

    def everywhere(self, bounds: Sequence[Bound]) -> SSAValue | None:
        """A scalar that says whether all lanes of the tile meet `bounds`, if testing the corners can tell."""
        corners = []
        for bound in bounds:
            if bound in self._given:
                return None
            worst = {}
            for atom, step in linear_terms(bound.position).items():
                if atom in self.lanes and isinstance(step, int):
                    is_last = (step > 0) == (bound.limit is not None)
                    worst[atom] = self.lanes[atom].origin + (self.lanes[atom].count - 1) * is_last
                elif any(shape_of(self._values[variable]) for variable in variables_in(atom)):
                    return None
            corners.append(self._test(substitute(bound.position, worst), bound.limit))
        whole = self.writer.all_of(corners)
        return whole and named(whole, "whole")
