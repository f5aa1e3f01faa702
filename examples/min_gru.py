"""minGRU, a recurrent layer whose gates see only the input, so that all its steps are one parallel scan.

python examples/min_gru.py
stepwell run examples/min_gru.py:program --verify
"""

import stepwell
import torch


def then(first, second):
    """The step `h -> keep * h + add` that equals two such steps in a row."""
    (keep_first, add_first), (keep_second, add_second) = first, second
    return keep_first * keep_second, add_first * keep_second + add_second


class MinGRU(torch.nn.Module):
    """h[t] = (1 - z[t]) * h[t - 1] + z[t] * candidate[t], from h = 0, over inputs of [batch, time, width]."""

    def __init__(self, width):
        super().__init__()
        self.project = torch.nn.Linear(width, 2 * width)

    def forward(self, x):
        gate, candidate = self.project(x).chunk(2, dim=-1)
        z = gate.sigmoid()
        return stepwell.associative_scan(then, (1 - z, z * candidate), dim=1)[1]


def program():
    device, steps = ("cuda", 16384) if torch.cuda.is_available() else ("cpu", 256)
    return MinGRU(64).to(device), (torch.randn(4, steps, 64, device=device),)


if __name__ == "__main__":
    model, inputs = program()
    compiled = stepwell.compile(model, inputs)
    torch.testing.assert_close(compiled(*inputs), model(*inputs))
    print("matches eager; kernels:", *(f"{kernel.name} ({kernel.strategy})" for kernel in compiled.report.kernels))
