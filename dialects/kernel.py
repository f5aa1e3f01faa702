"""The `kernel` dialect: what one block of a GPU kernel does, written on tiles. Loops and branches are `scf`'s.

Tiles of one kernel have one rank, and broadcast against each other and against scalars. Reductions and scans run
along the last axis. Offsets count elements.
"""

import math
from typing import ClassVar, Literal

from xdsl.ir import Attribute, Data, Dialect, SSAValue, TypeAttribute
from xdsl.irdl import (
    irdl_attr_definition,
    operand_def,
    opt_operand_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.traits import IsolatedFromAbove, NoTerminator, Pure

from ..ir.dtypes import DType
from ..ir.op import Op, define, require, setting
from ..ir.types import TileType, dtype_of, scalar_type, shape_of, tile_type
from .scalar import check_combine


@irdl_attr_definition
class BufferType(Data[DType], TypeAttribute):
    """`!kernel.buffer<f32>`: a pointer to memory."""

    name = "kernel.buffer"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> DType:
        with parser.in_angle_brackets():
            return DType[parser.parse_keyword_in(DType.__members__, " as the element type")]

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data}>")


def element_type(buffer: SSAValue) -> DType:
    assert isinstance(buffer.type, BufferType)
    return buffer.type.data


def reduced_type(value: SSAValue) -> Attribute:
    """The type of one element for each row of a tile."""
    shape = shape_of(value)
    return tile_type((*shape[:-1], 1) if len(shape) > 1 else (), dtype_of(value))


def has_atomic(combine: str | None, dtype: DType) -> bool:
    return dtype.bits >= 32 and (combine == "add" or (combine in ("max", "min") and dtype.is_int))


def words_in(dtypes: list[DType]) -> int:
    """The i64 words in a slot of a look-back workspace. Each holds a flag and 32 bits of one value."""
    return sum(2 if dtype.bits == 64 else 1 for dtype in dtypes)


@define
class FuncOp(Op):
    """A kernel. Its arguments are buffers, then sizes. `strategy` records the schedule that it was built from.

    Each `cluster` consecutive blocks run together, and can share a reduction.

    Three settings tune the back end without changing what the kernel does: the most `registers` that a thread may use,
    the `run` of consecutive lanes that it should hold, and how many `stages` of a loop load at once for a `dot`.

    A CuteDSL kernel has one layout for all its tiles, with `threads` along each axis. Along `vector_axis`, a thread
    holds `vector` consecutive lanes and thread numbers vary fastest. The pattern repeats to fill a tile.
    """

    name = "kernel.func"
    LABEL: ClassVar[str | None] = "sym_name"

    body = region_def("single_block")
    sym_name: str = setting()
    strategy: str = setting()
    warps: Literal[1, 2, 4, 8, 16, 32] = setting()
    registers: int | None = setting(None)
    run: Literal[8, 16] | None = setting(None)
    stages: int | None = setting(None)
    cluster: Literal[1, 2, 3, 4, 5, 6, 7, 8] = setting(1)
    backend: Literal["triton", "cutedsl"] = setting("triton")
    threads: list[int] = setting([])
    vector: Literal[1, 2, 4, 8, 16] = setting(1)
    vector_axis: Literal[0, 1] = setting(0)
    traits = traits_def(IsolatedFromAbove(), NoTerminator())

    def check(self) -> None:
        is_distributed = self.backend == "cutedsl" and self.strategy != "template"
        require(bool(self.threads) == is_distributed, "a generated CuteDSL kernel, and no other, has a layout")
        if self.threads:
            is_whole = min(self.threads) > 0 and math.prod(self.threads) == 32 * self.warps
            require(is_whole and self.vector_axis < len(self.threads), "the layout must place each thread once")
        require(24 <= (self.registers or 24) <= 255, "a thread has from 24 to 255 registers")
        require(self.stages is None or self.stages > 0, "needs at least one stage")
        types = list(self.body.block.arg_types)
        sizes = types[sum(isinstance(type_, BufferType) for type_ in types) :]
        require(all(type_ == scalar_type(DType.i64) for type_ in sizes), "takes buffers, then sizes of type i64")


class _PureOp(Op):
    REMOVABLE: ClassVar[bool] = True

    traits = traits_def(Pure())


@define
class ProgramIdOp(_PureOp):
    """The number of this block. The grid has one axis, because only CUDA's first can pass 65,535."""

    name = "kernel.program_id"

    result = result_def(scalar_type(DType.i32))


@define
class RangeOp(_PureOp):
    """0, 1, 2, ... along one axis."""

    name = "kernel.range"

    result = result_def(TileType)

    def check(self) -> None:
        require(dtype_of(self.result) is DType.i32, "the result must be i32")
        require(sum(size > 1 for size in shape_of(self.result)) <= 1, "only one axis may be longer than 1")


@define
class BroadcastOp(_PureOp):
    name = "kernel.broadcast"

    source = operand_def()
    result = result_def(TileType)

    def check(self) -> None:
        require(_fits(self.source, self.result), "the source must broadcast to the result")
        require(dtype_of(self.source) is dtype_of(self.result), "the dtypes must agree")


