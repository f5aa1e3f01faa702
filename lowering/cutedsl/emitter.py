"""Prints a distributed `kernel.func` as a Python file for CuteDSL, which uses `runtime.cutedsl.device` as `sw`."""

import ast
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from ...dialects import kernel, scalar
from ...dialects.inline_asm import InlineAsmOp, asms_in
from ...dialects.scalar_table import spell
from ...ir.dtypes import DType, Number
from ...ir.errors import StepwellError
from ...ir.op import source_of, structural_key
from ...ir.origins import tracked
from ...ir.types import dtype_of, shape_of
from ..printing import FunctionPrinter, Names, describe, fill, listed
from .layout import is_replicated
from .shared_memory import cluster_reductions, plan_shared_memory

TYPE_NAMES = {DType.i1: "Boolean", DType.bf16: "BFloat16"}
TYPE_NAMES = {dtype: TYPE_NAMES.get(dtype, dtype.torch_name.title()) for dtype in DType if dtype.is_computable}
_RESERVED = {"cute", "sw", "layout", "cluster", "launch", "blocks", "stream", *TYPE_NAMES.values()}


def emit_kernel(function: kernel.FuncOp) -> dict[str, Any]:
    file = SourceFile()
    name = file.names.fresh(function.sym_name)
    printer = _KernelPrinter(file, function)
    signature = {printer.declare(argument): file.parameter_type(argument) for argument in function.body.block.args}
    parameters = [f"{key}: {'cute.Pointer' if kind.startswith('*') else kind}" for key, kind in signature.items()]
    for size in (key for key, kind in signature.items() if not kind.startswith("*")):
        printer.line(f"{size} = sw.tile({size})")
    if reductions := len(cluster_reductions(function)):
        printer.line(f"cluster = sw.Cluster({function.cluster}, reductions={reductions})")
    printer.print_block(function.body.block)

    settings = ["grid=(blocks, 1, 1)", f"block=({32 * function.warps}, 1, 1)"]
    settings += [f"cluster=({function.cluster}, 1, 1)"] * (function.cluster > 1)
    settings += [f"smem={printer.shared.size}", "stream=stream"]
    launch = [
        "@cute.jit",
        *listed("def launch", [f"blocks: {file.type_name(DType.i32)}", *parameters, "stream"], ":"),
        *(f"    {line}" for line in listed(f"{name}({', '.join(signature)}).launch", settings, "", depth=1)),
    ]
    layout = f"threads={tuple(function.threads)}, vector={function.vector}, vector_axis={function.vector_axis}"
    parts = f"layout = sw.Layout({layout})", f"@cute.kernel\n{printer.definition(name, parameters)}", "\n".join(launch)
    return {
        "name": name,
        "backend": "cutedsl",
        "strategy": function.strategy,
        "source": file.text(*parts),
        "signature": signature,
        "asms": asms_in(function),
        "options": {"registers": function.registers, "shared_bytes": printer.shared.size},
    }


class SourceFile:
    def __init__(self) -> None:
        self.names = Names(_RESERVED)
        self.definitions: list[str] = []
        self.types: set[str] = set()
        self._combines: dict[Hashable, str] = {}

    def type_name(self, dtype: DType) -> str:
        self.types.add(TYPE_NAMES[dtype])
        return TYPE_NAMES[dtype]

    def stored_type(self, dtype: DType) -> str:
        """CuteDSL's Boolean is one bit rather than a byte, and in some releases its pointers forget a sign."""
        return self.type_name(DType.i8 if dtype.bits == 8 else dtype)

    def parameter_type(self, value: SSAValue) -> str:
        is_buffer = isinstance(value.type, kernel.BufferType)
        return f"*{self.stored_type(kernel.element_type(value))}" if is_buffer else self.type_name(dtype_of(value))

    def literal(self, value: Number) -> ast.expr:
        return fill(repr(value) if math.isfinite(value) else f"float('{value}')")

    def combine(self, op: Operation) -> str:
        """The name of a function for the combine region of `op`."""
        block = op.regions[0].block
        key = structural_key(op)[-1]  # type: ignore[index]
        if key not in self._combines:
            suffix = scalar.single_op_of(block) or len(self._combines) + 1
            name = self._combines[key] = self.names.fresh(f"combine_{suffix}")
            printer = Printer(self)
            parameters = [printer.declare(argument) for argument in block.args]
            printer.print_block(block)
            self.definitions.append(printer.definition(name, parameters))
        return self._combines[key]

    def text(self, *parts: str) -> str:
        imports = [f"from cutlass import {', '.join([*sorted(self.types), 'cute'])}"]
        imports += ["from stepwell.runtime.cutedsl import device as sw"]
        return "\n\n\n".join(["\n".join(imports), *self.definitions, *parts]) + "\n"


