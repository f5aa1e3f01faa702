"""Building attention's region from ops of the program around it, by asking for their values at an index."""

from typing import NamedTuple

from xdsl.ir import Block, SSAValue

from ...dialects import prim, scalar
from ...ir.builder import Builder
from ...ir.dtypes import DType
from ...ir.layout import compose
from ...ir.op import name_value
from ...ir.ranges import Ranges
from ...ir.symbolic import Index, Shape
from ...ir.types import dtype_of, tensor_type
from ..accesses import is_fusible

_CHEAP = 24  # instructions that are worth doing for each score, to save reading what they give


class Element(NamedTuple):
    """`value[index]`, over the positions of the scores."""

    value: SSAValue
    index_: Index

    def behind_views(self, ranges: Ranges) -> "Element":
        value, index = self
        while isinstance(value.owner, prim.ViewOp):
            value, index = value.owner.source, compose(tuple(value.owner.index), index)
        return Element(value, ranges.simplify_all(index))


class Absorber:
    """The `needed` values come from the products, and go in whatever they cost. Others do if they are cheap."""

    def __init__(self, shape: Shape, ranges: Ranges, builder: Builder) -> None:
        self.shape, self.ranges = shape, ranges.over(shape)
        self.block = Block(arg_types=[tensor_type(shape, DType.f32)])
        self.builder = Builder(self.block, location=builder.location)
        self.products = name_value(self.block.args[0], "products")
        self.captured: dict[SSAValue, SSAValue] = {}
        self.needed: set[SSAValue] = set()
        self.known: dict[Element, SSAValue] = {}

    def apply(self, name: str, *operands: SSAValue) -> SSAValue:
        return self.builder.value(scalar.apply(name, *operands))

    def constant(self, value: float, dtype: DType) -> SSAValue:
        return self.builder.value(scalar.constant(value, dtype, tensor_type(self.shape, dtype)))

    def at(self, value: SSAValue, index: Index) -> SSAValue:
        element = Element(value, index).behind_views(self.ranges)
        if element not in self.known:
            self.known[element] = name_value(self._compute(*element), element.value.name_hint)
        return self.known[element]

    def widened(self, value: SSAValue, index: Index) -> SSAValue:
        """In f32, without the roundings that fusion may drop."""
        value, index = Element(value, index).behind_views(self.ranges)
        op = value.owner
        if isinstance(op, scalar.ConstantOp):
            return self.constant(dtype_of(value).convert(op.value), DType.f32)
        if dtype_of(value) is not DType.f32 and self.goes_in(value):
            if isinstance(op, scalar.CastOp) and op.implicit:
                return self.at(op.source, index)
            if isinstance(op, scalar.SelectOp):
                choices = (self.widened(choice, index) for choice in op.operands[1:])
                return self.apply("select", self.at(op.condition, index), *choices)
        inner = self.at(value, index)
        return inner if dtype_of(inner) is DType.f32 else self.builder.value(scalar.cast(inner, DType.f32))

    def goes_in(self, value: SSAValue) -> bool:
        pending, seen, cost = [value], set(), 0
        while pending and cost <= _CHEAP:
            op = pending.pop().owner
            if _can_go_in(op) and op not in seen:
                seen.add(op)
                cost += op.SPEC.cost if isinstance(op, scalar.TableOp) else getattr(op, "cost", 1)
                pending += op.operands  # type: ignore[union-attr]
        return value in self.needed or (bool(seen) and cost <= _CHEAP)

    def _capture(self, value: SSAValue) -> SSAValue:
        if value not in self.captured:
            self.captured[value] = name_value(self.block.insert_arg(value.type, len(self.block.args)), value.name_hint)
        return self.captured[value]

    def _compute(self, value: SSAValue, index: Index) -> SSAValue:
        op, types = value.owner, [tensor_type(self.shape, dtype_of(value))]
        if not self.goes_in(value):
            return self.builder.value(prim.ViewOp.make([self._capture(value)], types, index=list(index)))
        if isinstance(op, scalar.CastOp) and dtype_of(value) is DType.f32 is dtype_of(op.source).math_type:
            return self.widened(op.source, index)
        if isinstance(op, prim.IotaOp):
            (expression,) = self.ranges.simplify_all(compose((op.expression,), index))
            new = prim.IotaOp.make([], types, expression=expression)
        elif isinstance(op, prim.GatherOp):
            operands = [self._capture(op.source), *(self.at(each, index) for each in op.indices)]
            new = prim.GatherOp.make(operands, types, index=list(compose(tuple(op.index), index)))
        else:
            assert isinstance(op, scalar.ElementwiseOp)
            new = op.make([self.at(operand, index) for operand in op.operands], types, **op.settings())
        return Builder(self.block, location=op.location).value(new)


def stored(builder: Builder, value: SSAValue) -> SSAValue:
    """`value` in memory, with the strides of its type whatever it is later simplified to."""
    if not is_fusible(value.owner) or isinstance(value.owner, prim.MaterializeOp):
        return value
    return name_value(builder.value(prim.MaterializeOp.make([value], [value.type])), value.name_hint)


def _can_go_in(op: object) -> bool:
    return isinstance(op, scalar.ElementwiseOp | prim.ViewOp | prim.GatherOp | prim.IotaOp)
