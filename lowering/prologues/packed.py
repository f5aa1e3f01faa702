"""The `pack-conversions` pass: bytes to floats, two at a time, in the loop of a product.

It does not look for particular ops. It works out what a value is for each of the 256 bytes that it may come from, and
looks for a few instructions that give that table.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from ...dialects import kernel, scalar
from ...dialects.inline_asm import InlineAsmOp
from ...dialects.program import launches_of, target_of, top_level
from ...ir.builder import Builder, erase_unused
from ...ir.dtypes import DType, Number
from ...ir.op import name_value, source_of
from ...ir.remarks import remark
from ...ir.types import dtype_of, shape_of
from ..evaluate import constant_behind, evaluate
from .decoders import Decoder, find_decoder
from .values import masked_byte


@dataclass(frozen=True)
class PackConversions(ModulePass):
    """Converts small integers and 8-bit floats for a product by bit operations on pairs, where that is exact."""

    name = "pack-conversions"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        capability, launches = target_of(op).capability, launches_of(op)
        for function in top_level(op, kernel.FuncOp):
            dots = {dot.parent: dot for dot in function.walk() if isinstance(dot, kernel.DotOp) and dot.parent}
            for block, dot in dots.items():
                for name in dict.fromkeys(_pack(block, capability, _bytes_together(dot, function, capability))):
                    where = next(map(source_of, launches.get(function.sym_name, [])), None)
                    remark(self.name, f"{function.sym_name} converts {name} in pairs", where)


def _bytes_together(dot: kernel.DotOp, function: kernel.FuncOp, capability: int) -> int:
    """How many neighbours along the sum a thread holds in one register. Hopper's instruction for 64 rows has fewer."""
    return 2 if capability == 90 and shape_of(dot.left)[0] >= 64 and function.warps >= 4 else 4


@dataclass(frozen=True)
class _Table:
    byte: SSAValue
    values: Sequence[Number]  # for the bits 0, 1, ... of the byte


def _pack(block: Block, capability: int, pack: int) -> list[str]:
    tables: dict[SSAValue, _Table] = {}
    for op in block.ops:
        for value in op.results:
            if table := _tabulate(op, tables) or _as_byte(value):
                tables[value] = table
    found = []
    for op in list(reversed(block.ops)):  # so that each replacement takes in as much as it can
        if op.results and op.results[0].uses and op.results[0] in tables and dtype_of(op.results[0]).is_float:
            table, dtype = tables[op.results[0]], dtype_of(op.results[0])
            narrow = DType.f16 if dtype is DType.f32 else dtype
            if shape_of(table.byte) and (decoder := find_decoder(table.values, narrow, capability)):
                _replace(op, table.byte, decoder, pack)
                found.append(decoder.name)
                erase_unused(block)
    return found


def _as_byte(value: SSAValue) -> _Table | None:
    dtype = dtype_of(value)
    if dtype.is_int and dtype.bits == 8:
        return _Table(value, [dtype.convert(bits) for bits in range(256)])
    return None if (mask := masked_byte(value)) is None else _Table(value, range(mask + 1))


def _tabulate(op: Operation, tables: dict[SSAValue, _Table]) -> _Table | None:
    """The op's result for each byte, if its operands are constants or come from one byte."""
    known = [tables[operand] for operand in op.operands if operand in tables]
    if not isinstance(op, scalar.ElementwiseOp) or len({table.byte for table in known}) != 1:
        return None
    columns = []
    for operand in op.operands:
        if operand in tables:
            columns.append(tables[operand].values)
        elif not shape_of(operand) and (known_number := constant_behind(operand, depth=6)) is not None:
            columns.append([known_number] * len(known[0].values))
        else:
            return None
    results = [result for numbers in zip(*columns) if (result := evaluate(op, *numbers)) is not None]
    return _Table(known[0].byte, results) if len(results) == len(known[0].values) else None


def _replace(op: Operation, byte: SSAValue, decoder: Decoder, pack: int) -> None:
    builder, old = Builder.before(op), op.results[0]
    if dtype_of(byte).bits > 8:
        byte = builder.value(scalar.cast(byte, DType.ui8))
    type_ = scalar.elementwise_type([byte], decoder.dtype)
    new = builder.value(InlineAsmOp.make([byte], [type_], **decoder.settings(pack)))
    for dtype in (DType.f32, dtype_of(old)) if dtype_of(old) is not decoder.dtype else ():
        new = new if dtype_of(new) is dtype else builder.value(scalar.cast(new, dtype))
    old.replace_all_uses_with(name_value(new, old.name_hint))
