"""Checks Stepwell's results on the programs in workloads.py, then times it beside its peers and the floor.

python benchmarks/run.py 'scan_*' --json scans.json
"""

import argparse
import csv
import sys
import traceback
from contextlib import nullcontext
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import side_by_side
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


def prepare(arguments, targets, name):
    """Runs in a worker process, which alone pays for importing torch."""
    import torch
    from stepwell.compiler import Options, compile_program
    from stepwell.lowering.importer import read_program
    from stepwell.tools.devices import choose_device
    from stepwell.tools.measure import USUAL_PEERS, Peer, measure
    from stepwell.tools.timing import describe_machine, median_ms
    from workloads import WORKLOADS

    device = choose_device(arguments.device)
    on_gpu = device.type == "cuda"
    torch.manual_seed(0)
    workload = WORKLOADS[name](device, arguments.shrink)
    program = read_program(workload.fn, workload.inputs)
    with side_by_side.turn if arguments.autotune else nullcontext():
        executable = compile_program(program, Options(autotune=arguments.autotune), device=device)
    executable(*workload.inputs)
    in_triton = None  # what other GPUs run in place of a template
    if any(kernel.strategy == "template" for kernel in executable.report.kernels) and not arguments.no_peers:
        in_triton = compile_program(program, Options(backend="triton"), device=device)
        in_triton(*workload.inputs)
    family_peer = FAMILY_PEERS.get(name.partition("_")[0])
    peers = [*USUAL_PEERS, Peer(*family_peer)] if family_peer and on_gpu else USUAL_PEERS

    def call_of(peer):
        runner = workload.fn
        if peer.options is not None:
            runner = side_by_side.compiled_peer(runner, peer.options, *workload.inputs, **peer.keywords)
        return partial(runner, *workload.inputs, **peer.keywords)

    failures, timer = {}, partial(side_by_side.rested_ms if workload.flops else median_ms, device=device)
    calls = _for_each({} if arguments.no_peers else {peer.name: peer for peer in peers}, call_of, failures)

    def time_all():
        result = measure(name, executable, program, (workload.inputs, {}), device, workload.flops)
        if not result.problems:
            result.stepwell_ms = timer(partial(executable, *workload.inputs))  # again, just as the peers are
            result.peers_ms = _for_each(calls, timer, failures)
            result.failed_peers = failures
        if in_triton:
            print(f"{name} takes {timer(partial(in_triton, *workload.inputs)):.3f} ms in Triton alone")
        if on_gpu and arguments.shrink == 1:  # the targets are for the full sizes on a GPU
            vars(result).update(targets[name])
        return result, describe_machine(device)

    return time_all


def _for_each(peers, step, failures):
    """A peer that fails is noted, and the others go on."""
    results = {}
    for name, peer in peers.items():
        try:
            results[name] = step(peer)
        except Exception as error:
            failures[name] = first_line(error)
    return results


def parse_arguments(known):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", help="workloads by name, prefix or wildcard (default: all)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--no-peers", action="store_true", help="time Stepwell and the floor only")
    parser.add_argument("--autotune", action="store_true", help="let Stepwell time a few schedules of each kernel")
    parser.add_argument("--shrink", type=int, default=1, metavar="N", help="divide the long dimension by N")
    parser.add_argument("--workers", type=int, default=1, metavar="N", help="compile N workloads side by side")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    parser.add_argument("--traceback", action="store_true", help="show where a workload failed")
    arguments = parser.parse_args()
    if min(arguments.shrink, arguments.workers) < 1:
        parser.error("--shrink and --workers must be at least 1")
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
    results, machine = [], None
    for name, outcome in side_by_side.run(partial(prepare, arguments, targets), [*arguments.names], arguments.workers):
        if isinstance(outcome, Exception):
            if arguments.traceback:
                traceback.print_exception(outcome)
            results.append(Result(name, problems=[first_line(outcome)]))
        else:
            results.append(outcome[0])
            if machine is None:
                machine = outcome[1] | {"shrink": arguments.shrink, "autotune": arguments.autotune}
                print(format_header(machine), flush=True)
        print(format_row(results[-1]), flush=True)
        if arguments.json and machine:
            write_json(arguments.json, machine, results)
    return int(any(result.problems for result in results))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (StepwellError, OSError) as error:
        sys.exit(f"error: {error}")
