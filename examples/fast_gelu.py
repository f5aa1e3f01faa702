"""GELU with the GPU's approximate tanh, which is one instruction and accurate enough for bf16.

python examples/fast_gelu.py
stepwell run examples/fast_gelu.py:program --verify
"""

import math

import stepwell
import torch


def fast_tanh(x):
    return stepwell.inline_asm_elementwise(x, asm_str="tanh.approx.f32 $0, $1;", constraints="=f,f", dtype=x.dtype)


def gelu(x):
    wide = x.float()
    inner = wide * (math.sqrt(2 / math.pi) + math.sqrt(2 / math.pi) * 0.044715 * wide * wide)
    return (0.5 * wide * (1 + fast_tanh(inner))).to(x.dtype)


def program():
    device, length = ("cuda", 2**28) if torch.cuda.is_available() else ("cpu", 10_000)
    return gelu, (torch.randn(length, device=device, dtype=torch.bfloat16),)


if __name__ == "__main__":
    function, inputs = program()
    compiled = stepwell.compile(function, inputs)
    expected = torch.nn.functional.gelu(*inputs, approximate="tanh")
    torch.testing.assert_close(compiled(*inputs), expected, rtol=1.6e-2, atol=2e-3)  # tanh.approx has 11 good bits
    print("matches eager; kernels:", *(f"{kernel.name} ({kernel.strategy})" for kernel in compiled.report.kernels))
