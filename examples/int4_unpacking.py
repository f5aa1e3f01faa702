"""Unpacks bytes that hold two 4-bit weights each into two f16 tensors, eight weights in a run and with no conversion.

python examples/int4_unpacking.py
stepwell run examples/int4_unpacking.py:program --verify
"""

import stepwell
import torch

# $4 holds four bytes. $0 and $1 get their low halves as two pairs of f16, and $2 and $3 their high halves.
# In the last bits of 1024.0, which is 0x6400, a number n makes 1024 + n. Taking 1032 away leaves n - 8.
UNPACK = """
.reg .b32 pair<4>, offset;
mov.b32 offset, 0x64086408;
prmt.b32 pair0, $4, 0, 0x4140;
prmt.b32 pair1, $4, 0, 0x4342;
shr.b32 pair2, pair0, 4;
shr.b32 pair3, pair1, 4;
""" + "".join(
    f"lop3.b32 pair{n}, pair{n}, 0x000f000f, 0x64006400, (0xf0 & 0xcc) | 0xaa;\nsub.f16x2 ${n}, pair{n}, offset;\n"
    for n in range(4)
)


def dequantise(packed, scale):
    low, high = stepwell.inline_asm_elementwise(
        packed, asm_str=UNPACK, constraints="=r,=r,=r,=r,r", dtype=(torch.float16, torch.float16), pack=4
    )
    return low * scale, high * scale


def program():
    device, rows = ("cuda", 2**15) if torch.cuda.is_available() else ("cpu", 16)
    packed = torch.randint(256, (rows, 4096), device=device, dtype=torch.uint8)
    return dequantise, (packed, torch.rand(rows, 1, device=device, dtype=torch.float16))


if __name__ == "__main__":
    function, inputs = program()
    compiled = stepwell.compile(function, inputs)
    packed, scale = inputs
    for result, nibbles in zip(compiled(*inputs), (packed & 15, packed >> 4)):
        assert torch.equal(result, (nibbles.half() - 8) * scale)
    print("matches eager; kernels:", *(f"{kernel.name} ({kernel.strategy})" for kernel in compiled.report.kernels))
