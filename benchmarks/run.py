"""Checks Stepwell's results on the programs in workloads.py, then times it beside its peers and the floor.

python benchmarks/run.py 'scan_*' --json scans.json
"""

import argparse
import csv
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatchcase
from multiprocessing import get_context
from pathlib import Path

from stepwell.ir.errors import StepwellError
from stepwell.tools.errors import first_line
from stepwell.tools.results import Result, format_header, format_row, write_json

# For each family, the mode in which `torch.compile` does best: (name, its options, keywords for the program).
FAMILY_PEERS = {
    "scatter": ("partitioned", {"partitioned_scatter_enabled": True}),
    "matmul": ("max-autotune", {"max_autotune": True}),
    "fuse": ("tuned", {"coordinate_descent_tuning": True}),
    "attention": ("flash-attn-4", {}, {"kernel_options": {"BACKEND": "FLASH"}}),
    "model": ("CUDA graphs", {"triton.cudagraphs": True}),
}


def read_targets():
    with Path(__file__).with_name("targets.csv").open() as file:
        rows = list(csv.DictReader(file))
    return {row.pop("workload"): {column: float(text) for column, text in row.items() if text} for row in rows}


# The next two functions run in the worker process, which alone pays for importing torch.


def describe_machine(device_name):
    from stepwell.tools import devices, timing

    return timing.describe_machine(devices.choose_device(device_name))


def run_workload(name, target, arguments):
    import torch
    from stepwell.compiler import Options, compile_program
    from stepwell.lowering.importer import read_program
    from stepwell.tools.devices import choose_device
    from stepwell.tools.measure import USUAL_PEERS, Peer, measure, time_peers
    from workloads import WORKLOADS

    device = choose_device(arguments.device)
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    workload = WORKLOADS[name](device, arguments.shrink)
    call = (workload.inputs, {})
    program = read_program(workload.fn, workload.inputs)
    executable = compile_program(program, Options(autotune=arguments.autotune), device=device)
    result = measure(name, executable, program, call, device, workload.flops)
    on_gpu = device.type == "cuda"
    if not arguments.no_peers and not result.problems:
        family_peer = FAMILY_PEERS.get(name.partition("_")[0])
        peers = [*USUAL_PEERS, Peer(*family_peer)] if family_peer and on_gpu else USUAL_PEERS
        time_peers(result, workload.fn, call, device, peers)
    if on_gpu and arguments.shrink == 1:  # the targets are for the full sizes on a GPU
        vars(result).update(target)
    return result


def new_worker():
    return ProcessPoolExecutor(max_workers=1, mp_context=get_context("spawn"))


def parse_arguments(known):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", help="workloads by name, prefix or wildcard (default: all)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--no-peers", action="store_true", help="time Stepwell and the floor only")
    parser.add_argument("--autotune", action="store_true", help="let Stepwell time a few schedules of each kernel")
    parser.add_argument("--shrink", type=int, default=1, metavar="N", help="divide the long dimension by N")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    parser.add_argument("--traceback", action="store_true", help="show where a workload failed")
    arguments = parser.parse_args()
    if arguments.shrink < 1:
        parser.error("--shrink must be at least 1")
    arguments.names = {}
    for pattern in arguments.patterns or ["*"]:
        matches = [name for name in known if fnmatchcase(name, pattern + "*")]
        if not matches:
            parser.error(f"no workload matches '{pattern}'; they are: {', '.join(known)}")
        arguments.names |= dict.fromkeys(matches)
    return arguments


def main():
    targets = read_targets()
    arguments = parse_arguments(targets)
    worker = new_worker()
    machine = worker.submit(describe_machine, arguments.device).result() | {"shrink": arguments.shrink}
    machine["autotune"] = arguments.autotune
    print(format_header(machine), flush=True)
    results = []
    for name in arguments.names:
        try:
            results.append(worker.submit(run_workload, name, targets[name], arguments).result())
        except Exception as error:
            if arguments.traceback:
                traceback.print_exc()
            results.append(Result(name, problems=[first_line(error)]))
            # A faulty kernel leaves its process unable to use the GPU, so the rest run in a new one.
            worker.shutdown()
            worker = new_worker()
        print(format_row(results[-1]), flush=True)
        if arguments.json:
            write_json(arguments.json, machine, results)
    worker.shutdown()
    return int(any(result.problems for result in results))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (StepwellError, OSError) as error:
        sys.exit(f"error: {error}")
