"""Tensors with Python's operators, so that rules read like the formulas they stand for.

Operands broadcast, and Python numbers take the dtype of the tensor that they meet. Nothing else is implicit: tensors
of two dtypes do not mix, and 16-bit floats must be widened before any arithmetic.
"""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
from xdsl.ir import Block, Operation, SSAValue

from ...dialects import host, prim, scalar
from ...ir.builder import Builder
from ...ir.dtypes import DType, Number
from ...ir.layout import Order, flatten, may_repeat, unflatten
from ...ir.ranges import Ranges, linear_terms
from ...ir.symbolic import Condition, Shape, Size, compare, depends_on_data, dims, gathered, is_symbolic, plain, product
from ...ir.types import dtype_of, scalar_type, shape_of, tensor_type, type_of


class Unsupported(Exception):
    """A rule declines these arguments, and says why. The op then runs eagerly."""


class Graph:
    """Where new ops go. In the graph of a combine region every tensor is a single value."""

    def __init__(self, builder: Builder, ranges: Ranges, is_combine: bool = False) -> None:
        self.builder = builder
        self.ranges = ranges
        self.is_combine = is_combine

    def add(self, op: Operation) -> "Tensor":
        if self.is_combine and not isinstance(op, scalar.ElementwiseOp):
            raise Unsupported("the combine function is not pointwise")
        return Tensor(self, self.builder.value(op))

    def full(self, shape: Shape, value: Number | Size, dtype: DType) -> "Tensor":
        if is_symbolic(value):
            if not getattr(value, "is_integer", False):
                raise Unsupported("an argument is a condition on sizes")
            return self.iota(shape, value).to(dtype)
        type_ = scalar_type(dtype) if self.is_combine else tensor_type(shape, dtype)
        return self.add(scalar.constant(value, dtype, type_))

    def iota(self, shape: Shape, expression: Size) -> "Tensor":
        """A tensor of an expression over `d0`, `d1`, ..., as i32 if that is sure to be enough and else as i64."""
        low, high = self.ranges.over(shape).bounds(expression)
        dtype = DType.i32 if low > -(2**31) and high < 2**31 - 1 else DType.i64
        if 0 in shape or not is_symbolic(expression):
            return self.full(shape, 0 if 0 in shape else expression, dtype)
        return self.add(prim.IotaOp.make([], [tensor_type(shape, dtype)], expression=expression))

    def guard(self, condition: Condition, message: str) -> None:
        if condition is not True:
            self.builder.add(host.GuardOp.make(condition=condition, message=message))

    def require_le(self, left: Size, right: Size, message: str) -> None:
        """Repeats a check of eager's that tracing may have skipped, since it takes dynamic sizes to be at least 2."""
        if not self.ranges.proves_le(left, right):
            self.guard(compare("le", left, right), message)

    def require_equal(self, left: Size, right: Size) -> None:
        """Tracing takes two operands' sizes to agree, and does not always record that."""
        if not self.ranges.proves_equal(left, right):
            kind = "a size that depends on data" if depends_on_data(left, right) else "a size"
            self.guard(compare("eq", left, right), f"{kind} is not that of another operand, as it was traced for")

    def require_within(self, shape: Shape, index: Sequence[Size], extents: Shape) -> None:
        """Keeps an index over `shape` inside a tensor at every size, wherever it is a sum of steps along dimensions."""
        if not any(map(is_symbolic, (*shape, *extents))):
            return
        ranges = self.ranges.over(shape)
        lasts = {position: size - 1 for position, size in zip(dims(len(shape)), shape)}
        for expression, extent in zip(index, extents):
            if lasts.get(expression) == extent - 1 or not any(map(is_symbolic, (*shape, extent))):
                continue
            steps = linear_terms(expression)
            start = steps.pop(1, 0)
            if not all(position in lasts and isinstance(step, int) for position, step in steps.items()):
                continue
            first = start + sum(min(step, 0) * lasts[position] for position, step in steps.items())
            last = start + sum(max(step, 0) * lasts[position] for position, step in steps.items())
            if ranges.proves_within(expression, extent):
                continue
            if not (ranges.proves_le(0, first) and ranges.proves_le(last + 1, extent)):
                fits = sympy.And(compare("ge", first, 0), compare("lt", last, extent))
                self.guard_unless_empty(shape, fits, "a tensor is too small for this op")

    def guard_unless_empty(self, shape: Shape, condition: Condition, message: str) -> None:
        is_empty = (compare("eq", size, 0) for size in shape if not self.ranges.proves_le(1, size))
        self.guard(plain(sympy.Or(condition, *is_empty)), message)


