"""Eager's model of memory, replayed at compile time to make a program functional.

Each tensor of the `aten` program is an `Alias`: a window on a `Storage`. A storage holds the value that its memory
has at this point of the program, so a write gives it a new value, and every alias sees that at its next read.
"""

from dataclasses import dataclass, replace

import sympy
from xdsl.ir import SSAValue

from ...dialects import host, prim
from ...ir.layout import (
    as_strided,
    compose,
    is_dense,
    may_repeat,
    memory_order,
    offset_of,
    reaches,
    same_strides,
    span,
    strides_nest,
)
from ...ir.literals import Ref
from ...ir.op import name_value
from ...ir.ranges import linear_terms
from ...ir.symbolic import Condition, Index, Shape, Size, compare, dims, floordiv, mod
from ...ir.types import TensorType, tensor_type
from .tensors import Graph, Tensor, Unsupported

_SHARED_PLACES = "it changes a tensor whose elements may share memory"


def suits_kernels(type_: TensorType) -> bool:
    return type_.dtype.is_computable and type_.device is None


class Storage:
    def __init__(self, graph: Graph, layout: TensorType, value: SSAValue, is_stored: bool) -> None:
        self.graph = graph
        self.layout = layout
        self._value = value
        self._stored = value if is_stored else None
        self._writes = 0
        self.starts_at_zero = not is_stored  # a tensor from elsewhere may lie anywhere in a larger allocation
        self.is_shared_by_chance = False  # with other strides, a `reshape` would have copied it, or would not have
        self.twins: list[tuple[Storage, Condition]] = []  # each is other memory only where its condition holds
        self._assumptions: list[Condition] = []  # under which writes to twins have left this one's value alone

    @property
    def root(self) -> "Storage":
        """The storage that owns the memory."""
        return self

    @property
    def version(self) -> int:
        return self._writes

    @property
    def is_stored(self) -> bool:
        return self._stored is not None

    def value(self) -> SSAValue:
        self.check_assumptions()
        return self._value

    def check_assumptions(self) -> None:
        while self._assumptions:
            message = "at these sizes a reshape shares memory that the program changes; clone its result"
            self.graph.guard(self._assumptions.pop(), message)

    def require_own_places(self) -> None:
        """An input may be a slice whose strides only a call shows. If they nest in the example, a guard asks that."""
        shape, strides, ranges = self.layout.shape, self.layout.strides, self.graph.ranges
        if not may_repeat(shape, strides, ranges):
            return
        if may_repeat(tuple(map(ranges.hint, shape)), tuple(map(ranges.hint, strides)), ranges):
            raise Unsupported(_SHARED_PLACES)
        for dim, reach in reaches(shape, strides, ranges):
            is_apart = sympy.Or(compare("lt", reach, strides[dim]), compare("eq", shape[dim], 1))
            self.graph.guard_unless_empty(shape, is_apart, f"{_SHARED_PLACES}, unlike the example's")

    def stored(self) -> SSAValue:
        """The current value in memory, laid out as in eager."""
        value = self.value()
        if self._stored is None:
            op = prim.MaterializeOp.make([value], [self.layout])
            self._stored = name_value(self.graph.builder.value(op), value.name_hint)
        return self._stored

    def assign(self, value: SSAValue, is_stored: bool = False) -> None:
        self._value, self._stored = value, value if is_stored else None
        self._writes += 1
        for twin, condition in self.twins:
            twin._assumptions.append(condition)


