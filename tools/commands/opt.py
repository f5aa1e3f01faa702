"""`stepwell opt`: runs passes and prints the IR. On IR text it imports torch only if a pass does."""

import sys
import textwrap
from argparse import Namespace

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ...dialects.text import make_context, parse_module, print_module, verify
from ...ir import limits
from ...ir.errors import StepwellError
from ...ir.passes import find_pass, installed_passes, options_of, run_pipeline, summary_of
from ...lowering.importer import read_module
from ...lowering.pipeline import DEFAULT_PIPELINE
from ..pipelines import known_passes


def main(arguments: Namespace) -> int:
    if arguments.list_passes:
        _list_passes(known_passes(arguments.load))
        return 0
    if arguments.program is None:
        raise StepwellError("name a PROGRAM, or - to read IR from standard input")
    passes = list(arguments.passes or ())
    module = _read(arguments.program, arguments.trust)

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


def _read(name: str, trust: bool) -> ModuleOp:
    if name == "-":
        try:
            return parse_module(sys.stdin.read(limits.TEXT_BYTES + 1), "<stdin>")
        except UnicodeError:
            raise StepwellError("this is not IR text", "<stdin>") from None
    if name.endswith(".mlir"):
        return read_module(name)
    from ..sources import open_program

    return open_program(name, trust).program.module


def _list_passes(known: dict[str, type[ModulePass]]) -> None:
    for name in dict.fromkeys([*known, *installed_passes()]):
        try:
            kind = find_pass(name, known)
        except StepwellError as error:
            print(f"{name}\n{_indented(str(error))}")
            continue
        print(f"{name}\n{_indented(summary_of(kind))}")
        for option, type_, default in options_of(kind):
            print(f"      {option}: {type_}" + ("" if default is None else f" = {default}"))
    print(f"\nThe default pipeline:\n{_indented(DEFAULT_PIPELINE.replace(',', ', '))}")


def _indented(text: str) -> str:
    return textwrap.fill(text, 100, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False)
