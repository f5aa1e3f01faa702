"""`stepwell opt`: runs passes and prints the IR. On IR text it imports torch only if a pass does."""

import dataclasses
import inspect
import sys
from argparse import Namespace

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ...dialects.text import make_context, parse_module, print_module, verify
from ...ir.errors import StepwellError
from ...ir.passes import resolve_pipeline, run_pipeline
from ...lowering.importer import read_module
from ...lowering.pipeline import DEFAULT_PIPELINE, PASSES


def main(arguments: Namespace) -> int:
    if arguments.list_passes:
        print(*map(_describe, PASSES.values()), f"\nThe default pipeline: {DEFAULT_PIPELINE}", sep="\n")
        return 0
    if arguments.program is None:
        raise StepwellError("name a PROGRAM, or - to read IR from standard input")
    passes = resolve_pipeline(arguments.pipeline, PASSES)
    module = _read(arguments.program)

    def after_pass(step: ModulePass, module: ModuleOp) -> None:
        if arguments.print_ir_after_all:  # before verifying, so that IR which a pass broke can be seen
            print(f"// IR after {step.name}\n{print_module(module)}")
        try:
            verify(module)
        except StepwellError as error:
            raise StepwellError(f"the IR is invalid after the pass '{step.name}': {error}") from error

    run_pipeline(module, passes, make_context(), after_pass)
    if not (arguments.print_ir_after_all and passes):
        print(print_module(module), end="")
    return 0


def _read(name: str) -> ModuleOp:
    if name == "-":
        try:
            return parse_module(sys.stdin.read(), "<stdin>")
        except UnicodeError:
            raise StepwellError("this is not IR text", "<stdin>") from None
    if name.endswith(".mlir"):
        return read_module(name)
    from ..sources import open_program

    return open_program(name).program.module


def _describe(step: type[ModulePass]) -> str:
    options = [
        field.name if field.default is dataclasses.MISSING else f"{field.name}={str(field.default).lower()}"
        for field in dataclasses.fields(step)
    ]
    summary = (inspect.getdoc(step) or "").partition("\n")[0]
    return f"{step.name}{'{' + ' '.join(options) + '}' if options else ''}\n    {summary}"
