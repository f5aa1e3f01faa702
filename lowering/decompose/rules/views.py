"""Ops whose results share memory with their input, and the copies that some of them make instead."""

from collections.abc import Sequence
from typing import Any

from ....ir.layout import (
    dense_strides,
    is_dense,
    memory_order,
    offset_of,
    reshaped_strides,
    same_strides,
    span,
    unflatten,
)
from ....ir.symbolic import Size, compare, depends_on_data, dims, is_symbolic, maximum, minimum
from ..aliases import Alias, Storage, suits_kernels
from ..registry import Call, Rule, rule, view_rule
from ..tensors import Graph, Tensor, Unsupported, replaced, reshape_index
from .float8 import converted_from_float8

_RESHAPES = ("reshape", "reshape_as", "flatten", "_unsafe_view")
_CONVERSIONS = ("to", "type_as", "contiguous")


@view_rule("alias", "detach", "lift_fresh", "positive", "requires_grad")
def _same(call: Call, x: Alias, *_: Any) -> Alias:
    return x


@view_rule("conj", "real", "resolve_conj", "resolve_neg", "conj_physical")
def _same_if_real(call: Call, x: Alias) -> Alias:
    if x.type.dtype.kind == "complex":
        raise Unsupported("kernels do not work on complex numbers")
    return x


@view_rule("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def _dropout(call: Call, x: Alias, probability: float, train: bool) -> Alias:
    if train and probability != 0:
        raise Unsupported("it draws random numbers")
    return x


@view_rule(*_RESHAPES, "unsqueeze", "atleast_1d.default", "atleast_2d.default")
@view_rule("atleast_3d.default")
def _reshape(call: Call, x: Alias, *_: Any) -> Alias | None:
    strides = reshaped_strides(x.shape, x.strides, call.shape, call.graph.ranges.proves_equal)
    if strides is None:
        return None
    return x.view(call.shape, reshape_index(x.shape, call.shape), strides)


@view_rule("ravel")
def _ravel(call: Call, x: Alias) -> Alias | None:
    return _reshape(call, x) if same_strides(x.shape, x.strides, dense_strides(x.shape)) else None


@view_rule("view.default", "view_as", "unflatten")
def _view(call: Call, x: Alias, *_: Any) -> Alias:
    """These never copy. Where the strides cannot be derived for all sizes, tracing has assumed what they need."""
    return _reshape(call, x) or x.view(call.shape, reshape_index(x.shape, call.shape), call.results[0].strides)


@view_rule("atleast_1d.Sequence", "atleast_2d.Sequence", "atleast_3d.Sequence")
def _reshape_each(call: Call, tensors: list[Alias]) -> list[Alias | None]:
    return [_reshape(Call(call.graph, (result,)), x) for x, result in zip(tensors, call.results)]


@view_rule("squeeze")
def _squeeze(call: Call, x: Alias, axes: int | Sequence[int] | None = None) -> Alias | None:
    chosen = range(x.rank) if axes is None else map(x.axis, [axes] if isinstance(axes, int) else axes)
    for size in [x.shape[dim] for dim in chosen if x.rank]:
        if is_symbolic(size) and not call.graph.ranges.proves_le(2, size):
            call.graph.guard(compare("ne", size, 1), "squeeze was traced for a size other than 1")
    return _reshape(call, x)


@rule(*_RESHAPES, "ravel", "view_copy.default", "_reshape_copy")
def _reshaped_copy(call: Call, x: Tensor, *_: Any) -> Tensor:
    return x.reshape(call.shape)


@view_rule(*_CONVERSIONS)
def _convert(call: Call, x: Alias, *options: Any, copy: bool = False) -> Alias | None:
    result = call.results[0]
    if decoded := converted_from_float8(x, result):
        return decoded
    flags = [option for option in options if isinstance(option, bool)]  # non_blocking, then copy
    if copy or flags[1:] == [True] or (result.dtype, result.device) != (x.type.dtype, x.type.device):
        return None
    x.storage.root.is_shared_by_chance |= any(getattr(option, "kind", None) == "memory_format" for option in options)
    return x if same_strides(x.shape, x.strides, result.strides) else None


@view_rule("_to_copy", "prims.convert_element_type.default")
def _decoded_copy(call: Call, x: Alias, *_: Any) -> Alias | None:
    return converted_from_float8(x, call.results[0])


@rule(*_CONVERSIONS, "_to_copy", "clone", "lift_fresh_copy", "alias_copy", "detach_copy", pointwise=True)
def _converted_copy(call: Call, x: Tensor, *_: Any, copy: bool = False) -> Tensor:
    return x.to(call.dtype)


rule("prims.convert_element_type.default", pointwise=True)(_converted_copy)


@view_rule("expand", "expand_as", "broadcast_to")
def _expand(call: Call, x: Alias, *_: Any, implicit: bool = False) -> Alias:
    trailing = dims(len(call.shape))[len(call.shape) - x.rank :]
    return x.view(call.shape, [0 if size == 1 else position for size, position in zip(x.shape, trailing)])


@view_rule("broadcast_tensors")
def _broadcast_tensors(call: Call, tensors: list[Alias]) -> list[Alias]:
    return [_expand(call, x) for x in tensors]


@view_rule("meshgrid")
def _meshgrid(call: Call, tensors: list[Alias], *, indexing: str = "ij") -> list[Alias]:
    positions = list(dims(len(tensors)))
    if indexing == "xy":
        positions[:2] = positions[1::-1]
    return [x.view(call.shape, [position] * x.rank) for x, position in zip(tensors, positions)]


@view_rule("einsum")
def _rearrange(call: Call, equation: str, tensors: list[Alias], *, path: Any = None) -> Alias | None:
    """With one operand and no sum, `einsum` only transposes and takes diagonals."""
    x, (source, arrow, result) = tensors[0], equation.replace(" ", "").partition("->")
    letters = source.replace(".", "")
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in letters if letters.count(letter) == 1))
    unnamed = "".join(map(chr, range(x.rank - len(letters))))
    source, result = source.replace("...", unnamed), result.replace("...", unnamed)
    if len(tensors) > 1 or set(source) != set(result):
        return None
    return x.view(call.shape, [dims(len(result))[result.index(label)] for label in source])