class Printer(FunctionPrinter):
    """Prints the ops that need no layout."""

    def __init__(self, file: SourceFile) -> None:
        super().__init__(file.names)
        self.file = file

    def repeats_operands(self, op: Operation) -> bool:
        return isinstance(op, scf.ForOp)

    def constant(self, value: Number, like: SSAValue) -> ast.expr:
        single = fill(f"sw.full(a, {self.file.type_name(dtype_of(like))})", self.file.literal(value))
        return fill(f"layout.broadcast(a, {list(shape_of(like))})", single) if shape_of(like) else single

    def of(self, value: SSAValue) -> ast.expr:
        known = scalar.constant_of(value)
        return self.expressions[value] if known is None else self.constant(known, value)

    def beside(self, value: SSAValue) -> ast.expr:
        """An expression for a value that stands beside a tile of its dtype, where a plain number does."""
        known = scalar.constant_of(value)
        return self.of(value) if known is None or shape_of(value) else self.file.literal(known)

    def operands(self, values: Sequence[SSAValue]) -> list[ast.expr]:
        has_tile = any(scalar.constant_of(value) is None for value in values)
        return list(map(self.beside if has_tile else self.of, values))

    def print_block(self, block: Block, results: Sequence[str] = ()) -> None:
        for op in tracked(block.ops, self.lines):
            if (method := getattr(self, f"_{op.name.replace('.', '_')}", None)) is not None:
                method(op)
            elif isinstance(op, scf.YieldOp):
                if results:
                    self.assign(results, self.tuple_of(op.operands))
            elif isinstance(op, scalar.TableOp):
                dtype, spec = dtype_of(op.operands[0]), op.SPEC
                template = (not op.exact and spec.cutedsl_fast.get(dtype.name)) or spell(spec.cutedsl, dtype)
                self.define(op.result, fill(template, *self.operands(op.operands)), describe(op))
            elif not isinstance(op, scalar.ConstantOp):
                raise StepwellError(f"CuteDSL has no form of {op.name}", source_of(op))

    def _scalar_cast(self, op: scalar.CastOp) -> None:
        expression = fill(f"a.to({self.file.type_name(dtype_of(op.result))})", self.of(op.source))
        self.define(op.result, expression, describe(op))

    def _scalar_bitcast(self, op: scalar.BitcastOp) -> None:
        expression = fill(f"a.bitcast({self.file.type_name(dtype_of(op.result))})", self.of(op.source))
        self.define(op.result, expression, describe(op))

    def _scalar_select(self, op: scalar.SelectOp) -> None:
        expression = fill("sw.where(a, b, c)", self.of(op.condition), *self.operands(op.operands[1:]))
        self.define(op.result, expression, describe(op))

    def _scalar_inline_asm(self, op: InlineAsmOp) -> None:
        if op.result in self.expressions:  # a sibling came first
            return
        signature, operands = op.signature, ast.List(list(map(self.of, op.operands)))
        dtypes = ", ".join(self.file.type_name(output.carrier) for output in signature.outputs)
        text = map(ast.Constant, (signature.emitted_asm, signature.emitted_constraints))
        call = fill(f"sw.map_asm(a, b, c, [{dtypes}], count={op.pack})", *text, operands)
        self.line(f"[{', '.join(self.declare_outputs(op))}] = {ast.unparse(call)}")

    def _scalar_yield(self, op: scalar.YieldOp) -> None:
        self.line(f"return {', '.join(ast.unparse(self.of(value)) for value in op.operands)}")

    def mask_of(self, op: kernel.StoreOp | kernel.AtomicOp) -> ast.expr | None:
        return op.mask and self.of(op.mask)

    def _access(self, function: str, op: Any, operands: list[ast.expr | None], first: str = "") -> ast.expr:
        given = [self.of(op.buffer), self.of(op.offset), *filter(None, operands)]
        width = f", width={op.width}" if getattr(op, "width", 1) > 1 else ""
        width += ", ragged=True" * getattr(op, "ragged", False)
        return fill(f"sw.{function}({first}{', '.join('abcd'[: len(given)])}{width})", *given)

    def _kernel_load(self, op: kernel.LoadOp) -> None:
        expression = self._access("load", op, [op.mask and self.of(op.mask)])
        if dtype_of(op.result) is DType.i1:
            expression = fill("a != 0", expression)
        elif dtype_of(op.result) is DType.ui8:
            expression = fill(f"a.bitcast({self.file.type_name(DType.ui8)})", expression)
        if isinstance(op.next_op, scf.YieldOp) and op.result.has_one_use():
            self.expressions[op.result] = expression
        else:
            self.assign([self.declare(op.result, "loaded")], expression)

    def _kernel_store(self, op: kernel.StoreOp) -> None:
        value = self.of(op.value)
        if dtype_of(op.value) is DType.i1:
            value = fill(f"a.to({self.file.stored_type(DType.i1)})", value)
        self.line(ast.unparse(self._access("store", op, [value, self.mask_of(op)])))

    def _kernel_flag(self, op: kernel.FlagOp) -> None:
        self.line(ast.unparse(fill("sw.raise_flag(a, b)", self.of(op.buffer), self.of(op.condition))))