@define
class TransposeOp(_PureOp):
    name = "kernel.transpose"

    source = operand_def(TileType)
    result = result_def(TileType)

    def check(self) -> None:
        swapped = tile_type(shape_of(self.source)[::-1], dtype_of(self.source))
        require(len(shape_of(self.source)) == 2 and self.result.type == swapped, "swaps the two axes of a tile")


class _ResizingOp(_PureOp):
    """An op that changes a tile's length along `axis`."""

    axis: Literal[0, 1] = setting()

    def check_lengths(self, short: SSAValue, long: SSAValue, factor: int) -> None:
        shape = [size * factor if axis == self.axis else size for axis, size in enumerate(shape_of(short))]
        require(len(shape) == 2 and long.type == tile_type(shape, dtype_of(short)), "the tiles' types do not agree")


@define
class RepeatOp(_ResizingOp):
    """Each element so many `times` over: `a, b` becomes `a, a, b, b`."""

    name = "kernel.repeat"

    source = operand_def(TileType)
    result = result_def(TileType)
    times: int = setting()

    def check(self) -> None:
        self.check_lengths(self.source, self.result, self.times)


@define
class InterleaveOp(_ResizingOp):
    """The elements of two tiles in turn: `a, b` and `c, d` become `a, c, b, d`."""

    name = "kernel.interleave"

    even = operand_def(TileType)
    odd = operand_def(TileType)
    result = result_def(TileType)

    def check(self) -> None:
        for part in self.operands:
            self.check_lengths(part, self.result, 2)


@define
class DealOp(_ResizingOp):
    """The inverse of `interleave`."""

    name = "kernel.deal"

    source = operand_def(TileType)
    even = result_def(TileType)
    odd = result_def(TileType)

    def check(self) -> None:
        for part in self.results:
            self.check_lengths(part, self.source, 2)


@define
class DotOp(_PureOp):
    """`accumulator + left @ right` in f32, summed in any order. With `tf32`, f32 operands may be rounded to 11 bits."""

    name = "kernel.dot"

    left = operand_def(TileType)
    right = operand_def(TileType)
    accumulator = operand_def(TileType)
    result = result_def(TileType)
    tf32: bool = setting(False)

    def check(self) -> None:
        require(all(len(shape_of(value)) == 2 for value in self.operands), "works on tiles of two axes")
        (rows, depth), (other_depth, columns) = shape_of(self.left), shape_of(self.right)
        require(depth == other_depth and min(rows, depth, columns) >= 16, "sizes must agree, and be at least 16")
        dtype = dtype_of(self.left)
        require(dtype.math_type is DType.f32 and dtype_of(self.right) is dtype, "multiplies f16, bf16 or f32")
        total = tile_type((rows, columns), DType.f32)
        require(self.accumulator.type == self.result.type == total, "the accumulator and result are f32 products")


def _fits(value: SSAValue, whole: SSAValue) -> bool:
    own, full = shape_of(value), shape_of(whole)
    return not own or (len(own) == len(full) and all(size in (1, other) for size, other in zip(own, full)))


class _AccessOp(Op):
    """An op that touches `buffer[offset]`, in the lanes where its mask, if it has one, holds.

    A `width` promises that each aligned group of so many lanes along the kernel's `vector_axis` has one mask, and lies
    in memory in order, from an offset that is a multiple of the width. A `ragged` mask may differ within a group.
    """

    width: Literal[1, 2, 4, 8, 16] = setting(1)
    ragged: bool = setting(False)

    def check_access(self, value: SSAValue, mask: SSAValue | None) -> None:
        buffer, offset = self.operands[:2]
        require(dtype_of(offset) in (DType.i32, DType.i64), "the offset must be i32 or i64")
        require(dtype_of(value) is element_type(buffer), "the value must have the buffer's dtype")
        require(_fits(value, offset), "the value must broadcast to the offset")
        require(mask is None or (dtype_of(mask) is DType.i1 and _fits(mask, offset)), "the mask does not fit")


@define
class LoadOp(_AccessOp):
    """Masked lanes get an unspecified value, unless they are `zeroed`."""

    name = "kernel.load"
    REMOVABLE: ClassVar[bool] = True

    buffer = operand_def(BufferType)
    offset = operand_def()
    mask = opt_operand_def()
    result = result_def()
    zeroed: bool = setting(False)

    def check(self) -> None:
        self.check_access(self.result, self.mask)
        require(shape_of(self.result) == shape_of(self.offset), "the result must have the offset's shape")


@define
class StoreOp(_AccessOp):
    name = "kernel.store"

    buffer = operand_def(BufferType)
    offset = operand_def()
    value = operand_def()
    mask = opt_operand_def()

    def check(self) -> None:
        self.check_access(self.value, self.mask)


@define
class AtomicOp(_AccessOp):
    """Combines a value into memory, and gives what was there before. It orders no other access."""

    name = "kernel.atomic"

    buffer = operand_def(BufferType)
    offset = operand_def()
    value = operand_def()
    mask = opt_operand_def()
    result = result_def()
    combine: Literal["add", "max", "min"] = setting()

    def check(self) -> None:
        self.check_access(self.value, self.mask)
        self.check_access(self.result, None)
        require(has_atomic(self.combine, dtype_of(self.value)), f"there is no atomic {self.combine} of this dtype")


