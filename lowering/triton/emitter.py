"""Prints a `kernel.func` as a Python file for Triton. All decisions are already in the IR."""

import ast
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from ...dialects import kernel, scalar
from ...dialects.inline_asm import InlineAsmOp, asms_in
from ...dialects.scalar_table import spell
from ...ir.dtypes import DType, signed_int
from ...ir.errors import StepwellError
from ...ir.op import source_of, structural_key
from ...ir.origins import tracked
from ...ir.types import dtype_of, shape_of
from ..printing import FunctionPrinter, Names, describe, fill
from .expressions import constant, has_literal, is_infix, is_typed_as, literal, pointer_name, type_name
from .helpers import HELPERS, waiting_function
from .inline_asm import asm_call, without_short_packs

_RESERVED = {"tl", "triton", "libdevice", *HELPERS}


def emit_kernel(function: kernel.FuncOp) -> dict[str, Any]:
    function, file = without_short_packs(function), _File()
    name = file.names.fresh(function.sym_name)
    printer = _Function(file)
    arguments = function.body.block.args
    parameters = [printer.declare(argument) for argument in arguments]
    printer.print_block(function.body.block)
    lanes = max((shape_of(op.result) for op in function.walk() if isinstance(op, kernel.RangeOp)), default=())
    if function.run and len(lanes) == 1:
        printer.line(f"{file.helper('hold_runs')}({parameters[0]}, {lanes[0]}, tl.int{128 // function.run})")
    types = [
        pointer_name(value.type.data) if isinstance(value.type, kernel.BufferType) else "i64" for value in arguments
    ]
    forbids_fma = any(isinstance(op, scalar.TableOp) and op.exact and op.SPEC.name == "mul" for op in function.walk())
    options = {"num_warps": function.warps, "maxnreg": function.registers, "enable_fp_fusion": not forbids_fma}
    return {
        "name": name,
        "backend": "triton",
        "strategy": function.strategy,
        "source": file.text(printer.text(name, parameters)),
        "signature": dict(zip(parameters, types)),
        "options": options | ({"num_stages": function.stages} if function.stages else {}),
        "asms": asms_in(function),
    }


class _File:
    def __init__(self) -> None:
        self.names = Names(_RESERVED)
        self.definitions: dict[str, str] = {}
        self.uses_libdevice = False
        self._combines: dict[Hashable, str] = {}
        self._waits: dict[int, str] = {}

    def helper(self, name: str) -> str:
        self.definitions[name] = HELPERS[name].strip()
        return name

    def wait(self, words: int) -> str:
        """The name of a function that waits for a slot of so many words."""
        if words not in self._waits:
            name = self._waits[words] = self.names.fresh("wait")
            self.definitions[name] = waiting_function(name, words)
        return self._waits[words]

    def combine(self, op: Operation) -> str:
        """The name of a function for the combine region of `op`."""
        block = op.regions[0].block
        key = structural_key(op)[-1]  # type: ignore[index]
        if key not in self._combines:
            suffix = scalar.single_op_of(block) or len(self._combines) + 1
            name = self._combines[key] = self.names.fresh(f"combine_{suffix}")
            printer = _Function(self)
            parameters = [printer.declare(argument) for argument in block.args]
            printer.print_block(block)
            self.definitions[name] = printer.text(name, parameters)
        return self._combines[key]

    def text(self, kernel_text: str) -> str:
        imports = ["import triton", "import triton.language as tl"]
        imports += ["from triton.language.extra import libdevice"] * self.uses_libdevice
        return "\n\n\n".join(["\n".join(imports), *self.definitions.values(), kernel_text]) + "\n"