def _operator(name: str, reflected: bool = False) -> Callable[["Tensor", Any], "Tensor"]:
    return (lambda self, other: apply(name, other, self)) if reflected else lambda self, other: apply(name, self, other)


class Tensor:
    def __init__(self, graph: Graph, value: SSAValue, order: Order | None = None) -> None:
        self.graph = graph
        self.value = value
        self.shape: Shape = shape_of(value)
        self.dtype = dtype_of(value)
        self.rank = len(self.shape)
        self.is_zero_dimensional = not self.shape  # in eager, whose type promotion asks
        self.order = order or tuple(range(self.rank))  # as eager lays it out in memory: a hint for reductions

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    eq, ne = _operator("eq"), _operator("ne")
    maximum, minimum = _operator("max"), _operator("min")

    def __neg__(self) -> "Tensor":
        return apply("neg", self)

    def __invert__(self) -> "Tensor":
        return apply("not", self)

    def __abs__(self) -> "Tensor":
        return apply("abs", self)

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no truth value while compiling")

    @property
    def numel(self) -> Size:
        return product(self.shape)

    def axis(self, dim: int) -> int:
        """`dim` counted from the front."""
        return dim % max(self.rank, 1)

    def like(self, value: Number | Size, dtype: DType | None = None) -> "Tensor":
        return self.graph.full(self.shape, value, dtype or self.dtype)

    def isnan(self) -> "Tensor":
        return self.widen().ne(self.widen()) if self.dtype.is_float else self.like(False, DType.i1)

    def to(self, dtype: DType, implicit: bool = False) -> "Tensor":
        """A cast, by the same steps as eager's."""
        if dtype is self.dtype:
            return self
        source = self
        if DType.f32 not in (self.dtype, dtype) and DType.f32 in (self.dtype.math_type, dtype.math_type):
            source = self.to(DType.f32)
        if source.dtype.is_float and dtype.is_int and dtype.bits < 32:
            source = source.to(DType.i64)
        implicit = implicit and source.dtype is DType.f32 and dtype.math_type is DType.f32
        return self._keeping_order(scalar.cast(source.value, dtype, implicit))

    def widen(self) -> "Tensor":
        return self.to(self.dtype.math_type)

    def bitcast(self, dtype: DType) -> "Tensor":
        return self if dtype is self.dtype else self._keeping_order(scalar.bitcast(self.value, dtype))

    def _keeping_order(self, op: Operation) -> "Tensor":
        return Tensor(self.graph, self.graph.add(op).value, self.order)

    def view(self, shape: Sequence[Size], index: Sequence[Size], is_checked: bool = True) -> "Tensor":
        """A tensor of `shape` whose element at `d0`, `d1`, ... is this one's at `index`."""
        shape = tuple(shape)
        if 0 in shape:
            return self.graph.full(shape, 0, self.dtype)
        ranges = self.graph.ranges.over(shape)
        index = ranges.simplify_all(index)
        if is_checked:
            self.graph.require_within(shape, index, self.shape)
        if shape == self.shape and index == ranges.simplify_all(dims(self.rank)):
            return self
        return self.graph.add(prim.ViewOp.make([self.value], [tensor_type(shape, self.dtype)], index=list(index)))

    def expand(self, shape: Sequence[Size]) -> "Tensor":
        if tuple(shape) == self.shape:
            return self
        hint = self.graph.ranges.hint
        for old, new in zip(self.shape[::-1], shape[::-1]):
            is_static = isinstance(old, int) and isinstance(new, int)
            if old != 1 and hint(old) != hint(new) and (is_static or hint(old) == 1):
                raise Unsupported(f"a size of {old} is not known to broadcast to {new}")
            if old != 1:
                self.graph.require_equal(old, new)
        trailing = dims(len(shape))[len(shape) - self.rank :]
        return self.view(shape, [0 if size == 1 else position for size, position in zip(self.shape, trailing)])

    def reshape(self, shape: Sequence[Size]) -> "Tensor":
        return self.view(shape, reshape_index(self.shape, tuple(shape)))

    def permute(self, order: Sequence[int]) -> "Tensor":
        positions = dims(self.rank)
        return self.view([self.shape[dim] for dim in order], [positions[order.index(dim)] for dim in range(self.rank)])

    def along(self, dim: int, size: Size, position: Callable[[Size], Size]) -> "Tensor":
        """The view whose dimension `dim` has `size`, and holds at `i` what this one holds at `position(i)`."""
        index = dims(self.rank)
        return self.view(replaced(self.shape, dim, size), replaced(index, dim, position(index[dim])))

    def pad(self, index: Sequence[Size], fill: "Tensor") -> "Tensor":
        """This tensor at `index` wherever that is in range, and `fill` elsewhere."""
        if 0 in self.shape or 0 in fill.shape:
            return fill
        index = list(self.graph.ranges.over(fill.shape).simplify_all(index))
        return self.graph.add(prim.PadOp.make([self.value, fill.value], [fill.type], index=index))

    def gather(self, shape: Sequence[Size], index: Callable[..., Sequence[Size]], *indices: "Tensor") -> "Tensor":
        """This tensor at `index(g0, g1, ...)`, where the `g`s are the elements of `indices`, broadcast to `shape`."""
        if 0 in shape:
            return self.graph.full(tuple(shape), 0, self.dtype)
        if 0 in self.shape:
            raise Unsupported("it indexes an empty tensor")
        wide = [(item if item.dtype is DType.i64 else item.to(DType.i32)).expand(shape).value for item in indices]
        positions = list(index(*gathered(len(indices))))
        self.graph.require_within(tuple(shape), positions, self.shape)
        return self.graph.add(
            prim.GatherOp.make([self.value, *wide], [tensor_type(shape, self.dtype)], index=positions)
        )

    def scatter(
        self, source: "Tensor", index: Sequence[Size], *indices: "Tensor", mask: "Tensor | None" = None, **settings: Any
    ) -> "Tensor":
        """This tensor with `source` combined into it at `index`, which is over `d0`, ... of the source and `g0`, ..."""
        if 0 in source.shape:
            return self
        if 0 in self.shape:
            raise Unsupported("it indexes an empty tensor")
        self.graph.require_within(source.shape, index, self.shape)
        wide = [item if item.dtype is DType.i64 else item.to(DType.i32) for item in indices]
        others = [source.like(True, DType.i1) if mask is None else mask, *wide]
        target = scatter_target(self.value, self.graph.builder, self.graph.ranges)
        operands = [target, source.value, *(item.expand(source.shape).value for item in others)]
        return self.graph.add(prim.ScatterOp.make(operands, [target.type], index=list(index), **settings))

    @property
    def type(self) -> Any:
        return tensor_type(self.shape, self.dtype)


