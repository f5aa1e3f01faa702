"""Times programs under `backend="triton"` and `backend="cutedsl"`, after checking that the two agree with eager.

python benchmarks/backends.py
"""

import argparse
from functools import partial

import stepwell
import torch
import torch.nn.functional as F
from stepwell.tools.devices import choose_device
from stepwell.tools.timing import describe_machine, median_ms

BF16, F32 = torch.bfloat16, torch.float32
PROGRAMS = [  # each with the shape and dtype of its two inputs
    ("softmax", lambda x, _: x.softmax(-1), (2048, 131072), BF16),
    ("softmax", lambda x, _: x.softmax(-1), (2048, 65536), F32),
    ("add and RMS norm", lambda x, y: F.rms_norm(x + y, x.shape[-1:]), (2048, 65536), BF16),
    ("x + y", torch.add, (8192, 8192), F32),
    ("silu(x) * y", lambda x, y: F.silu(x) * y, (8192, 8192), BF16),
    ("x + y.t()", lambda x, y: x + y.t(), (8192, 8192), F32),
    ("x + y.t()", lambda x, y: x + y.t(), (8192, 8192), BF16),
]


def measure(function, inputs, backend):
    compiled = stepwell.compile(function, inputs, backend=backend, strict=True)
    torch.testing.assert_close(compiled(*inputs), function(*inputs), rtol=0.02, atol=1e-5)
    kernels = ", ".join(f"{kernel.backend} {kernel.strategy}" for kernel in compiled.report.kernels)
    return f"{median_ms(partial(compiled, *inputs), inputs[0].device):.4f} ms ({kernels})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shrink", type=int, default=1, metavar="N", help="divide each side by N")
    arguments, device = parser.parse_args(), choose_device(None)
    print(describe_machine(device))
    for name, function, sides, dtype in PROGRAMS:
        shape = [side // arguments.shrink for side in sides]
        inputs = tuple(torch.randn(shape, dtype=dtype, device=device) for _ in range(2))
        times = "; ".join(measure(function, inputs, backend) for backend in ("triton", "cutedsl"))
        print(f"{name}, {shape} {dtype}: {times}", flush=True)


if __name__ == "__main__":
    main()
