"""Products of f32 on the tensor cores, to f32's precision: each operand is the exact sum of three parts in bf16."""

from xdsl.ir import SSAValue

from ...ir.dtypes import DType
from ...ir.types import dtype_of, shape_of
from ..tile.writer import Values, Writer, named

PARTS = 3
_UPPER_HALF = -(1 << 16)


def in_parts(writer: Writer, tile: SSAValue) -> Values:
    """The largest first. Cutting bits off, unlike rounding, cannot overflow, and gives all parts one sign."""
    if dtype_of(tile) is not DType.f32:
        return [tile]
    parts = []
    for _ in range(PARTS):
        part = writer.bitcast(writer.apply("and", writer.bitcast(tile, DType.i32), _UPPER_HALF), DType.f32)
        parts.append(named(writer.cast(part, DType.bf16), "part"))
        tile = writer.apply("sub", tile, part)
    return parts


def multiply_parts(writer: Writer, left: Values, right: Values, total: SSAValue | None = None) -> SSAValue:
    shape = shape_of(left[0])[0], shape_of(right[0])[1]
    small = zeros = writer.broadcast(writer.constant(0.0, DType.f32), shape)
    if len(left) == 1:
        return writer.dot(left[0], right[0], total or zeros)
    for own, other in ((2, 0), (1, 1), (0, 2), (1, 0), (0, 1)):
        small = writer.dot(left[own], right[other], small)
    # An infinity has NaNs for its lesser parts. The tensor cores round down, so the long total is kept out of them.
    product = writer.dot(left[0], right[0], writer.apply("select", writer.apply("eq", small, small), small, 0.0))
    return product if total is None else writer.apply("add", total, product)
