"""The `write-in-place` pass: a pointwise result takes the memory of a tensor that is done with."""

from dataclasses import dataclass
from typing import cast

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
from .accesses import has_only_elements_read, is_pure_library_call, trace_reads


@dataclass(frozen=True)
class WriteInPlace(ModulePass):
    """Lets a pointwise kernel store into a mutated argument, or into a temporary that it is the last to read."""

    name = "write-in-place"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        _Overwriter(op).store_into_arguments()
        _Overwriter(op).store_into_temporaries()


class _Overwriter:
    def __init__(self, module: ModuleOp) -> None:
        self.module, self.kernels, self.ranges = module, kernels_of(module), ranges_of(module)
        self.position = {op: count for count, op in enumerate(main_of(module).body.block.ops)}

    def store_into_arguments(self) -> None:
        for write in [op for op in self.position if isinstance(op, host.WriteOp)]:
            target, temporary = write.target, write.value
            if (launch := self._maker_of(temporary)) and self._can_store_into(target, temporary, launch, write):
                remark(WriteInPlace.name, f"{launch.kernel} stores into its argument", source_of(launch))
                erase(write)
                replace(cast(Operation, temporary.owner), target)
                kernel = cast(prim.KernelOp, self.kernels[launch.kernel])
                if kernel.stores[0].source in kernel.block.args and set(launch.buffers) == {target}:
                    _drop(launch, kernel, self.module)  # the copy that a scatter was to overwrite

    def store_into_temporaries(self) -> None:
        """All is decided first, since a buffer that is handed down a chain of kernels gains readers at each."""
        heirs = []
        for alloc in [op for op in self.position if isinstance(op, host.AllocOp) and not op.zeroed]:
            if launch := self._maker_of(alloc.result):
                inputs = filter(_is_temporary, launch.buffers[:-1])
                heirs += [(alloc, value) for value in inputs if self._can_store_into(value, alloc.result, launch)][:1]
        for alloc, value in reversed(heirs):
            replace(alloc, value)

    def _maker_of(self, temporary: SSAValue) -> host.LaunchOp | None:
        """The launch that always fills a temporary, as its last output."""
        users = [use.operation for use in temporary.uses]
        if (
            not isinstance(temporary.owner, host.AllocOp)
            or not users
            or not all(map(self.position.__contains__, users))
        ):
            return None
        first = min(users, key=self.position.__getitem__)
        return first if isinstance(first, host.LaunchOp) and first.buffers[-1] is temporary else None

    def _can_store_into(self, old: SSAValue, new: SSAValue, launch: host.LaunchOp, *ignored: Operation) -> bool:
        kernel, last = self.kernels[launch.kernel], self.position[launch]
        if old.type != new.type or not isinstance(kernel, prim.KernelOp) or not _is_private(new):
            return False
        readers = [reader for reader in _readers(old) if reader not in ignored]
        is_last_reader = all(self.position.get(reader, last + 1) <= last for reader in readers)
        return is_last_reader and _can_overwrite(kernel, launch, old, self.ranges)


def _is_temporary(value: SSAValue) -> bool:
    """Whether this memory is made anew in each call, and nothing holds on to it."""
    op = value.owner
    is_fresh = isinstance(op, prim.PrimCallOp) and is_pure_library_call(op) and _gives_new_memory(op) and not op.once
    return (is_fresh or isinstance(op, host.AllocOp)) and has_only_elements_read(value) and _is_private(value)


def _is_private(value: SSAValue) -> bool:
    return not any(_hands_on(use.operation) for alias in _aliases(value) for use in alias.uses)


def _hands_on(user: Operation) -> bool:
    """Whether an op may keep its operand, which a later store would then change."""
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
            pending += [] if _gives_new_memory(user) else [result for result in user.results if result not in found]
            found |= dict.fromkeys(pending)
    return list(found)


def _gives_new_memory(op: Operation) -> bool:
    """An `einsum` of one operand can be a view."""
    is_library = isinstance(op, prim.PrimCallOp) and op.library and not op.regions
    return is_library and not any(name in cast(prim.PrimCallOp, op).callee for name in ("view", "einsum"))


def _readers(value: SSAValue) -> list[Operation]:
    """The ops that need the old contents. A result that aliases the argument shows the new ones, as it should."""
    users = [use.operation for alias in _aliases(value) for use in alias.uses]
    return [user for user in users if not isinstance(user, host.ViewOp) and user.name != "func.return"]


def _can_overwrite(kernel: prim.KernelOp, launch: host.LaunchOp, target: SSAValue, ranges: Ranges) -> bool:
    """Whether each element of `target` is read only on the way to its own new value, by one thread."""
    if kernel.length is not None or len(kernel.stores) != 1 or kernel.tile[0] * kernel.tile[1] < 32 * kernel.warps:
        return False
    (store,), aliases = kernel.stores, _aliases(target)
    shape = shape_of(store.result)
    ranges, index = ranges.over(shape), dims(len(shape))
    for argument, at in trace_reads([(store.result, index)], ranges, lambda value: isinstance(value, BlockArgument)):
        buffer = launch.buffers[kernel.block.args.index(argument)]  # type: ignore[arg-type]
        is_same = buffer is target and ranges.proves_equal(flatten(at, shape), flatten(index, shape))
        if buffer in aliases and not is_same:
            return False
    return isinstance(store, prim.MaterializeOp)
