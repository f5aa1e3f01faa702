"""Times the inline asm examples on each back end, as a share of the rate at which the GPU copies memory.

python benchmarks/inline_asm.py
"""

import runpy
import sys
from functools import partial
from pathlib import Path

import stepwell
import torch
from stepwell.tools.numerics import compare
from stepwell.tools.timing import copy_bytes_per_ms, describe_machine, median_ms

EXAMPLES = ("fp8_quantisation", "fast_gelu", "int4_unpacking")


def load(name):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))["program"]()


def measure(compiled, inputs, expected):
    results = compiled(*inputs)
    if problems := compare(results, expected, expected):
        return f"WRONG: {problems[0]}"
    traffic = sum(tensor.nbytes for tensor in (*inputs, *(results if isinstance(results, tuple) else [results])))
    ms = median_ms(partial(compiled, *inputs), inputs[0].device)
    kernels = ", ".join(f"{kernel.backend} {kernel.strategy}" for kernel in compiled.report.kernels)
    return f"{ms:.4f} ms, {traffic / ms / copy_bytes_per_ms(inputs[0].device):.0%} of the copy rate ({kernels})"


def main():
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU")
    print(describe_machine(torch.device("cuda", torch.cuda.current_device())))
    for name in EXAMPLES:
        function, inputs = load(name)
        expected = function(*inputs)
        for backend in ("triton", "cutedsl"):
            compiled = stepwell.compile(function, inputs, backend=backend, strict=True)
            print(f"{name:18}{measure(compiled, inputs, expected)}", flush=True)


if __name__ == "__main__":
    main()
