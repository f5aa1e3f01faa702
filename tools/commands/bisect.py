"""`stepwell bisect`: names the first pass or kernel that departs from eager, and reduces the program that shows it."""

import shlex
from argparse import Namespace
from pathlib import Path

import torch
from xdsl.dialects.builtin import ModuleOp

from ...compiler import Options
from ...dialects.calls import CallOp
from ...ir.errors import StepwellError
from ...lowering.reproducer import with_heading
from ..arguments import main_arguments
from ..bisect.reduce import Case, shrink
from ..bisect.search import CODE, GIVEN, Departure, Search
from ..devices import choose_device
from ..dump import refuse_to_replace, save_program
from ..pipelines import repeating_flags
from ..sources import aten_program, open_on_device, options_from
from ..summary import show

_REDUCED = "reduced.mlir"
_PYTORCHS_OWN = ("aten.", "prims.", "number.", "higher_order.")
_KINDS = {"wrong": "gives a wrong result", "invalid": "leaves invalid IR", "crash": "fails"}


def main(arguments: Namespace) -> int:
    device = choose_device(arguments.device)
    source, call, origin = open_on_device(arguments, device)
    if source.saved:
        raise StepwellError("an artifact is compiled already; bisect the program that it came from", str(source.path))
    if not arguments.no_reduce:
        _check_folder(arguments.output, source.path)
    eager, options = aten_program(source), options_from(arguments)
    show("inputs", origin)
    search = Search(source.program, eager, call, options, device)
    departure = search.run(show=lambda stage, verdict: print(f"  {stage:<20} {verdict}", flush=True))
    if departure is None:
        show("verified", "every step agrees with eager PyTorch and an f64 reference")
        return 0
    _show_departure(departure)
    if not arguments.no_reduce and not search.is_lowered:
        if source.path.suffix == ".py" and source.path not in arguments.load and _has_custom_ops(eager.module):
            arguments.load = [*arguments.load, source.path]  # the text only names them
        _reduce(Case(search.program, main_arguments(eager, call)), departure, options, device, arguments)
    return 1


def _has_custom_ops(module: ModuleOp) -> bool:
    callees = [op.callee for op in module.walk() if isinstance(op, CallOp)]
    return any(callee == "higher_order.template" or not callee.startswith(_PYTORCHS_OWN) for callee in callees)


def _check_folder(folder: Path, program: Path) -> None:
    if folder.resolve() == program.resolve().parent and program.suffix == ".mlir":
        raise StepwellError(
            "the reduced program would overwrite this one's inputs; give -o or --no-reduce", str(folder)
        )
    if not (folder / _REDUCED).exists():
        refuse_to_replace(folder)


def _describe(departure: Departure) -> str:
    stage = departure.stage if departure.stage in (GIVEN, CODE) else f"the pass '{departure.stage}'"
    return f"{stage} {_KINDS[departure.kind]}"


def _show_departure(departure: Departure) -> None:
    show("FAULT", _describe(departure))
    if departure.kernel:
        show("kernel", departure.kernel + (f", from {departure.source}" if departure.source else ""))
    show("detail", departure.detail)


def _reduce(case: Case, departure: Departure, options: Options, device: torch.device, arguments: Namespace) -> None:
    path = arguments.output / _REDUCED
    flags = [*repeating_flags(arguments), *(["--device", arguments.device] if arguments.device else [])]
    command = shlex.join(["stepwell", "bisect", str(path), "--no-reduce", *flags])

    def still_fails(candidate: Case) -> bool:
        call = tuple(candidate.arguments), {}
        try:
            search = Search(candidate.program, candidate.program, call, options, device)
        except StepwellError:  # eager cannot run this part
            return False
        # The first is quick. The second makes sure that no earlier stage is to blame.
        return departure.is_like(search.run(only=departure.stage)) and departure.is_like(search.run())

    def save(found: Case) -> None:
        text = with_heading(found.program.module, f"Here {_describe(departure)}:", command)
        save_program(path, text, found.program, found.program.example_inputs)

    before = case.size
    save(case)
    for smaller in shrink(case, still_fails, device):
        save(case := smaller)  # each time, so that an interrupted search leaves the best so far
        print(f"  still with {case.size} of {before} ops", flush=True)
    show("reduced", f"{before} ops to {case.size}, in {path}")
    show("reproduce", command)
