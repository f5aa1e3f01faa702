"""The types of values: tensors, tiles, scalars and Python numbers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
from xdsl.dialects import builtin
from xdsl.ir import Attribute, Data, SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from .dtypes import DType
from .layout import dense_strides
from .literals import LiteralParser, format_literal
from .symbolic import Shape, Size, plain, product


@dataclass(frozen=True)
class _Elements:
    shape: Shape
    dtype: DType
    strides: Shape | None = None
    device: str | None = None


def _parse_sizes(parser: AttrParser) -> Shape:
    sizes = LiteralParser(parser).parse()
    if not isinstance(sizes, list) or not all(
        isinstance(size, sympy.Expr) or (type(size) is int and size >= 0) for size in sizes
    ):
        parser.raise_error("expected a list of sizes, none of them negative")
    return tuple(sizes)


class _ShapedType(Data[_Elements], TypeAttribute):
    @property
    def shape(self) -> Shape:
        return self.data.shape

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def rank(self) -> int:
        return len(self.data.shape)

    @property
    def numel(self) -> Size:
        return product(self.data.shape)

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> _Elements:
        with parser.in_angle_brackets():
            shape = _parse_sizes(parser)
            parser.parse_punctuation(",")
            dtype = DType[parser.parse_keyword_in(DType.__members__, " as the element type")]
            extras: dict[str, Any] = {}
            while parser.parse_optional_punctuation(","):
                key = parser.parse_keyword_in(("strides", "device"))
                parser.parse_punctuation("=")
                extras[key] = _parse_sizes(parser) if key == "strides" else parser.parse_str_literal()
            if len(extras.get("strides", shape)) != len(shape):
                parser.raise_error("expected one stride for each dimension")
        return tensor_type(shape, dtype, **extras).data

    def print_parameter(self, printer: Printer) -> None:
        parts = [format_literal(list(self.shape)), self.dtype.name]
        if self.data.strides is not None:
            parts.append(f"strides={format_literal(list(self.data.strides))}")
        if self.data.device is not None:
            parts.append(f"device={format_literal(self.data.device)}")
        printer.print_string(f"<{', '.join(parts)}>")


@irdl_attr_definition
class TensorType(_ShapedType):
    """`!prim.tensor<[s0, 768], bf16>`.

    Strides say how a tensor lies in memory if it is stored, and are left out when contiguous. The device is left out
    when it is the program's own, so that a program moves to another device without a change to its types.
    """

    name = "prim.tensor"

    @property
    def strides(self) -> Shape:
        return self.data.strides or dense_strides(self.shape)

    @property
    def device(self) -> str | None:
        return self.data.device


@irdl_attr_definition
class TileType(_ShapedType):
    """`!kernel.tile<[4, 1024], f32>`: values that one block of a kernel holds in registers."""

    name = "kernel.tile"


@irdl_attr_definition
class NumberType(Data[Any], TypeAttribute):
    """A Python number on the host: `!prim.number<u0>` if it is that size, and `!prim.number<none>` if opaque."""

    name = "prim.number"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Size | None:
        with parser.in_angle_brackets():
            size = LiteralParser(parser).parse()
        if not isinstance(size, int | sympy.Expr | None):
            parser.raise_error("expected a size or none")
        return size

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{format_literal(self.data)}>")


_SCALAR_TYPES: dict[DType, Attribute] = {
    DType.i1: builtin.i1,
    DType.i8: builtin.i8,
    DType.i16: builtin.i16,
    DType.i32: builtin.i32,
    DType.i64: builtin.i64,
    DType.ui8: builtin.IntegerType(8, builtin.Signedness.UNSIGNED),
    DType.f16: builtin.f16,
    DType.bf16: builtin.bf16,
    DType.f32: builtin.f32,
    DType.f64: builtin.f64,
}
_SCALAR_DTYPES = {scalar: dtype for dtype, scalar in _SCALAR_TYPES.items()}


def scalar_type(dtype: DType) -> Attribute:
    return _SCALAR_TYPES[dtype]


def tensor_type(
    shape: Sequence[Size], dtype: DType, strides: Sequence[Size] | None = None, device: str | None = None
) -> TensorType:
    shape = tuple(map(plain, shape))
    strides = None if strides is None or tuple(strides) == dense_strides(shape) else tuple(map(plain, strides))
    return TensorType(_Elements(shape, dtype, strides, device))


def tile_type(shape: Sequence[int], dtype: DType) -> Attribute:
    """A tile, or a scalar where `shape` has no dimensions."""
    return TileType(_Elements(tuple(shape), dtype)) if shape else scalar_type(dtype)


def common_shape(shapes: Iterable[Shape]) -> Shape:
    """The shape that tiles and scalars broadcast to."""
    return tuple(map(max, zip(*filter(None, shapes))))


def has_elements(type_: Attribute) -> bool:
    return isinstance(type_, _ShapedType) or type_ in _SCALAR_DTYPES


def dtype_of(value: SSAValue) -> DType:
    return value.type.dtype if isinstance(value.type, _ShapedType) else _SCALAR_DTYPES[value.type]


def shape_of(value: SSAValue) -> Shape:
    return value.type.shape if isinstance(value.type, _ShapedType) else ()


def type_of(value: SSAValue) -> TensorType:
    """The type of a value that is known to be a tensor."""
    assert isinstance(value.type, TensorType), f"expected a tensor, not {value.type}"
    return value.type


def sizes_in(type_: Attribute) -> Shape:
    """The sizes that the value of this type reveals at run time."""
    if isinstance(type_, NumberType):
        return () if type_.data is None else (type_.data,)
    return type_.shape if isinstance(type_, TensorType) else ()
