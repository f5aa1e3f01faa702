"""Shapes, strides, and the arithmetic between a position in a tensor and its offset in memory."""

from collections.abc import Callable, Iterator, Sequence

from .ranges import Ranges, linear_terms
from .symbolic import Index, Shape, Size, dims, floordiv, mod, multiply, plain, product, substitute

Order = tuple[int, ...]  # dimensions from the slowest-moving to the fastest


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    strides: list[Size] = [1] * len(shape)
    step = 1
    for dim in reversed(order or range(len(shape))):
        strides[dim] = step
        step = multiply(step, shape[dim] or 1)
    return tuple(strides)


def memory_order(strides: Shape, ranges: Ranges) -> Order:
    return tuple(sorted(range(len(strides)), key=lambda dim: -ranges.hint(strides[dim])))


def same_strides(shape: Shape, left: Shape, right: Shape) -> bool:
    """Whether two sets of strides reach the same places; the stride of a dimension of size 1 is never used."""
    return 0 in shape or all(size == 1 or a == b for size, a, b in zip(shape, left, right))


def is_dense(shape: Shape, strides: Shape, ranges: Ranges) -> bool:
    """Whether the elements fill a stretch of memory, without gaps or repeats."""
    return same_strides(shape, strides, dense_strides(shape, memory_order(strides, ranges)))


def reaches(shape: Shape, strides: Shape, ranges: Ranges) -> Iterator[tuple[int, Size]]:
    """Each dimension that moves, from the fastest on, with the last offset that the faster ones reach."""
    reach = 0
    for dim in reversed(memory_order(strides, ranges)):
        if shape[dim] != 1 and strides[dim] != 0:
            yield dim, reach
            reach = ranges.simplify(reach + (shape[dim] - 1) * strides[dim])


def strides_nest(shape: Shape, strides: Shape, ranges: Ranges) -> bool:
    """Whether each dimension ends before the next stride begins, those with stride 0 apart."""
    return all(ranges.proves_le(reach + 1, strides[dim]) for dim, reach in reaches(shape, strides, ranges))


def may_repeat(shape: Shape, strides: Shape, ranges: Ranges) -> bool:
    """Whether two elements may share memory, so that a write to one changes the other."""
    is_expanded = any(stride == 0 and size != 1 for size, stride in zip(shape, strides))
    return is_expanded or not (is_dense(shape, strides, ranges) or strides_nest(shape, strides, ranges))


def offset_of(index: Index, strides: Shape) -> Size:
    return plain(sum(multiply(position, stride) for position, stride in zip(index, strides)))


def span(shape: Shape, strides: Shape) -> Size:
    """The number of elements from a tensor's first to its last."""
    return 0 if 0 in shape else offset_of(tuple(size - 1 for size in shape), strides) + 1


def flatten(index: Index, shape: Shape, order: Sequence[int] | None = None) -> Size:
    return offset_of(index, dense_strides(shape, order))


def unflatten(position: Size, shape: Shape, order: Sequence[int] | None = None) -> Index:
    """The index of the element that comes at `position` when the tensor is walked in `order`."""
    slowest = next((dim for dim in order or range(len(shape)) if shape[dim] != 1), None)
    steps = [floordiv(position, stride) for stride in dense_strides(shape, order)]
    return tuple(step if dim == slowest else mod(step, shape[dim] or 1) for dim, step in enumerate(steps))


def compose(index_map: Index, index: Index) -> Index:
    """`index_map`, written over `d0`, `d1`, ..., taken at `index`."""
    replacements = dict(zip(dims(len(index)), index))
    return tuple(substitute(position, replacements) for position in index_map)


def as_strided(offset: Size, rank: int) -> tuple[Shape, Size] | None:
    """(strides, start) of an offset that is linear in `d0`, `d1`, ..., and otherwise None."""
    terms = linear_terms(offset)
    strides = tuple(terms.pop(dim, 0) for dim in dims(rank))
    start = terms.pop(1, 0)
    return None if terms else (strides, start)


def reshaped_strides(
    shape: Shape, strides: Shape, new_shape: Shape, equal: Callable[[Size, Size], bool]
) -> Shape | None:
    """The strides under which `new_shape` walks the same elements in the same order, if there are any."""
    if 0 in shape:
        return dense_strides(new_shape)
    runs: list[tuple[Size, Size]] = []  # (elements, stride) of each stretch that one stride walks, fastest first
    for size, stride in reversed([pair for pair in zip(shape, strides) if pair[0] != 1]):
        if runs and equal(stride, product(runs[-1])):
            runs[-1] = (multiply(runs[-1][0], size), runs[-1][1])
        else:
            runs.append((size, stride))
    if len(runs) <= 1:
        return tuple(multiply(stride, runs[0][1] if runs else 1) for stride in dense_strides(new_shape))
    new_strides: list[Size] = []
    covered = 1
    for size in reversed(new_shape):
        if size != 1 and len(runs) > 1 and equal(covered, runs[0][0]):
            runs, covered = runs[1:], 1
        new_strides.append(multiply(covered, runs[0][1]))
        covered = multiply(covered, size)
    return tuple(reversed(new_strides)) if len(runs) == 1 else None