@view_rule("cartesian_prod")
def _only_vector(call: Call, vectors: list[Alias]) -> Alias | None:
    return vectors[0] if len(vectors) == 1 else None


@view_rule("permute")
def _permute(call: Call, x: Alias, order: Sequence[int]) -> Alias:
    order = [x.axis(dim) for dim in order]
    return x.view(call.shape, [dims(x.rank)[order.index(dim)] for dim in range(x.rank)])


@view_rule("transpose", "swapaxes", "swapdims", "mT")
def _transpose(call: Call, x: Alias, first: int = -2, second: int = -1) -> Alias:
    swap = {x.axis(first): x.axis(second), x.axis(second): x.axis(first)}
    return _permute(call, x, [swap.get(dim, dim) for dim in range(x.rank)])


@view_rule("t", "numpy_T")
def _reverse_dimensions(call: Call, x: Alias) -> Alias:
    return _permute(call, x, range(x.rank)[::-1])


@view_rule("mH", "adjoint")
def _adjoint(call: Call, x: Alias) -> Alias:
    return _transpose(call, _same_if_real(call, x))


@view_rule("matrix_H")
def _matrix_adjoint(call: Call, x: Alias) -> Alias:
    return _reverse_dimensions(call, _same_if_real(call, x))


@view_rule("movedim", "moveaxis")
def _movedim(call: Call, x: Alias, sources: Any, destinations: Any) -> Alias:
    pairs = [(sources, destinations)] if isinstance(sources, int) else zip(sources, destinations)
    moved = {x.axis(destination): x.axis(source) for source, destination in pairs}
    others = (dim for dim in range(x.rank) if dim not in moved.values())
    return _permute(call, x, [moved[dim] if dim in moved else next(others) for dim in range(x.rank)])


def wrap(graph: Graph, position: Size, size: Size) -> Size:
    """A position that counts from the end if negative, as one that counts from the start."""
    if graph.ranges.proves_le(0, position):
        return position
    if graph.ranges.proves_le(position, -1) or graph.ranges.proves_le(position + size, size - 1):
        return position + size
    # Tracing took the sign from the example, and so may we, under a guard.
    is_negative = graph.ranges.hint(position) < 0
    if depends_on_data(position):
        raise Unsupported("the sign of a position depends on the data")
    graph.guard(compare("lt" if is_negative else "ge", position, 0), "a position has another sign than when traced")
    return position + size if is_negative else position


def slice_start(graph: Graph, start: Size | None, size: Size) -> Size:
    return graph.ranges.simplify(minimum(maximum(wrap(graph, start or 0, size), 0), size))


def _stretch(x: Alias, dim: int, start: Size, length: Size, step: Size = 1) -> Alias:
    index = dims(x.rank)
    return x.view(replaced(x.shape, dim, length), replaced(index, dim, start + step * index[dim]))


@view_rule("slice")
def _slice(call: Call, x: Alias, dim: int, start: Size | None, end: Size | None, step: Size) -> Alias:
    dim = x.axis(dim)
    return _stretch(x, dim, slice_start(call.graph, start, x.shape[dim]), call.shape[dim], step)


