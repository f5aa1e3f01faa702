"""What tracing assumes without recording it: that a dynamic size is at least 2, even if its range starts lower.

Most ops have the same result shape either way. The few whose shape or validity turns on it get a guard, and so does
arithmetic on sizes that tracing has simplified. A slice is also guarded if its length depends on data: tracing writes
whatever length a later op needs.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import product
from typing import Any

import sympy

from ...ir.literals import leaves
from ...ir.ranges import Ranges
from ...ir.symbolic import (
    Condition,
    Max,
    Min,
    Shape,
    Size,
    ceildiv,
    compare,
    depends_on_data,
    free_symbols,
    is_symbolic,
    maximum,
    minimum,
    plain,
)
from ...ir.types import shape_of
from .sizes import is_size

TESTS_A_SIZE = "the program tests a size, and was traced for one of at least 2; compile 0 and 1 on their own"
_ASSUMED_LEAST = 2
_NO_END = 2**62  # an open end is the largest int64
_BOUNDS = ("dim", "start", "end", "step")
_PARAMETERS = {
    "select": ("dim", "index"),
    "slice": _BOUNDS,
    "slice_scatter": ("src", *_BOUNDS),
    "slice_backward": ("input_sizes", *_BOUNDS),
    "select_scatter": ("src", "dim"),
    "diagonal_scatter": ("src", "offset", "dim1", "dim2"),
    "narrow": ("dim", "start", "length"),
    "squeeze": ("dim",),
    **dict.fromkeys(("chunk", "split", "tensor_split", "vsplit", "hsplit", "dsplit"), ("pieces", "dim")),
}
_SPLIT_DIMS = {"vsplit": 0, "hsplit": 1, "dsplit": 2}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: partial(compare, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **dict.fromkeys(("bool", "int"), lambda value: compare("ne", value, 0) if is_size(value) else value),
    "abs": lambda value: maximum(value, -value),
    "sym_max": maximum,
    "sym_min": minimum,
}


def assumed_by_arithmetic(name: str, operands: Sequence[Any], traced: Any, ranges: Ranges) -> list[Condition]:
    """Under which `traced` is the result. Tracing takes `n > 0` to be true, and `max(n, 1)` to be `n`."""
    if name not in _ARITHMETIC or not all(is_symbolic(each) or isinstance(each, int) for each in operands):
        return []
    if not _may_be_small(ranges, *operands):
        return []
    exact = _ARITHMETIC[name](*(int(each) if isinstance(each, bool) else each for each in operands))
    if is_size(exact):
        return _unproved(ranges, [_equal(exact, traced)])
    if is_symbolic(traced):
        return []  # the test is still open
    return _unproved(ranges, [exact if traced else plain(sympy.to_nnf(sympy.Not(exact)))])


def assumed_of(symbols: Iterable[Size], ranges: Ranges) -> list[Condition]:
    """All that tracing may have assumed, for arithmetic that sizes cannot express."""
    return [compare("ge", symbol, _ASSUMED_LEAST) for symbol in symbols if _may_be_small(ranges, symbol)]


def assumed_by_op(callee: str, args: list[Any], kwargs: dict[str, Any], result: Any, ranges: Ranges) -> list[Condition]:
    namespace, name = callee.split(".")[:2]
    name = name.removeprefix("unsafe_").removesuffix("_copy").removesuffix("_")
    if namespace != "aten" or name not in _PARAMETERS:
        return []
    shape, given = shape_of(args[0]), dict(zip(_PARAMETERS[name], args[1:])) | kwargs
    sizes = (*shape, *leaves(given), *(shape_of(given["src"]) if "src" in given else ()))
    if not _may_be_small(ranges, *sizes) and not depends_on_data(*sizes):
        return []
    dim = given.get("dim", min(_SPLIT_DIMS.get(name, 0), len(shape) - 1))
    match name:
        case "squeeze":
            dims = leaves(given.get("dim", list(range(len(shape)))))
            conditions = [compare("ne", shape[dim], 1) for dim in dims if shape and is_symbolic(shape[dim])]
        case "select" | "narrow":
            start, length = given.get("index", given.get("start", 0)), given.get("length", 1)
            is_constant = isinstance(start, int) and isinstance(length, int)
            conditions = [compare("ge", shape[dim], max(start + length, -start))] if is_constant else []
        case "slice" | "slice_scatter" | "slice_backward":
            part = args[0] if name == "slice_backward" else given.get("src", result)
            size, bounds = given.get("input_sizes", shape)[dim], map(given.get, _BOUNDS[1:])
            conditions = _has_length(ranges, shape_of(part)[dim], size, *bounds)
        case "select_scatter" | "diagonal_scatter":  # which tracing does not compare with their views
            pairs = zip(shape_of(given["src"]), _overwritten_shape(shape, given))
            conditions = [_equal(ranges.simplify(exact), size) for size, exact in pairs]
        case _:
            conditions = _is_cut_into(ranges, name, [shape_of(part)[dim] for part in result], shape[dim], given)
    return _unproved(ranges, conditions)


def _overwritten_shape(shape: Shape, given: dict[str, Any]) -> list[Size]:
    axes = [given["dim"]] if "dim" in given else [given.get("dim1", 0), given.get("dim2", 1)]
    others = [size for dim, size in enumerate(shape) if dim not in axes and dim - len(shape) not in axes]
    if "dim" in given:
        return others
    offset = given.get("offset", 0)
    return [*others, maximum(minimum(shape[axes[0]] + minimum(offset, 0), shape[axes[1]] - maximum(offset, 0)), 0)]


def _is_cut_into(ranges: Ranges, name: str, lengths: list[Size], size: Size, given: dict[str, Any]) -> list[Condition]:
    cuts = given.get("pieces")
    if name in ("chunk", "split"):  # eager makes one piece of a size of 1, and `split` also of 0
        if len(lengths) < 2 or not is_symbolic(size) or isinstance(cuts, list | tuple):
            return []
        return [compare("ne", size, 1) if name == "chunk" else compare("ge", size, _ASSUMED_LEAST)]
    parts = zip(lengths, (0, *cuts), (*cuts, None)) if isinstance(cuts, list | tuple) else ()
    return [condition for length, start, end in parts for condition in _has_length(ranges, length, size, start, end)]


def _has_length(ranges: Ranges, length: Size, size: Size, start: Any, end: Any, step: Any = None) -> list[Condition]:
    """Under which `[start:end:step]` of `size` elements has the traced `length`. `[:-n]` is empty for an `n` of 0."""
    is_open = end is None or (isinstance(end, int) and end >= _NO_END)
    start, end, step = start or 0, size if is_open else end, step or 1
    if not all(map(is_size, (size, start, end, step))):
        return []
    cases = []
    for (first_sign, first), (last_sign, last) in product(_places(ranges, start, size), _places(ranges, end, size)):
        exact = ranges.simplify(ceildiv(maximum(last - first, 0), step))
        cases.append(_unproved(ranges, [first_sign, last_sign, _equal(exact, ranges.simplify(length))]))
    return cases[0] if len(cases) == 1 else [plain(sympy.Or(*(sympy.And(*case) for case in cases)))]


def _places(ranges: Ranges, bound: Size, size: Size) -> list[tuple[Condition, Size]]:
    """Where a slice's bound falls, for each sign that it may have. One from the sizes keeps that of the example."""
    from_start, from_end = (
        (compare("ge", bound, 0), minimum(bound, size)),
        (compare("lt", bound, 0), maximum(bound + size, 0)),
    )
    if depends_on_data(bound) and not ranges.proves_le(0, bound):
        return [from_start, from_end]
    return [from_end if ranges.hint(bound) < 0 else from_start]


