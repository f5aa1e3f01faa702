"""`scalar.inline_asm` for Triton, which packs elements into registers itself, but only in tiles of whole packs."""

import ast
import math
from collections.abc import Sequence
from dataclasses import replace

from xdsl.ir import Operation, SSAValue

from ...dialects import kernel, scalar
from ...dialects.asm_signature import Operand, Signature
from ...dialects.inline_asm import InlineAsmOp, inline_asm
from ...ir.builder import Builder, erase_unused
from ...ir.dtypes import DType, signed_int
from ...ir.types import dtype_of, shape_of
from ..printing import fill
from .expressions import type_name


def asm_call(signature: Signature, operands: Sequence[ast.expr]) -> ast.expr:
    dtypes = ", ".join(type_name(output.carrier) for output in signature.outputs)
    return fill(
        f"tl.inline_asm_elementwise(a, b, c, ({dtypes}), is_pure=True, pack={signature.pack})",
        ast.Constant(signature.emitted_asm),
        ast.Constant(signature.emitted_constraints),
        ast.List(list(operands)),
    )


def without_short_packs(function: kernel.FuncOp) -> kernel.FuncOp:
    """The kernel, or a copy in which an asm whose tile is no whole number of packs runs once for each element."""
    if not any(map(_is_short, function.walk())):
        return function
    function = function.clone()
    for op in list(function.walk()):
        if isinstance(op, InlineAsmOp) and _is_short(op) and op.result.uses:
            _run_on_single_elements(op)
    erase_unused(function.body.block)
    return function


def _is_short(op: Operation) -> bool:
    return isinstance(op, InlineAsmOp) and math.prod(shape_of(op.result)) % op.pack != 0


def _run_on_single_elements(op: InlineAsmOp) -> None:
    """Each register becomes an operand of its own. The element goes into all, and its result is in the first."""
    signature, builder = op.signature, Builder.before(op)

    def converted(value: SSAValue, dtype: DType) -> SSAValue:
        """The same low bits."""
        if dtype_of(value) is dtype:
            return value
        if dtype_of(value).is_float:
            value = builder.value(scalar.bitcast(value, signed_int(dtype_of(value).bits)))
        value = builder.value(scalar.cast(value, signed_int(dtype.bits) if dtype.is_float else dtype))
        return builder.value(scalar.bitcast(value, dtype)) if dtype.is_float else value

    operands: list[SSAValue] = []
    for value, operand in zip(op.operands, signature.inputs):
        operands += [converted(value, _register_dtype(operand))] * len(operand.registers)
    single = replace(signature, pack=1, outputs=_by_register(signature.outputs), inputs=_by_register(signature.inputs))
    results = [builder.value(output) for output in inline_asm(single, operands)]
    for sibling in op.siblings:
        first = signature.outputs[sibling.output].registers[0]
        sibling.result.replace_all_uses_with(converted(results[first.number], dtype_of(sibling.result)))


def _register_dtype(operand: Operand) -> DType:
    bits = operand.registers[0].bits
    return operand.carrier if operand.carrier.bits == bits else signed_int(bits)


def _by_register(operands: Sequence[Operand]) -> tuple[Operand, ...]:
    return tuple(
        Operand(_register_dtype(operand), _register_dtype(operand), (register,))
        for operand in operands
        for register in operand.registers
    )
