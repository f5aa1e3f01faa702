"""`stepwell bench`: checks a program, then times it beside eager PyTorch and `torch.compile`."""

from argparse import Namespace

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from ...lowering.importer import Program
from ...runtime.interpreter import interpret
from ..arguments import Call, main_arguments
from ..devices import choose_device
from ..errors import first_line
from ..measure import USUAL_PEERS, measure, time_peers
from ..results import Result, format_header, format_row, write_json
from ..sources import aten_program, compile_source, open_on_device
from ..timing import describe_machine


def main(arguments: Namespace) -> int:
    device = choose_device(arguments.device)
    source, call, _ = open_on_device(arguments, device)
    eager = aten_program(source)

    result = measure(source.path.name, compile_source(source, arguments, call, device), eager, call, device)
    if not arguments.no_peers and not result.problems:
        if source.function is not None:
            time_peers(result, source.function, call, device, USUAL_PEERS)
        else:
            _time_traced_peers(result, eager, call, device)
    machine = describe_machine(device)
    print(format_header(machine), format_row(result), sep="\n")
    if arguments.json:
        write_json(arguments.json, machine, [result])
    return int(bool(result.problems))


def _time_traced_peers(result: Result, program: Program, call: Call, device: torch.device) -> None:
    """The peers get an FX graph of what the interpreter does, so that they do not pay for the interpreting."""
    flat = tuple(main_arguments(program, call))
    try:
        with torch.no_grad():
            graph = make_fx(lambda *values: interpret(program.module, values, device))(*flat)
    except RuntimeError as error:
        result.failed_peers = {peer.name: first_line(error) for peer in USUAL_PEERS}
    else:
        time_peers(result, graph, (flat, {}), device, USUAL_PEERS)
