"""`reshape` and `contiguous` give a view where strides and sizes allow one, and otherwise a copy.

Only a later write can tell which it was, so only then does the program come to depend on those strides and sizes.
"""

import sympy

from ...ir.layout import reshaped_strides
from ...ir.symbolic import Condition, Size, compare, is_symbolic, plain
from .aliases import Alias
from .scope import Entry


def note_possible_sharing(source: Entry, result: Entry) -> None:
    if not isinstance(source, Alias) or not isinstance(result, Alias):
        return
    first, second = source.storage.root, result.storage.root
    first.is_shared_by_chance = second.is_shared_by_chance = True
    if first is not second and (condition := _copies(source, result)) is not True:
        first.twins.append((second, condition))
        second.twins.append((first, condition))


def _copies(source: Alias, result: Alias) -> Condition:
    """A condition under which eager copies too: that no sizes are equal which could not be proved so."""
    ranges, conditions = source.graph.ranges, []

    def equal(left: Size, right: Size) -> bool:
        if not (is_equal := ranges.proves_equal(left, right)):
            conditions.append(compare("ne", left, right))
        return is_equal

    shape = (source.type.numel,) if result.shape == source.shape else result.shape
    reshaped_strides(source.shape, source.strides, shape, equal)
    for size in filter(is_symbolic, (*source.shape, *source.strides[-1:], *result.shape)):
        if not ranges.proves_le(2, size):
            equal(size, 1)
    return plain(sympy.And(*conditions))
