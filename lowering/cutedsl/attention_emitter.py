"""Prints a kernel that holds `kernel.attend`: its body as a generator, which the Hopper template drives."""

import ast
from typing import Any

from xdsl.ir import SSAValue

from ...dialects import kernel, scalar
from ...dialects.attention import TEMPLATE_ROWS, AttendOp, attend_in
from ...dialects.inline_asm import asms_in
from ...ir.dtypes import DType
from ...ir.errors import StepwellError
from ...ir.literals import Ref
from ...ir.op import source_of
from ...ir.types import dtype_of, shape_of
from ..printing import fill, listed
from .emitter import SourceFile
from .template_emitter import HookPrinter

_HOPPER = 90  # the only architecture that has its instructions


def emit_attention(function: kernel.FuncOp) -> dict[str, Any]:
    op, arguments, file = attend_in(function.body.block), function.body.block.args, SourceFile()
    assert op is not None
    file.names.taken |= {"block", "rows", "matrices"}
    name, job = file.names.fresh(function.sym_name), file.names.fresh("job")
    printer = _JobPrinter(file)
    variables: dict[SSAValue, str] = {value: printer.declare(value) for value in arguments}
    signature = {variables[value]: file.parameter_type(value) for value in arguments}
    printer.print_block(function.body.block)
    used = [variables[value] for value in arguments if any(use.operation is not op for use in value.uses)]

    def text(item: Any) -> str:
        if isinstance(item, list):
            return f"[{', '.join(map(text, item))}]"
        return variables[op.operands[item.position]] if isinstance(item, Ref) else str(item)

    matrices = [f"        sw.Matrix({', '.join(map(text, entry))})," for entry in op.tensors]
    settings = [f"{key}={ast.unparse(file.literal(value))}" for key, value in op.settings().items() if key != "tensors"]
    given = [job, f"[{', '.join(used)}]", "blocks", "matrices", variables[op.counter], "stream", *settings]
    parameters = [f"{key}: {'cute.Pointer' if kind.startswith('*') else kind}" for key, kind in signature.items()]
    entry = [
        "@cute.jit",
        *listed(f"def {name}", [f"blocks: {file.type_name(DType.i32)}", *parameters, "stream"], ":"),
        *["    matrices = [", *matrices, "    ]"],
        *(f"    {line}" for line in listed("sw.attention", given, "", depth=1)),
    ]
    copied = [arguments.index(op.operands[buffer.position]) for buffer, _, _ in op.tensors[:3]]  # type: ignore[arg-type]
    return {
        "name": name,
        "backend": "cutedsl",
        "strategy": function.strategy,
        "source": file.text(printer.definition(job, ["block", "rows", *used]), "\n".join(entry)),
        "signature": signature,
        "options": {"entry": name, "arch": _HOPPER, "aligned": copied},
        "asms": asms_in(function),
    }


class _JobPrinter(HookPrinter):
    def _kernel_program_id(self, op: kernel.ProgramIdOp) -> None:
        self.expressions[op.result] = fill("block")

    def _kernel_range(self, op: kernel.RangeOp) -> None:
        if shape_of(op.result) != (TEMPLATE_ROWS, 1):
            raise StepwellError("beside kernel.attend, a range can only count its rows", source_of(op))
        self.expressions[op.result] = fill("rows")

    def _scalar_select(self, op: scalar.SelectOp) -> None:
        if getattr(op.condition.owner, "name", None) != "scalar.and" or dtype_of(op.result) is not DType.f32:
            return super()._scalar_select(op)
        self.define(op.result, fill("sw.where_all(a, b, c)", self.of(op.condition), *self.operands(op.operands[1:])))

    def _scalar_yield(self, op: scalar.YieldOp) -> None:
        self.line(f"return [{', '.join(ast.unparse(self.of(value)) for value in op.operands)}]")

    def _kernel_prefetch(self, op: kernel.PrefetchOp) -> None:
        self.line(ast.unparse(self._access("prefetch", op, [])))

    def _kernel_attend(self, op: AttendOp) -> None:
        hooks = []
        for region, hint in zip(op.regions, op.HOOKS):
            hooks.append(self.fresh(hint))
            self.lines.append("")
            with self.indented(f"def {hooks[-1]}({', '.join(map(self.declare, region.block.args))}):"):
                self.print_block(region.block)
        self.lines.append("")
        given = [*(ast.unparse(self.of(value)) for value in op.numbers), *hooks]
        for line in listed(f"{', '.join(map(self.declare, op.results))} = yield sw.Attend", given, "", self.depth):
            self.line(line)
