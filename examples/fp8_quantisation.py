"""Quantises each row to fp8 with a scale of its own. The conversion is one instruction for two elements (sm_89 on).

python examples/fp8_quantisation.py
stepwell run examples/fp8_quantisation.py:program --verify
"""

import stepwell
import torch

LARGEST = 448.0  # of float8_e4m3fn


def to_fp8(x):
    # The instruction's first source goes to the high byte, which is the second element.
    return stepwell.inline_asm_elementwise(
        x, asm_str="cvt.rn.satfinite.e4m3x2.f32 $0, $2, $1;", constraints="=h,f,f", dtype=torch.float8_e4m3fn, pack=2
    )


def quantise(x):
    x = x.float()
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-12) * (1 / LARGEST)
    return to_fp8(x * scale.reciprocal()), scale


def program():
    device, rows = ("cuda", 2**16) if torch.cuda.is_available() else ("cpu", 16)
    return quantise, (torch.randn(rows, 4096, device=device, dtype=torch.bfloat16),)


if __name__ == "__main__":
    function, inputs = program()
    compiled = stepwell.compile(function, inputs)
    quantised, scale = compiled(*inputs)
    expected = (inputs[0] * scale.reciprocal()).to(torch.float8_e4m3fn)
    assert torch.equal(quantised.view(torch.uint8), expected.view(torch.uint8))
    print("matches eager; kernels:", *(f"{kernel.name} ({kernel.strategy})" for kernel in compiled.report.kernels))
