"""A pass with a mistake in it, for `stepwell bisect` to find.

stepwell bisect examples/faulty_pass.py:program --load examples/faulty_pass.py --insert-after simplify=drop-abs
"""

import torch
from stepwell.ir.builder import replace
from xdsl.passes import ModulePass


class DropAbs(ModulePass):
    """Drops `abs` after a product, which is right only if that is a square."""

    name = "drop-abs"

    def apply(self, ctx, module):
        for op in list(module.walk()):
            if op.name == "scalar.abs" and getattr(op.operands[0].owner, "name", None) == "scalar.mul":
                replace(op, op.operands[0])


def program():
    def loss(x, y):
        hidden = torch.tanh(x @ y).softmax(1)
        penalty = (x * x).abs().sum() + (x * y).abs().sum()
        return hidden.cumsum(0).mean() + penalty

    return loss, (torch.randn(16, 16), torch.randn(16, 16))
