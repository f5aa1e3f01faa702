"""A linear layer with int4 weights, in plain PyTorch. It compiles to one kernel, which never stores a bf16 weight.

stepwell run examples/int4_linear.py:program --verify
"""

import stepwell
import torch
import torch.nn.functional as F

GROUP = 128  # weights that share a scale


def quantise(weight):
    groups = weight.unflatten(1, (-1, GROUP))
    scale = groups.abs().amax(-1) / 7
    nibbles = ((groups / scale[..., None]).round() + 8).to(torch.uint8).flatten(1)
    return nibbles[:, 0::2] | nibbles[:, 1::2] << 4, scale


def linear(x, packed, scale):
    nibbles = torch.stack((packed & 15, packed >> 4), -1).view(len(packed), -1, GROUP)
    weight = (nibbles.to(x.dtype) - 8) * scale[..., None]
    return F.linear(x, weight.flatten(1))


def program():
    x, weight = torch.randn(4, 512, dtype=torch.bfloat16), torch.randn(2048, 512, dtype=torch.bfloat16)
    return linear, (x, *quantise(weight))


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    inputs = tuple(tensor.to(device) for tensor in program()[1])
    torch.testing.assert_close(stepwell.compile(linear, inputs)(*inputs), linear(*inputs), atol=0.01, rtol=0.016)
    print("matches eager")
