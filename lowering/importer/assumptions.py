"""What tracing assumes without recording it: that a dynamic size is at least 2, even if its range starts lower.

Most ops have the same result shape either way. The few whose shape or validity turns on it get a guard.
"""

from typing import Any

from xdsl.ir import SSAValue

from ...ir.symbolic import Condition, Max, Min, Size, compare, free_symbols, is_symbolic
from ...ir.types import shape_of
from .sizes import Sizes

_PARAMETERS = {
    "select": ("dim", "index"),
    "slice": ("dim", "start", "end"),
    "narrow": ("dim", "start", "length"),
    "squeeze": ("dim",),
    "squeeze_": ("dim",),
    **dict.fromkeys(("chunk", "unsafe_chunk", "split", "unsafe_split"), ("pieces", "dim")),
}
_ASSUMED_LEAST = 2


def assumed_by(callee: str, args: list[Any], kwargs: dict[str, Any], result: Any, sizes: Sizes) -> list[Condition]:
    namespace, name = callee.split(".")[:2]
    is_cut = isinstance(result, list | tuple) and len(result) > 1
    if namespace != "aten" or name not in _PARAMETERS or not (is_cut or isinstance(result, SSAValue)):
        return []
    shape = shape_of(args[0])
    if not free_symbols(*shape):
        return []
    given = dict(zip(_PARAMETERS[name], args[1:])) | kwargs
    ranges = sizes.ranges()
    if name.startswith("squeeze"):
        dims = given.get("dim", range(len(shape)))
        kept = [shape[dim] for dim in ([dims] if isinstance(dims, int) else dims)]
        return [compare("ne", size, 1) for size in kept if is_symbolic(size) and not ranges.proves_le(2, size)]
    dim = given.get("dim", 0)
    if not isinstance(result, SSAValue):  # eager makes one piece of a size of 1, and `split` also of 0
        size = shape[dim]
        if (
            not is_symbolic(size)
            or ranges.proves_le(_ASSUMED_LEAST, size)
            or isinstance(given.get("pieces"), list | tuple)
        ):
            return []
        return [compare("ne", size, 1) if name.endswith("chunk") else compare("ge", size, _ASSUMED_LEAST)]
    least = _least_size(name, given, shape_of(result), dim)
    is_safe = not is_symbolic(shape[dim]) or ranges.proves_le(least, shape[dim])
    return [] if is_safe else [compare("ge", shape[dim], least)]


def _least_size(name: str, given: dict[str, Any], result_shape: tuple[Size, ...], dim: int) -> int:
    """The size of the dimension below which the traced result is wrong, judging by the positions that are constant."""
    if name == "select":
        index = given["index"]
        return max(index + 1, -index) if isinstance(index, int) else 0
    if name == "narrow":
        start, length = given["start"], given["length"]
        return max(start + length, -start) if isinstance(start, int) and isinstance(length, int) else 0
    if is_symbolic(result_shape[dim]) and result_shape[dim].has(Min, Max):
        return 0  # the traced size clamps the bounds itself
    bounds = [abs(bound) for bound in (given.get("start"), given.get("end")) if isinstance(bound, int)]
    return max((bound for bound in bounds if bound <= _ASSUMED_LEAST), default=0)
