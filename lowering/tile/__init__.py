"""The `tile` pass: from a scheduled `prim.kernel` to a `kernel.func`.

The body is built from the outputs back, by asking for a value at an index (`elements`). How blocks share the positions,
and how they carry a reduction or scan along a row, is the schedule's part (`strategy` and those that build on it).
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ...dialects import host, prim
from ...dialects.program import launches_of, ranges_of, top_level
from ...ir.builder import Builder, erase, replace
from ...ir.dtypes import DType
from ...ir.errors import StepwellError
from ...ir.op import name_value, source_of
from ...ir.symbolic import compare
from ...ir.types import tensor_type
from ..prologues.zeros import withdraw_stale_findings
from .elements import TiledKernel, build_kernel


@dataclass(frozen=True)
class Tile(ModulePass):
    """Lowers each scheduled kernel to the program of one block, and gives its launches a grid and a workspace."""

    name = "tile"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        ranges, launches = ranges_of(op), launches_of(op)
        for kernel in top_level(op, prim.KernelOp):
            if kernel.strategy is None:
                raise StepwellError(f"@{kernel.sym_name} has no schedule; run the pass 'schedule'", source_of(kernel))
            withdraw_stale_findings(kernel, ranges)
            try:
                with _deep_recursion():
                    tiled = build_kernel(kernel, ranges)
            except StepwellError as error:
                vars(error)["kernel"] = kernel.sym_name
                raise
            Builder.before(kernel).add(tiled.function)
            for launch in launches.get(kernel.sym_name, []):
                if tiled.longest is not None and not ranges.proves_le(kernel.length, tiled.longest):
                    _guard_length(launch, kernel, tiled.longest)
                _complete(launch, tiled)
            erase(kernel)


def _guard_length(launch: host.LaunchOp, kernel: prim.KernelOp, longest: int) -> None:
    """A hand-written schedule may lack the branch that keeps longer rows away from a kernel that holds them whole."""
    fits, parent = compare("le", kernel.length, longest), launch.parent_op()
    if not isinstance(parent, host.WhenOp) or parent.condition != fits:
        message = f"the rows of @{kernel.sym_name} do not fit in its tile"
        Builder.before(launch).add(host.GuardOp.make(condition=fits, message=message))


def _complete(launch: host.LaunchOp, tiled: TiledKernel) -> None:
    builder, extras = Builder.before(launch), []
    if tiled.workspace is not None:
        # Fresh for every launch, so that no two calls or streams ever share one.
        workspace = host.AllocOp.make([], [tensor_type([tiled.workspace], DType.i64)], zeroed=True)
        extras.append(name_value(builder.value(workspace), "workspace"))
    if tiled.fault is not None:
        flag = builder.add(host.FaultFlagOp.make([], [host.FAULT_TYPE], message="an index is out of range"))
        flag.location = (tiled.fault if source_of(tiled.fault) else launch).location
        extras.append(name_value(flag.result, "fault"))
    settings = {"outputs": launch.outputs + len(extras), "sizes": tiled.sizes, "grid": tiled.grid}
    builder.add(host.LaunchOp.make([*launch.buffers, *extras], kernel=launch.kernel, **settings))
    replace(launch)


@contextmanager
def _deep_recursion() -> Iterator[None]:
    """Asking for a value recurses once for each op behind it, and fusion allows a few thousand."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, 20_000))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
