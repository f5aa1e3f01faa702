"""One thread's lanes of a tile, with the arithmetic of the `scalar` dialect.

CuteDSL's own values will not do. They promote, fold constants as Python would, round `//` down but `%` towards zero,
and differ in this from release to release. So lanes are plain MLIR values.
"""

from collections.abc import Callable, Sequence
from typing import Any

from cutlass import BFloat16, Boolean, Float16, Float32, Int8, Int16, Int32, Int64, Numeric, Uint8
from cutlass._mlir.dialects import arith, llvm

from .lanes import Lane, ir, lazy

Dtype = Any  # a CuteDSL type, such as Float32
Shape = tuple[int, int]  # lanes along the layout's vector axis, which vary fastest, and across it
Operand = Any  # a Tile, or a Python number, which takes the dtype of the other operands

INTEGERS = {8: Int8, 16: Int16, 32: Int32, 64: Int64}


def is_signed(dtype: Dtype) -> bool:
    return dtype not in (Boolean, Uint8)


def _operator(on_floats: Any, signed: Any, unsigned: Any = None, flipped: bool = False) -> Callable[..., "Tile"]:
    def method(self: "Tile", other: Operand) -> "Tile":
        function = on_floats if self.dtype.is_float else signed if is_signed(self.dtype) else unsigned or signed
        return apply(function, other, self) if flipped else apply(function, self, other)

    return method


def _operators(*functions: Any) -> tuple[Callable[..., "Tile"], Callable[..., "Tile"]]:
    return _operator(*functions), _operator(*functions, flipped=True)


def _comparison(on_floats: str, signed: str, unsigned: str) -> Any:
    def method(self: "Tile", other: Operand) -> "Tile":
        if self.dtype.is_float:
            return apply(lambda a, b: arith.cmpf(arith.CmpFPredicate[on_floats], a, b), self, other, dtype=Boolean)
        predicate = arith.CmpIPredicate[signed if is_signed(self.dtype) else unsigned]
        return apply(lambda a, b: arith.cmpi(predicate, a, b), self, other, dtype=Boolean)

    return method


class Tile:
    """A single value is a tile of one lane. An axis with one lane broadcasts."""

    def __init__(self, lanes: Sequence[Lane], dtype: Dtype, shape: Shape = (1, 1)) -> None:
        self.lanes, self.dtype, self.shape = lanes, dtype, shape

    # By these two, CuteDSL carries a tile through loops and out of branches.
    def __extract_mlir_values__(self) -> list[Lane]:
        return list(self.lanes)

    def __new_from_mlir_values__(self, lanes: list[Lane]) -> "Tile":
        return Tile([lane.ir_value() if isinstance(lane, Numeric) else lane for lane in lanes], self.dtype, self.shape)

    __add__, __radd__ = _operators(arith.addf, arith.addi)
    __sub__, __rsub__ = _operators(arith.subf, arith.subi)
    __mul__, __rmul__ = _operators(arith.mulf, arith.muli)
    __truediv__, __rtruediv__ = _operators(arith.divf, None)
    __and__, __rand__ = _operators(None, arith.andi)
    __or__, __ror__ = _operators(None, arith.ori)
    __xor__, __rxor__ = _operators(None, arith.xori)
    __lshift__, __rlshift__ = _operators(None, arith.shli)
    __rshift__, __rrshift__ = _operators(None, arith.shrsi, arith.shrui)
    __eq__: Callable[..., "Tile"] = _comparison("OEQ", "eq", "eq")  # type: ignore[assignment]
    __ne__: Callable[..., "Tile"] = _comparison("UNE", "ne", "ne")  # type: ignore[assignment]
    __lt__, __le__ = _comparison("OLT", "slt", "ult"), _comparison("OLE", "sle", "ule")
    __gt__, __ge__ = _comparison("OGT", "sgt", "ugt"), _comparison("OGE", "sge", "uge")
    __hash__ = object.__hash__

    def __neg__(self) -> "Tile":
        return apply(arith.negf, self) if self.dtype.is_float else 0 - self

    def __invert__(self) -> "Tile":
        return self ^ -1

    def lane(self, position: int) -> "Tile":
        return Tile([self.lanes[position]], self.dtype)

    def part(self, first: int, count: int) -> "Tile":
        lanes = self.lanes[first : first + count]
        return Tile(lanes, self.dtype, (len(lanes), 1))

    def item(self) -> Any:
        """A single value as CuteDSL's own."""
        (lane,) = self.lanes
        return self.dtype(lane)

    def bitcast(self, dtype: Dtype) -> "Tile":
        if dtype.mlir_type == self.dtype.mlir_type:
            return Tile(self.lanes, dtype, self.shape)
        return self._converted(arith.bitcast, dtype)

    def to(self, dtype: Dtype) -> "Tile":
        """Converts as eager does on a GPU, which takes 16-bit floats through f32 and narrow integers through wide."""
        source = self.dtype
        if dtype is source:
            return self
        if source is BFloat16:  # a shift, where a conversion would first have to take the element out of its word
            return (self.bitcast(Int16).zero_extended(Int32) << 16).bitcast(Float32).to(dtype)
        if source is Float16:
            return self._converted(arith.extf, Float32).to(dtype)
        if dtype is Boolean:
            return self != 0
        if dtype in (Float16, BFloat16):
            return self.to(Float32)._rounded_in_pairs(dtype)
        if source.is_float and dtype.is_float:
            return self._converted(arith.extf if dtype.width > source.width else arith.truncf, dtype)
        if source.is_float:
            return self._converted(arith.fptosi, Int64 if dtype in (Int64, Uint8) else Int32).to(dtype)
        if dtype.is_float:
            return self._converted(arith.sitofp if is_signed(source) else arith.uitofp, dtype)
        if dtype.width > source.width:
            return self._converted(arith.extsi, dtype) if is_signed(source) else self.zero_extended(dtype)
        return self._converted(arith.trunci, dtype) if dtype.width < source.width else self.bitcast(dtype)

    def zero_extended(self, dtype: Dtype) -> "Tile":
        return self._converted(arith.extui, dtype) if dtype.width > self.dtype.width else self

    def _converted(self, function: Any, dtype: Dtype) -> "Tile":
        return apply(lambda lane: function(dtype.mlir_type, lane), self, dtype=dtype)

    def _rounded_in_pairs(self, dtype: Dtype) -> "Tile":
        if len(self.lanes) % 2:
            return self._converted(arith.truncf, dtype)
        asm = f"cvt.rn.{'f16' if dtype is Float16 else 'bf16'}x2.f32 $0, $2, $1;"

        def round_pair(first: int) -> list[Lane]:
            return unpack([Tile(inline_asm(asm, "=r,f,f", [Int32], self.lanes[first : first + 2]), Int32)], dtype)

        return Tile(lazy(len(self.lanes), 2, round_pair, self.lanes), dtype, self.shape)


