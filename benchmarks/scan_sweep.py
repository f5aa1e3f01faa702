"""Times an f32 cumsum at every power of two: Stepwell, eager, torch.compile and a copy. plot_sweep.py draws it.

python benchmarks/scan_sweep.py sweep.json
"""

import argparse
import json
import sys
from functools import partial
from pathlib import Path

import side_by_side
from stepwell.tools.errors import first_line


def cumsum(x):
    return x.cumsum(0)


def prepare(arguments, power):
    """Both compilers build for this very size."""
    import stepwell
    import torch
    from stepwell.tools.devices import choose_device
    from stepwell.tools.timing import describe_machine, median_ms

    device = choose_device(arguments.device)
    # Steps of -1, 0 and 1 sum exactly in any order, so results can be checked without an f64 copy of 16 GB.
    x = torch.empty(2**power, device=device).random_(-1, 2)
    runners, point = {"Stepwell": stepwell.compile(cumsum, (x,)), "eager": cumsum}, {"problems": {}}
    runners["Stepwell"](x)
    try:
        runners["torch.compile"] = side_by_side.compiled_peer(cumsum, {}, x)
    except Exception as error:
        point["problems"]["torch.compile"] = first_line(error)

    def measure():
        expected, calls = cumsum(x), {"copy": partial(torch.empty_like(x).copy_, x)}
        for name, runner in runners.items():
            if torch.equal(runner(x), expected):
                calls[name] = partial(runner, x)
            else:
                point["problems"][name] = "the result differs from eager's"
        rounds = 5 if power < 14 else 1  # a call of 4 µs varies by a tenth
        point["ms"] = side_by_side.in_turns(calls, partial(median_ms, device=device), rounds)
        return point | {"elements": len(x)}, describe_machine(device)

    return measure


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("json", type=Path, help="where to write the results")
    parser.add_argument("--smallest", type=int, default=10, metavar="N", help="start at 2^N elements (default: 10)")
    parser.add_argument("--largest", type=int, default=31, metavar="N", help="end at 2^N elements (default: 31)")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    parser.add_argument("--workers", type=int, default=1, metavar="N", help="compile N sizes side by side")
    arguments = parser.parse_args()
    points, powers = [], range(arguments.smallest, arguments.largest + 1)
    for power, outcome in side_by_side.run(partial(prepare, arguments), powers, arguments.workers):
        if isinstance(outcome, Exception):
            print(f"2^{power}: FAILED ({first_line(outcome)})", flush=True)
            continue
        point, machine = outcome
        cells = [f"{name} {ms:.4f}" for name, ms in point["ms"].items()]
        cells += [f"{name} FAILED ({problem})" for name, problem in point["problems"].items()]
        print(f"2^{power}: {', '.join(cells)}", flush=True)
        points.append(point)
        arguments.json.write_text(json.dumps({"machine": machine, "points": points}, indent=2) + "\n")
    return int(len(points) < len(powers) or any("Stepwell" in point["problems"] for point in points))


if __name__ == "__main__":
    sys.exit(main())
