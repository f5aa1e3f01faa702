"""A pass that lets a matrix-vector product fuse with its neighbours, by writing it as a product and a sum.

stepwell explain examples/fuse_matvec.py:program --load examples/fuse_matvec.py --insert-before decompose=fuse-matvec
"""

import torch
from stepwell.dialects.aten import AtenCallOp
from stepwell.ir.builder import Builder, replace
from stepwell.ir.literals import Ref
from xdsl.passes import ModulePass


class FuseMatvec(ModulePass):
    """Rewrites `matrix @ vector` as `(matrix * vector).sum(1)`, which needs no library call."""

    name = "fuse-matvec"

    def apply(self, ctx, module):
        for op in list(module.walk()):
            if isinstance(op, AtenCallOp) and op.callee in ("aten.matmul.default", "aten.mv.default"):
                matrix, vector = op.operand_types
                if (matrix.rank, vector.rank) == (2, 1) and matrix.dtype.name == "f32":
                    product = AtenCallOp.make(op.operands, [matrix], callee="aten.mul.Tensor", args=[Ref(0), Ref(1)])
                    total = AtenCallOp.make(
                        product.results, op.result_types, callee="aten.sum.dim_IntList", args=[Ref(0), [1]]
                    )
                    Builder.before(op).add(product)
                    replace(op, Builder.before(op).value(total))


def program():
    def score(weights, scales, x):
        return torch.sigmoid((weights.float() * scales) @ x)

    return score, (torch.randint(-8, 8, (512, 256), dtype=torch.int8), torch.rand(512, 1) / 8, torch.randn(256))
