"""The `stepwell` command. This module imports neither torch nor xDSL, so help and usage errors come at once."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from ..ir.errors import StepwellError
from .interrupts import ending_at_interrupt

_PROGRAM_HELP = "a .pt2, a .mlir at any level, a saved artifact, or file.py:function returning a program and its inputs"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"stepwell: error: {message} (see '{self.prog} --help')\n")


def _architecture(text: str) -> int:
    if not (match := re.fullmatch(r"sm_(\d{2,3})a?", text)):
        raise argparse.ArgumentTypeError(f"'{text}' is not an architecture such as sm_90")
    return int(match[1])


def _add_edit(group: Any, flag: str, metavar: str, summary: str) -> None:
    """All edits go into one list, in the order given, each as a method of `Passes` and its arguments."""

    def parse(text: str) -> tuple[str, ...]:
        parts = text.split("=", 1)
        if len(parts) != len(metavar.split("=")):
            raise argparse.ArgumentTypeError(f"write it as {metavar}")
        return flag.replace("-", "_"), *parts

    group.add_argument(
        f"--{flag}", dest="edits", action="append", default=[], type=parse, metavar=metavar, help=summary
    )


def _add_pipeline_options(command: argparse.ArgumentParser, default: str) -> Any:
    group = command.add_argument_group("choosing passes")
    group.add_argument("-p", "--pipeline", help=f"the passes to run, as 'pass,pass{{option=1}}' (default: {default})")
    group.add_argument(
        "--load", action="append", default=[], type=Path, metavar="FILE", help="a .py that defines passes or lowerings"
    )
    _add_edit(group, "insert-before", "PASS=PASSES", "run PASSES before PASS")
    _add_edit(group, "insert-after", "PASS=PASSES", "run PASSES after PASS")
    _add_edit(group, "replace", "PASS=PASSES", "run PASSES in place of PASS")
    _add_edit(group, "remove", "PASS", "leave PASS out")
    return group


def _add_trust_option(command: argparse.ArgumentParser) -> None:
    command.add_argument("--trust", action="store_true", help="open a .pt2 even if that could run code from it")


def _add_compiler_options(command: argparse.ArgumentParser, can_tune: bool = True) -> None:
    command.add_argument("program", metavar="PROGRAM", help=_PROGRAM_HELP)
    _add_trust_option(command)
    _add_pipeline_options(command, "see 'stepwell opt --list-passes'")
    command.add_argument("--backend", choices=("auto", "triton", "cutedsl"), help="what kernels are written in")
    command.add_argument(
        "--numerics",
        choices=("fused", "eager"),
        help="keep f32 between fused 16-bit ops (default), or round after each",
    )
    if can_tune:
        command.add_argument(
            "--autotune", action="store_true", default=None, help="time a few schedules of each kernel on the GPU"
        )
    command.add_argument(
        "--deterministic", action="store_true", default=None, help="make every op give the same bits on every run"
    )
    command.add_argument("--scatter", metavar="STRATEGY", help="the strategy for scatters whose writes may meet")
    command.add_argument("--strict", action="store_true", default=None, help="fail if an op is left to eager PyTorch")


def _add_input_options(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--inputs", type=Path, metavar="FILE", help="a safetensors file (default: the program's examples, else random)"
    )
    command.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")


def _add_dump_option(command: argparse.ArgumentParser) -> None:
    command.add_argument("--dump-ir", type=Path, metavar="DIR", help="write the IR after each pass, ready to run")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="stepwell", description="Compiles PyTorch programs to GPU kernels through levels of IR.")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")

    run = add_command("run", "compile a program and run it once")
    _add_compiler_options(run)
    _add_input_options(run)
    _add_dump_option(run)
    run.add_argument("--verify", action="store_true", help="compare with eager PyTorch and an f64 reference")
    run.add_argument("--output", type=Path, metavar="FILE", help="save the results as safetensors")
    run.add_argument(
        "--engine",
        choices=("auto", "gpu", "prim", "kernel"),
        default="auto",
        help="launch the kernels, or interpret a level of IR",
    )

    compile_ = add_command("compile", "compile a program to a saved artifact; needs no GPU")
    _add_compiler_options(compile_)
    _add_dump_option(compile_)
    compile_.add_argument("-o", "--output", type=Path, metavar="DIR", required=True, help="where to save it")
    compile_.add_argument("--arch", type=_architecture, help="such as sm_90 (default: this GPU's, else sm_90)")

    opt = add_command("opt", "run passes on a program and print its IR")
    opt.add_argument("program", metavar="PROGRAM", nargs="?", help="a .pt2, a .mlir, file.py:function, or - for stdin")
    _add_trust_option(opt)
    passes = _add_pipeline_options(opt, "none, or the default pipeline if another flag edits it")
    _add_edit(passes, "stop-before", "PASS", "print the IR that PASS would get")
    _add_edit(passes, "stop-after", "PASS", "print the IR that PASS leaves")
    opt.add_argument("--print-ir-after-all", action="store_true", help="print the IR after each pass")
    opt.add_argument("--list-passes", action="store_true", help="list the passes and their options")

    explain = add_command("explain", "say which kernels a program becomes, what does not fuse, and why")
    _add_compiler_options(explain)
    _add_input_options(explain)
    explain.add_argument("--json", action="store_true", help="print JSON instead of tables")
    explain.add_argument("--html", type=Path, metavar="FILE", help="also write a page that links source, IR and code")

    bisect = add_command("bisect", "find the first pass or kernel that departs from eager, and reduce the program")
    _add_compiler_options(bisect, can_tune=False)
    _add_input_options(bisect)
    bisect.add_argument(
        "-o", "--output", type=Path, metavar="DIR", default=Path("reduced"), help="for the program (default: reduced)"
    )
    bisect.add_argument("--no-reduce", action="store_true", help="only name the fault")

    bench = add_command("bench", "check a program, then time it beside eager PyTorch and torch.compile")
    _add_compiler_options(bench)
    _add_input_options(bench)
    bench.add_argument("--no-peers", action="store_true", help="time Stepwell and the floor only")
    bench.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """With `argv`, it is called by another program, whose process is not this command's to end."""
    with ending_at_interrupt() if argv is None else nullcontext():
        return _run(build_parser().parse_args(argv))


def _run(arguments: argparse.Namespace) -> int:
    try:
        _spare_the_sources(arguments)
        arguments.passes = import_module(".pipelines", __package__).chosen_passes(arguments)
        status = import_module(f".commands.{arguments.command}", __package__).main(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        _drop_output()
        return 141
    except StepwellError as error:
        message = str(error)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    try:
        sys.stdout.flush()
    except OSError:  # such as a full disk
        _drop_output()
    print(f"stepwell: error: {message}", file=sys.stderr)
    return 1


def _spare_the_sources(arguments: argparse.Namespace) -> None:
    given = vars(arguments)
    program = given["program"] or ""
    sources = [program, program.rpartition(":")[0], given.get("inputs"), *arguments.load]
    if program.endswith(".mlir"):
        sources += [Path(program).with_name(f"{name}.safetensors") for name in ("weights", "inputs")]
    files = [source for source in sources if source and os.path.isfile(source)]
    for output in map(given.get, ("output", "html", "json")):
        if isinstance(output, Path) and os.path.exists(output) and any(map(output.samefile, files)):
            raise StepwellError("the command reads this file, and would overwrite it", str(output))


def _drop_output() -> None:
    """Or Python would try again to write it as it ends."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


if __name__ == "__main__":
    sys.exit(main())
