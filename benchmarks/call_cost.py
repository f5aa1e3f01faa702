"""Microseconds that one call of a tiny program takes the host. It needs a GPU.

python benchmarks/call_cost.py
"""

import statistics
import sys
import time

import stepwell
import torch

CALLS = 500  # few enough that the GPU's queue never fills
PROGRAMS = {
    "x.relu() + 1, 2^10": (lambda x: x.relu() + 1, 2**10),
    "cumsum, 2^10": (lambda x: x.cumsum(0), 2**10),
    "cumsum, 2^16": (lambda x: x.cumsum(0), 2**16),
}


def microseconds(function, x):
    def once():
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            function(x)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / CALLS * 1e6

    return statistics.median([once() for _ in range(16)][1:])


def main():
    print(torch.cuda.get_device_name())
    for name, (function, size) in PROGRAMS.items():
        x = torch.randn(size, device="cuda")
        runners = {"Stepwell": stepwell.compile(function, (x,)), "eager": function}
        if "--no-peers" not in sys.argv:
            runners["torch.compile"] = torch.compile(function, dynamic=False)
        torch.testing.assert_close(runners["Stepwell"](x), function(x), rtol=1e-3, atol=1e-3)
        print(f"{name:20}", ", ".join(f"{way} {microseconds(runner, x):.1f}" for way, runner in runners.items()))


if __name__ == "__main__":
    main()