@view_rule("narrow.default")
def _narrow(call: Call, x: Alias, dim: int, start: Size, length: Size) -> Alias:
    dim = x.axis(dim)
    traced = call.shape[dim]  # later ops have this spelling, which may clamp the length as a slice's does
    if not call.graph.ranges.proves_equal(traced, length):
        call.graph.guard(compare("eq", traced, length), "a tensor is too small for this op")
    return _stretch(x, dim, wrap(call.graph, start, x.shape[dim]), traced)


@view_rule("select")
def _select(call: Call, x: Alias, dim: int, position: Size) -> Alias:
    dim, index = x.axis(dim), dims(x.rank - 1)
    position = wrap(call.graph, position, x.shape[dim])
    if not call.graph.ranges.proves_within(position, x.shape[dim]):
        call.graph.guard(compare("ge", position, 0) & compare("lt", position, x.shape[dim]), "index out of range")
    return x.view(call.shape, (*index[:dim], position, *index[dim:]))


@view_rule("unbind")
def _unbind(call: Call, x: Alias, dim: int) -> list[Alias]:
    return [_select(call, x, dim, position) for position in range(len(call.results))]


@view_rule("split", "split_with_sizes", "unsafe_split", "chunk", "unsafe_chunk", "tensor_split.sections")
@view_rule("unsafe_split_with_sizes")
def _split(call: Call, x: Alias, _: Any, dim: int) -> list[Alias]:
    dim, start, parts = x.axis(dim), 0, []
    for result in call.results:
        parts.append(_stretch(x, dim, start, result.shape[dim]))
        start += result.shape[dim]
    return parts


@view_rule("tensor_split.indices")
def _split_at(call: Call, x: Alias, cuts: Sequence[Size], dim: int) -> list[Alias]:
    parts = zip((0, *cuts), call.results)
    return [_slice(Call(call.graph, (result,)), x, dim, start, None, 1) for start, result in parts]


def _split_along(dim: int) -> Rule:
    def split(call: Call, x: Alias, cuts: Any) -> list[Alias]:
        return (_split_at if isinstance(cuts, list | tuple) else _split)(call, x, cuts, min(dim, x.rank - 1))

    return split


for _dim, _name in enumerate(("vsplit", "hsplit", "dsplit")):
    view_rule(_name)(_split_along(_dim))


@view_rule("diagonal")
def diagonal(call: Call, x: Alias, offset: int, first: int, second: int) -> Alias:
    *others, along = dims(len(call.shape))
    pair = {x.axis(first): along + max(-offset, 0), x.axis(second): along + max(offset, 0)}
    return x.view(call.shape, [pair[dim] if dim in pair else others.pop(0) for dim in range(x.rank)])


@view_rule("linalg_diagonal")
def _last_diagonal(call: Call, x: Alias, *, offset: int, dim1: int, dim2: int) -> Alias:
    return diagonal(call, x, offset, dim1, dim2)


@view_rule("unfold")
def _unfold(call: Call, x: Alias, dim: int, size: Size, step: Size) -> Alias:
    *index, within = dims(x.rank + 1)
    return x.view(call.shape, replaced(index, x.axis(dim), index[dim] * step + within) if x.rank else [])


@view_rule("as_strided")
def _as_strided(call: Call, x: Alias, shape: Any, strides: Any, storage_offset: Size | None) -> Alias:
    layout, ranges = x.storage.layout, call.graph.ranges
    if storage_offset is not None and not x.storage.starts_at_zero:
        raise Unsupported("where its input starts in memory is known only at run time")
    start = x.offset if storage_offset is None else storage_offset
    within = ranges.proves_le(start + span(call.shape, strides), layout.numel)
    if not is_dense(layout.shape, layout.strides, ranges) or not within:
        raise Unsupported("it may reach memory outside its input")
    offset = start + offset_of(dims(len(strides)), strides)
    index = unflatten(offset, layout.shape, memory_order(layout.strides, ranges))
    return Alias(x.storage, call.shape, tuple(strides), start, ranges.over(call.shape).simplify_all(index))


@view_rule("resize", "resize_as")
def _resize(call: Call, x: Alias, *_: Any) -> Alias:
    strides = x.strides if x.shape == call.shape else dense_strides(call.shape)
    if not same_strides(call.shape, strides, call.results[0].strides):
        strides = call.results[0].strides  # as `memory_format` asks
    layout = x.storage.layout
    if call.graph.ranges.proves_le(x.offset + span(call.shape, strides), layout.numel):
        return _as_strided(call, x, call.shape, strides, None)
    if layout.numel != 0 or not suits_kernels(layout):
        raise Unsupported("it moves its input to larger memory")
    return Alias.whole(Storage(call.graph, call.results[0], call.full(0).value, is_stored=False))


@view_rule("set.source_Tensor")
def _set(call: Call, x: Alias, source: Alias) -> Alias:
    return source
