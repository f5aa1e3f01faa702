"""Launches each kind of kernel once, at ragged sizes, for compute-sanitizer. Without a GPU it only builds them.

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --error-exitcode 1 python tests/sanitize.py
"""

import argparse
import runpy
from fnmatch import fnmatchcase
from pathlib import Path

import stepwell
import torch
from harness import DEVICE, on_device
from stepwell.lowering.scatter.choose import STRATEGIES
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

INT4 = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "int4_linear.py"))
FUSED = stepwell.default_pipeline().replace("choose-matmul", "choose-matmul{strategy=fused}")


def halves(*shape):
    return torch.randn(shape).bfloat16()


def cases():
    """Each is a name, a function, its inputs, and options."""
    matrix, index = torch.randn(131, 67), torch.randint(37, (20_011,))
    for backend in ("triton", "cutedsl"):
        options = {"backend": backend}
        yield f"flat {backend}", lambda x, at: x[at].exp(), (matrix, index[:99]), options
        yield f"grid {backend}", lambda x, y: x + y.t(), (matrix, matrix.t().contiguous()), options
        yield f"block {backend}", lambda x: x.softmax(-1), (matrix,), options
        yield f"long rows {backend}", lambda x: x.softmax(-1), (halves(270, 40_008),), options
        mask = create_block_mask(lambda b, h, m, n: m >= n, None, None, 300, 300, device=DEVICE)
        yield (
            f"attention {backend}",
            lambda x, mask=mask: flex_attention(x, x, x, block_mask=mask),
            (halves(1, 2, 300, 64),),
            options,
        )
    yield "long rows in a loop", lambda x: x.sum(1), (halves(270, 40_001),), {}
    yield "split scan", lambda x: x.cumsum(0), (torch.randn(100_003),), {}
    yield "split scan of columns", lambda x: x.cummax(0), (torch.randn(3001, 37),), {}
    for strategy in STRATEGIES:
        inputs = torch.zeros(37, 20), index, torch.randn(len(index), 20)
        yield f"scatter {strategy}", lambda x, at, rows: x.index_add(0, at, rows), inputs, {"scatter": strategy}
    for rows in (3, 31, 203):
        yield (
            f"int4 product of {rows} rows",
            INT4["linear"],
            (halves(rows, 384), *INT4["quantise"](halves(131, 384))),
            {"pipeline": FUSED},
        )
    yield "plain product", lambda a, b: (a @ b).relu(), (halves(131, 72), halves(72, 200)), {"pipeline": FUSED}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="*", help="the kinds to launch, by name or wildcard")
    pattern = parser.parse_args().pattern
    for name, function, inputs, options in cases():
        if fnmatchcase(name, pattern):
            inputs = tuple(on_device(inputs))
            compiled = stepwell.compile(function, inputs, strict=True, **options)
            compiled(*inputs) if DEVICE.type == "cuda" else compiled.build(90)
            compiled.check()
            print(f"{name}: {', '.join(kernel.strategy for kernel in compiled.report.kernels)}", flush=True)
