"""The `scalar` dialect: arithmetic, comparison and casts, element by element.

The same ops work on tensors, on tiles and on single values. Tensor operands all have the result's shape; tiles and
single values broadcast.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

from xdsl.ir import Attribute, Block, Dialect, SSAValue
from xdsl.irdl import operand_def, result_def, traits_def, var_operand_def
from xdsl.traits import IsTerminator, Pure

from ..ir.dtypes import DType, Number
from ..ir.op import Op, define, require, setting
from ..ir.types import TensorType, common_shape, dtype_of, has_elements, scalar_type, shape_of, tensor_type, tile_type
from .scalar_table import SCALAR_OPS, ScalarSpec


def elementwise_type(operands: Sequence[SSAValue], dtype: DType) -> Attribute:
    """The type of a result that has an element of `dtype` for each element of the operands."""
    if isinstance(operands[0].type, TensorType):
        return tensor_type(shape_of(operands[0]), dtype)
    return tile_type(common_shape(map(shape_of, operands)), dtype)


class ElementwiseOp(Op):
    REMOVABLE: ClassVar[bool] = True

    result = result_def()
    traits = traits_def(Pure())

    def check(self) -> None:
        values = (*self.operands, self.result)
        require(all(has_elements(value.type) for value in values), "works on tensors, tiles and scalars")
        require(all(dtype_of(value).is_computable for value in values), "kernels do not compute in this dtype")
        shape = shape_of(self.result)
        if any(isinstance(value.type, TensorType) for value in values):
            agree = all(isinstance(value.type, TensorType) and shape_of(value) == shape for value in values)
            require(agree, "tensor operands must have the result's shape; broadcast them with prim.view")
        elif self.operands:
            shapes = list(filter(None, map(shape_of, self.operands)))
            broadcast = all(len(own) == len(shape) and all(a in (1, b) for a, b in zip(own, shape)) for own in shapes)
            require(broadcast and common_shape(shapes) == shape, "operands must broadcast to the result")


@define
class ConstantOp(ElementwiseOp):
    """The same number in every element."""

    name = "scalar.constant"
    UNNAMED: ClassVar[str | None] = "value"

    value: bool | int | float = setting()

    def check(self) -> None:
        super().check()
        dtype = dtype_of(self.result)
        fits = type(self.value) is float if dtype.is_float else dtype.convert(self.value) == self.value
        require(fits, f"{self.value} is not a constant of type {dtype}")


@define
class CastOp(ElementwiseOp):
    """Converts to the result's dtype. An `implicit` cast stands for eager's rounding after a 16-bit op."""

    name = "scalar.cast"

    source = operand_def()
    implicit: bool = setting(False)


@define
class BitcastOp(ElementwiseOp):
    """The same bits as another dtype."""

    name = "scalar.bitcast"

    source = operand_def()

    def check(self) -> None:
        super().check()
        source, result = dtype_of(self.source), dtype_of(self.result)
        require(source.bits == result.bits and DType.i1 not in (source, result), "needs numbers of equal width")


@define
class SelectOp(ElementwiseOp):
    name = "scalar.select"

    condition = operand_def()
    if_true = operand_def()
    if_false = operand_def()

    def check(self) -> None:
        super().check()
        require(dtype_of(self.condition) is DType.i1, "the condition must be i1")
        require(len({dtype_of(value) for value in (*self.operands[1:], self.result)}) == 1, "the dtypes must agree")


class TableOp(ElementwiseOp):
    """An op from `scalar_table`. One that is `exact` rounds as eager does: no FMA and no approximation."""

    SPEC: ClassVar[ScalarSpec]

    inputs = var_operand_def()
    exact: bool = setting(False)

    def check(self) -> None:
        spec = self.SPEC
        require(len(self.operands) == spec.arity, f"takes {spec.arity} operands")
        super().check()
        dtype = dtype_of(self.operands[0])
        require(all(dtype_of(operand) is dtype for operand in self.operands), "operands must have one dtype")
        is_taken = dtype.kind in spec.kinds and (dtype.math_type is dtype or spec.narrow)
        require(is_taken, f"does not take {dtype}; cast it first")
        require(dtype_of(self.result) is (DType.i1 if spec.predicate else dtype), "the result has the wrong dtype")


@define
class YieldOp(Op):
    """Ends a combine region."""

    name = "scalar.yield"

    values = var_operand_def()
    traits = traits_def(IsTerminator())


def _table_class(spec: ScalarSpec) -> Any:
    fields = {"name": f"scalar.{spec.name}", "SPEC": spec, "__annotations__": {"SPEC": ClassVar[ScalarSpec]}}
    return define(type(f"{spec.name.title()}Op", (TableOp,), fields))


TABLE_OPS: dict[str, type[TableOp]] = {name: _table_class(spec) for name, spec in SCALAR_OPS.items()}


def apply(name: str, *operands: SSAValue) -> ElementwiseOp:
    """The op `scalar.<name>`, with its result type inferred."""
    if name == "select":
        return SelectOp.make(operands, [elementwise_type(operands, dtype_of(operands[1]))])
    dtype = DType.i1 if SCALAR_OPS[name].predicate else dtype_of(operands[0])
    return TABLE_OPS[name].make(operands, [elementwise_type(operands, dtype)])


def cast(source: SSAValue, dtype: DType, implicit: bool = False) -> CastOp:
    return CastOp.make([source], [elementwise_type([source], dtype)], implicit=implicit)


def bitcast(source: SSAValue, dtype: DType) -> BitcastOp:
    return BitcastOp.make([source], [elementwise_type([source], dtype)])


def constant(value: Number, dtype: DType, type_: Attribute | None = None) -> ConstantOp:
    """An f32 keeps the digits that the program wrote, unless it is out of range: every reader rounds them alike."""
    stored = dtype.convert(value)
    keeps_digits = dtype is DType.f32 and stored and abs(stored) < dtype.highest
    return ConstantOp.make([], [type_ or scalar_type(dtype)], value=float(value) if keeps_digits else stored)


def constant_of(value: SSAValue) -> Number | None:
    return value.owner.value if isinstance(value.owner, ConstantOp) else None


def check_combine(block: Block, dtypes: Sequence[DType]) -> None:
    """A combine region takes the earlier values, then the later ones, and yields their combination."""
    require(all(dtype.is_computable for dtype in dtypes), "kernels do not compute in this dtype")
    types = tuple(scalar_type(dtype) for dtype in dtypes)
    require(tuple(block.arg_types) == types * 2, "the combine region must take two scalars for each value")
    last = block.last_op
    require(isinstance(last, YieldOp) and last.operand_types == types, "the combine region must yield each value")
    require(all(isinstance(op, ElementwiseOp | YieldOp) for op in block.ops), "a combine holds only scalar ops")


def single_op_of(combine: Block) -> str | None:
    """`"add"`, `"max"` and so on, if the combine region is that one op on its two arguments."""
    op = combine.first_op
    if isinstance(op, TableOp) and tuple(op.operands) == combine.args and op.next_op is combine.last_op:
        return op.SPEC.name if op.result.uses else None
    return None


SCALAR = Dialect("scalar", [ConstantOp, CastOp, BitcastOp, SelectOp, YieldOp, *TABLE_OPS.values()])
