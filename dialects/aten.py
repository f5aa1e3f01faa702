"""The `aten` dialect: the FX graph as it came, with its views and in-place ops."""

from xdsl.ir import Dialect

from ..ir.builder import terminator
from ..ir.op import define, require, setting
from .calls import CallOp


@define
class AtenCallOp(CallOp):
    """A call of a PyTorch op by overload name. Its result types record the strides that eager gives.

    With `lowering`, its region computes the same results from its operands, and `decompose` uses that instead.
    """

    name = "aten.call"

    lowering: bool = setting(False)

    def check(self) -> None:
        super().check()
        if self.lowering:
            require(len(self.regions) == 1, "a lowering is one region")
            body = self.regions[0].block
            require(tuple(body.arg_types) == self.operand_types, "the lowering must take the operands' types")
            yields = body.last_op is not None and body.last_op.name == "prim.yield"
            require(yields and terminator(body).operand_types == self.result_types, "must yield the results' types")


ATEN = Dialect("aten", [AtenCallOp])
