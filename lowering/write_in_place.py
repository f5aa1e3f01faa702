"""The `write-in-place` pass: an in-place op on an argument needs no temporary."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument, Operation, SSAValue
from xdsl.passes import ModulePass

from ..dialects import host, prim
from ..dialects.program import kernels_of, launches_of, main_of, ranges_of
from ..ir.builder import erase, replace
from ..ir.layout import flatten
from ..ir.op import source_of
from ..ir.ranges import Ranges
from ..ir.remarks import remark
from ..ir.symbolic import dims
from ..ir.types import shape_of
from .accesses import trace_reads


@dataclass(frozen=True)
class WriteInPlace(ModulePass):
    """Lets a pointwise kernel store straight into the argument that the program mutates, where no read can notice."""

    name = "write-in-place"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        block, kernels, ranges = main_of(op).body.block, kernels_of(op), ranges_of(op)
        position = {inner: count for count, inner in enumerate(block.ops)}
        for write in [inner for inner in block.ops if isinstance(inner, host.WriteOp)]:
            temporary = write.value.owner
            users = [use.operation for use in write.value.uses if use.operation is not write]
            if not isinstance(temporary, host.AllocOp) or not all(user in position for user in users) or not users:
                continue
            launch = min(users, key=position.__getitem__)
            if not isinstance(launch, host.LaunchOp) or write.value.type != write.target.type:
                continue
            kernel = kernels[launch.kernel]
            others = [reader for reader in _readers(write.target) if reader is not write and reader is not launch]
            is_last_reader = all(position.get(reader, len(position)) < position[launch] for reader in others)
            is_private = not any(_hands_on(use.operation) for alias in _aliases(write.value) for use in alias.uses)
            if (
                isinstance(kernel, prim.KernelOp)
                and is_last_reader
                and is_private
                and _can_overwrite(kernel, launch, write, ranges)
            ):
                remark(self.name, f"{launch.kernel} stores into its argument", source_of(launch))
                target = write.target
                erase(write)
                replace(temporary, target)
                if kernel.stores[0].source in kernel.block.args and set(launch.buffers) == {target}:
                    _drop(launch, kernel, op)  # the copy that a scatter was to overwrite


def _hands_on(user: Operation) -> bool:
    """Whether an op may keep its operand, which would then change with the argument."""
    if not isinstance(user, prim.PrimCallOp):
        return user.name == "func.return"
    return bool(user.regions) or (user.ordered and "scaled_dot_product" not in user.callee)  # ordered for its dropout


def _drop(launch: host.LaunchOp, kernel: prim.KernelOp, module: ModuleOp) -> None:
    erase(launch)
    if kernel.sym_name not in launches_of(module):
        erase(kernel)


def _aliases(value: SSAValue) -> list[SSAValue]:
    """`value`, its views, and the results of calls that might be such."""
    found = {value: None}
    pending = [value]
    while pending:
        for user in [use.operation for use in pending.pop().uses]:
            is_fresh = (
                isinstance(user, prim.PrimCallOp) and user.library and not user.regions and "view" not in user.callee
            )
            pending += [] if is_fresh else [result for result in user.results if result not in found]
            found |= dict.fromkeys(pending)
    return list(found)


def _readers(value: SSAValue) -> list[Operation]:
    """The ops that need the old contents. A result that aliases the argument shows the new ones, as it should."""
    users = [use.operation for alias in _aliases(value) for use in alias.uses]
    return [user for user in users if not isinstance(user, host.ViewOp) and user.name != "func.return"]


def _can_overwrite(kernel: prim.KernelOp, launch: host.LaunchOp, write: host.WriteOp, ranges: Ranges) -> bool:
    """Whether each element of the argument is read only on the way to its own new value, by one thread."""
    if kernel.length is not None or len(kernel.stores) != 1 or kernel.tile[0] * kernel.tile[1] < 32 * kernel.warps:
        return False
    (store,), aliases = kernel.stores, _aliases(write.target)
    shape = shape_of(store.result)
    ranges, index = ranges.over(shape), dims(len(shape))
    for argument, at in trace_reads([(store.result, index)], ranges, lambda value: isinstance(value, BlockArgument)):
        buffer = launch.buffers[kernel.block.args.index(argument)]  # type: ignore[arg-type]
        is_same = buffer is write.target and ranges.proves_equal(flatten(at, shape), flatten(index, shape))
        if buffer in aliases and not is_same:
            return False
    return isinstance(store, prim.MaterializeOp)