class _Function(FunctionPrinter):
    def __init__(self, file: _File) -> None:
        super().__init__(file.names)
        self.file = file

    def text(self, name: str, parameters: list[str]) -> str:
        return f"@triton.jit\n{self.definition(name, parameters)}"

    def repeats_operands(self, op: Operation) -> bool:
        if op.results and _is_base_plus_lanes(op.results[0]):
            return True
        return isinstance(op, kernel.PublishOp | kernel.LookbackOp | scf.ForOp)

    def of(self, value: SSAValue) -> ast.expr:
        """An expression that has the value's own dtype."""
        known = scalar.constant_of(value)
        return self.expressions[value] if known is None else constant(known, dtype_of(value), shape_of(value))

    def beside(self, value: SSAValue, infix: bool = True) -> ast.expr:
        """An expression for a value that stands beside a tensor of its dtype, where a plain number often does."""
        known = scalar.constant_of(value)
        is_plain = (
            known is not None
            and not shape_of(value)
            and (has_literal if infix else is_typed_as)(known, dtype_of(value))
        )
        return literal(known) if is_plain and known is not None else self.of(value)

    def operands(self, values: Sequence[SSAValue], infix: bool) -> list[ast.expr]:
        anchor = next((value for value in values if scalar.constant_of(value) is None), None)
        return [self.of(value) if anchor is None else self.beside(value, infix) for value in values]

    def pointer(self, buffer: SSAValue, offset: SSAValue) -> ast.expr:
        if _is_base_plus_lanes(offset):
            return fill("a + b + c", self.of(buffer), *map(self.beside, offset.owner.operands))  # type: ignore[union-attr]
        return (
            self.of(buffer) if scalar.constant_of(offset) == 0 else fill("a + b", self.of(buffer), self.beside(offset))
        )

    def print_block(self, block: Block, results: Sequence[str] = ()) -> None:
        for op in tracked(block.ops, self.lines):
            if isinstance(op, scf.YieldOp):
                if results:
                    self.assign(results, self.tuple_of(op.operands))
            elif isinstance(op, scalar.ElementwiseOp) and not isinstance(op, InlineAsmOp):
                if not isinstance(op, scalar.ConstantOp) and not _is_base_plus_lanes(op.result):
                    self.define(op.result, self._elementwise(op), describe(op))
            elif (method := getattr(self, f"_{op.name.replace('.', '_')}", None)) is not None:
                method(op)
            else:
                raise StepwellError(f"Triton has no form of {op.name}", source_of(op))

    def _elementwise(self, op: scalar.ElementwiseOp) -> ast.expr:
        dtype = dtype_of(op.result)
        if isinstance(op, scalar.CastOp):
            return fill("a != 0" if dtype is DType.i1 else f"a.to({type_name(dtype)})", self.of(op.source))
        if isinstance(op, scalar.BitcastOp):
            return fill(f"a.to({type_name(dtype)}, bitcast=True)", self.of(op.source))
        if isinstance(op, scalar.SelectOp):
            return fill("tl.where(a, b, c)", self.of(op.condition), *self.operands(op.operands[1:], infix=True))
        assert isinstance(op, scalar.TableOp)
        operand_type = dtype_of(op.operands[0])
        fast = op.SPEC.triton_fast if operand_type is DType.f32 and not op.exact else None
        template = fast or spell(op.SPEC.triton, operand_type)
        self.file.uses_libdevice |= "libdevice." in template
        if op.SPEC.name in HELPERS and template.startswith(op.SPEC.name):
            self.file.helper(op.SPEC.name)
        return fill(template, *self.operands(op.operands, is_infix(template)))

    def _scalar_inline_asm(self, op: InlineAsmOp) -> None:
        if op.result not in self.expressions:  # or a sibling came first
            call = asm_call(op.signature, list(map(self.of, op.operands)))
            self.assign(self.declare_outputs(op), call)

    def _scalar_yield(self, op: scalar.YieldOp) -> None:
        self.line(f"return {', '.join(ast.unparse(self.of(value)) for value in op.operands)}")

    def _scf_if(self, op: scf.IfOp) -> None:
        results = [self.declare(result, "chosen") for result in op.results]
        with self.indented(f"if {ast.unparse(self.of(op.cond))}:"):
            self.print_block(op.true_region.block, results)
        if op.false_region.blocks:
            with self.indented("else:"):
                self.print_block(op.false_region.block, results)

    def _scf_for(self, op: scf.ForOp) -> None:
        counter, *arguments = op.body.block.args
        carried = [self.declare(argument, "carried") for argument in arguments]
        for name, initial, result in zip(carried, op.iter_args, op.results):
            self.assign([name], self.of(initial))
            self.expressions[result] = ast.Name(name)
        bounds = [self.beside(value, infix=False) for value in (op.lb, op.ub, op.step) if isinstance(value, SSAValue)]
        with self.indented(f"for {self.declare(counter)} in {ast.unparse(fill('range(a, b, c)', *bounds))}:"):
            self.print_block(op.body.block, carried)

    def _kernel_program_id(self, op: kernel.ProgramIdOp) -> None:
        self.define(op.result, fill("tl.program_id(0)"))

    def _kernel_range(self, op: kernel.RangeOp) -> None:
        shape = shape_of(op.result)
        axis = shape.index(max(shape))
        subscript = f"[{', '.join(':' if dim == axis else 'None' for dim in range(len(shape)))}]" * (len(shape) > 1)
        self.define(op.result, fill(f"tl.arange(0, {max(shape)}){subscript}"))

    def _kernel_broadcast(self, op: kernel.BroadcastOp) -> None:
        known, shape = scalar.constant_of(op.source), shape_of(op.result)
        if known is not None:
            self.define(op.result, constant(known, dtype_of(op.result), shape), "filled")
        else:
            self.define(op.result, fill(f"tl.broadcast_to(a, {list(shape)})", self.of(op.source)))

    def _kernel_transpose(self, op: kernel.TransposeOp) -> None:
        self.define(op.result, fill("tl.trans(a)", self.of(op.source)))

    def _resized(self, helper: str, op: Any, *arguments: int) -> None:
        listed = ", ".join(["a", "b"][: len(op.operands)] + list(map(str, (*arguments, op.axis))))
        call = fill(f"{self.file.helper(helper)}({listed})", *map(self.of, op.operands))
        self.assign([self.declare(result, helper + "_result") for result in op.results], call)

    def _kernel_repeat(self, op: kernel.RepeatOp) -> None:
        self._resized("repeat", op, op.times)

    def _kernel_interleave(self, op: kernel.InterleaveOp) -> None:
        self._resized("interleave", op)

    def _kernel_deal(self, op: kernel.DealOp) -> None:
        self._resized("deal", op)

    def _kernel_dot(self, op: kernel.DotOp) -> None:
        call = "tl.dot(a, b, c)"
        if dtype_of(op.left) is DType.f32:
            call = f"{self.file.helper('dot_tf32')}(a, b, c)" if op.tf32 else "tl.dot(a, b, c, input_precision='ieee')"
        self.define(op.result, fill(call, *map(self.of, op.operands)), "product")

    def _access(self, function: str, op: Any, *values: SSAValue | None, options: str = "") -> ast.expr:
        operands = [self.pointer(op.buffer, op.offset), *(self.of(value) for value in values if value is not None)]
        return fill(f"tl.{function}({', '.join('abc'[: len(operands)])}{options})", *operands)

    def _kernel_load(self, op: kernel.LoadOp) -> None:
        expression = self._access("load", op, op.mask, options=", other=0" if op.zeroed and op.mask else "")
        if isinstance(op.next_op, scf.YieldOp) and op.result.has_one_use():
            self.expressions[op.result] = expression
        else:
            self.assign([self.declare(op.result, "loaded")], expression)

    def _kernel_store(self, op: kernel.StoreOp) -> None:
        self.line(ast.unparse(self._access("store", op, op.value, op.mask)))

    def _kernel_atomic(self, op: kernel.AtomicOp) -> None:
        expression = self._access(f"atomic_{op.combine}", op, op.value, op.mask, options=", sem='relaxed'")
        if op.result.uses:
            self.assign([self.declare(op.result, "previous")], expression)
        else:
            self.line(ast.unparse(expression))

    def _kernel_prefetch(self, op: kernel.PrefetchOp) -> None:
        self.line(ast.unparse(fill(f"{self.file.helper('prefetch')}(a)", self.pointer(op.buffer, op.offset))))

    def _kernel_flag(self, op: kernel.FlagOp) -> None:
        self.line(
            ast.unparse(fill(f"{self.file.helper('raise_flag')}(a, b)", self.of(op.buffer), self.of(op.condition)))
        )

    def _kernel_reduce(self, op: kernel.ReduceOp) -> None:
        if op.cluster:
            raise StepwellError("Triton cannot reduce across a cluster", source_of(op))
        axis = len(shape_of(op.inputs[0])) - 1
        keep = ", keep_dims=True" * (axis > 0)
        call = f"tl.sum(a, {axis}{keep})" if _is_sum(op) else f"tl.reduce(a, {axis}, {self.file.combine(op)}{keep})"
        expression = fill(call, self.tuple_of(op.inputs))
        self.assign([self.declare(result, "total") for result in op.results], expression)

    def _kernel_scan(self, op: kernel.ScanOp) -> None:
        axis, reverse = len(shape_of(op.inputs[0])) - 1, ", reverse=True" * op.reverse
        call = (
            f"tl.cumsum(a, {axis}{reverse})"
            if _is_sum(op)
            else f"tl.associative_scan(a, {axis}, {self.file.combine(op)}{reverse})"
        )
        expression = fill(call, self.tuple_of(op.inputs))
        self.assign([self.declare(result, "scanned") for result in op.results], expression)

    def _kernel_sort(self, op: kernel.SortOp) -> None:
        shape, function = shape_of(op.source), op.parent_op()
        call = "tl.sort(a)"
        if len(shape) == 1 and isinstance(function, kernel.FuncOp):
            call = f"{self.file.helper('sort_row')}(a, {shape[0].bit_length() - 1}, {32 * function.warps})"
        self.assign([self.declare(op.result, "ordered")], fill(call, self.of(op.source)))

    def _kernel_extract(self, op: kernel.ExtractOp) -> None:
        shape, dtype = shape_of(op.source), dtype_of(op.source)
        axis = len(shape) - 1
        lanes = f"tl.arange(0, {shape[-1]}){'[None, :]' * axis}"
        # Summing bits rather than floats keeps the sign of a zero.
        total = f"tl.sum(tl.where({lanes} == b, {_to_bits('a', dtype)}, 0), {axis}{', keep_dims=True' * axis})"
        expression = fill(_from_bits(total, dtype), self.of(op.source), self.beside(op.position))
        self.assign([self.declare(op.result, "last")], expression)

    def _slot(self, op: kernel.PublishOp | kernel.LookbackOp) -> Iterator[str]:
        """The pointers to the words of a slot, one after another."""
        self.assign([name := self.fresh("slot")], self.pointer(op.workspace, op.offset))
        words = kernel.words_in([dtype_of(value) for value in op.values])
        return iter([name, *(f"{name} + {word}" for word in range(1, words))])

    def _kernel_publish(self, op: kernel.PublishOp) -> None:
        pointers = self._slot(op)
        for value in op.values:
            bits = _to_bits("a", dtype_of(value))
            for part in (bits, f"{bits} >> 32")[: 1 + (dtype_of(value).bits == 64)]:
                self.line(
                    ast.unparse(fill(f"{self.file.helper('publish')}(b, {part})", self.of(value), fill(next(pointers))))
                )

    def _kernel_lookback(self, op: kernel.LookbackOp) -> None:
        pointers = list(self._slot(op))
        words = [self.fresh("word") for _ in pointers]
        for word, pointer in zip(words, pointers):
            self.assign([word], fill(f"{self.file.helper('peek')}({pointer}, a)", self.of(op.mask)))
        ready = [self.fresh("bits") for _ in words]
        self.assign(ready, fill(f"{self.file.wait(len(words))}({pointers[0]}, {', '.join(words)})"))
        waits = list(map(fill, ready))
        for value in op.values:
            dtype = dtype_of(value)
            count = 1 + (dtype.bits == 64)
            bits = "(a.to(tl.int64) | b.to(tl.int64) << 32)" if count == 2 else "a.to(tl.int32)"
            self.assign([self.declare(value)], fill(_from_bits(bits, dtype), *waits[:count]))
            waits = waits[count:]


