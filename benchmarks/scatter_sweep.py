"""Times `index_add` over target sizes, widths and index distributions: each strategy, the default, and torch.compile.

python benchmarks/scatter_sweep.py sweep.json
"""

import argparse
import json
import sys
from functools import partial
from itertools import product
from pathlib import Path

import side_by_side

ROWS = (4, 512, 32768, 2**20)
WIDTHS = (1, 16, 128)
STRATEGIES = ("atomics", "partition", "bins", "runs", "local_sort", "sort")


def accumulate(target, index, values):
    return target.index_add(0, index, values)


def prepare(arguments, shape):
    import stepwell
    import torch
    from stepwell.tools.devices import choose_device
    from stepwell.tools.timing import describe_machine, median_ms
    from workloads import zipf

    rows, width = shape
    device, count = choose_device(arguments.device), 2**arguments.elements // width
    uniform = torch.randint(rows, (count,), device=device)
    skews = {"uniform": uniform, "zipf": zipf(count, rows, device), "sorted": uniform.sort().values}
    # Steps of -1, 0 and 1 sum exactly in any order.
    target, values = (torch.empty(size, width, device=device).random_(-1, 2) for size in (rows, count))
    peer, points = side_by_side.compiled_peer(accumulate, {}, target, uniform, values), []
    for skew, index in skews.items():
        inputs, expected = (target, index, values), accumulate(target, index, values)
        runners = {name: stepwell.compile(accumulate, inputs, scatter=name) for name in ("auto", *STRATEGIES)}
        choice = next(item.message for item in runners["auto"].report.remarks if item.origin == "choose-scatter")
        calls = {name: partial(runner, *inputs) for name, runner in (runners | {"torch.compile": peer}).items()}
        wrong = [name for name, call in calls.items() if not torch.equal(call(), expected)]
        points.append({"rows": rows, "width": width, "skew": skew, "choice": choice, "wrong": wrong, "ms": calls})

    def measure():
        for point in points:
            point["ms"] = {name: median_ms(call, device) for name, call in point["ms"].items()}
        return points, describe_machine(device)

    return measure


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("json", type=Path, help="where to write the results")
    parser.add_argument("--elements", type=int, default=25, metavar="N", help="scatter 2^N elements (default: 25)")
    parser.add_argument("--rows", type=int, nargs="+", default=ROWS, help="of the target")
    parser.add_argument("--widths", type=int, nargs="+", default=WIDTHS, help="of a row, in elements")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    arguments = parser.parse_args()
    shapes, points, failures = list(product(arguments.rows, arguments.widths)), [], []
    for _, outcome in side_by_side.run(partial(prepare, arguments), shapes, len(shapes)):
        if isinstance(outcome, Exception):
            failures.append(outcome)
            continue
        found, machine = outcome
        for point in found:
            times = ", ".join(f"{name} {ms:.4f}" for name, ms in point["ms"].items())
            wrong = f"; WRONG: {', '.join(point['wrong'])}" if point["wrong"] else ""
            print(f"{point['rows']} x {point['width']}, {point['skew']}: {times}{wrong}", flush=True)
        points += found
        arguments.json.write_text(json.dumps({"machine": machine, "points": points}, indent=2) + "\n")
    if failures:
        raise ExceptionGroup("some shapes could not be timed", failures)
    return int(any(point["wrong"] for point in points))


if __name__ == "__main__":
    sys.exit(main())
