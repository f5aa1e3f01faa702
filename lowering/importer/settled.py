"""Guards for the tests and arithmetic that tracing settles by taking a size to be at least 2.

It takes `n > 0` to be true, `max(n, 1)` to be `n`, and `int(min(n, 2))` to be 2.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import sympy

from ...ir.ranges import Ranges
from ...ir.symbolic import Size, compare, divisors_in, floordiv, is_symbolic, maximum, minimum, plain
from .assumptions import ASSUMED_LEAST, Conditions, equality, may_be_small
from .size_tests import SizeTest
from .sizes import Sizes, expression_of, is_size

DIVIDES_TWICE = "tracing joined two divisions of a size into one, which is wrong for this negative divisor"
TESTS_A_SIZE = "the program tests a size or needs its value, and was traced for 2 or more; compile 0 and 1 on their own"
_EXACTLY: dict[str, Callable[..., Any]] = {
    **{name: partial(compare, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **dict.fromkeys(("bool", "check"), lambda value: compare("ne", value, 0) if is_size(value) else value),
    "int": lambda value: value,
    "abs": lambda value: maximum(value, -value),
    "sym_max": maximum,
    "sym_min": minimum,
}


def assumed_by_arithmetic(name: str, operands: Sequence[Any], traced: Any, ranges: Ranges) -> Conditions:
    """Under which `traced` is the result for these sizes or conditions."""
    are_sizes = all(is_symbolic(each) or type(each) is int for each in operands)
    if name == "floordiv" and are_sizes:
        return _assumed_by_division(*operands, traced=traced, ranges=ranges)
    if name not in _EXACTLY or not are_sizes or not may_be_small(ranges, *operands):
        return []
    exact = _EXACTLY[name](*operands)
    if is_size(exact):
        condition = equality(exact, traced)
    elif is_symbolic(traced):
        return []  # the test is left to run time
    else:
        condition = exact if traced else plain(sympy.to_nnf(sympy.Not(exact)))
    return [] if ranges.proves(condition) else [condition]


def _assumed_by_division(dividend: Size, divisor: Size, *, traced: Size, ranges: Ranges) -> Conditions:
    """Tracing rewrites `n // a // b` as `n // (a * b)`, as if `b` could not be negative."""
    is_safe = ranges.proves_le(0, divisor) or not divisors_in(dividend)
    return [] if is_safe else [compare("eq", floordiv(dividend, divisor), traced)]


def assumed_by_test(test: SizeTest, sizes: Sizes) -> Conditions:
    *operands, result = parts = [sizes.fold(part) for part in (*test.operands, test.result)]
    if all(part is not None and not isinstance(part, float) for part in parts):
        return assumed_by_arithmetic(test.name, operands, result, sizes.ranges())
    # No guard can repeat a test of floats or data. If tracing settled it, the sizes must be as it took them.
    traced, given = expression_of(test.result), list(map(expression_of, test.operands))
    if test.name == "check" or math.inf in operands or (traced.free_symbols and traced not in given):
        return []
    symbols = may_be_small(sizes.ranges(), *(symbol for each in given for symbol in sizes.symbols_in(each)))
    return [compare("ge", symbol, ASSUMED_LEAST) for symbol in symbols]