def _is_base_plus_lanes(value: SSAValue) -> bool:
    """An offset whose scalar part is best added to the pointer first, so that all lanes share one address register."""
    op = value.owner
    if not isinstance(op, scalar.TableOp) or op.SPEC.name != "add" or shape_of(op.operands[0]):
        return False
    is_offset = all(isinstance(use.operation, kernel.LoadOp | kernel.StoreOp) and use.index == 1 for use in value.uses)
    return is_offset and isinstance(op.operands[1].owner, kernel.RangeOp)


def _is_sum(op: kernel.ReduceOp | kernel.ScanOp) -> bool:
    """Whether Triton's own sum does the same, which widens narrow integers."""
    return scalar.single_op_of(op.combine.block) == "add" and dtype_of(op.inputs[0]).bits >= 32


def _to_bits(operand: str, dtype: DType) -> str:
    """The bits of a value as an i32 or an i64."""
    bits = f"{operand}.to({type_name(signed_int(dtype.bits))}, bitcast=True)" if dtype.is_float else operand
    return bits if dtype.bits >= 32 else f"{bits}.to(tl.int32)"


def _from_bits(bits: str, dtype: DType) -> str:
    if dtype.bits < 32:
        bits = f"{bits}.to({type_name(signed_int(dtype.bits) if dtype.is_float else dtype)})"
    return f"{bits}.to({type_name(dtype)}, bitcast=True)" if dtype.is_float else bits
