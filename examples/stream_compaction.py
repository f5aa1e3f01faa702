"""Keeps the values whose score is high, in order. A scan of the mask gives each its place, and a scatter puts it there.

python examples/stream_compaction.py
stepwell run examples/stream_compaction.py:program --verify
"""

import stepwell
import torch


def keep_high_scores(values, scores):
    return values[scores > 0.5]


def program():
    device, length = ("cuda", 2**24) if torch.cuda.is_available() else ("cpu", 10_000)
    return keep_high_scores, (torch.randn(length, device=device), torch.rand(length, device=device))


if __name__ == "__main__":
    function, inputs = program()
    compiled = stepwell.compile(function, inputs)
    assert torch.equal(compiled(*inputs), function(*inputs))
    print("matches eager; kernels:", *(f"{kernel.name} ({kernel.strategy})" for kernel in compiled.report.kernels))
