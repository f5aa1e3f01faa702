"""What tracing assumes of an op without recording it: that a dynamic size is at least 2, whatever its range.

Most ops have the same result shape either way. The few whose shape or validity turns on it get a guard. So does a view
whose length depends on data, for which tracing writes whatever length a later op needs.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import sympy
from xdsl.ir import SSAValue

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
    product,
)
from ...ir.types import shape_of
from .sizes import is_size

ASSUMED_LEAST = 2
_NO_END = 2**62  # an open end is the largest int64
Conditions = list[Condition]


def assumed_by_op(callee: str, args: list[Any], kwargs: dict[str, Any], result: Any, ranges: Ranges) -> Conditions:
    namespace, name = callee.split(".")[:2]
    assumed = _ASSUMED.get(name.removeprefix("unsafe_").removesuffix("_copy").removesuffix("_"))
    if namespace != "aten" or assumed is None or result is None:
        return []
    given = leaves((args, kwargs))
    sizes = [size for leaf in given for size in (shape_of(leaf) if isinstance(leaf, SSAValue) else [leaf])]
    is_unchecked = name.endswith("_scatter") and free_symbols(*sizes)  # tracing never compares `src` with its place
    if not (is_unchecked or may_be_small(ranges, *sizes) or depends_on_data(*sizes)):
        return []
    options = {key: value for key, value in kwargs.items() if key != "out"}
    conditions = assumed(ranges, result, shape_of(args[0]), *args[1:], **options)
    return [condition for condition in conditions if not ranges.proves(condition)]


def may_be_small(ranges: Ranges, *values: Any) -> list[Size]:
    """The inputs' sizes in `values` that can be less than tracing takes them to be."""
    symbols = sorted((symbol for symbol in free_symbols(*values) if not depends_on_data(symbol)), key=str)
    return [symbol for symbol in symbols if not ranges.proves_le(ASSUMED_LEAST, symbol)]


def equality(exact: Size, traced: Size) -> Condition:
    """Spells `max(n, 1) == n` as `n >= 1`."""
    if not isinstance(exact, Min | Max) or traced not in exact.args:
        return compare("eq", exact, traced)
    other = next((part for part in exact.args if part != traced), traced)
    return compare("ge", other, traced) if isinstance(exact, Min) else compare("ge", traced, other)


# Each of these takes the traced result and the shape of the first operand, and then the op's other parameters.


def _squeeze(_: Ranges, __: Any, shape: Shape, dim: int | Sequence[int] | None = None) -> Conditions:
    sizes = shape if dim is None or not shape else [shape[each] for each in leaves(dim)]
    return [compare("ne", size, 1) for size in sizes if is_symbolic(size)]


def _narrow(_: Ranges, __: Any, shape: Shape, dim: int, start: Any, length: Any) -> Conditions:
    is_constant = isinstance(start, int) and isinstance(length, int)
    return [compare("ge", shape[dim], max(start + length, -start))] if is_constant else []


def _select(ranges: Ranges, result: Any, shape: Shape, dim: int, index: Any) -> Conditions:
    return _narrow(ranges, result, shape, dim, index, 1)


def _slice(
    ranges: Ranges, part: SSAValue, shape: Shape, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Conditions:
    """The traced length is eager's. For an `n` of 0, `[:-n]` is empty and not whole."""
    size, length = shape[dim], ranges.simplify(shape_of(part)[dim])
    is_open = end is None or (isinstance(end, int) and end >= _NO_END)
    start, end = start or 0, size if is_open else end
    if not all(map(is_size, (start, end, step))):
        return []
    cases = []
    starts, ends = _places(ranges, start, size), _places(ranges, end, size)
    for (first_sign, first), (last_sign, last) in itertools.product(starts, ends):
        exact = ranges.simplify(ceildiv(maximum(last - first, 0), step))
        cases.append([each for each in (first_sign, last_sign, equality(exact, length)) if not ranges.proves(each)])
    return cases[0] if len(cases) == 1 else [plain(sympy.Or(*(sympy.And(*case) for case in cases)))]


def _places(ranges: Ranges, bound: Size, size: Size) -> list[tuple[Condition, Size]]:
    """Where a slice's bound falls, for each sign that it may have. One from the sizes keeps that of the example."""
    from_start = compare("ge", bound, 0), minimum(bound, size)
    from_end = compare("lt", bound, 0), maximum(bound + size, 0)
    if depends_on_data(bound) and not ranges.proves_le(0, bound):
        return [from_start, from_end]
    return [from_end if ranges.hint(bound) < 0 else from_start]


def _slice_scatter(ranges: Ranges, _: Any, shape: Shape, src: SSAValue, *args: Any, **kwargs: Any) -> Conditions:
    return _slice(ranges, src, shape, *args, **kwargs)


def _select_scatter(_: Ranges, __: Any, shape: Shape, src: SSAValue, dim: int, index: Any) -> Conditions:
    return list(map(equality, _without(shape, dim), shape_of(src)))


def _diagonal_scatter(
    ranges: Ranges, _: Any, shape: Shape, src: SSAValue, offset: Size = 0, dim1: int = 0, dim2: int = 1
) -> Conditions:
    length = maximum(minimum(shape[dim1] + minimum(offset, 0), shape[dim2] - maximum(offset, 0)), 0)
    return list(map(equality, (*_without(shape, dim1, dim2), ranges.simplify(length)), shape_of(src)))


def _without(shape: Shape, *dims: int) -> list[Size]:
    return [size for dim, size in enumerate(shape) if dim not in dims and dim - len(shape) not in dims]


def _chunk(_: Ranges, parts: list[SSAValue], shape: Shape, chunks: int, dim: int = 0) -> Conditions:
    """Eager makes one piece of a size of 1."""
    return [compare("ne", shape[dim], 1)] if len(parts) > 1 else []


def _split(_: Ranges, parts: list[SSAValue], shape: Shape, split_size: Any, dim: int = 0) -> Conditions:
    """Eager makes one piece of a size of 0 or 1."""
    is_regular = len(parts) > 1 and not isinstance(split_size, list | tuple)
    return [compare("ge", shape[dim], ASSUMED_LEAST)] if is_regular else []


def _split_at(ranges: Ranges, parts: list[SSAValue], shape: Shape, cuts: Any, dim: int = 0) -> Conditions:
    slices = zip(parts, (0, *cuts), (*cuts, None)) if isinstance(cuts, list | tuple) else ()
    dim = min(dim, len(shape) - 1)  # `hsplit` cuts a vector along its one dimension
    return [condition for part, start, end in slices for condition in _slice(ranges, part, shape, dim, start, end)]


def _normalize(_: Ranges, __: Any, shape: Shape, *parameters: Any, over_batch: bool) -> Conditions:
    """Of one value, eager's Python refuses the statistics, and the op would make the running variance NaN."""
    running_variance, is_training = parameters[3:5]
    if not is_training or running_variance is None:
        return []
    return [compare("ne", product((*shape[: int(over_batch)], *shape[2:])), 1)]


_ASSUMED: dict[str, Callable[..., Conditions]] = {
    "squeeze": _squeeze,
    "narrow": _narrow,
    "select": _select,
    "slice": _slice,
    "slice_scatter": _slice_scatter,
    "select_scatter": _select_scatter,
    "diagonal_scatter": _diagonal_scatter,
    "batch_norm": partial(_normalize, over_batch=True),
    "instance_norm": partial(_normalize, over_batch=False),
    "chunk": _chunk,
    "split": _split,
    "tensor_split": _split_at,
    **{name: partial(_split_at, dim=dim) for dim, name in enumerate(("vsplit", "hsplit", "dsplit"))},
}