class _KernelPrinter(Printer):
    def __init__(self, file: SourceFile, function: kernel.FuncOp) -> None:
        super().__init__(file)
        self.function, self.shared = function, plan_shared_memory(function)
        self.versions = itertools.count(1)

    def mask_of(self, op: kernel.StoreOp | kernel.AtomicOp) -> ast.expr | None:
        """Of the threads that hold the same lanes, one writes them."""
        mask = super().mask_of(op)
        if not is_replicated(self.function, op.offset):
            return mask
        owns = fill(f"layout.owns({list(shape_of(op.offset) or [1] * len(self.function.threads))})")
        return fill("a & b", mask, owns) if mask else owns

    def _scf_if(self, op: scf.IfOp) -> None:
        results = [self.declare(result, "chosen") for result in op.results]
        for name, result in zip(results, op.results):  # CuteDSL lets out of a branch only what exists before it
            self.assign([name], self.constant(0, result))
        with self.indented(f"if {ast.unparse(fill('a.item()', self.of(op.cond)))}:"):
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
        turn, (start, stop, step) = self.fresh("turn"), map(self.beside, op.operands[:3])
        with self.indented(f"for {turn} in {ast.unparse(fill('range(sw.turns(a, b, c))', start, stop, step))}:"):
            position = fill(f"sw.tile(a).to({self.file.type_name(dtype_of(counter))}) * b", ast.Name(turn), step)
            position = position if scalar.constant_of(op.lb) == 0 else fill("a + b", start, position)
            self.assign([self.declare(counter, "start")], position)
            self.print_block(op.body.block, carried)

    def _kernel_program_id(self, op: kernel.ProgramIdOp) -> None:
        self.define(op.result, fill("sw.program_id()"))

    def _kernel_range(self, op: kernel.RangeOp) -> None:
        shape = shape_of(op.result)
        axis = f", axis={shape.index(max(shape))}" * (len(shape) > 1)
        self.define(op.result, fill(f"layout.arange({max(shape)}{axis})"))

    def _kernel_broadcast(self, op: kernel.BroadcastOp) -> None:
        self.define(op.result, fill(f"layout.broadcast(a, {list(shape_of(op.result))})", self.of(op.source)), "filled")

    def _kernel_atomic(self, op: kernel.AtomicOp) -> None:
        operands, combine = [self.of(op.value), self.mask_of(op)], f"{op.combine!r}, "
        if op.result.uses:
            self.assign([self.declare(op.result, "previous")], self._access("atomic", op, operands, combine))
        else:
            self.line(ast.unparse(self._access("update", op, operands, combine)))

    def _kernel_prefetch(self, op: kernel.PrefetchOp) -> None:
        self.line(ast.unparse(self._access("prefetch", op, [])))

    def _kernel_shared(self, op: kernel.SharedOp) -> None:
        dtype = self.file.stored_type(kernel.element_type(op.result))
        self.assign([self.declare(op.result, "shared")], fill(f"sw.shared({dtype}, at={self.shared.starts[op]})"))

    def _kernel_opaque(self, op: kernel.OpaqueOp) -> None:
        self.define(op.result, fill(f"sw.opaque(a, {next(self.versions)})", self.of(op.source)), op.source.name_hint)

    def _kernel_barrier(self, op: kernel.BarrierOp) -> None:
        self.line("cute.arch.barrier()")

    def _kernel_reduce(self, op: kernel.ReduceOp) -> None:
        arguments = ["layout", str(shape_of(op.inputs[0])[-1]), self.file.combine(op)]
        arguments += [ast.unparse(self.of(value)) for value in op.inputs]
        arguments += [f"slots_at={self.shared.starts[op]}"] if op in self.shared.starts else []
        arguments += ["cluster=cluster"] * (op in cluster_reductions(self.function))
        results = ", ".join(self.declare(result, "total") for result in op.results)
        self.line(f"{results} = sw.reduce({', '.join(arguments)})")