def scatter_target(value: SSAValue, builder: Builder, ranges: Ranges) -> SSAValue:
    """A scatter's result has its target's strides, so a target whose elements share memory is copied first."""
    type_ = type_of(value)
    if not may_repeat(type_.shape, type_.strides, ranges):
        return value
    return builder.value(prim.MaterializeOp.make([value], [tensor_type(type_.shape, type_.dtype)]))


def replaced(items: Sequence[Any], position: int, item: Any) -> tuple[Any, ...]:
    return (*items[:position], item, *items[position + 1 :])


def reshape_index(old: Shape, new: Shape) -> tuple[Size, ...]:
    return (0,) * len(old) if 0 in new else unflatten(flatten(dims(len(new)), new), old)


def broadcast_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in zip(*padded))


def _aligned(operands: Sequence[Any], shape: Shape) -> list[SSAValue]:
    first = next(operand for operand in operands if isinstance(operand, Tensor))
    tensors = [item if isinstance(item, Tensor) else first.graph.full(shape, item, first.dtype) for item in operands]
    assert all(tensor.dtype is first.dtype for tensor in tensors), [tensor.dtype for tensor in tensors]
    return [tensor.expand(shape).value for tensor in tensors]


def _widest(operands: Sequence[Any]) -> tuple[Tensor, Shape]:
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    shape = broadcast_shape(*(tensor.shape for tensor in tensors))
    return next((tensor for tensor in tensors if tensor.shape == shape), tensors[0]), shape


