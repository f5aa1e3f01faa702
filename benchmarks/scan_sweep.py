"""Times an f32 cumsum at every power of two: Stepwell, eager, torch.compile and a copy. plot_sweep.py draws it.

python benchmarks/scan_sweep.py sweep.json
"""

import argparse
import json
import sys
from functools import partial
from pathlib import Path

import stepwell
import torch
from stepwell.tools.devices import choose_device
from stepwell.tools.errors import first_line
from stepwell.tools.timing import describe_machine, median_ms


def cumsum(x):
    return x.cumsum(0)


def measure_size(size, device):
    """Both compilers build for this very size. The peers come last, as a fault in one spoils the GPU for the rest."""
    # Steps of -1, 0 and 1 sum exactly in any order, so results can be checked without an f64 copy of 16 GB.
    x = torch.empty(size, device=device).random_(-1, 2)
    expected = cumsum(x)
    point = {"elements": size, "ms": {"copy": median_ms(partial(torch.empty_like(x).copy_, x), device)}, "problems": {}}
    torch.compiler.reset()
    runners = {
        "Stepwell": stepwell.compile(cumsum, (x,)),
        "eager": cumsum,
        "torch.compile": torch.compile(cumsum, dynamic=False),
    }
    for name, runner in runners.items():
        try:
            if torch.equal(runner(x), expected):
                point["ms"][name] = median_ms(partial(runner, x), device)
            else:
                point["problems"][name] = "the result differs from eager's"
        except Exception as error:
            point["problems"][name] = first_line(error)
    return point


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("json", type=Path, help="where to write the results")
    parser.add_argument("--smallest", type=int, default=10, metavar="N", help="start at 2^N elements (default: 10)")
    parser.add_argument("--largest", type=int, default=31, metavar="N", help="end at 2^N elements (default: 31)")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    arguments = parser.parse_args()
    device = choose_device(arguments.device)
    sweep = {"machine": describe_machine(device), "points": []}
    print(f"{sweep['machine']['device']}; median times in ms")

    for power in range(arguments.smallest, arguments.largest + 1):
        torch.cuda.empty_cache()
        point = measure_size(2**power, device)
        cells = [f"{name} {ms:.4f}" for name, ms in point["ms"].items()]
        cells += [f"{name} FAILED ({problem})" for name, problem in point["problems"].items()]
        print(f"2^{power}: {', '.join(cells)}", flush=True)
        sweep["points"].append(point)
        arguments.json.write_text(json.dumps(sweep, indent=2) + "\n")
    return int(any("Stepwell" in point["problems"] for point in sweep["points"]))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (stepwell.StepwellError, OSError) as error:
        sys.exit(f"error: {error}")
