"""Launches each kind of kernel twice, at ragged sizes, for compute-sanitizer. docs/trust.md has the commands."""

import argparse
import sys
import traceback
from fnmatch import fnmatchcase

import stepwell
import torch
import torch.nn.functional as F
from harness import DEVICE, example, on_device
from stepwell.lowering.scatter.choose import STRATEGIES
from torch.export import Dim
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

BF16 = torch.bfloat16
SCATTER_KERNELS = {"atomics": "flat", "partition": "block", "bins": "bins", "deterministic": "split"}  # else "serial"


def halves(*shape):
    return torch.randn(shape).bfloat16()


def fused(settings=""):
    return {
        "pipeline": stepwell.default_pipeline().replace("choose-matmul", f"choose-matmul{{strategy=fused {settings}}}")
    }


# A case is a name, the strategy that one of its kernels must have, a function, its inputs, and options.


def cases_of_either_back_end(backend):
    options, matrix, is_triton = {"backend": backend}, torch.randn(131, 67), backend == "triton"
    yield "gather", "flat", lambda x, at: x[at].exp(), (matrix, torch.randint(131, (99,))), options
    yield "transpose", "grid", lambda x, y: x + y.t(), (matrix, matrix.t().contiguous()), options
    yield "short rows", "block", lambda x: x.softmax(-1), (matrix,), options
    yield "long rows", "loop" if is_triton else "cluster", lambda x: x.softmax(-1), (halves(270, 40_008),), options
    yield "inline asm", "flat", example("fast_gelu")["gelu"], (halves(10_007),), options
    dynamic = options | {"dynamic_shapes": ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)}
    yield "dynamic sizes", "grid", lambda x: x[1:] * x[0], (matrix,), dynamic

    strategy = "tiles" if is_triton else "template"
    causal = create_block_mask(lambda b, h, m, n: m >= n, None, None, 300, 300, device=DEVICE)
    for width in (64, 128, 256):
        inputs = (halves(1, 2, 300, width),)
        yield f"attention of {width}", strategy, lambda x: flex_attention(x, x, x, block_mask=causal), inputs, options

    def biased(x, bias):
        return flex_attention(x, x, x, lambda score, b, h, m, n: score + bias[m, n])

    yield "attention with a bias", strategy, biased, (halves(1, 2, 300, 64), halves(300, 300)), options


def scans_and_scatters():
    yield "split scan", "split", lambda x: x.cumsum(0), (torch.randn(100_003),), {}
    yield "split scan of columns", "split", lambda x: x.cummax(0), (torch.randn(3001, 37),), {}
    yield "split scan that compacts", "split", lambda x: x[x > 0], (torch.randn(100_003),), {}
    inputs = torch.zeros(37, 20), torch.randint(37, (20_011,)), torch.randn(20_011, 20)
    for name in STRATEGIES:
        strategy = SCATTER_KERNELS.get(name, "serial")
        yield f"scatter {name}", strategy, lambda x, at, rows: x.index_add(0, at, rows), inputs, {"scatter": name}


def products():
    int4, weights = example("int4_linear"), torch.randint(16, (131, 384))
    for rows in (3, 31, 203):
        inputs = halves(rows, 384), *int4["quantise"](halves(131, 384))
        yield f"product int4 of {rows} rows", "product", int4["linear"], inputs, fused()
    for dtype in (torch.int8, torch.float8_e4m3fn):
        inputs = halves(31, 384), weights.to(dtype)
        yield f"product {dtype}", "product", lambda x, w: F.linear(x, w.to(BF16)), inputs, fused()
    inputs = halves(31, 384), weights, halves(16)
    yield "product with a table", "product", lambda x, w, table: F.linear(x, table[w]), inputs, fused()
    for name, settings in (("product", ""), ("product in parts", "parts=2")):
        yield name, "product", lambda a, b: (a @ b).relu(), (halves(131, 520), halves(520, 200)), fused(settings)


def cases():
    for backend in ("triton", "cutedsl"):
        yield from ((f"{name} in {backend}", *rest) for name, *rest in cases_of_either_back_end(backend))
    yield "long rows that are not aligned", "loop", lambda x: x.sum(1), (halves(270, 40_001),), {}
    few_queries = halves(1, 2, 3, 64), halves(1, 2, 1100, 64)
    yield "attention in splits", "block", lambda q, x: flex_attention(q, x, x), few_queries, {"backend": "triton"}
    yield "template", "template", *example("softmax_template")["program"](), {}
    yield from scans_and_scatters()
    yield from products()


def launch(strategy, function, inputs, options):
    inputs = tuple(on_device(inputs))
    compiled = stepwell.compile(function, inputs, strict=True, cuda_graphs=False, **options)
    strategies = [kernel.strategy for kernel in compiled.report.kernels]
    assert strategy in strategies, f"its kernels are {strategies}, so it no longer tests one that is {strategy}"
    if DEVICE.type == "cpu":
        compiled.build(90)
    else:
        compiled(*inputs)
        compiled(*inputs)  # which finds the workspaces as the first call left them
        compiled.check()
    return strategies


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="*", help="the kinds to launch, by name or wildcard")
    pattern, passed = parser.parse_args().pattern, []
    for name, *case in cases():
        if fnmatchcase(name, pattern):
            print(f"{name}: ", end="", flush=True)
            try:
                print(", ".join(launch(*case)), flush=True)
                passed.append(True)
            except Exception:
                traceback.print_exc(file=sys.stdout)
                passed.append(False)
    print(f"{sum(passed)} of {len(passed)} kinds were {'launched' if DEVICE.type == 'cuda' else 'built'}")
    return 0 if passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
