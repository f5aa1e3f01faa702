"""The `host` dialect: how a program is called, and what the CPU does around its kernels."""

from typing import Any, ClassVar, Literal

from xdsl.ir import Dialect, SSAValue
from xdsl.irdl import operand_def, region_def, result_def, traits_def, var_operand_def
from xdsl.traits import NoTerminator

from ..ir.dtypes import DType
from ..ir.op import Op, define, require, setting
from ..ir.symbolic import Condition, Size, is_size_symbol, is_symbolic
from ..ir.types import TensorType, dtype_of, shape_of, tensor_type

FAULT_TYPE = tensor_type([1], DType.i32)


@define
class SignatureOp(Op):
    """How Python calls `@main`. Without this op, it takes and returns its values in a flat list.

    The first arguments are the `weights`, which are kept beside the text under these names. `inputs` is the pair
    (args, kwargs) as the caller nests them, with `#2` for the third argument of `@main`; any other leaf is a constant
    that the program was traced for. `outputs` nests the results likewise. Tensors among the `fixed_layout` arguments
    must have the strides in their types; others are copied if they do not.
    """

    name = "host.signature"
    SEPARATOR: ClassVar[str] = ",\n               "

    device: str = setting("cpu")  # the kind of device that the program was traced on
    weights: list[str] = setting([])
    inputs: tuple[Any, ...] = setting()
    outputs: Any = setting()
    fixed_layout: list[int] = setting([])

    def check(self) -> None:
        kinds = [type(part) for part in self.inputs]
        require(kinds == [tuple, dict], "inputs are a tuple of positional arguments and a dict of named ones")


@define
class TargetOp(Op):
    """The GPU that schedules are chosen for, and the back ends that they may use.

    With `"auto"`, CuteDSL takes only the kernels that need it. `capability` is 90 for `sm_90`; `memory` is in bytes.
    """

    name = "host.target"

    processors: int = setting()
    capability: int = setting(90)
    memory: int | None = setting(None)
    backend: Literal["auto", "triton", "cutedsl"] = setting("triton")

    def check(self) -> None:
        require(self.processors > 0, "needs at least one processor")


@define
class SymbolOp(Op):
    """Declares a size. Calls are checked against its range and divisibility; its hint only steers heuristics."""

    name = "host.symbol"
    UNNAMED: ClassVar[str | None] = "symbol"

    symbol: Size = setting()
    low: int | None = setting(0)
    high: int | None = setting(None)
    multiple_of: int = setting(1)
    hint: int = setting()

    def check(self) -> None:
        is_symbol = is_symbolic(self.symbol) and self.symbol.is_Symbol and is_size_symbol(self.symbol)
        require(is_symbol and self.multiple_of > 0, "declares a size such as s0 or u0, a multiple of at least 1")


@define
class GuardOp(Op):
    """Stops the program with `message` unless a condition on sizes holds."""

    name = "host.guard"
    UNNAMED: ClassVar[str | None] = "condition"

    condition: Condition = setting()
    message: str = setting()


@define
class AllocOp(Op):
    """Memory for a tensor of the result's type."""

    name = "host.alloc"
    REMOVABLE: ClassVar[bool] = True

    result = result_def(TensorType)
    zeroed: bool = setting(False)


@define
class FreeOp(Op):
    """Gives up the program's hold on tensors that it no longer needs."""

    name = "host.free"

    tensors = var_operand_def(TensorType)


def is_read(value: SSAValue) -> bool:
    return any(not isinstance(use.operation, FreeOp) for use in value.uses)


@define
class ViewOp(Op):
    """The memory of a stored tensor, from `offset` elements after its start, with the result's shape and strides."""

    name = "host.view"
    REMOVABLE: ClassVar[bool] = True

    source = operand_def(TensorType)
    result = result_def(TensorType)
    offset: Size = setting(0)

    def check(self) -> None:
        require(dtype_of(self.source) is dtype_of(self.result), "the result must have the source's dtype")


@define
class WriteOp(Op):
    """Copies a stored value into an argument that the program mutates. These come after all else."""

    name = "host.write"

    target = operand_def(TensorType)
    value = operand_def(TensorType)

    def check(self) -> None:
        kinds = [(shape_of(value), dtype_of(value)) for value in self.operands]
        require(kinds[0] == kinds[1], "the value must have the target's shape and dtype")


@define
class FaultFlagOp(Op):
    """A word of pinned memory that a kernel can set. The runtime then raises an error with `message`."""

    name = "host.fault_flag"

    result = result_def(FAULT_TYPE)
    message: str = setting()


@define
class LaunchOp(Op):
    """Runs a kernel on its inputs, then its `outputs` last operands, which it writes.

    A `kernel.func` also gets `sizes`, and runs `grid` blocks. A `prim.kernel` needs neither.
    """

    name = "host.launch"
    LABEL: ClassVar[str | None] = "kernel"

    buffers = var_operand_def(TensorType)
    kernel: str = setting()
    outputs: int = setting()
    sizes: list[Size] = setting([])
    grid: Size = setting(None)


@define
class WhenOp(Op):
    """Runs its region if a condition on sizes holds: how a schedule is picked at run time."""

    name = "host.when"
    UNNAMED: ClassVar[str | None] = "condition"

    body = region_def("single_block")
    condition: Condition = setting()
    traits = traits_def(NoTerminator())


HOST = Dialect(
    "host", [SignatureOp, TargetOp, SymbolOp, GuardOp, AllocOp, FreeOp, ViewOp, WriteOp, FaultFlagOp, LaunchOp, WhenOp]
)