@dataclass(frozen=True)
class Alias:
    storage: Storage
    shape: Shape
    strides: Shape
    offset: Size
    index: Index  # of each element in the storage

    @staticmethod
    def whole(storage: Storage) -> "Alias":
        layout = storage.layout
        return Alias(storage, layout.shape, layout.strides, 0, dims(layout.rank))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def graph(self) -> Graph:
        return self.storage.graph

    @property
    def type(self) -> TensorType:
        return tensor_type(self.shape, self.storage.layout.dtype, self.strides, self.storage.layout.device)

    @property
    def is_whole(self) -> bool:
        layout = self.storage.layout
        return self.shape == layout.shape and same_strides(self.shape, self.strides, layout.strides) and not self.offset

    def require_own_places(self) -> None:
        """Gives up unless each element has a place of its own, unlike those of an expanded tensor."""
        if 0 in self.shape or not may_repeat(self.shape, self.strides, self.graph.ranges):
            return
        # Dynamic strides may be too hard to compare, but slicing and transposing alone repeat nothing.
        if 0 in self.strides or not self._locate_by_dimension():
            raise Unsupported(_SHARED_PLACES)
        self.storage.require_own_places()

    def axis(self, dim: int) -> int:
        return dim % max(self.rank, 1)

    def view(self, shape: Shape, index: Index | list[Size], strides: Shape | None = None) -> "Alias":
        """The window whose element at `d0`, `d1`, ... is this one's at `index`. A non-linear one needs `strides`."""
        self.graph.require_within(shape, index, self.shape)
        ranges = self.graph.ranges.over(shape)
        start = 0
        if strides is None:
            linear = as_strided(ranges.simplify(offset_of(tuple(index), self.strides)), len(shape))
            assert linear is not None
            strides, start = linear
        composed = ranges.simplify_all(compose(self.index, tuple(index)))
        return replace(self, shape=shape, strides=strides, offset=self.offset + start, index=composed)

    def read(self) -> Tensor:
        tensor = Tensor(self.graph, self.storage.value()).view(self.shape, self.index)
        return Tensor(self.graph, tensor.value, memory_order(self.strides, self.graph.ranges))

    def copied(self, layout: TensorType) -> SSAValue:
        return self.graph.builder.value(prim.MaterializeOp.make([self.read().value], [layout]))

    def within(self, base: SSAValue) -> SSAValue:
        """This window on `base`, a stored tensor with the storage's layout."""
        if base.type == self.type and not self.offset:
            return base
        view = host.ViewOp.make([base], [self.type], offset=self.offset)
        return name_value(self.graph.builder.value(view), base.name_hint)

    def stored(self, keep_aliasing: bool = False) -> SSAValue:
        """This tensor in memory, with eager's strides."""
        ranges = self.graph.ranges
        is_small_part = ranges.hint(self.type.numel) < ranges.hint(self.storage.layout.numel)
        copy_is_cheaper = is_small_part and not self.storage.is_stored and self.storage.root is self.storage
        if copy_is_cheaper and not keep_aliasing and is_dense(self.shape, self.strides, ranges):
            return self.copied(self.type)
        return self.within(self.storage.stored())

    def write(self, value: SSAValue, is_stored: bool = False) -> None:
        storage, layout = self.storage, self.storage.layout
        if 0 in self.shape:
            return
        if self.is_whole:
            storage.assign(value, is_stored and value.type == layout)
        elif (
            suits_kernels(layout)
            and not may_repeat(layout.shape, layout.strides, self.graph.ranges)
            and self._can_be_located()
        ):
            storage.assign(self._overlay(Tensor(self.graph, value), Tensor(self.graph, storage.value())).value)
        else:
            if not is_stored:
                value = self.graph.builder.value(prim.MaterializeOp.make([value], [Tensor(self.graph, value).type]))
            storage.assign(self._overlay_eagerly(value), is_stored=True)

    def _overlay_eagerly(self, value: SSAValue) -> SSAValue:
        """Lets PyTorch write into a flat copy of the storage, in which offsets count from zero."""
        builder, layout = self.graph.builder, self.storage.layout
        flat = tensor_type([span(layout.shape, layout.strides)], layout.dtype, device=layout.device)
        memory = builder.value(host.ViewOp.make([self.storage.stored()], [flat]))
        memory = builder.value(prim.PrimCallOp.make([memory], [flat], callee="aten.clone.default", args=[Ref(0)]))
        args = [Ref(0), list(self.shape), list(self.strides), self.offset]
        settings = {"callee": "aten.as_strided.default", "args": args, "through": (0, Ref(1))}
        memory = builder.value(prim.PrimCallOp.make([memory, value], [flat], **settings))
        return builder.value(host.ViewOp.make([memory], [layout]))

    def _overlay(self, new: Tensor, old: Tensor) -> Tensor:
        """`old`, the storage's value, with this window replaced by `new`."""
        positions, gaps = self._locate_by_dimension() or self._locate_by_offset()
        # A gap is a position in a further dimension of size 1, so it is in range only where it is zero.
        return new.view((*self.shape, *[1] * len(gaps)), dims(self.rank)).pad([*positions, *gaps], old)

    def _locate_by_dimension(self) -> tuple[list[Size], list[Size]] | None:
        """Inverts an index in which each dimension of the storage follows at most one of the window's."""
        own = dims(self.rank)
        positions: dict[Size, Size] = {}
        gaps = []
        for place, expression in zip(dims(len(self.index)), self.index):
            terms = linear_terms(expression)
            distance = place - terms.pop(1, 0)
            if not terms:
                gaps.append(distance)
                continue
            (variable, step), *others = terms.items()
            if others or variable not in own:
                return None
            if variable in positions:
                gaps.append(distance - step * positions[variable])
            else:
                positions[variable] = floordiv(distance, step)
                gaps += [] if step == 1 else [mod(distance, step)]
        return [positions.get(variable, 0) for variable in own], gaps

    def _locate_by_offset(self) -> tuple[list[Size], list[Size]]:
        """Inverts any window whose strides nest, by taking the offset apart from the largest stride down."""
        layout = self.storage.layout
        rest = offset_of(dims(layout.rank), layout.strides) - self.offset
        positions: list[Size] = [0] * self.rank
        for dim in memory_order(self.strides, self.graph.ranges):
            if self.shape[dim] != 1 and self.strides[dim] != 0:
                positions[dim], rest = floordiv(rest, self.strides[dim]), mod(rest, self.strides[dim])
        return positions, [rest]

    def _can_be_located(self) -> bool:
        """Whether `_overlay` can find each element again."""
        return self._locate_by_dimension() is not None or strides_nest(self.shape, self.strides, self.graph.ranges)