def _equal(exact: Size, traced: Size) -> Condition:
    """Spells `max(n, 1) == n` as `n >= 1`."""
    if isinstance(exact, Min | Max) and traced in exact.args:
        other = exact.args[exact.args[0] == traced]
        return compare("ge", other, traced) if isinstance(exact, Min) else compare("ge", traced, other)
    return compare("eq", exact, traced)


def _may_be_small(ranges: Ranges, *values: Any) -> bool:
    symbols = (symbol for symbol in free_symbols(*values) if not depends_on_data(symbol))
    return any(not ranges.proves_le(_ASSUMED_LEAST, symbol) for symbol in symbols)


def _unproved(ranges: Ranges, conditions: list[Condition]) -> list[Condition]:
    def is_proved(condition: Condition) -> bool:
        if not getattr(condition, "is_Relational", False):
            return condition is True
        gap = ranges.simplify(plain(condition.lhs - condition.rhs))
        is_above, is_below = ranges.proves_le(1, gap), ranges.proves_le(gap, -1)
        at_least, at_most = ranges.proves_le(0, gap), ranges.proves_le(gap, 0)
        proofs = {"==": at_least and at_most, "!=": is_above or is_below}
        return (proofs | {">": is_above, "<": is_below, ">=": at_least, "<=": at_most})[condition.rel_op]

    return [condition for condition in conditions if not is_proved(condition)]
