"""The `aten` dialect: the FX graph as it came, with its views and in-place ops."""

from xdsl.ir import Dialect

from ..ir.op import define
from .calls import CallOp


@define
class AtenCallOp(CallOp):
    """A call of a PyTorch op by overload name. Its result types record the strides that eager gives."""

    name = "aten.call"


ATEN = Dialect("aten", [AtenCallOp])