@define
class SharedOp(Op):
    """`size` elements of uninitialised memory that belong to this block. Only CuteDSL has it."""

    name = "kernel.shared"
    UNNAMED: ClassVar[str | None] = "size"

    result = result_def(BufferType)
    size: int = setting()

    def check(self) -> None:
        require(self.size > 0 and isinstance(self.parent_op(), FuncOp), "needs a size, and a place outside any loop")


@define
class BarrierOp(Op):
    """Lets the accesses to shared memory that follow see those that came before."""

    name = "kernel.barrier"


@define
class PrefetchOp(Op):
    """A hint that `buffer[offset]` will be loaded soon. It has no other effect, wherever it points.

    Of each `width` lanes along the kernel's `vector_axis`, only the first need be asked for.
    """

    name = "kernel.prefetch"

    buffer = operand_def(BufferType)
    offset = operand_def()
    width: Literal[1, 2, 4, 8, 16] = setting(1)

    def check(self) -> None:
        require(dtype_of(self.offset) in (DType.i32, DType.i64), "the offset must be i32 or i64")


@define
class FlagOp(Op):
    """Sets the first i32 of a buffer if the condition holds in any lane: how a kernel reports a bad index."""

    name = "kernel.flag"

    buffer = operand_def(BufferType(DType.i32))
    condition = operand_def()

    def check(self) -> None:
        require(dtype_of(self.condition) is DType.i1, "the condition must be i1")


class _CombiningOp(_PureOp):
    inputs = var_operand_def(TileType)
    outputs = var_result_def()
    combine = region_def("single_block")
    traits = traits_def(Pure(), IsolatedFromAbove())

    def check(self) -> None:
        require(len({shape_of(value) for value in self.inputs}) == 1, "needs inputs of one shape")
        check_combine(self.combine.block, [dtype_of(value) for value in self.inputs])


@define
class ReduceOp(_CombiningOp):
    """Combines each row, in an order that is unspecified but the same on every run.

    With `cluster`, a row goes on through all the blocks of the cluster, and each of them gets the result.
    """

    name = "kernel.reduce"

    cluster: bool = setting(False)

    def check(self) -> None:
        super().check()
        require(self.result_types == tuple(map(reduced_type, self.inputs)), "each result has one element for each row")


@define
class ScanOp(_CombiningOp):
    """The running combination along each row, with operands in the order of the scan."""

    name = "kernel.scan"

    reverse: bool = setting(False)

    def check(self) -> None:
        super().check()
        require(self.result_types == self.operand_types, "the results must have the inputs' types")


@define
class SortOp(_PureOp):
    """Each row of integers in rising order."""

    name = "kernel.sort"

    source = operand_def(TileType)
    result = result_def(TileType)

    def check(self) -> None:
        require(self.result.type == self.source.type and dtype_of(self.source).is_int, "takes and gives integers")


@define
class ExtractOp(_PureOp):
    """The element at one position of each row, or an unspecified value if there is no such position."""

    name = "kernel.extract"

    source = operand_def(TileType)
    position = operand_def(scalar_type(DType.i32))
    result = result_def()

    def check(self) -> None:
        require(self.result.type == reduced_type(self.source), "the result has one element for each row")


@define
class OpaqueOp(_PureOp):
    """Its source, which the assembler cannot see through, so what is computed from it is computed anew."""

    name = "kernel.opaque"

    source = operand_def(TileType)
    result = result_def(TileType)

    def check(self) -> None:
        require(self.result.type == self.source.type, "the result must have the source's type")


@define
class PublishOp(Op):
    """Puts values in the slot that starts at `offset`, for other blocks to find. The slot must still be zero."""

    name = "kernel.publish"

    workspace = operand_def(BufferType(DType.i64))
    offset = operand_def()
    values = var_operand_def()

    def check(self) -> None:
        require(self.values and all(_fits(value, self.offset) for value in self.values), "values must fit the offset")


@define
class LookbackOp(Op):
    """Waits until the slots that start at `offset` are published, and gives their values. Masked lanes do not wait."""

    name = "kernel.lookback"

    workspace = operand_def(BufferType(DType.i64))
    offset = operand_def(TileType)
    mask = operand_def()
    values = var_result_def(TileType)

    def check(self) -> None:
        require(all(shape_of(value) == shape_of(self.offset) for value in self.values), "shapes must agree")
        require(dtype_of(self.mask) is DType.i1 and _fits(self.mask, self.offset), "the mask does not fit")


KERNEL = Dialect(
    "kernel",
    [
        *(FuncOp, ProgramIdOp, RangeOp, BroadcastOp, LoadOp, StoreOp, AtomicOp, PrefetchOp, FlagOp),
        *(SharedOp, BarrierOp, ReduceOp, ScanOp, SortOp, ExtractOp, OpaqueOp, PublishOp, LookbackOp),
        *(TransposeOp, RepeatOp, InterleaveOp, DealOp, DotOp),
    ],
    [BufferType, TileType],
)
