"""`stepwell compile`: saves a program with its kernels assembled. It needs no GPU."""

from argparse import Namespace

from ...ir.errors import StepwellError
from ...runtime.build import check_architecture
from ..devices import architecture_for, choose_device
from ..sources import compile_source, open_program
from ..summary import show, show_report


def main(arguments: Namespace) -> int:
    architecture = arguments.arch = arguments.arch or architecture_for(choose_device(None))
    check_architecture(architecture)
    if arguments.dump_ir and arguments.dump_ir.resolve().is_relative_to(arguments.output.resolve()):
        raise StepwellError("a dump must lie outside the artifact's folder", str(arguments.dump_ir))
    source = open_program(arguments.program, arguments.trust)
    executable = compile_source(source, arguments, source.program.example_inputs, device=None)
    executable.save(arguments.output, architecture)
    show_report(executable.report, architecture)
    show("saved", str(arguments.output))
    return 0