def tile(value: Any) -> Tile:
    """A single value of CuteDSL's own as a tile."""
    return Tile([value.ir_value()], type(value))


def full(value: Any, dtype: Dtype, shape: Shape = (1, 1)) -> Tile:
    if dtype.is_float:
        attribute = ir.FloatAttr.get(dtype.mlir_type, float(value))
    else:
        half = 1 << dtype.width - 1
        attribute = ir.IntegerAttr.get(dtype.mlir_type, (int(value) + half) % (2 * half) - half)
    return broadcast(Tile([arith.constant(dtype.mlir_type, attribute)], dtype), shape)


def broadcast(source: Tile, shape: Shape) -> Tile:
    if source.shape == shape:
        return source
    along, across = source.shape
    origins = [i % along + j % across * along for j in range(shape[1]) for i in range(shape[0])]
    return Tile(lazy(len(origins), 1, lambda at: [source.lanes[origins[at]]], source.lanes), source.dtype, shape)


def alike(*operands: Operand) -> list[Tile]:
    """The operands as tiles of one shape."""
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Tile))
    tiles = [operand if isinstance(operand, Tile) else full(operand, dtype) for operand in operands]
    shape = max(each.shape[0] for each in tiles), max(each.shape[1] for each in tiles)
    return [broadcast(each, shape) for each in tiles]


def apply(function: Callable[..., Lane], *operands: Operand, dtype: Dtype = None) -> Tile:
    """`function` on each lane. The result has the last operand's dtype, unless one is given."""
    tiles = alike(*operands)
    sources = [each.lanes for each in tiles]
    lanes = lazy(len(sources[0]), 1, lambda at: [function(*(source[at] for source in sources))], *sources)
    return Tile(lanes, dtype or tiles[-1].dtype, tiles[0].shape)


def pack(source: Tile, bits: int) -> list[Tile]:
    """The lanes of a tile in integers of `bits` bits, the first in the lowest. Each is at least as wide as a lane."""
    word_type, narrow = INTEGERS[bits], source.to(Int8) if source.dtype is Boolean else source
    width = narrow.dtype.width
    wide, words = narrow.bitcast(INTEGERS[width]).zero_extended(word_type), []
    for position in range(len(wide.lanes)):
        shift = position * width % bits
        words.append(words.pop() | wide.lane(position) << shift if shift else wide.lane(position))
    return words


def unpack(words: Sequence[Tile], dtype: Dtype) -> list[Lane]:
    """The inverse of `pack`, with as many lanes as the words hold."""
    width, lanes = max(dtype.width, 8), []
    for word in words:
        for shift in range(0, word.dtype.width, width):
            bits = (word >> shift if shift else word).to(INTEGERS[width])
            lanes += (bits != 0 if dtype is Boolean else bits.bitcast(dtype)).lanes
    return lanes


def inline_asm(
    asm: str, constraints: str, results: Sequence[Dtype], operands: Sequence[Lane], is_pure: bool = True
) -> list[Lane]:
    """One run of a piece of PTX, on registers."""
    types = [dtype.mlir_type for dtype in results]
    returned = llvm.StructType.get_literal(types) if len(types) > 1 else types[0] if types else None  # type: ignore[attr-defined]
    value = llvm.inline_asm(returned, list(operands), asm, constraints, has_side_effects=not is_pure)
    if len(types) > 1:
        return [llvm.extractvalue(type_, value, [position]) for position, type_ in enumerate(types)]  # type: ignore[arg-type]
    return [value] if types else []