_ON_BOOLS = {"add": "or", "mul": "and", "max": "or", "min": "and"}


def apply(name: str, *operands: Any) -> Tensor:
    """The op `scalar.<name>` on tensors and numbers."""
    widest, shape = _widest(operands)
    name = _ON_BOOLS.get(name, name) if widest.dtype is DType.i1 else name
    if widest.dtype.kind not in scalar.SCALAR_OPS[name].kinds:
        raise Unsupported(f"there is no {name} of {widest.dtype}")
    result = widest.graph.add(scalar.apply(name, *_aligned(operands, shape)))
    return Tensor(widest.graph, result.value, widest.order if widest.shape == shape else None)


def where(condition: Tensor, if_true: Any, if_false: Any) -> Tensor:
    """One of the two choices must be a tensor, which gives the dtype."""
    _, shape = _widest([condition, if_true, if_false])
    return condition.graph.add(
        scalar.apply("select", condition.expand(shape).value, *_aligned([if_true, if_false], shape))
    )


Combine = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]


def _combine_block(inputs: Sequence[Tensor], combine: Combine | str) -> Block:
    outer = inputs[0].graph
    block = Block(arg_types=[scalar_type(tensor.dtype) for tensor in inputs] * 2)
    graph = Graph(Builder(block, location=outer.builder.location), outer.ranges, is_combine=True)
    values = [Tensor(graph, argument) for argument in block.args]
    for position, argument in enumerate(block.args):
        argument.name_hint = "left" if position < len(inputs) else "right"
    left, right = values[: len(inputs)], values[len(inputs) :]
    results = [apply(combine, *values)] if isinstance(combine, str) else combine(left, right)
    graph.builder.add(scalar.YieldOp.make([result.value for result in results]))
    return block


def reduce(
    inputs: Sequence[Tensor], axes: Sequence[int], combine: Combine | str, identity: Sequence[Number]
) -> list[Tensor]:
    """Reduces tensors of one shape together. The results keep each of `axes`, with size 1."""
    first = inputs[0]
    graph, shape = first.graph, first.shape
    swept = [dim for dim in first.order if dim in axes and shape[dim] != 1]
    kept = tuple(1 if dim in swept else size for dim, size in enumerate(shape))
    identity = [tensor.dtype.convert(value) for tensor, value in zip(inputs, identity)]
    if 0 in shape:
        return [graph.full(kept, value, tensor.dtype) for tensor, value in zip(inputs, identity)]
    if not swept:
        return list(inputs)
    types = [tensor_type([size for dim, size in enumerate(shape) if dim not in swept], item.dtype) for item in inputs]
    operands, block = [tensor.value for tensor in inputs], _combine_block(inputs, combine)
    op = graph.builder.add(prim.ReduceOp.make(operands, types, [block], dims=swept, identity=identity))
    index = [position for dim, position in enumerate(dims(len(shape))) if dim not in swept]
    return [Tensor(graph, result).view(kept, index) for result in op.results]


def scan(
    inputs: Sequence[Tensor],
    dim: int,
    combine: Combine | str,
    identity: Sequence[Number] | None = None,
    commutes: bool = False,
) -> list[Tensor]:
    first = inputs[0]
    if first.rank == 0 or first.shape[dim] == 1 or 0 in first.shape:
        return list(inputs)
    op = prim.ScanOp.make(
        [tensor.value for tensor in inputs],
        [tensor.type for tensor in inputs],
        [_combine_block(inputs, combine)],
        dim=first.axis(dim),
        identity=identity and [tensor.dtype.convert(value) for tensor, value in zip(inputs, identity)],
        commutes=commutes,
    )
    return [Tensor(first.graph, result) for result in first.graph.builder.add(op).results]
