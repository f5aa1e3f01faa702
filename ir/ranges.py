"""Index algebra: bounds, proofs and simplification of integer expressions, given the range of every symbol."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

import sympy

from .symbolic import (
    Condition,
    FloorDiv,
    Index,
    Max,
    Min,
    Mod,
    Shape,
    Size,
    dims,
    floordiv,
    free_symbols,
    is_size_symbol,
    is_symbolic,
    mod,
    multiply,
    plain,
    product,
    substitute,
)

Bounds = tuple[float, float]
UNBOUNDED: Bounds = (-math.inf, math.inf)
_memoised = lru_cache(maxsize=1 << 16)  # the layers of a model ask the same questions


@dataclass(frozen=True)
class SizeRange:
    """What is declared of a size symbol. The hint steers heuristics, never legality."""

    low: int | None
    high: int | None
    multiple_of: int
    hint: int

    def in_multiples(self) -> "SizeRange":
        """The range of the size divided by `multiple_of`."""
        low = None if self.low is None else -(-self.low // self.multiple_of)
        high = None if self.high is None else self.high // self.multiple_of
        return SizeRange(low, high, 1, self.hint // self.multiple_of)


@dataclass(frozen=True)
class Ranges:
    """The declared sizes, and the index variables, each of which runs from 0 up to but excluding its extent."""

    sizes: tuple[tuple[Size, SizeRange], ...] = ()
    variables: tuple[tuple[Size, Size], ...] = ()

    def with_variables(self, extents: Mapping[Size, Size]) -> "Ranges":
        return Ranges(self.sizes, tuple((self._extents | dict(extents)).items()))

    def over(self, shape: Shape) -> "Ranges":
        """The same sizes, with `d0`, `d1`, ... running over `shape` and no other variable."""
        return Ranges(self.sizes, tuple(zip(dims(len(shape)), shape)))

    @cached_property
    def declared(self) -> dict[Size, SizeRange]:
        return dict(self.sizes)

    @cached_property
    def _extents(self) -> dict[Size, Size]:
        return dict(self.variables)

    def hint(self, size: Size) -> int:
        """A likely value of `size`, with index variables at 0."""
        if not is_symbolic(size):
            return size
        hints = {found: self.declared[found].hint if found in self.declared else 0 for found in size.free_symbols}
        value = substitute(size, hints)
        return value if isinstance(value, int) else 0

    def bounds(self, value: Size) -> Bounds:
        return _bounds(self, value) if is_symbolic(value) else (value, value)

    def proves_le(self, left: Size, right: Size) -> bool:
        gap = plain(right - left)
        return _proves_nonnegative(self, gap) if is_symbolic(gap) else gap >= 0

    def proves_within(self, value: Size, extent: Size) -> bool:
        return self.proves_le(0, value) and self.proves_le(value + 1, extent)

    def proves_equal(self, left: Size, right: Size) -> bool:
        return left == right or self.simplify(left - right) == 0

    def proves(self, condition: Condition) -> bool:
        """Whether a comparison holds at every size."""
        if not getattr(condition, "is_Relational", False):
            return condition is True
        gap = self.simplify(plain(condition.lhs - condition.rhs))
        is_above, is_below = self.proves_le(1, gap), self.proves_le(gap, -1)
        at_least, at_most = self.proves_le(0, gap), self.proves_le(gap, 0)
        proofs = {">": is_above, "<": is_below, ">=": at_least, "<=": at_most}
        return (proofs | {"==": at_least and at_most, "!=": is_above or is_below})[condition.rel_op]

    def simplify(self, value: Size) -> Size:
        return _simplify(self, value) if is_symbolic(value) else value

    def simplify_all(self, values: Iterable[Size]) -> Index:
        return tuple(self.simplify(value) for value in values)

    def is_multiple(self, value: Size, factor: int) -> bool:
        scaled = {size: size * known.multiple_of for size, known in self.sizes if known.multiple_of > 1}
        counts = tuple((size, known.in_multiples()) for size, known in self.sizes)
        extents = tuple((variable, substitute(extent, scaled)) for variable, extent in self.variables)
        return Ranges(counts, extents).simplify(mod(substitute(value, scaled), factor)) == 0


def linear_terms(value: Size) -> dict[Size, Size]:
    """A multiplied-out expression as {part that holds index variables: coefficient}. The rest has the key 1."""
    terms: dict[Size, Size] = {}
    for term in sympy.Add.make_args(sympy.sympify(value)):
        factors = sympy.Mul.make_args(term)
        varying = [factor for factor in factors if not all(map(is_size_symbol, factor.free_symbols))]
        atom = product(varying)
        terms[atom] = plain(terms.get(atom, 0) + product(factor for factor in factors if factor not in varying))
    return {atom: coefficient for atom, coefficient in terms.items() if coefficient != 0}


def _sum_terms(terms: Mapping[Size, Size]) -> Size:
    return plain(sympy.Add(*(multiply(atom, coefficient) for atom, coefficient in terms.items())))


@_memoised
def exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    """`dividend / divisor` if that is a polynomial with integer coefficients."""
    if divisor == 0:
        return None
    if not is_symbolic(dividend):
        return dividend // divisor if not is_symbolic(divisor) and dividend % divisor == 0 else None
    quotient = sympy.cancel(dividend / divisor) if isinstance(divisor, sympy.Add) else sympy.expand(dividend / divisor)
    whole = all(sympy.denom(term) == 1 for term in sympy.Add.make_args(quotient))
    return plain(quotient) if whole else None


@_memoised
def _bounds(ranges: Ranges, value: Size) -> Bounds:
    if value.is_Integer:
        return int(value), int(value)
    if value in ranges.declared:
        known = ranges.declared[value]
        return -math.inf if known.low is None else known.low, math.inf if known.high is None else known.high
    if value.is_Symbol:
        extent = ranges._extents.get(value)
        return UNBOUNDED if extent is None else (0, max(ranges.bounds(extent)[1] - 1, 0))
    arguments = [value.base] * int(value.exp) if value.is_Pow else value.args
    parts = [_bounds(ranges, argument) for argument in arguments]
    lows, highs = zip(*parts)
    if value.is_Add:
        return sum(lows), sum(highs)
    if value.is_Mul or value.is_Pow:
        result: Bounds = (1, 1)
        for part in parts:
            corners = [a * b if a and b else 0 for a in result for b in part]
            result = min(corners), max(corners)
        return result
    if isinstance(value, Min | Max):
        choose = min if isinstance(value, Min) else max
        return choose(lows), choose(highs)
    (low, high), (least_divisor, greatest_divisor) = parts
    if least_divisor < 0:
        return UNBOUNDED
    if isinstance(value, Mod):
        return 0, max(min(greatest_divisor - 1, high if low >= 0 else math.inf), 0)
    divisors = (max(least_divisor, 1), max(greatest_divisor, 1))
    corners = [a if math.isinf(a) else a // b for a in (low, high) for b in divisors]
    return min(corners), max(corners)


def _extreme(ranges: Ranges, value: Size, upper: bool) -> Size | None:
    """The least or greatest value over all index variables, as an expression of the sizes."""
    total = 0
    for atom, coefficient in linear_terms(value).items():
        if atom != 1:
            rising = ranges.proves_le(0, coefficient)
            if not rising and not ranges.proves_le(coefficient, 0):
                return None
            if (atom := _extreme_of_atom(ranges, atom, upper == rising)) is None:
                return None
        total += multiply(atom, coefficient)
    return plain(total)


def _extreme_of_atom(ranges: Ranges, atom: Size, upper: bool) -> Size | None:
    if atom in ranges._extents:
        return ranges._extents[atom] - 1 if upper else 0
    if isinstance(atom, FloorDiv | Mod) and ranges.proves_le(0, atom.args[1]):
        dividend, divisor = map(plain, atom.args)
        if isinstance(atom, Mod):
            return divisor - 1 if upper else 0
        if (inner := _extreme(ranges, dividend, upper)) is not None:
            return _simplify_floordiv(ranges, inner, divisor)
    if isinstance(atom, Min if upper else Max):
        for argument in atom.args:
            if all(map(is_size_symbol, argument.free_symbols)):
                return plain(argument)
    bound = ranges.bounds(atom)[upper]
    return None if math.isinf(bound) else int(bound)


@_memoised
def _proves_nonnegative(ranges: Ranges, value: Size) -> bool:
    low, high = ranges.bounds(value)
    if low >= 0 or high < 0:
        return low >= 0
    if not all(map(is_size_symbol, value.free_symbols)):
        least = _extreme(ranges, value, upper=False)
        return least is not None and all(map(is_size_symbol, free_symbols(least))) and ranges.proves_le(0, least)
    # Intervals forget that both terms of `s0 * s1 - s0` share `s0`. Counting sizes from their minimum cancels that.
    offsets = {size: known.low for size, known in ranges.sizes if known.low and size in value.free_symbols}
    shifted = sympy.expand(substitute(value, {size: size + least for size, least in offsets.items()}))
    from_zero = tuple((size, SizeRange(0, None, 1, 0) if size in offsets else known) for size, known in ranges.sizes)
    return Ranges(from_zero).bounds(shifted)[0] >= 0


@_memoised
def _simplify(ranges: Ranges, value: Size) -> Size:
    if value.is_Atom:
        return 0 if ranges._extents.get(value) == 1 else plain(value)
    if value.is_Pow:
        return product([ranges.simplify(value.base)] * int(value.exp))
    arguments = [ranges.simplify(argument) for argument in value.args]
    if value.is_Add:
        return _recombine(ranges, plain(sympy.Add(*arguments)))
    if value.is_Mul:
        return product(arguments)
    if isinstance(value, Min | Max):
        for smaller, larger in (arguments, arguments[::-1]):
            if ranges.proves_le(smaller, larger):
                return smaller if isinstance(value, Min) else larger
    elif isinstance(value, FloorDiv | Mod) and arguments[1] != 0 and ranges.proves_le(0, arguments[1]):
        return (_simplify_floordiv if isinstance(value, FloorDiv) else _simplify_mod)(ranges, *arguments)
    return plain(value.func(*arguments))


def _split_multiples(value: Size, divisor: Size) -> tuple[Size, Size]:
    """(quotient, rest) such that `value == quotient * divisor + rest`, moving whole terms into the quotient."""
    quotient = 0
    for atom, coefficient in linear_terms(value).items():
        if (whole := exact_quotient(coefficient, divisor)) is not None:
            quotient += multiply(atom, whole)
        elif atom == 1:
            for term in map(plain, sympy.Add.make_args(sympy.sympify(coefficient))):
                static = not is_symbolic(term) and not is_symbolic(divisor)
                quotient += term // divisor if static else exact_quotient(term, divisor) or 0
    return plain(quotient), plain(value - multiply(quotient, divisor))


def _split_digit(ranges: Ranges, value: Size, divisor: Size) -> tuple[Size, Size, Size, Size] | None:
    """(base, high, low, divisor / base) such that `value == base * high + low` and `0 <= low < base`."""
    coefficients = [coefficient for atom, coefficient in linear_terms(value).items() if atom != 1]
    if not is_symbolic(divisor):
        coefficients = [math.gcd(coefficient, divisor) for coefficient in coefficients if not is_symbolic(coefficient)]
    for base in coefficients:
        if base != 1 and base != divisor and (reduced := exact_quotient(divisor, base)) is not None:
            high, low = _split_multiples(value, base)
            if ranges.proves_le(0, base) and ranges.proves_within(low, base):
                return base, high, low, reduced
    return None


def _simplify_floordiv(ranges: Ranges, dividend: Size, divisor: Size) -> Size:
    quotient, rest = _split_multiples(dividend, divisor)
    if rest == 0 or ranges.proves_within(rest, divisor):
        return quotient
    if rest == -1:
        return quotient - 1
    if isinstance(rest, FloorDiv) and ranges.proves_le(0, rest.args[1]):
        return quotient + _simplify_floordiv(ranges, rest.args[0], multiply(rest.args[1], divisor))
    is_remainder = isinstance(rest, Mod) and ranges.proves_le(0, rest.args[1])
    if is_remainder and (period := exact_quotient(plain(rest.args[1]), divisor)) is not None:
        return quotient + ranges.simplify(mod(floordiv(rest.args[0], divisor), period))
    if digit := _split_digit(ranges, rest, divisor):
        _, high, _, reduced = digit
        return quotient + _simplify_floordiv(ranges, high, reduced)
    return quotient + floordiv(rest, divisor)


def _simplify_mod(ranges: Ranges, dividend: Size, divisor: Size) -> Size:
    terms = linear_terms(dividend)
    for atom, coefficient in terms.items():
        if isinstance(atom, Mod) and exact_quotient(plain(atom.args[1]), divisor) is not None:
            return _simplify_mod(ranges, plain(dividend + multiply(atom.args[0] - atom, coefficient)), divisor)
    _, rest = _split_multiples(dividend, divisor)
    if rest == 0 or ranges.proves_within(rest, divisor):
        return rest
    if digit := _split_digit(ranges, rest, divisor):
        base, high, low, reduced = digit
        return multiply(base, _simplify_mod(ranges, high, reduced)) + low
    return mod(rest, divisor)


def _recombine(ranges: Ranges, value: Size) -> Size:
    """Joins digits again: `n * (x // n) + x % n` is `x`, and `n * (x // n % m) + x % n` is `x % (n * m)`."""
    if not is_symbolic(value) or not value.has(Mod):
        return value
    terms = linear_terms(value)
    for atom, coefficient in terms.items():
        if not isinstance(atom, Mod):
            continue
        whole, base = map(plain, atom.args)
        upper = ranges.simplify(floordiv(whole, base))
        weight = multiply(coefficient, base)
        joins = [(upper, whole)]
        for other in terms:
            if isinstance(other, Mod) and other != atom and ranges.simplify(mod(upper, other.args[1])) == other:
                joins.append((other, mod(whole, multiply(base, other.args[1]))))
        for high, joined in joins:
            digits = [(part, factor) for part, factor in linear_terms(high).items() if isinstance(part, FloorDiv | Mod)]
            if digits and all(terms.get(part) == multiply(weight, factor) for part, factor in digits):
                rest = _sum_terms(terms) - multiply(atom, coefficient) - multiply(high, weight)
                return ranges.simplify(rest + multiply(ranges.simplify(joined), coefficient))
    return value
