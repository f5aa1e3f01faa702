"""Times int8 and int4 weights from 1 to 8,192 rows, beside eager, torch.compile and PyTorch's own int4 kernel.

python benchmarks/matmul_sweep.py sweep.json --workers 16
"""

import argparse
import json
import sys
from functools import partial
from itertools import product
from pathlib import Path

import side_by_side

ROWS = (1, 16, 64, 256, 512, 2048, 8192)
WEIGHTS = {"int8": "matmul_int8_decode", "int4": "matmul_int4_decode"}
WEIGHTS["fp8"] = WEIGHTS["int8"]
# Other dtypes, at the sizes that have targets.
SPOT_CHECKS = [(16, "int4", "float16"), (256, "int8", "float16"), (16, "fp8", "bfloat16"), (256, "fp8", "bfloat16")]
MODES = {"torch.compile": {}, "max-autotune": {"max_autotune": True}}
FEWEST_THROTTLED_ROWS = 2048  # which take the GPU to its power limit
MOST_INT4PACK_ROWS = 256  # its time grows with the rows, and is ten times the others' by then


def int4pack(x, packed, scale):
    """The same product, on weights that are repacked beforehand. PyTorch has the even element in the high nibble."""
    import torch

    weight = torch.ops.aten._convert_weight_to_int4pack(packed << 4 | packed >> 4, 8)
    scales_and_zeros = torch.stack((scale.t(), torch.zeros_like(scale.t())), -1).contiguous()
    return partial(torch.ops.aten._weight_int4pack_mm, x, weight, 128, scales_and_zeros)


def prepare(arguments, job):
    import stepwell
    import torch
    from stepwell.tools.devices import choose_device
    from stepwell.tools.timing import describe_machine
    from workloads import WORKLOADS

    (rows, weights, dtype), device = job, choose_device(arguments.device)
    workload = WORKLOADS[WEIGHTS[weights]](device, arguments.shrink)
    x, weight, scale = workload.inputs
    x, scale = (each.to(getattr(torch, dtype)) for each in (torch.randn(rows, x.shape[1], device=device), scale))
    inputs = x, (weight / 4).to(torch.float8_e4m3fn) if weights == "fp8" else weight, scale
    runners = {"Stepwell": stepwell.compile(workload.fn, inputs), "eager": workload.fn}
    runners["Stepwell"](*inputs)
    runners |= {name: side_by_side.compiled_peer(workload.fn, options, *inputs) for name, options in MODES.items()}
    calls = {name: partial(runner, *inputs) for name, runner in runners.items()}
    if (weights, dtype) == ("int4", "bfloat16") and rows <= MOST_INT4PACK_ROWS and device.type == "cuda":
        calls["_weight_int4pack_mm"] = int4pack(*inputs)

    def measure():
        expected = calls["eager"]().float()
        wrong = [name for name, call in calls.items() if not (call() - expected).norm() < expected.norm() / 100]
        kernels = [kernel.strategy for kernel in runners["Stepwell"].report.kernels]
        if rows >= FEWEST_THROTTLED_ROWS and device.type == "cuda":
            times = side_by_side.interleaved_ms(calls, device)
        else:
            times = {name: side_by_side.rested_ms(call, device) for name, call in calls.items()}
        point = {"weights": weights, "rows": rows, "dtype": dtype, "kernels": kernels, "wrong": wrong, "ms": times}
        return point, describe_machine(device)

    return measure


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("json", type=Path, help="where to write the results")
    parser.add_argument("--rows", type=int, nargs="+", default=ROWS)
    parser.add_argument("--workers", type=int, default=1, metavar="N", help="compile N sizes side by side")
    parser.add_argument("--shrink", type=int, default=1, metavar="N", help="divide the weights' sides by N")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    arguments = parser.parse_args()
    points, jobs = [], list(product(arguments.rows, ("int8", "int4"), ["bfloat16"]))
    jobs += [job for job in SPOT_CHECKS if job[0] in arguments.rows]
    for (rows, weights, dtype), outcome in side_by_side.run(partial(prepare, arguments), jobs, arguments.workers):
        if isinstance(outcome, Exception):
            print(f"{weights}, {rows} rows of {dtype}: FAILED ({outcome!r})", flush=True)
            continue
        point, machine = outcome
        times = ", ".join(f"{name} {ms:.4f}" for name, ms in point["ms"].items())
        print(f"{weights}, {rows} rows of {dtype}: {times}", *(f"WRONG: {name}" for name in point["wrong"]), flush=True)
        points.append(point)
        arguments.json.write_text(json.dumps({"machine": machine, "points": points}, indent=2) + "\n")
    return int(len(points) < len(jobs) or any(point["wrong"] for point in points))


if __name__ == "__main__":
    sys.exit(main())
