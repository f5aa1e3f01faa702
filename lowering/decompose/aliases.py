"""Eager's model of memory, replayed at compile time to make a program functional.

Each tensor of the `aten` program is an `Alias`: a window on a `Storage`. A storage holds the value that its memory
has at this point of the program, so a write gives it a new value, and every alias sees that at its next read.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from xdsl.ir import SSAValue

from ...dialects import host, prim
from ...ir.layout import as_strided, compose, is_dense, memory_order, offset_of, same_strides
from ...ir.literals import Ref
from ...ir.op import name_value
from ...ir.ranges import linear_terms
from ...ir.symbolic import Index, Shape, Size, dims, floordiv, mod
from ...ir.types import TensorType, tensor_type, type_of
from .tensors import Graph, Tensor


def suits_kernels(type_: TensorType) -> bool:
    return type_.dtype.is_computable and type_.device is None


class Storage:
    def __init__(self, graph: Graph, layout: TensorType, value: SSAValue, is_stored: bool) -> None:
        self.graph = graph
        self.layout = layout
        self._value = value
        self._stored = value if is_stored else None
        self._writes = 0

    @property
    def version(self) -> int:
        return self._writes

    @property
    def is_stored(self) -> bool:
        return self._stored is not None

    def value(self) -> SSAValue:
        return self._value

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


class OpaqueView(Storage):
    """The result of a view op that has no rule. It is taken again after its parent changes, and writes through."""

    def __init__(
        self,
        parent: "Alias",
        value: SSAValue,
        take: Callable[[], SSAValue],
        write_through: Callable[[SSAValue], SSAValue],
    ) -> None:
        super().__init__(parent.storage.graph, type_of(value), value, is_stored=True)
        self.parent, self._take, self._write_through = parent, take, write_through
        self._seen = self.version

    @property
    def version(self) -> int:
        return self.parent.storage.version

    def value(self) -> SSAValue:
        if self._seen != self.version:
            self._value = self._stored = self._take()
            self._seen = self.version
        return self._value

    def assign(self, value: SSAValue, is_stored: bool = False) -> None:
        super().assign(value, is_stored)
        self._seen = self.version
        self.parent.write(self._write_through(self.stored()), is_stored=True)
        self._seen = self.version


@dataclass(frozen=True)
class Alias:
    storage: Storage
    shape: Shape
    strides: Shape
    offset: Size
    index: Index  # of each element in the storage
    depends_on_layout: bool = False  # with other strides, an op on the way here would have copied, or would not have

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

    def axis(self, dim: int) -> int:
        return dim % max(self.rank, 1)

    def view(self, shape: Shape, index: Index | list[Size], strides: Shape | None = None) -> "Alias":
        """The window whose element at `d0`, `d1`, ... is this one's at `index`. Give `strides` if that is not linear."""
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

    def stored(self, keep_aliasing: bool = False) -> SSAValue:
        """This tensor in memory, with eager's strides."""
        builder, type_ = self.graph.builder, self.type
        is_small_part = self.graph.ranges.hint(type_.numel) < self.graph.ranges.hint(self.storage.layout.numel)
        copy_is_cheaper = is_small_part and not self.storage.is_stored
        if copy_is_cheaper and not keep_aliasing and is_dense(self.shape, self.strides, self.graph.ranges):
            return builder.value(prim.MaterializeOp.make([self.read().value], [type_]))
        base = self.storage.stored()
        if base.type == type_ and not self.offset:
            return base
        return name_value(builder.value(host.ViewOp.make([base], [type_], offset=self.offset)), base.name_hint)

    def write(self, value: SSAValue, is_stored: bool = False) -> None:
        storage = self.storage
        if self.is_whole:
            storage.assign(value, is_stored and value.type == storage.layout)
        elif suits_kernels(storage.layout) and self._can_be_located():
            storage.assign(self._overlay(Tensor(self.graph, value), Tensor(self.graph, storage.value())).value)
        else:
            if not is_stored:
                value = self.graph.builder.value(prim.MaterializeOp.make([value], [Tensor(self.graph, value).type]))
            args = [Ref(0), list(self.shape), list(self.strides), self.offset]
            settings = {"callee": "aten.as_strided.default", "args": args, "through": (0, Ref(1))}
            op = prim.PrimCallOp.make([storage.stored(), value], [storage.layout], **settings)
            storage.assign(self.graph.builder.value(op), is_stored=True)

    def _overlay(self, new: Tensor, old: Tensor) -> Tensor:
        """`old`, the storage's value, with this window replaced by `new`."""
        if 0 in self.shape:
            return old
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
        """Whether `_overlay` can find each element again: one dimension must end before the next stride begins."""
        if self._locate_by_dimension() is not None:
            return True
        reach = 0
        for dim in reversed(memory_order(self.strides, self.graph.ranges)):
            if self.shape[dim] != 1 and self.strides[dim] != 0:
                if not self.graph.ranges.proves_le(reach + 1, self.strides[dim]):
                    return False
                reach = self.graph.ranges.simplify(reach + (self.shape[dim] - 1) * self.strides[dim])
        return True
