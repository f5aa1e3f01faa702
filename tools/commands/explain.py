"""`stepwell explain`: says which kernels a program became, what did not fuse, and why."""

import json
import time
from argparse import Namespace
from dataclasses import replace

from ...whole_files import write_whole
from ..arguments import main_arguments
from ..devices import choose_device
from ..explain.facts import explain
from ..explain.page import render_page
from ..explain.stopwatch import time_kernels
from ..explain.terminal import print_explanation
from ..sources import open_on_device, options_from, refuse_flags, reproducing


def main(arguments: Namespace) -> int:
    device, start = choose_device(arguments.device), time.perf_counter()
    source, call, _ = open_on_device(arguments, device)
    import_seconds = time.perf_counter() - start
    program = replace(source.program, example_inputs=call)
    if source.saved:
        refuse_flags(source, arguments)
        program.module = source.saved.compiled.final.module
    with reproducing(program.module, arguments):
        found = explain(arguments.program, program, options_from(arguments), device, listings=bool(arguments.html))
    found.timings = {"import": import_seconds} | found.timings
    if source.saved:
        found.remarks, found.timings = source.saved.report.remarks, source.saved.report.timings
    if device.type == "cuda":
        time_kernels(found, main_arguments(program, call), device)
    if arguments.html:
        write_whole(arguments.html, render_page(found, source.path))
    if arguments.json:
        print(json.dumps(found.as_json(), indent=2))
    else:
        print_explanation(found)
    return 0
